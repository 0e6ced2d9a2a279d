"""Fine-tunes distilgpt2 with LoRA on lines of uneven length, with a mean loss over real tokens.

Then it trains on one row of 1,024 tokens, in less memory than that row would take. The text is
The Zen of Python, by Tim Peters, from the standard library.
"""

import subprocess
import sys

import keras
import keras_hub

import keras_accum

# keras-hub's default divides by all positions, padding included.
PER_TOKEN = keras.losses.SparseCategoricalCrossentropy(
    from_logits=True, reduction="mean_with_sample_weight"
)


def lines() -> list[str]:
    return subprocess.check_output([sys.executable, "-m", "this"], text=True).splitlines()[2:]


def pretrained() -> keras.Model:
    task = keras_hub.models.GPT2CausalLM.from_preset("hf://distilbert/distilgpt2")
    task.preprocessor.sequence_length = 20
    task.backbone.enable_lora(rank=4)
    return task


def on_short_lines(model: keras.Model) -> None:
    model.compile(keras.optimizers.Adam(0.01), PER_TOKEN, sampler="greedy")
    keras_accum.accumulate(model, accumulation_steps=4)
    print(keras_accum.verify(model, lines()[8:16]))
    print("Before:", model.generate("Explicit is", max_length=12))
    model.fit(lines(), batch_size=2, epochs=10, verbose=2)
    print("After:", model.generate("Explicit is", max_length=12))


def on_one_long_row(model: keras.Model) -> None:
    model.preprocessor.sequence_length = 1024
    text = ["\n".join(lines() * 6)]
    keras_accum.accumulate(model, memory_limit="900MB")
    print(str(keras_accum.explain(model, text)).splitlines()[-1])
    model.fit(text, epochs=2, verbose=2)


def main() -> None:
    model = pretrained()
    on_short_lines(model)
    on_one_long_row(model)


if __name__ == "__main__":
    main()
