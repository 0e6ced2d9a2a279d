"""`AccumulationMixin`: where Keras's training calls meet our steps."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import keras

from keras_accum._support import checks, keras_internals
from keras_accum._support.settings import POOLED, Settings
from keras_accum.backend.tensorflow.runtime import batching, distribute
from keras_accum.backend.tensorflow.steps import runner
from keras_accum.backend.tensorflow.steps.split.step import Split
from keras_accum.backend.tensorflow.trace import blocks
from keras_accum.models.step import Step, has_own_step, wrappers
from keras_accum.optimizer import AccumulatingOptimizer, accumulator_of
from keras_accum.steps import compiling, entering, epochs
from keras_accum.window import pending_moments


class AccumulationMixin(keras_internals.BuildsFromOneReplica):
    """Makes a model train in micro-batches as it would on the large batch.

        class Net(keras_accum.AccumulationMixin, keras.Model): ...

        model.compile("adam", loss="mse", micro_batch_size=8)

    The class may have its own `train_step`, `test_step`, `predict_step` and `compile`. The mixin
    must come before the Keras class in the bases.
    """

    _accumulation_settings = Settings()
    _accumulation_step: Step | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        checks.tensorflow_backend()
        order = cls.__mro__
        checks.keras_3(cls)
        if keras.Model in order[: order.index(AccumulationMixin)]:
            raise TypeError(
                "AccumulationMixin must come before the Keras class, or it has no effect.\n"
                f"  wrong: class {cls.__name__}(keras.Model, AccumulationMixin)\n"
                f"  right: class {cls.__name__}(AccumulationMixin, keras.Model)"
            )
        return super().__new__(cls, *args, **kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        entering.wrap_own_methods(cls, AccumulationMixin, _compile_with)

    def compile(
        self: Any,
        *args: Any,
        accumulation_steps: int | None = None,
        samples_per_update: int | None = None,
        micro_batch_size: int | str | None = None,
        partial_window: str = "flush",
        whole_batch_loss: bool = False,
        batch_norm: str = POOLED,
        keep_every: int | str = "auto",
        **kwargs: Any,
    ) -> None:
        """The model's own `compile`, with these options. The first three exclude one another.

        Args:
            accumulation_steps: Update once every this many batches.
            samples_per_update: Update once the window holds this many rows over all replicas, or
                this much of what `count_samples` counts.
            micro_batch_size: Cut each batch into parts of this many rows for each replica, and
                update once for each batch. `"auto"` halves the batch until it fits.
            partial_window: Whether an epoch's end applies an unfinished window (`"flush"`) or
                leaves it to the next epoch (`"carry"`).
            whole_batch_loss: For a step that has no plan, show the loss all outputs at once.
            batch_norm: `"pooled"` pools the moving statistics. With `micro_batch_size`,
                `"exact"` also normalises by the whole batch.
            keep_every: With `"exact"`, keep the tensors of every n-th stage and recompute the
                rest. 1 is the fastest; `"auto"` needs the least memory.
        """
        settings = Settings(
            accumulation_steps,
            samples_per_update,
            micro_batch_size,
            partial_window,
            whole_batch_loss,
            batch_norm,
            keep_every,
        )
        _compile_with(self, super().compile, settings, args, kwargs)  # type: ignore[misc]

    def count_samples(self, data: Any) -> Any:
        """How much a batch holds. Override it to count tokens or graphs in place of rows.

        `samples_per_update` counts this. Across steps it also weighs a loss that your own code has
        averaged over it, unless your step passes `weight` to the optimizer.

        Args:
            data: What `train_step` gets. Under a strategy, one replica's share.
        """
        inherited = getattr(super(), "count_samples", None)
        return inherited(data) if inherited else batching.count_rows(batching.convert(data))

    def _current_step(self: Any) -> Step | None:
        """Follows an optimizer that was assigned without `compile`."""
        step, optimizer = self._accumulation_step, getattr(self, "optimizer", None)
        if step.optimizer is not optimizer if step else wrappers(self, nested=False):
            start_accumulating(self, self._accumulation_settings)
        return self._accumulation_step

    def _builds_in_its_step(self: Any) -> bool:
        """As on one device: a class with its own step, such as a GAN, need not have a `call`."""
        return self._current_step() is not None and has_own_step(self)

    @property
    def micro_batch_size(self) -> int | None:
        """The rows in a micro-batch. With `"auto"`, the size that is in use, once there is one."""
        step = self._accumulation_step
        if not isinstance(step, Split):
            return None
        return step.size or (step.auto.chosen if step.auto else None)

    def fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        fit, step = super().fit, self._current_step()  # type: ignore[misc]
        if step is None:
            return fit(*args, **kwargs)
        call = inspect.signature(fit).bind(*args, **kwargs)
        is_positional = "callbacks" in call.arguments and "callbacks" not in kwargs
        given = call.arguments["callbacks"] if is_positional else kwargs.get("callbacks")
        with epochs.with_epochs(step, given) as callbacks:
            if not is_positional:
                return fit(*args, **{**kwargs, "callbacks": callbacks})
            call.arguments["callbacks"] = callbacks
            return fit(*call.args, **call.kwargs)

    @entering.mixins("train")
    def train_step(self) -> Any:
        return super().train_step  # type: ignore[misc]

    @entering.mixins("test")
    def test_step(self) -> Any:
        return super().test_step  # type: ignore[misc]

    @entering.mixins("predict")
    def predict_step(self) -> Any:
        return super().predict_step  # type: ignore[misc]

    def make_train_function(self, force: bool = False) -> Any:
        return _function(self, "train", super().make_train_function, force)  # type: ignore[misc]

    def make_test_function(self, force: bool = False) -> Any:
        return _function(self, "test", super().make_test_function, force)  # type: ignore[misc]

    def make_predict_function(self, force: bool = False) -> Any:
        return _function(self, "predict", super().make_predict_function, force)  # type: ignore[misc]

    def reset_metrics(self) -> None:
        super().reset_metrics()  # type: ignore[misc]
        for log in self._accumulation_step.logs() if self._accumulation_step else ():
            log.reset()

    def set_state_tree(self: Any, state_tree: Any) -> None:
        """Keras sets only the variables that exist, so those of an open window are made first."""
        saved, step = state_tree.get("optimizer_variables"), self._current_step()
        is_wrapped = saved and step and isinstance(self.optimizer, AccumulatingOptimizer)
        if is_wrapped and "seen" in saved and not has_own_step(self):
            with distribute.scope(self.distribute_strategy):
                self.optimizer.build(self.trainable_variables)
        with distribute.scope(self.distribute_strategy):
            super().set_state_tree(state_tree)  # type: ignore[misc]
        if is_wrapped:
            accumulator_of(self.optimizer).window.moments.from_array(
                saved.get(pending_moments.NAME)
            )

    def get_compile_config(self: Any) -> dict[str, Any] | None:
        config = super().get_compile_config()  # type: ignore[misc]
        if config and self._accumulation_step is not None:
            saved = self._accumulation_settings.get_config()
            layers = keras_internals.all_layers(self)
            if marked := [i for i, layer in enumerate(layers) if blocks.is_vouched(layer)]:
                saved["row_wise"] = marked
            config = {**config, "accumulation": saved}
            # `clone_model` makes a plain model, and is about to compile it with this.
            clone = keras_internals.clone_in_the_making(self)
            if clone is not None and not isinstance(clone, AccumulationMixin):
                from keras_accum.convert import class_with_mixin  # It derives from this class.

                clone.__class__ = class_with_mixin(clone.__class__)
        return config

    def compile_from_config(self: Any, config: dict[str, Any]) -> None:
        config = dict(config)
        saved = dict(config.pop("accumulation", None) or {})
        marked = saved.pop("row_wise", ())
        for i, layer in enumerate(keras_internals.all_layers(self)):
            if i in marked:
                blocks.row_wise(layer)
        settings = Settings.from_config(saved) if saved else Settings()
        inherited = super().compile_from_config  # type: ignore[misc]
        if inherited.__func__ is not keras.Model.compile_from_config:
            inherited(config)
        else:
            # Keras's own refuses any class that overrides `compile`, as this one does.
            arguments = keras.saving.deserialize_keras_object(config)
            try:
                inspect.signature(self.compile).bind(**arguments)
            except TypeError:
                AccumulationMixin.compile(self, **arguments)
            else:
                self.compile(**arguments)
            if self.built and self.optimizer is not None:
                self.optimizer.build(self.trainable_variables)
        if saved:
            start_accumulating(self, settings)


def _compile_with(model: Any, compile_: Any, settings: Settings, args: Any, kwargs: Any) -> None:
    """Calls a `compile` that knows nothing of the settings, and then acts on them."""
    with distribute.scope(model.distribute_strategy), _all_or_nothing(model):
        # An optimizer object is wrapped before Keras can put a loss scale around it. A name or a
        # default is the model's own to resolve.
        first = next(iter(inspect.signature(compile_).parameters), None)
        if args and first in ("optimizer", "args") and _is_optimizer(args[0]):
            args = (compiling.wrap(model, args[0], settings), *args[1:])
        elif _is_optimizer(kwargs.get("optimizer")):
            kwargs = {**kwargs, "optimizer": compiling.wrap(model, kwargs["optimizer"], settings)}
        compile_(*args, **kwargs)
        start_accumulating(model, settings, kwargs.get("auto_scale_loss", True))


def _is_optimizer(value: Any) -> bool:
    checks.keras_3(type(value))
    return isinstance(value, keras.Optimizer)


def start_accumulating(model: Any, settings: Settings, auto_scale_loss: bool = True) -> None:
    """The mixin's part of `compile`, on a model that Keras has compiled."""
    optimizer = compiling.wrap(model, getattr(model, "optimizer", None), settings)
    model._accumulation_settings, model._accumulation_step = settings, None
    if isinstance(optimizer, AccumulatingOptimizer) and model.compiled:
        keras_internals.set_optimizer(model, optimizer)
    model._accumulation_step = compiling.make_step(model, settings, auto_scale_loss)


def _function(model: Any, phase: str, inherited: Any, force: bool) -> Any:
    name, step = f"{phase}_function", model._current_step()
    if getattr(model, name) is None or force:
        function = step and step.function(phase)
        is_shared = model.distribute_strategy.num_replicas_in_sync > 1 and phase != "predict"
        if function is None and is_shared:  # Keras's own fails on several workers.
            run = runner.on_batch(
                model, getattr(model, f"{phase}_step"), is_eager=model.run_eagerly
            )
            function = runner.on_iterator(run, model.steps_per_execution)
        if function is None:
            inherited(force)
        else:
            is_counted = step and phase == "train"
            setattr(model, name, epochs.train_function(step, function) if is_counted else function)
    return getattr(model, name)


def settings_of(model: AccumulationMixin) -> Settings:
    return model._accumulation_settings


@contextlib.contextmanager
def _all_or_nothing(model: keras.Model) -> Iterator[None]:
    """A refused `compile` must not leave a model that trains without accumulating."""
    before = dict(vars(model))
    try:
        yield
    except Exception:
        vars(model).clear()
        vars(model).update(before)
        if "optimizer" in before:  # Checkpoints follow assignments, not `vars`.
            model.optimizer = None
            model.optimizer = before["optimizer"]
        raise
