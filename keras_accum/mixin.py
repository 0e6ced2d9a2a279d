"""`AccumulationMixin`, where Keras's training calls meet our steps."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_accum._support import checks, keras_internals
from keras_accum._support.aliases import Config, Context, Data, Logs, Run, Tensor
from keras_accum._support.settings import OPTIONS, Settings, named_among
from keras_accum.backend import backend
from keras_accum.layers import marks
from keras_accum.optimizer import AccumulatingOptimizer
from keras_accum.training import compiling, entering, epochs, feeding
from keras_accum.training.methods import has_own_step, main_accumulator, wrappers
from keras_accum.training.training import Training
from keras_accum.window import pending_moments
from keras_accum.window.accumulator import accumulator_of

# The entry that a state tree has beside the optimizer's variables, from format 2 on.
_HELD_BATCHES = "held_batches"


class AccumulationMixin(backend.model_base):  # type: ignore[name-defined]
    """Makes a model train in micro-batches as it would on the large batch.

        class Net(keras_accum.AccumulationMixin, keras.Model): ...

        model.compile("adam", loss="mse", micro_batch_size=8)

    The class may have its own `train_step`, `test_step`, `predict_step` and `compile`. The mixin
    must come before the Keras class in the bases.
    """

    _accumulation_settings = Settings()
    # What `accumulate` has asked for. It holds through each `compile` that names no options.
    _accumulate_options = Settings()
    _accumulation_training: Training | None = None
    # Gives a plain model the mixin. `classes.py` sets it, since that module needs this class.
    _add_to: Callable[[keras.Model], None]

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        checks.require_supported_backend()
        order = cls.__mro__
        checks.keras_3(cls)
        if keras.Model in order[: order.index(AccumulationMixin)]:
            raise TypeError(
                "AccumulationMixin must come before the Keras class, or it has no effect.\n"
                f"  wrong: class {cls.__name__}(keras.Model, AccumulationMixin)\n"
                f"  right: class {cls.__name__}(AccumulationMixin, keras.Model)"
            )
        return super().__new__(cls, *args, **kwargs)

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        entering.wrap_own_methods(cls, AccumulationMixin)

    def compile(
        self,
        *args: object,
        accumulation_steps: int | None = None,
        samples_per_update: int | None = None,
        micro_batch_size: int | str | None = None,
        partial_window: str = "flush",
        whole_batch_loss: bool = False,
        batch_norm: str | None = None,
        keep_every: int | str = "auto",
        embedding_gradient: str | None = None,
        hold_batches: bool | str = "auto",
        memory_limit: int | str | None = None,
        **kwargs: object,
    ) -> None:
        """Compiles the model with these further options. The first three exclude one another.

        Args:
            accumulation_steps: Update once every this many batches.
            samples_per_update: Update once the window holds this many rows over all replicas, or
                this much of what `count_samples` counts.
            micro_batch_size: Cut each batch into parts of this many rows for each replica, and
                update once for each batch. `"auto"` chooses by the memory that is free.
            partial_window: Whether an epoch's end applies an unfinished window (`"flush"`) or
                leaves it to the next epoch (`"carry"`).
            whole_batch_loss: Whether to mark the loss `whole_batch`.
            batch_norm: By default, and with `"exact"`, BatchNormalization normalises by the whole
                batch. With `"pooled"` it normalises each micro-batch by itself, which is faster,
                and only the moving statistics are pooled.
            keep_every: For exact BatchNormalization, keep the tensors of every n-th stage and
                recompute the rest. 1 is the fastest; `"auto"` needs the least memory.
            embedding_gradient: By default, and with `"sparse"`, the optimizer gets an embedding's
                gradient as stock Keras hands it over. `"summed"` first adds up the gradients of
                an id's occurrences, which takes less memory.
            hold_batches: Across steps, whether to keep a window's batches in host memory and run
                them together when it is full. `"auto"` does so unless adding up their gradients
                as they come is proved to give the large batch's result.
            memory_limit: What the step's tensors may take on one device, in bytes or as a string
                such as `"8GB"`. Alone it chooses the size of micro-batch. Beside another size, it
                cuts further where that does not fit, if need be within a row.
        """
        given = locals()
        options = named_among({name: given[name] for name in OPTIONS})
        settings = self._accumulate_options.overridden(options)
        compiling.compile_with(self, super().compile, settings, args, kwargs)

    def count_samples(self, data: Data) -> Tensor:
        """Returns how much a batch holds. Override it to count tokens or graphs, not rows.

        `samples_per_update` counts this. Across steps it also weighs a loss that your own code has
        averaged over it, unless your step passes `weight` to the optimizer.

        Args:
            data: What `train_step` gets. Under a strategy, one replica's share.
        """
        inherited = getattr(super(), "count_samples", None)
        return inherited(data) if inherited else backend.count_rows(backend.as_tensors(data))

    def _current_training(self) -> Training | None:
        """Follows an optimizer that was assigned without `compile`."""
        training, optimizer = self._accumulation_training, getattr(self, "optimizer", None)
        if training.optimizer is not optimizer if training else wrappers(self, nested=False):
            compiling.start_accumulating(self, self._accumulation_settings)
        return self._accumulation_training

    def _builds_in_its_step(self) -> bool:
        """Whether `fit` must not call the model to build it. A GAN need not have a `call`."""
        return self._current_training() is not None and has_own_step(self)

    @property
    def micro_batch_size(self) -> int | None:
        """The rows in a micro-batch. With `"auto"`, the size that is in use, once there is one."""
        training = self._accumulation_training
        return training.micro_batch_size if training else None

    def fit(self, *args: object, **kwargs: object) -> keras.callbacks.History:
        fit, training = super().fit, self._current_training()
        if training is None:
            return fit(*args, **kwargs)
        call = _Arguments(fit, args, kwargs)
        call["x"] = feeding.copying(call["x"])
        ours = epochs.Fitting(training, epochs.listed(call["callbacks"]))
        with (
            epochs.within(training.phases["train"], ours),
            epochs.in_front(self, ours, call["callbacks"]) as call["callbacks"],
        ):
            return call.run()

    def evaluate(self, *args: object, **kwargs: object) -> Logs:
        evaluate, training = super().evaluate, self._current_training()
        if training is None or training.settings.split:
            return evaluate(*args, **kwargs)
        call = _Arguments(evaluate, args, kwargs)
        call["x"] = feeding.copying(call["x"])
        wants_dict, call["return_dict"] = call["return_dict"], True
        ours = epochs.Evaluating(training, call["steps"])
        with (
            epochs.within(training.phases["test"], ours),
            epochs.in_front(self, ours, call["callbacks"]) as call["callbacks"],
        ):
            logs = call.run() | ours.last_logs
        return logs if wants_dict else keras_internals.logs_as_list(self, logs)

    def train_on_batch(self, *args: object, **kwargs: object) -> Logs:
        with self._outside_epoch("train"):
            return super().train_on_batch(*args, **kwargs)

    def test_on_batch(self, *args: object, **kwargs: object) -> Logs:
        with self._outside_epoch("test"):
            return super().test_on_batch(*args, **kwargs)

    def _outside_epoch(self, phase: str) -> Context:
        """Within the block, a batch is not one of the epoch's, as when a callback feeds it."""
        training = self._current_training()
        return epochs.within(training.phases[phase], None) if training else contextlib.nullcontext()

    @entering.mixin_step("train")
    def train_step(self) -> Run:
        return super().train_step

    @entering.mixin_step("test")
    def test_step(self) -> Run:
        return super().test_step

    @entering.mixin_step("predict")
    def predict_step(self) -> Run:
        return super().predict_step

    def make_train_function(self, force: bool = False) -> Run:
        return compiling.step_function(self, "train", super().make_train_function, force)

    def make_test_function(self, force: bool = False) -> Run:
        return compiling.step_function(self, "test", super().make_test_function, force)

    def make_predict_function(self, force: bool = False) -> Run:
        return compiling.step_function(self, "predict", super().make_predict_function, force)

    def reset_metrics(self) -> None:
        super().reset_metrics()
        if self._accumulation_training:
            self._accumulation_training.reset_logs()

    def get_state_tree(self, *args: object, **kwargs: object) -> Any:
        tree = super().get_state_tree(*args, **kwargs)
        if self._accumulation_training and (accumulator := main_accumulator(self)):
            window, saved = accumulator.window, tree["optimizer_variables"]
            if len(moments := window.moments.to_array()):
                saved[pending_moments.NAME] = moments
            if not window.is_weighed_by_samples:  # Which is how a tree without it is read.
                saved[_HELD_BATCHES] = np.array(len(window.held.batches))
        return tree

    def set_state_tree(self, state_tree: Config) -> None:
        """Makes the variables of an open window first, since Keras sets only those that exist."""
        saved = state_tree.get("optimizer_variables") or {}
        accumulator = main_accumulator(self) if saved and self._current_training() else None
        with backend.scope(self):
            if accumulator and "seen" in saved and not has_own_step(self):
                self.optimizer.build(self.trainable_variables)
            super().set_state_tree(state_tree)
        if accumulator:
            window, pending = accumulator.window, saved.get(accumulator.window.pending.name)
            window.moments.from_array(saved.get(pending_moments.NAME))
            window.held.on_load(int(saved.get(_HELD_BATCHES, 0)))
            was_on_jax = pending is not None and np.asarray(pending).dtype == "int32"
            window.is_weighed_by_samples = bool(
                was_on_jax and _HELD_BATCHES not in saved and pending
            )

    def get_compile_config(self) -> Config | None:
        config = super().get_compile_config()
        if config and self._accumulation_training is not None:
            saved: Config = {"format_version": checks.FORMAT_VERSION}
            saved |= self._accumulation_settings.get_config()
            if self._accumulate_options.named():
                saved["standing"] = self._accumulate_options.get_config()
            accumulator = main_accumulator(self)
            if accumulator and accumulator.is_for_option and has_own_step(self):
                saved["wrapped_for_option"] = True
            config = {**config, "accumulation": {**saved, **marks.of_layers(self)}}
            # `clone_model` makes a plain model, and is about to compile it with this.
            clone = keras_internals.clone_in_the_making(self)
            if clone is not None:
                self._add_to(clone)
        return config

    def compile_from_config(self, config: Config) -> None:
        config = dict(config)
        saved = dict(config.pop("accumulation", None) or {})
        # The saved optimizer has its window already, whose length may have changed since.
        with compiling.without_accumulate_options(self):
            self._compile_as_saved(config)
        if saved:
            self._accumulate_as_saved(saved)

    def _accumulate_as_saved(self, saved: Config) -> None:
        checks.readable_format(saved.pop("format_version", None))
        marks.restore(self, {name: saved.pop(name, ()) for name in marks.MARKS})
        if options := saved.pop("standing", None):
            self._accumulate_options = Settings.from_config(options)
        is_for_option = saved.pop("wrapped_for_option", False)
        settings = Settings.from_config(saved)
        if settings.accumulation_steps and isinstance(self.optimizer, AccumulatingOptimizer):
            settings.accumulation_steps = self.optimizer.steps
        compiling.start_accumulating(self, settings)
        if is_for_option and isinstance(self.optimizer, AccumulatingOptimizer):
            accumulator_of(self.optimizer).is_for_option = True

    def _compile_as_saved(self, config: Config) -> None:
        inherited = super().compile_from_config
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


class _Arguments:
    """A call of `fit` or `evaluate` whose arguments can be read and changed by their names."""

    def __init__(self, method: Run, args: Sequence[object], kwargs: Config) -> None:
        self._method, self._args, self._kwargs = method, list(args), dict(kwargs)
        self._names = list(inspect.signature(method).parameters)[: len(args)]

    def __getitem__(self, name: str) -> Any:
        return (
            self._args[self._names.index(name)] if name in self._names else self._kwargs.get(name)
        )

    def __setitem__(self, name: str, value: object) -> None:
        if name in self._names:
            self._args[self._names.index(name)] = value
        elif value is not None:
            self._kwargs[name] = value

    def run(self) -> Any:
        return self._method(*self._args, **self._kwargs)
