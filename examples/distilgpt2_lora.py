"""Fine-tunes distilgpt2 with LoRA on lines of uneven length, with a mean loss over real tokens.

The text is The Zen of Python, by Tim Peters, from the standard library.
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


def main() -> None:
    model = keras_accum.with_accumulation(pretrained())
    model.compile(keras.optimizers.Adam(0.01), PER_TOKEN, sampler="greedy", accumulation_steps=4)
    print(keras_accum.verify(model, lines()[8:16]))
    print("Before:", model.generate("Explicit is", max_length=12))
    model.fit(lines(), batch_size=2, epochs=10)
    print("After:", model.generate("Explicit is", max_length=12))


if __name__ == "__main__":
    main()
