"""Does it matter? Fashion-MNIST at an effective batch of 64, in micro-batches of 2."""

import argparse
import collections
import pathlib
import sys
from collections.abc import Iterator

import keras
import matplotlib.pyplot as plt
import measure
import numpy as np
from keras import layers
from workloads import LOSS, convolve

import keras_accum

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import fashion_mnist

BATCH, MICRO_BATCH = 64, 2
STYLES = {
    "large batch": {"color": "black", "linewidth": 4, "alpha": 0.35},
    "built-in": {"color": "tab:red", "linewidth": 4, "alpha": 0.35},
    "pooled": {"color": "tab:orange"},
    "pooled, recalibrated": {"color": "tab:green", "linestyle": "--"},
    "exact": {"color": "tab:blue", "linestyle": "--"},
}
Data = tuple[np.ndarray, np.ndarray]


def network() -> keras.Model:
    x = inputs = keras.Input((28, 28, 1))
    for channels in (16, 32, 64):
        x = layers.ReLU()(convolve(x, channels, strides=2))
    return keras.Model(inputs, layers.Dense(10)(layers.Flatten()(x)))


def train(way: str, seed: int, data: Data, test: Data, epochs: int) -> Iterator[tuple[str, float]]:
    """Yields each epoch's test accuracy. All ways start alike and see the same rows in order."""
    keras.utils.set_random_seed(seed)
    model, judge, batch_size = network(), network(), BATCH
    if way == "large batch":
        model.compile("adam", LOSS)
    elif way == "built-in":
        steps, batch_size = BATCH // MICRO_BATCH, MICRO_BATCH
        optimizer = keras.optimizers.Adam(gradient_accumulation_steps=steps)
        model.compile(optimizer, LOSS, steps_per_execution=steps)
    else:
        model = keras_accum.with_accumulation(model)
        model.compile("adam", LOSS, micro_batch_size=MICRO_BATCH, batch_norm=way)

    def accuracy() -> float:
        return 100 * np.mean(judge.predict(test[0], 500, verbose=0).argmax(-1) == test[1])

    random = np.random.default_rng(seed)
    for _ in range(epochs):
        order = random.permutation(len(data[0]))
        model.fit(data[0][order], data[1][order], batch_size, shuffle=False, verbose=0)
        judge.set_weights(model.get_weights())
        yield way, accuracy()
        if way == "pooled":
            keras_accum.recalibrate_statistics(judge, data[0], batch_size=MICRO_BATCH, verbose=0)
            yield "pooled, recalibrated", accuracy()


def plot(results: dict[str, np.ndarray], path: str) -> None:
    figure, (curves, ends) = plt.subplots(
        1, 2, figsize=(8.5, 3.6), width_ratios=(3, 2), layout="constrained"
    )
    for name, runs in results.items():
        epochs = np.arange(1, runs.shape[1] + 1)
        curves.plot(epochs, runs.mean(0), label=name, **STYLES[name])
        ends.scatter(runs[:, -1], [name] * len(runs), color=STYLES[name]["color"], alpha=0.7)
    curves.set(title="Mean of the seeds", xlabel="epoch", ylabel="test accuracy, %", xticks=epochs)
    curves.legend(frameon=False)
    ends.set(title="Each seed, at the end", xlabel="test accuracy, %")
    ends.invert_yaxis()
    for axes in (curves, ends):
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Fashion-MNIST, a batch of 64 in micro-batches of 2")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_mnist.add_arguments(parser, rows=12_800, epochs=4)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", default="accuracy.png")
    args = parser.parse_args()
    data, test = fashion_mnist.arrays(args, "train"), fashion_mnist.arrays(args, "test")

    found = collections.defaultdict(list)
    for way in ("large batch", "built-in", "pooled", "exact"):
        for seed in range(args.seeds):
            for name, accuracy in train(way, seed, data, test, args.epochs):
                found[name].append(accuracy)
    results = {name: np.reshape(values, (args.seeds, -1)) for name, values in found.items()}
    measure.heading("Test accuracy", "way", "by epoch, mean", "last epoch, each seed")
    for name, runs in results.items():
        cells = (", ".join(f"{v:.1f}" for v in values) for values in (runs.mean(0), runs[:, -1]))
        measure.row([name, *cells])
    plot(results, args.plot)


if __name__ == "__main__":
    main()
