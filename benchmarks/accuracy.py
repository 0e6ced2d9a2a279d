"""Does exactness matter? Test accuracy after the large batch, the built-in option and ours."""

import argparse
import collections
from collections.abc import Iterator

import keras
import matplotlib.pyplot as plt
import measure
import numpy as np
from tasks import TASKS, Data, Task, fashion_mnist

import keras_accum

RECALIBRATED = "pooled, recalibrated"
COLOURS = {"large batch": "black", "built-in": "tab:red", "keras_accum": "tab:blue"}
OPTIONS = {"pooled": {"batch_norm": "pooled"}, "summed": {"embedding_gradient": "summed"}}


def train(
    task: Task, way: str, seed: int, data: Data, test: Data, epochs: int
) -> Iterator[tuple[str, float]]:
    """Yields the score at the end. All ways start alike and see the same rows in order."""
    keras.utils.set_random_seed(seed)
    model, batch_size = task.network(), task.batch
    if way == "large batch":
        model.compile("adam", task.loss)
    elif way == "built-in":
        steps, batch_size = task.batch // task.micro_batch, task.micro_batch
        optimizer = keras.optimizers.Adam(gradient_accumulation_steps=steps)
        model.compile(optimizer, task.loss, steps_per_execution=steps)
    else:
        model.compile("adam", task.loss)
        keras_accum.accumulate(model, micro_batch_size=task.micro_batch, **OPTIONS.get(way, {}))

    random = np.random.default_rng(seed)
    for _ in range(epochs):
        order = random.permutation(len(data[0]))
        x = task.augment(data[0][order], random)
        model.fit(x, data[1][order], batch_size, shuffle=False, verbose=0)
    judge = task.network()
    judge.set_weights(model.get_weights())
    yield way, 100 * task.score(judge, data, test)
    if way == "pooled":
        keras_accum.recalibrate_statistics(judge, data[0], batch_size=task.micro_batch, verbose=0)
        yield RECALIBRATED, 100 * task.score(judge, data, test)


def plot(results: dict[str, dict[str, list[float]]], path: str) -> None:
    figure, panels = plt.subplots(2, 2, figsize=(9, 4.6), layout="constrained")
    for axes, (name, scores) in zip(panels.flat, results.items(), strict=False):
        task = TASKS[name]
        for way, own in scores.items():
            axes.scatter(own, [way] * len(own), color=COLOURS.get(way, "tab:orange"), alpha=0.6)
        sizes = f"a batch of {task.batch} in micro-batches of {task.micro_batch}"
        axes.set_title(f"{task.title}\n{sizes}", fontsize=10)
        # At least five points wide, so that noise does not look like an effect.
        low, high = axes.get_xlim()
        margin = max(5 - (high - low), 0) / 2
        axes.set(xlim=(low - margin, high + margin), ylim=(len(scores) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("test accuracy in %, one dot for each seed", fontsize=10)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_mnist.add_arguments(parser, rows=12_800, epochs=4)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", default="accuracy.png")
    args = parser.parse_args()

    results = {}
    measure.heading("Test accuracy", "task", "way", "mean", "each seed")
    for name in args.tasks:
        task, scores = TASKS[name], collections.defaultdict(list)
        data, test = task.load(args)
        for way in (way for way in task.ways if way != RECALIBRATED):
            for seed in range(args.seeds):
                for label, score in train(task, way, seed, data, test, args.epochs):
                    scores[label].append(score)
        for way, own in scores.items():
            measure.row([name, way, f"{np.mean(own):.1f}", ", ".join(f"{s:.1f}" for s in own)])
        results[name] = scores
    plot(results, args.plot)


if __name__ == "__main__":
    main()
