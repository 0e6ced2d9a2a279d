"""Every private name of Keras and TensorFlow that the library needs.

`tests/test_internals.py` holds each to its contract.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.losses.loss import apply_mask
from keras.src.models.functional import Functional, unpack_singleton
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.trainers.data_adapters import get_data_adapter

from keras_accum import _distribute
from keras_accum._intercept import intercept

Hook = Callable[..., Any]
Context = contextlib.AbstractContextManager[Any]

get_mask = get_keras_mask
set_mask = set_keras_mask
unpickle_model = keras.Model._unpickle_model


# TensorFlow


def in_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def strategy_of_variable(variable: Any) -> _distribute.Strategy | None:
    """The strategy that a variable was made under, if any."""
    return getattr(tf_variable(variable), "_distribute_strategy", None)


def tf_variable(variable: Any) -> tf.Variable:
    """The TensorFlow variable behind a Keras one, whatever scope is open."""
    return variable._value if isinstance(variable, keras.Variable) else variable


# Optimizers


def strategy_of_optimizer(optimizer: keras.Optimizer) -> _distribute.Strategy:
    return optimizer._distribution_strategy


def variable_key(optimizer: keras.Optimizer, variable: Any) -> Any:
    """The same for a variable and for each replica's copy of it."""
    return optimizer._var_key(variable)


def optimized_variables(optimizer: keras.Optimizer) -> list[Any]:
    return list(optimizer._trainable_variables)


def drop_missing(optimizer: keras.Optimizer, gradients: Sequence, variables: Sequence) -> Any:
    """Leaves out `None` gradients, with Keras's own warning."""
    return optimizer._filter_empty_gradients(gradients, variables)


def averages(optimizer: keras.Optimizer) -> list[tuple[Any, Any]]:
    """Each variable with its EMA slot."""
    slots = getattr(optimizer, "_model_variables_moving_average", [])
    pairs = zip(optimizer._trainable_variables, slots, strict=False)
    return [(variable, slot) for variable, slot in pairs if slot is not None]


def averages_overwrite_locally(optimizer: keras.Optimizer) -> Context:
    """Keras 3.10 overwrites weights with their EMA in a way that no replica may use."""

    def overwrite(_: Any, variables: Any) -> None:
        for variable, slot in averages(optimizer):
            variable.assign(slot)

    return intercept(optimizer, "_overwrite_model_variables_with_average_value", overwrite)


def adam_slots(optimizer: keras.Optimizer, variable: Any) -> tuple[tf.Variable, tf.Variable]:
    index = optimizer._get_variable_index(variable)
    return tf_variable(optimizer._momentums[index]), tf_variable(optimizer._velocities[index])


class Saveable(KerasSaveable):
    """An attribute of this type gets its own group in a weights file."""

    def _obj_type(self) -> str:
        return "Loss"  # The kind that hides the fewest attributes.


# Layers


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer and all that it holds, each once."""
    return layer._flatten_layers()


def intercept_moments(layer: keras.layers.BatchNormalization, hook: Hook) -> Context:
    """`hook(original, inputs, mask)` gives the mean and variance that the layer normalises by."""
    return intercept(layer, "_moments", hook)


def normalized_axes(layer: keras.layers.Normalization) -> tuple[int, ...]:
    return layer._reduce_axis


def is_rematerialized(layer: keras.Layer) -> bool:
    return bool(getattr(layer, "_remat_mode", None))


def training_in_call(layer: keras.Layer) -> bool | None:
    """Inside `layer.call`, the `training` that Keras settled on."""
    return layer._get_call_context().get_value("training")


def seed_generators(layer: keras.Layer) -> list[keras.random.SeedGenerator]:
    """The layer's own, without those of the layers that it holds."""
    return layer._seed_generators


def seed_states(model: keras.Layer) -> list[keras.Variable]:
    return [seed.state for layer in all_layers(model) for seed in seed_generators(layer)]


def global_seeds() -> list[keras.Variable]:
    """The state behind `keras.random` calls without a seed, once there has been one."""
    generator = global_state.get_global_attribute("global_seed_generator")
    return [] if generator is None else [generator.state]


def own_losses(layer: keras.Layer) -> list[tf.Tensor]:
    """The layer's live list of what `add_loss` and its activity regulariser added."""
    return layer._losses


@functools.cache
def activity_losses_are_sums() -> bool:
    """Older Keras versions do not divide an activity regulariser by the batch size."""
    with tf.init_scope():
        layer = keras.layers.Identity(
            activity_regularizer=keras.regularizers.L1(1.0), dtype="float32", name="probe"
        )
        layer(tf.ones((2, 1)))
        return float(layer.losses[0]) == 2.0


# Losses


def compute_loss(
    model: keras.Model, x: Any, y: Any, y_pred: Any, weights: Any, training: bool
) -> Any:
    """`model.compute_loss`, with or without a `training` argument."""
    return model._compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=weights, training=training)


def call_model(model: keras.Model, x: Any, training: bool) -> Any:
    """Calls the model as Keras's own steps do."""
    return model(x, training=training) if model._call_has_training_arg else model(x)


def masked_weights(loss: keras.Loss, sample_weight: Any, mask: Any) -> tf.Tensor:
    """What `mean_with_sample_weight` sums for its divisor."""
    return apply_mask(sample_weight, mask, dtype=loss.dtype, reduction=loss.reduction)


def intercept_regularizers(model: keras.Model, hook: Hook) -> Context:
    """`hook(original)` gives the weight regularisers' losses."""
    return intercept(model, "_get_regularization_losses", hook)


@contextlib.contextmanager
def visiting_compiled_losses(model: keras.Model, visit: Callable[[Any], None]) -> Iterator[None]:
    """Calls `visit` on each compiled loss, as soon as Keras has made it."""
    compiled = model._compile_loss

    def visit_all() -> None:
        for entry in compiled._flat_losses:
            visit(entry.loss)

    def build(original: Hook, *args: Any) -> None:
        original(*args)
        visit_all()

    if compiled is None:
        yield
        return
    if compiled.built:
        visit_all()
    with intercept(compiled, "build", build):
        yield


def held_losses(model: keras.Model) -> list[keras.Loss]:
    """The losses among the model's attributes, without Keras's container of the compiled ones."""
    found: list[Any] = []
    for name, value in vars(model).items():
        if name != "_compile_loss" and not name.startswith("_self_"):
            items = list(value.values()) if isinstance(value, dict) else value
            found += items if isinstance(items, list | tuple) else [items]
    return [item for item in found if isinstance(item, keras.Loss)]


def loss_trackers(model: keras.Model) -> list[keras.metrics.Mean]:
    """The metric behind the logged loss, then one for each output if there are several."""
    outputs = model._compile_loss.metrics if model._compile_loss else []
    return [model._loss_tracker, *outputs]


# Models


class BuildsFromOneReplica:
    """Keras builds from the replicas' mean batch, which fails when their shapes differ."""

    def _maybe_symbolic_build(self: Any, iterator: Any = None, data_batch: Any = None) -> None:
        if self._distribute_strategy is None:
            return
        with _distribute.scope(self.distribute_strategy):
            for *_, batches in iterator or ():
                data_batch = _distribute.local(next(batches))[0]
                break
            self._symbolic_build(data_batch=data_batch)


def strategy_of_model(model: keras.Model) -> _distribute.Strategy | None:
    """The strategy that a model was made under, if any."""
    return model._distribute_strategy


def copy_as(model: keras.Model, cls: type) -> keras.Model:
    """An instance of `cls` that shares the model's layers, variables and compiled state."""
    twin = cls.__new__(cls)  # type: ignore[call-overload]
    bound_to_twin = {name: value for name, value in vars(twin).items() if callable(value)}
    checkpoint_edges = {
        name: copy.copy(value) for name, value in vars(model).items() if name.startswith("_self_")
    }
    vars(twin).update({**vars(model), **checkpoint_edges, **bound_to_twin})
    twin.train_function = twin.test_function = twin.predict_function = None
    return twin


def eager_copy(model: keras.Model, optimizer: keras.Optimizer) -> keras.Model:
    """A copy with the same losses and no compiled metrics, for one device."""
    twin, losses = copy_as(model, type(model)), model._compile_loss
    twin._distribute_strategy = twin._compile_metrics = None
    keras.Model.compile(
        twin,
        optimizer,
        loss=losses and losses._user_loss,
        loss_weights=losses and losses._user_loss_weights,
        run_eagerly=True,
        auto_scale_loss=False,
    )
    return twin


def set_optimizer(model: keras.Model, optimizer: keras.Optimizer) -> None:
    """Changes a compiled model's optimizer, in what it saves too."""
    model.optimizer = optimizer
    model._compile_config = copy.copy(model._compile_config)
    model._compile_config.config = {**model._compile_config.config, "optimizer": optimizer}


def as_dataset(data: Any, batch_size: int | None) -> tuple[tf.data.Dataset, int | None]:
    """Anything that `fit` takes as `x`, in order, and its number of batches if known."""
    adapter = get_data_adapter(x=data, batch_size=batch_size, shuffle=False)
    return adapter.get_tf_dataset(), adapter.num_batches


# Graphs of Functional and Sequential models


def graph_of(layer: Any) -> Any:
    """The Functional model that does all of `layer.call`, or None."""
    if type(layer).call is keras.Sequential.call:
        return layer._functional
    return layer if type(layer).call is Functional.call else None


def graph_nodes(graph: Functional) -> Iterator[tuple[Any, list[Any], list[Any], Hook]]:
    """Yields (operation, inputs, outputs, fill) in the order in which Keras runs them.

    `fill(values)` turns values for the inputs into the operation's `(args, kwargs)`.
    """

    def fill(node: Any, values: Sequence[Any]) -> Any:
        return node.arguments.fill_in(dict(zip(map(id, node.input_tensors), values, strict=True)))

    for depth in sorted(graph._nodes_by_depth, reverse=True):
        for node in graph._nodes_by_depth[depth]:
            if node.operation and not node.is_input:
                yield (
                    node.operation,
                    node.input_tensors,
                    node.outputs,
                    functools.partial(fill, node),
                )


def graph_inputs(graph: Functional, inputs: Any) -> list[Any]:
    """Values for `graph.inputs`, converted as a call would convert them."""
    return graph._standardize_inputs(inputs)


def graph_outputs(graph: Functional, values: Sequence[Any]) -> Any:
    """Values for `graph.outputs`, nested as a call would return them."""
    return unpack_singleton(keras.tree.pack_sequence_as(graph.output, values))
