"""Peak tensor memory of distilgpt2 with LoRA, against plain Keras on a single micro-batch."""

import functools
from typing import Any

import keras
import keras_hub
import measure
import numpy as np
import tensorflow as tf

import keras_accum

ROWS, MICRO_BATCH, TOKENS, RANK = 32, 2, 64, 4


def make(quantized: str | None, rows: int, options: dict[str, Any]) -> Any:
    model = keras_hub.models.GPT2CausalLM.from_preset(
        "hf://distilbert/distilgpt2", preprocessor=None
    )
    if quantized:
        model.quantize(quantized)
    model.backbone.enable_lora(RANK)
    model = keras_accum.with_accumulation(model) if options else model
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, weighted_metrics=[], **options)
    ids = np.random.default_rng(0).integers(50_000, size=(rows, TOKENS + 1), dtype="int32")
    x = {"token_ids": ids[:, :-1], "padding_mask": np.ones((rows, TOKENS), "int32")}
    return model, tf.data.Dataset.from_tensors((x, ids[:, 1:]))


def main() -> None:
    columns = f"plain Keras on {MICRO_BATCH} rows", f"split, {ROWS} rows", "ratio"
    measure.heading("distilgpt2 with LoRA, tensors in MB", "weights", *columns)
    for quantized in (None, "int8"):
        ways = (MICRO_BATCH, {}), (ROWS, {"micro_batch_size": MICRO_BATCH})
        plain, split = (measure.costs(functools.partial(make, quantized, *way))[1] for way in ways)
        measure.row(
            [quantized or "float32", f"{plain:.0f}", f"{split:.0f}", f"{split / plain:.2f}"]
        )


if __name__ == "__main__":
    main()
