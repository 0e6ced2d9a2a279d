"""`AccumulationMixin`: where Keras's training calls meet our steps."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_accum import _checks, _distribute, _internals, compiling
from keras_accum.optimizer import AccumulatingOptimizer
from keras_accum.settings import Settings
from keras_accum.steps import fitting
from keras_accum.steps.split import Split
from keras_accum.steps.step import Step


class AccumulationMixin(_internals.BuildsFromOneReplica):
    """Makes a model train in micro-batches as it would on the large batch.

        class Net(keras_accum.AccumulationMixin, keras.Model): ...

        model.compile("adam", loss="mse", accumulation_steps=8)

    On top of what `AccumulatingOptimizer` does, it weighs each micro-batch by what its loss was
    averaged over, pools BatchNormalization statistics, and applies each epoch's last window.
    It must come first in the bases.
    """

    _accumulation_settings = Settings()
    _accumulation_step: Step | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        _checks.tensorflow_backend()
        order = cls.__mro__
        if keras.Model in order[: order.index(AccumulationMixin)]:
            raise TypeError(
                "AccumulationMixin must come before the Keras class, or it has no effect.\n"
                f"  wrong: class {cls.__name__}(keras.Model, AccumulationMixin)\n"
                f"  right: class {cls.__name__}(AccumulationMixin, keras.Model)"
            )
        return super().__new__(cls, *args, **kwargs)

    def compile(
        self: Any,
        *args: Any,
        accumulation_steps: int | None = None,
        samples_per_update: int | None = None,
        micro_batch_size: int | str | None = None,
        partial_window: str = "flush",
        whole_batch_loss: bool = False,
        batch_norm: str = "pooled",
        keep_every: int | str = "auto",
        **kwargs: Any,
    ) -> None:
        """The model's own `compile`, with these options. The first three exclude one another.

        Args:
            accumulation_steps: Update once every this many batches.
            samples_per_update: Update once the window holds this many rows, over all replicas.
            micro_batch_size: Cut each batch into parts of this many rows for each replica, and
                update once for each batch. `"auto"` halves the batch until it fits.
            partial_window: Whether an epoch's end applies an unfinished window (`"flush"`) or
                leaves it to the next epoch (`"carry"`).
            whole_batch_loss: With `micro_batch_size`, show the loss all outputs at once.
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
        auto_scale_loss = kwargs.get("auto_scale_loss", True)
        with _distribute.scope(self.distribute_strategy), _all_or_nothing(self):
            # An optimizer object is wrapped before Keras can put a loss scale around it. A name
            # or a default is the model's own to resolve.
            if args and isinstance(args[0], keras.Optimizer):
                args = (compiling.wrap(args[0], settings), *args[1:])
            elif isinstance(kwargs.get("optimizer"), keras.Optimizer):
                kwargs["optimizer"] = compiling.wrap(kwargs["optimizer"], settings)
            super().compile(*args, **kwargs)  # type: ignore[misc]
            start_accumulating(self, settings, auto_scale_loss)

    def _current_step(self: Any) -> Step | None:
        """Follows an optimizer that was assigned without `compile`."""
        step, optimizer = self._accumulation_step, getattr(self, "optimizer", None)
        if (
            step.optimizer is not optimizer
            if step
            else isinstance(optimizer, AccumulatingOptimizer)
        ):
            start_accumulating(self, self._accumulation_settings)
        return self._accumulation_step

    @property
    def micro_batch_size(self) -> int | None:
        """The rows in a micro-batch. With `"auto"`, the size that is in use, once there is one."""
        step = self._accumulation_step
        return step.size or step.chosen_size if isinstance(step, Split) else None

    def fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        fit, step = super().fit, self._current_step()  # type: ignore[misc]
        if step is None:
            return fit(*args, **kwargs)
        call = inspect.signature(fit).bind(*args, **kwargs)
        is_positional = "callbacks" in call.arguments and "callbacks" not in kwargs
        given = call.arguments["callbacks"] if is_positional else kwargs.get("callbacks")
        with fitting.with_end_of_epoch(step, given) as callbacks:
            if not is_positional:
                return fit(*args, **{**kwargs, "callbacks": callbacks})
            call.arguments["callbacks"] = callbacks
            return fit(*call.args, **call.kwargs)

    @tf.autograph.experimental.do_not_convert
    def train_step(self, data: Any) -> Any:
        step = self._current_step()
        if step is None:
            return super().train_step(data)  # type: ignore[misc]
        step.has_run = True
        return step.train(data)

    @tf.autograph.experimental.do_not_convert
    def test_step(self, data: Any) -> Any:
        step, inherited = self._current_step(), super().test_step  # type: ignore[misc]
        is_stock = inherited.__func__ is keras.Model.test_step
        if isinstance(step, Split):
            return step.test(data) if is_stock else step.test_with(inherited, data)
        if step is not None and is_stock and _distribute.replicas() > 1:
            return step.test(data)
        return inherited(data)

    @tf.autograph.experimental.do_not_convert
    def predict_step(self, data: Any) -> Any:
        step, inherited = self._accumulation_step, super().predict_step  # type: ignore[misc]
        return step.predict(inherited, data) if isinstance(step, Split) else inherited(data)

    def make_train_function(self: Any, force: bool = False) -> Any:
        step = self._current_step()
        if step is None and self.distribute_strategy.num_replicas_in_sync == 1:
            return super().make_train_function(force)  # type: ignore[misc]
        if self.train_function is None or force:
            self.train_function = fitting.train_function(self, step)
        return self.train_function

    def make_test_function(self: Any, force: bool = False) -> Any:
        step = self._current_step()
        if step is None and self.distribute_strategy.num_replicas_in_sync == 1:
            return super().make_test_function(force)  # type: ignore[misc]
        if self.test_function is None or force:
            self.test_function = fitting.test_function(self, step)
        return self.test_function

    def make_predict_function(self: Any, force: bool = False) -> Any:
        step, inherited = self._accumulation_step, super().make_predict_function  # type: ignore[misc]
        if not isinstance(step, Split):
            return inherited(force)

        def make() -> Any:
            installed = self.predict_function
            inherited(force=True)
            made, self.predict_function = self.predict_function, installed
            return made

        if self.predict_function is None or force:
            self.predict_function = fitting.predict_function(step, make)
        return self.predict_function

    def reset_metrics(self) -> None:
        super().reset_metrics()  # type: ignore[misc]
        if self._accumulation_step is not None:
            self._accumulation_step.log.reset()

    def get_compile_config(self) -> dict[str, Any] | None:
        config = super().get_compile_config()  # type: ignore[misc]
        if config and self._accumulation_step is not None:
            config = {**config, "accumulation": self._accumulation_settings.get_config()}
        return config

    def compile_from_config(self: Any, config: dict[str, Any]) -> None:
        config = dict(config)
        saved = config.pop("accumulation", None)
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


def start_accumulating(model: Any, settings: Settings, auto_scale_loss: bool = True) -> None:
    """The mixin's part of `compile`, on a model that Keras has compiled."""
    optimizer = compiling.wrap(model.optimizer, settings)
    model._accumulation_settings, model._accumulation_step = settings, None
    if isinstance(optimizer, AccumulatingOptimizer):
        check_stock_train_step(type(model))
        _internals.set_optimizer(model, optimizer)
        model._accumulation_step = compiling.make_step(model, settings, auto_scale_loss)


def settings_of(model: AccumulationMixin) -> Settings:
    return model._accumulation_settings


def check_stock_train_step(cls: type) -> None:
    """The mixin's `train_step` takes the place of the one after it in the bases."""
    order = cls.__mro__
    after = order[order.index(AccumulationMixin) + 1 :] if AccumulationMixin in order else order
    owner = next(base for base in after if "train_step" in vars(base))
    if vars(owner)["train_step"] is not keras.Model.train_step:
        raise TypeError(
            f"`{owner.__name__}` has its own `train_step`, which the mixin would bypass. Either "
            "move the custom part into `compute_loss`, or keep the class as it is and compile it "
            "with `keras_accum.AccumulatingOptimizer(optimizer, steps)`."
        )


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
