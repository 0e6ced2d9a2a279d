"""The ways of accumulating that the benchmarks compare. Each has its defaults, and Adam."""

import functools
import importlib.util
import warnings
from typing import Any

import keras
import tensorflow as tf
from measure import Make
from workloads import LOSS, Workload

import keras_accum


class Floor(keras.Model):
    """Forward and backward alone."""

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x, training=True))
        gradients = tape.gradient(loss, self.trainable_weights)
        # TensorFlow would prune a gradient that nothing reads.
        firsts = [tf.reshape(getattr(g, "values", g), [-1])[0] for g in gradients]
        return {"loss": loss + 0 * tf.add_n(firsts)}


def compiled(name: str, workload: Workload, steps: int) -> keras.Model:
    model, optimizer, options = workload.make(), keras.optimizers.Adam(), {}
    if name == "built-in":
        optimizer = keras.optimizers.Adam(gradient_accumulation_steps=steps)
    elif name == "wrapper":
        optimizer = keras_accum.AccumulatingOptimizer(optimizer, steps)
    elif name in ("mixin", "held"):
        model = keras_accum.with_accumulation(model)
        options = {"accumulation_steps": steps, "hold_batches": name == "held" or "auto"}
    elif name == "split":
        model = keras_accum.with_accumulation(model)
        options = {"micro_batch_size": workload.micro_batch}
    elif name == "every step":
        # Keras's own `train_step`. Without the mixin its `fit` fails on several workers.
        model = keras_accum.with_accumulation(model)
    elif name == "floor":
        model = Floor(model.inputs[0], model.outputs[0])
    elif name == "gradient-accumulator":
        from gradient_accumulator import GradientAccumulateModel

        warnings.filterwarnings("ignore", "`model.compiled_")  # It uses what Keras 3 deprecates.
        model = GradientAccumulateModel(steps, inputs=model.inputs[0], outputs=model.outputs[0])
    model.compile(optimizer, LOSS, **options)
    return model


def dataset(workload: Workload, model: keras.Model, rows: int, batches: int) -> tf.data.Dataset:
    options = tf.data.Options()
    options.autotune.enabled = False  # It makes short epochs end in coarse steps of time.
    batch = workload.batch(model, rows)
    return tf.data.Dataset.from_tensors(batch).repeat(batches).with_options(options)


def maker(name: str, workload: Workload, steps: int = 8) -> Make:
    return functools.partial(_make, name, workload, steps)


def _make(name: str, workload: Workload, steps: int) -> tuple[keras.Model, tf.data.Dataset]:
    model, batches = compiled(name, workload, steps), 1 if name == "split" else steps
    rows = workload.micro_batch * model.distribute_strategy.num_replicas_in_sync * steps // batches
    return model, dataset(workload, model, rows, batches)


def large_batch(
    workload: Workload, rows: int, options: dict[str, Any] | None, optimizer: str = "adam"
) -> Make:
    """One batch of `rows`, split with these further options, or for None in plain Keras."""
    return functools.partial(_large_batch, workload, rows, options, optimizer)


def _large_batch(workload: Workload, rows: int, options: Any, optimizer: str) -> Any:
    model = workload.make()
    model.compile(optimizer, LOSS)
    if options is not None:
        keras_accum.accumulate(model, **{"micro_batch_size": workload.micro_batch} | options)
    return model, dataset(workload, model, rows, 1)


def names() -> list[str]:
    rivals = ["gradient-accumulator"] if importlib.util.find_spec("gradient_accumulator") else []
    return ["built-in", "wrapper", "mixin", "held", "split", "floor", *rivals]
