"""The private names of Keras that every backend has. A contract test holds each to its meaning."""

import contextlib
import copy
import functools
import inspect
import traceback
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import keras
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.losses.loss import apply_mask
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.trainers.data_adapters import get_data_adapter
from keras.src.utils.python_utils import is_default

from keras_accum._support.aliases import (
    Config,
    Context,
    Data,
    DataAdapter,
    Hook,
    Logs,
    Tensor,
    Variable,
)
from keras_accum._support.hooks import intercept

T = TypeVar("T")
# How the names of what `compile` and `fit` set begin.
_COMPILED = (
    *("_accumulat", "_compile", "_loss_tracker", "_jit", "_run_eagerly", "optimizer", "loss"),
    *("compiled", "steps_per", "history", "train_function", "test_function", "predict_function"),
)

get_mask = get_keras_mask
set_mask = set_keras_mask
unpickle_model = keras.Model._unpickle_model


# Optimizers


def variable_key(optimizer: keras.Optimizer, variable: Variable) -> Hashable:
    """Returns a key that is the same for a variable and for each replica's copy of it."""
    return optimizer._var_key(variable)


def optimized_variables(optimizer: keras.Optimizer) -> list[Variable]:
    return list(optimizer._trainable_variables)


def drop_missing(
    optimizer: keras.Optimizer, gradients: Sequence, variables: Sequence
) -> tuple[list, list]:
    """Leaves out `None` gradients, with Keras's own warning."""
    return optimizer._filter_empty_gradients(gradients, variables)


def layout_of(variable: Variable) -> Config:
    """Returns the arguments that make a new variable sharded over devices as this one is."""
    layout = getattr(variable, "_layout", None)
    return {} if layout is None else {"layout": layout}


def averages(optimizer: keras.Optimizer) -> list[tuple[Variable, Variable]]:
    """Returns each variable together with the slot that holds its moving average."""
    slots = getattr(optimizer, "_model_variables_moving_average", [])
    pairs = zip(optimizer._trainable_variables, slots, strict=False)
    return [(variable, slot) for variable, slot in pairs if slot is not None]


def averages_overwrite_locally(optimizer: keras.Optimizer) -> Context:
    """Replaces the way in which Keras 3.10 applies moving averages, which fails on a replica."""

    def overwrite(_: object, variables: Sequence[Variable]) -> None:
        for variable, slot in averages(optimizer):
            variable.assign(slot)

    return intercept(optimizer, "_overwrite_model_variables_with_average_value", overwrite)


class Saveable(KerasSaveable):
    """An attribute of this type gets its own group in a weights file."""

    def _obj_type(self) -> str:
        return "Loss"  # The kind that hides the fewest attributes.


# Layers


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layer and all the layers that it holds, each once."""
    return layer._flatten_layers()


def intercept_moments(layer: keras.layers.BatchNormalization, hook: Hook) -> Context:
    """Lets `hook(original, inputs, mask)` give the mean and variance that the layer uses."""
    return intercept(layer, "_moments", hook)


def normalized_axes(layer: keras.layers.Normalization) -> tuple[int, ...]:
    return layer._reduce_axis


def seed_generators(layer: keras.Layer) -> list[keras.random.SeedGenerator]:
    """Returns the layer's own generators, without those of the layers that it holds."""
    return layer._seed_generators


def seed_states(model: keras.Layer) -> list[keras.Variable]:
    return [seed.state for layer in all_layers(model) for seed in seed_generators(layer)]


def global_seeds() -> list[keras.Variable]:
    """Returns the state behind calls of `keras.random` without a seed, once there has been one."""
    generator = global_state.get_global_attribute("global_seed_generator")
    return [] if generator is None else [generator.state]


def own_losses(layer: keras.Layer) -> list[Tensor]:
    """Returns the very list in which the layer keeps what `add_loss` has added."""
    return layer._losses


# Losses


def compute_loss(
    model: keras.Model, x: Data, y: Data, y_pred: Data, weights: Tensor, training: bool
) -> Tensor:
    """Calls `model.compute_loss`, whether or not that takes a `training` argument."""
    return model._compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=weights, training=training)


def call_model(model: keras.Model, x: Data, training: bool) -> Data:
    """Calls the model as Keras's own steps do."""
    return model(x, training=training) if model._call_has_training_arg else model(x)


def call_directly(layer: keras.Layer, x: Data, training: bool | None) -> Data:
    """Runs the layer's `call` as `TimeDistributed` does."""
    return layer.call(x, training=training) if layer._call_has_training_arg else layer.call(x)


def takes_mask(layer: keras.Layer) -> bool:
    return layer._call_has_mask_arg


def masked_weights(loss: keras.Loss, sample_weight: Data, mask: Tensor) -> Tensor:
    """Returns the weights whose sum `mean_with_sample_weight` divides by."""
    return apply_mask(sample_weight, mask, dtype=loss.dtype, reduction=loss.reduction)


def intercept_regularizers(model: keras.Model, hook: Hook) -> Context:
    """Lets `hook(original)` give the losses of the model's weight regularisers."""
    return intercept(model, "_get_regularization_losses", hook)


@contextlib.contextmanager
def visiting_compiled_losses(
    model: keras.Model, visit: Callable[[keras.Loss], None]
) -> Iterator[None]:
    """Calls `visit` on each compiled loss, as soon as Keras has made it."""
    compiled = model._compile_loss

    def visit_all() -> None:
        for entry in compiled._flat_losses:
            visit(entry.loss)

    def build(original: Hook, *args: object) -> None:
        original(*args)
        visit_all()

    if compiled is None:
        yield
        return
    if compiled.built:
        visit_all()
    with intercept(compiled, "build", build):
        yield


def attributes_of_type(layer: keras.Layer, kind: type[T]) -> list[T]:
    """Returns the objects of a kind among a layer's attributes, apart from its compiled losses."""
    seen: dict[int, object] = {}
    containers = dict, list, tuple

    def visit(values: Iterable[object]) -> None:
        for value in [v for v in values if isinstance(v, (kind, containers))]:
            if id(value) not in seen:
                seen[id(value)] = value
                if isinstance(value, containers) and value:
                    visit(value.values() if isinstance(value, dict) else value)

    visit(
        [v for k, v in vars(layer).items() if k != "_compile_loss" and not k.startswith("_self_")]
    )
    return [value for value in seen.values() if isinstance(value, kind)]


def users_attributes(layer: keras.Layer) -> dict[str, object]:
    """Returns the layer's attributes, without Keras's own records and its wrappers of methods."""
    of_keras = ("_self_", "_tracker", *_COMPILED)
    wrappers = ("build", "call", "quantize", "quantized_call")
    return {
        k: v for k, v in vars(layer).items() if not k.startswith(of_keras) and k not in wrappers
    }


def visit_compiled_metrics(model: keras.Model, y: Data, y_pred: Data, visit: Hook) -> None:
    """Calls `visit(metric, y, y_pred)` for each compiled metric, with the tensors that it gets."""
    if (compiled := model._compile_metrics) is None:
        return
    if not compiled.built:
        compiled.build(y, y_pred)
    for groups in (compiled._flat_metrics, compiled._flat_weighted_metrics):
        for group, *given in zip(groups, *map(compiled._flatten_y, (y, y_pred)), strict=False):
            for metric in group.metrics if group else ():
                visit(metric, *given)


def metric_values(metric: keras.Metric, y: Tensor, y_pred: Tensor) -> list[Tensor]:
    """Returns what one of Keras's metrics adds up: its function's results, or else its inputs."""
    if isinstance(metric, keras.metrics.MeanMetricWrapper):
        return [metric._fn(y, y_pred, **metric._fn_kwargs)]
    return [y_pred]


def metric_variables(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the variables of the layer's metrics, whether or not its `metrics` lists them."""
    return [variable for metric in layer._metrics for variable in metric.variables]


def loss_trackers(model: keras.Model) -> list[keras.metrics.Mean]:
    """Returns the metric behind the logged loss, and one for each output if there are several."""
    outputs = model._compile_loss.metrics if model._compile_loss else []
    return [model._loss_tracker, *outputs]


# Models


def build_for(model: keras.Model, data: Data, with_optimizer: bool = False) -> None:
    """Builds the layers, losses and metrics from the shapes of a batch, as `fit` does."""
    optimizer = vars(model).get("optimizer")
    vars(model)["optimizer"] = optimizer if with_optimizer else None
    try:
        model._symbolic_build(data_batch=data)
    finally:
        vars(model)["optimizer"] = optimizer


def data_adapter(data: Data, batch_size: int | None) -> DataAdapter:
    """Returns what `fit` would read this `x` through, in order."""
    return get_data_adapter(x=data, batch_size=batch_size, shuffle=False)


def logs_as_list(model: keras.Model, logs: dict[str, object]) -> Logs:
    """Returns what `evaluate` does without `return_dict`."""
    return model._flatten_metrics_in_order(logs)


def was_restored(model: keras.Model) -> bool:
    """Whether `BackupAndRestore` has told `fit` where to start."""
    return model._initial_epoch is not None


def forget_traces(model: keras.Model) -> None:
    """Makes the next `fit`, `evaluate` and `predict` trace their steps anew."""
    model.train_function = model.test_function = model.predict_function = None


def copy_as(model: keras.Model, cls: type) -> keras.Model:
    """Returns an instance of `cls` that shares the model's layers, variables and compiled state."""
    twin = cls.__new__(cls)  # type: ignore[call-overload]
    bound_to_twin = {name: value for name, value in vars(twin).items() if callable(value)}
    checkpoint_edges = {
        name: copy.copy(value) for name, value in vars(model).items() if name.startswith("_self_")
    }
    own_methods = {
        name: types.MethodType(value.__func__, twin)
        for name, value in vars(model).items()
        if isinstance(value, types.MethodType) and value.__self__ is model
    }
    vars(twin).update({**vars(model), **checkpoint_edges, **own_methods, **bound_to_twin})
    forget_traces(twin)
    if not model.built and not is_default(model.build) and not isinstance(model, keras.Sequential):
        vars(twin)["build"] = _building_both(model, twin)
    return twin


def _building_both(model: keras.Model, twin: keras.Model) -> Hook:
    """Returns a `build` for the copy that builds the original, since they share their weights."""
    before = dict(vars(model))

    @functools.wraps(model.build)
    def build(*args: object, **kwargs: object) -> None:
        if not model.built:
            model.build(*args, **kwargs)
        for name, value in vars(model).items():
            is_new = name not in before or value is not before[name]
            if is_new and not name.startswith(("_self_", *_COMPILED)):
                # Past Keras's tracking, which is locked, but not past that of checkpoints.
                super(keras.Layer, twin).__setattr__(name, value)

    return build


def clone_in_the_making(model: keras.Model) -> keras.Model | None:
    """Returns the clone, if it is `clone_model` that asks the model for its compile config.

    Keras gives no other way to it: the clone has a plain class, and may not be built for a long
    time. If this ever finds none, Keras's `compile` refuses the config, so no clone trains wrongly.
    """
    frames = (frame for frame, _ in traceback.walk_stack(None))
    caller = next(
        frame
        for frame in frames
        if frame.f_locals.get("self") is not model and frame.f_globals is not globals()
    )
    if caller.f_globals is not inspect.unwrap(keras.models.clone_model).__globals__:
        return None
    models = (value for value in caller.f_locals.values() if isinstance(value, keras.Model))
    return next((each for each in models if not each.compiled), None)


def set_optimizer(model: keras.Model, optimizer: keras.Optimizer) -> None:
    """Changes a compiled model's optimizer, in what it saves too."""
    model.optimizer = optimizer
    model._compile_config = copy.copy(model._compile_config)
    model._compile_config.config = {**model._compile_config.config, "optimizer": optimizer}


# Callbacks


def number_checkpoints_onwards(callback: keras.callbacks.Callback) -> None:
    """Makes an `OrbaxCheckpoint` number its files from the last one that its folder has.

    It numbers them by batches, but resumes that count from the updates, of which there are fewer.
    """
    if hasattr(callback, "_total_batches_seen") and (latest := callback.checkpointer.latest):
        callback._total_batches_seen = max(callback._total_batches_seen, latest.step)
