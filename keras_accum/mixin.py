"""`AccumulationMixin`, where Keras's training calls meet our steps, and classes made with it."""

import functools
import inspect
from typing import Any, cast

import keras

from keras_accum import backend
from keras_accum._support import checks, keras_internals
from keras_accum._support.settings import OPTIONS, POOLED, SUMMED, Settings
from keras_accum.models import feeding, marks
from keras_accum.models.step import Step, has_own_step, wrappers
from keras_accum.optimizer import AccumulatingOptimizer
from keras_accum.steps import compiling, entering, epochs
from keras_accum.window import pending_moments
from keras_accum.window.accumulator import accumulator_of


class AccumulationMixin(backend.ModelBase):
    """Makes a model train in micro-batches as it would on the large batch.

        class Net(keras_accum.AccumulationMixin, keras.Model): ...

        model.compile("adam", loss="mse", micro_batch_size=8)

    The class may have its own `train_step`, `test_step`, `predict_step` and `compile`. The mixin
    must come before the Keras class in the bases.
    """

    _accumulation_settings = Settings()
    # What `accumulate` has asked for. It holds through each `compile` that names no options.
    _accumulation_standing = Settings()
    _accumulation_step: Step | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        checks.can_trace()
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
        entering.wrap_own_methods(cls, AccumulationMixin)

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
        embedding_gradient: str = SUMMED,
        hold_batches: bool | str = "auto",
        **kwargs: Any,
    ) -> None:
        """Compiles the model with these further options. The first three exclude one another.

        Args:
            accumulation_steps: Update once every this many batches.
            samples_per_update: Update once the window holds this many rows over all replicas, or
                this much of what `count_samples` counts.
            micro_batch_size: Cut each batch into parts of this many rows for each replica, and
                update once for each batch. `"auto"` halves the batch until it fits.
            partial_window: Whether an epoch's end applies an unfinished window (`"flush"`) or
                leaves it to the next epoch (`"carry"`).
            whole_batch_loss: For a step that has no plan, show the loss all outputs at once.
            batch_norm: `"pooled"` pools the moving statistics. `"exact"` also normalises by the
                whole batch.
            keep_every: With `"exact"`, keep the tensors of every n-th stage and recompute the
                rest. 1 is the fastest; `"auto"` needs the least memory.
            embedding_gradient: `"summed"` adds up the gradients of an id's occurrences before the
                optimizer sees them. `"sparse"` hands it one slice for each occurrence, as stock
                Keras does.
            hold_batches: Across steps, whether to keep a window's batches in host memory and run
                them together when it is full. `"auto"` does so where adding up their gradients as
                they come would not give the large batch's result.
        """
        given = locals()
        settings = self._accumulation_standing.overridden({name: given[name] for name in OPTIONS})
        compiling.compile_with(self, super().compile, settings, args, kwargs)  # type: ignore[misc]

    def count_samples(self, data: Any) -> Any:
        """Returns how much a batch holds. Override it to count tokens or graphs, not rows.

        `samples_per_update` counts this. Across steps it also weighs a loss that your own code has
        averaged over it, unless your step passes `weight` to the optimizer.

        Args:
            data: What `train_step` gets. Under a strategy, one replica's share.
        """
        inherited = getattr(super(), "count_samples", None)
        return inherited(data) if inherited else backend.count_rows(backend.as_tensors(data))

    def _current_step(self: Any) -> Step | None:
        """Follows an optimizer that was assigned without `compile`."""
        step, optimizer = self._accumulation_step, getattr(self, "optimizer", None)
        if step.optimizer is not optimizer if step else wrappers(self, nested=False):
            compiling.start_accumulating(self, self._accumulation_settings)
        return self._accumulation_step

    def _builds_in_its_step(self: Any) -> bool:
        """Whether `fit` must not call the model to build it. A GAN need not have a `call`."""
        return self._current_step() is not None and has_own_step(self)

    @property
    def micro_batch_size(self) -> int | None:
        """The rows in a micro-batch. With `"auto"`, the size that is in use, once there is one."""
        return self._accumulation_step.micro_batch_size if self._accumulation_step else None

    def fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        fit, step = super().fit, self._current_step()  # type: ignore[misc]
        if step is None:
            return fit(*args, **kwargs)
        if not step.settings.split:
            args = (*map(feeding.copying, args[:1]), *args[1:])
            kwargs = {k: feeding.copying(v) if k == "x" else v for k, v in kwargs.items()}
        call = inspect.signature(fit).bind(*args, **kwargs)
        is_positional = "callbacks" in call.arguments and "callbacks" not in kwargs
        given = call.arguments["callbacks"] if is_positional else kwargs.get("callbacks")
        with epochs.with_epochs(step, given) as callbacks:
            if not is_positional:
                return fit(*args, **{**kwargs, "callbacks": callbacks})
            call.arguments["callbacks"] = callbacks
            return fit(*call.args, **call.kwargs)

    @entering.mixin_step("train")
    def train_step(self) -> Any:
        return super().train_step  # type: ignore[misc]

    @entering.mixin_step("test")
    def test_step(self) -> Any:
        return super().test_step  # type: ignore[misc]

    @entering.mixin_step("predict")
    def predict_step(self) -> Any:
        return super().predict_step  # type: ignore[misc]

    def make_train_function(self, force: bool = False) -> Any:
        return compiling.step_function(self, "train", super().make_train_function, force)  # type: ignore[misc]

    def make_test_function(self, force: bool = False) -> Any:
        return compiling.step_function(self, "test", super().make_test_function, force)  # type: ignore[misc]

    def make_predict_function(self, force: bool = False) -> Any:
        return compiling.step_function(self, "predict", super().make_predict_function, force)  # type: ignore[misc]

    def reset_metrics(self) -> None:
        super().reset_metrics()  # type: ignore[misc]
        for log in self._accumulation_step.logs() if self._accumulation_step else ():
            log.reset()

    def set_state_tree(self: Any, state_tree: Any) -> None:
        """Makes the variables of an open window first, since Keras sets only those that exist."""
        saved, step = state_tree.get("optimizer_variables"), self._current_step()
        is_wrapped = saved and step and isinstance(self.optimizer, AccumulatingOptimizer)
        if is_wrapped and "seen" in saved and not has_own_step(self):
            with backend.scope(self):
                self.optimizer.build(self.trainable_variables)
        with backend.scope(self):
            super().set_state_tree(state_tree)  # type: ignore[misc]
        if is_wrapped:
            window = accumulator_of(self.optimizer).window
            window.moments.from_array(saved.get(pending_moments.NAME))
            window.held.drop()

    def get_state_tree(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._accumulation_step:
            self._accumulation_step.held.warn_of_saving()
        return super().get_state_tree(*args, **kwargs)  # type: ignore[misc]

    def get_compile_config(self: Any) -> dict[str, Any] | None:
        config = super().get_compile_config()  # type: ignore[misc]
        if config and self._accumulation_step is not None:
            saved = self._accumulation_settings.get_config()
            if standing := self._accumulation_standing.named():
                saved["standing"] = standing
            accumulator = self._accumulation_step.accumulator
            if accumulator and accumulator.is_for_option and has_own_step(self):
                saved["wrapped_for_option"] = True
            config = {**config, "accumulation": {**saved, **marks.of_layers(self)}}
            # `clone_model` makes a plain model, and is about to compile it with this.
            clone = keras_internals.clone_in_the_making(self)
            if clone is not None:
                add_mixin(clone)
        return config

    def compile_from_config(self: Any, config: dict[str, Any]) -> None:
        config = dict(config)
        saved = dict(config.pop("accumulation", None) or {})
        marks.restore(self, {name: saved.pop(name, ()) for name in marks.MARKS})
        if standing := saved.pop("standing", None):
            self._accumulation_standing = Settings(**standing)
        is_for_option = saved.pop("wrapped_for_option", False)
        settings = Settings.from_config(saved) if saved else Settings()
        # The saved optimizer has its window already, whose length may have changed since.
        with compiling.without_standing(self):
            self._compile_as_saved(config)
        if saved:
            compiling.start_accumulating(self, settings)
        if is_for_option and isinstance(self.optimizer, AccumulatingOptimizer):
            accumulator_of(self.optimizer).is_for_option = True

    def _compile_as_saved(self: Any, config: dict[str, Any]) -> None:
        inherited = super().compile_from_config  # type: ignore[misc]
        if inherited.__func__ is not keras.Model.compile_from_config:
            inherited(config)
            return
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


# Classes that are given the mixin, or lose it, after they were defined

_CONFIG_KEY = "with_accumulation"

# The module that saved files name for a class that was given the mixin.
_MODULE = "keras_accum.convert"
_register = keras.saving.register_keras_serializable("keras_accum", "WithAccumulation")


@_register
class _Saved:
    """What the classes from `with_accumulation` share. They all save under this one's name."""

    def get_config(self) -> dict[str, Any]:
        plain = plain_copy(self)
        cls = type(plain)
        is_public = getattr(keras, cls.__name__, None) is cls
        origin = {
            "format_version": checks.FORMAT_VERSION,
            "module": "keras" if is_public else cls.__module__,
            "class_name": cls.__name__,
            "registered_name": None if is_public else keras.saving.get_registered_name(cls),
        }
        if standing := cast(AccumulationMixin, self)._accumulation_standing.named():
            origin["standing"] = standing
        return {**plain.get_config(), _CONFIG_KEY: origin}

    @classmethod
    def from_config(cls: Any, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        if _CONFIG_KEY not in config:
            return copy_with_mixin(_without_mixin(cls).from_config(config))
        origin = dict(config.pop(_CONFIG_KEY))
        checks.readable_format(origin.pop("format_version", None))
        standing = Settings(**origin.pop("standing", {}))
        model = keras.saving.deserialize_keras_object({**origin, "config": config}, custom_objects)
        add_mixin(model)
        model._accumulation_standing = standing
        return model

    def __reduce__(self) -> Any:
        # Pickle cannot find a class that was made at run time.
        return keras_internals.unpickle_model, super().__reduce__()[1]


@functools.cache
def class_with_mixin(base: type) -> type:
    if isinstance(base, _SkipsMixin):  # It would skip the mixin again.
        return base.__bases__[0]
    # Weights files name a nested model after its class.
    members: dict[str, Any] = {"__module__": _MODULE}
    if hasattr(base, "save_to_preset"):
        members["save_to_preset"] = _save_to_preset
    cls = _register(type(base.__name__, (_Saved, AccumulationMixin, base), members))
    _register(_Saved)  # The name must go on leading to the class that can load them all.
    return cls


def _save_to_preset(self: keras.Model, *args: Any, **kwargs: Any) -> Any:
    """Writes a keras-hub preset of the plain model, which then loads without keras_accum."""
    return plain_with_optimizer(self).save_to_preset(*args, **kwargs)


def add_mixin(model: keras.Model) -> None:
    """Gives this very model the mixin, unless it has it."""
    if not isinstance(model, AccumulationMixin):
        model.__class__ = class_with_mixin(model.__class__)


def copy_with_mixin(model: keras.Model) -> Any:
    """Returns a model that has the mixin, and shares all of this one's layers and variables."""
    if isinstance(model, AccumulationMixin):
        return model
    return keras_internals.copy_as(model, class_with_mixin(model.__class__))


def plain_copy(model: keras.Model) -> keras.Model:
    """Returns a model that lacks the mixin, and shares all of this one's layers and variables."""
    plain = keras_internals.copy_as(model, _without_mixin(model.__class__))
    for name in ("_accumulation_settings", "_accumulation_standing", "_accumulation_step"):
        vars(plain).pop(name, None)
    return plain


def plain_with_optimizer(model: keras.Model) -> keras.Model:
    """Like `plain_copy`, and a compiled result has the inner optimizer in place of the wrapper."""
    plain = plain_copy(model)
    if isinstance(getattr(model, "optimizer", None), AccumulatingOptimizer):
        keras_internals.set_optimizer(plain, compiling.unwrapped(model.optimizer))
    return plain


class _SkipsMixin(type):
    """The metaclass of a class that leaves the mixin out of its method resolution order."""

    def mro(cls) -> list[type]:
        return [base for base in super().mro() if base not in AccumulationMixin.__mro__[:-1]]


@functools.cache
def _without_mixin(cls: type) -> Any:
    if not issubclass(cls, AccumulationMixin):
        return cls
    others = [base for base in cls.__bases__ if base not in (_Saved, AccumulationMixin)]
    defines_nothing = all(
        name.startswith("__") and not callable(v) for name, v in vars(cls).items()
    )
    if (defines_nothing or _Saved in cls.__bases__) and len(others) == 1:
        return _without_mixin(others[0])
    # The user's methods call `super()`, which needs their class to stay among the bases.
    plain = _SkipsMixin(cls.__name__, (cls,), {"__module__": cls.__module__})
    package, _, name = keras.saving.get_registered_name(cls).rpartition(">")
    if package:
        register = keras.saving.register_keras_serializable(package, name)
        register(plain)
        register(cls)
    return plain
