"""distilgpt2 with LoRA on one row of 1,024 tokens: `memory_limit` beside two changes by hand."""

import argparse
import functools
from typing import Any

import keras
import keras_hub
import measure
import numpy as np
import tensorflow as tf
from keras import ops
from workloads import LOSS

import keras_accum

TOKENS, CHUNK, RANK, LIMIT = 1024, 128, 4, "900MB"
WAYS = "plain Keras", "chunked cross-entropy", "keras.remat", "memory_limit"


class Chunked(keras.Model):
    """Makes the logits of one chunk of tokens at a time, and makes them again for the gradient."""

    def __init__(self, backbone: keras.Model) -> None:
        super().__init__()
        self.backbone, self.built = backbone, True

    def call(self, x: Any) -> tf.Tensor:
        return self.backbone(x)

    def compute_loss(self, x: Any, y: Any, y_pred: Any, *_: Any, **__: Any) -> tf.Tensor:
        def with_gradient(chunk: Any) -> tuple[tf.Tensor, tf.Tensor]:
            labels, hidden = chunk
            with tf.GradientTape() as tape:
                tape.watch(hidden)
                loss = LOSS(labels, self.backbone.token_embedding(hidden, reverse=True))
            return loss, tape.gradient(loss, hidden)

        hidden = ops.reshape(y_pred, (-1, CHUNK, y_pred.shape[-1]))
        chunks, types = (ops.reshape(y, (-1, CHUNK)), tf.stop_gradient(hidden)), (tf.float32,) * 2
        found = tf.map_fn(with_gradient, chunks, fn_output_signature=types, parallel_iterations=1)
        losses, gradients = map(tf.stop_gradient, found)
        return ops.mean(losses + ops.sum(gradients * (hidden - chunks[1]), (1, 2)))


def make(way: str) -> Any:
    model = keras_hub.models.GPT2CausalLM.from_preset(
        "hf://distilbert/distilgpt2", preprocessor=None
    )
    model.backbone.enable_lora(RANK)
    if way == "keras.remat":
        for block in model.backbone.transformer_layers:
            block.call = functools.partial(rematerialized, block.call)
    if way == "chunked cross-entropy":
        model = Chunked(model.backbone)
    model.compile("adam", LOSS, weighted_metrics=[], jit_compile=False)
    if way == "memory_limit":
        keras_accum.accumulate(model, memory_limit=LIMIT)
    ids = np.random.default_rng(0).integers(50_000, size=(1, TOKENS + 1), dtype="int32")
    x = {"token_ids": ids[:, :-1], "padding_mask": np.ones((1, TOKENS), "int32")}
    return model, tf.data.Dataset.from_tensors((x, ids[:, 1:]))


def rematerialized(call: Any, hidden: tf.Tensor, **options: Any) -> tf.Tensor:
    return keras.remat(lambda given: call(given, **options))(hidden)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    columns = "tensors, MB", "of which activations", "s a step", "first step, s"
    measure.heading(f"distilgpt2, one row of {TOKENS} tokens", "way", *columns)
    for way in args.ways:
        run = measure.profile(functools.partial(make, way), args.rounds)
        cells = run.peak / 1e6, (run.peak - run.resident) / 1e6, run.seconds, run.first_seconds
        measure.row([way, *(f"{cell:.1f}" for cell in cells)])


if __name__ == "__main__":
    main()
