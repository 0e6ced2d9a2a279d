"""Five limits for each model: the measured peak, and the time beside the best size by hand."""

import argparse
import gc
import os
import statistics
from typing import Any

os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # The default one counts large tensors only.

import keras
import matplotlib.pyplot as plt
import measure
import subjects
import tensorflow as tf
from workloads import WORKLOADS

# The rows of each model's batch, at which its activations outweigh its weights.
ROWS = {"wide": 4096, "conv": 512, "transformer": 256}
# Each limit lies so far on the way from the least memory that a size by hand takes to the most.
SHARES = 0.2, 0.3, 0.5, 0.8, 2.0


def run(name: str, options: dict[str, Any] | None, rounds: int) -> tuple[float, float, Any]:
    """Returns the megabytes at the peak, the seconds of a step, and the size of micro-batch."""
    keras.backend.clear_session()
    gc.collect()
    before = tf.config.experimental.get_memory_info(measure.device())["current"]
    subject = measure.Subject(subjects.large_batch(WORKLOADS[name], ROWS[name], options))
    tf.config.experimental.reset_memory_stats(measure.device())
    seconds = statistics.median(subject.fit(1) for _ in range(rounds))
    peak = tf.config.experimental.get_memory_info(measure.device())["peak"] - before
    return peak / 1e6, seconds, getattr(subject.model, "micro_batch_size", ROWS[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", default="limits.png")
    args = parser.parse_args()
    figure, panels = plt.subplots(1, len(ROWS), figsize=(9, 3), layout="constrained")
    columns = "limit, MB", "peak, MB", "size", "time, of the best by hand"
    measure.heading("Limits", "workload", *columns)
    for axes, name in zip(panels, args.workloads, strict=False):
        plain = run(name, None, args.rounds)
        sizes = [ROWS[name] // parts for parts in (2, 4, 8, 16, 64)]
        by_hand = [run(name, {"micro_batch_size": size}, args.rounds) for size in sizes]
        least, ours = min(by_hand)[0], []
        for limit in (least + share * (plain[0] - least) for share in SHARES):
            options = {"micro_batch_size": "auto", "memory_limit": 1e6 * limit}
            ours.append(found := run(name, options, args.rounds))
            best = min(seconds for peak, seconds, _ in (plain, *by_hand) if peak <= limit)
            cells = f"{limit:.0f}", f"{found[0]:.0f}", found[2], f"{found[1] / best:.2f}"
            measure.row([name, *cells])
        ways = {"plain Keras": [plain], "sizes by hand": by_hand, "memory_limit": ours}
        for (label, runs), colour in zip(ways.items(), ("black", "grey", "tab:blue"), strict=True):
            axes.scatter(*list(zip(*runs, strict=True))[:2], label=label, color=colour, alpha=0.7)
        axes.set(title=f"{name}, {ROWS[name]} rows", xlabel="tensors at the peak, MB")
        axes.set(xlim=(0, None), ylim=(0, 1.15 * axes.get_ylim()[1]))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("seconds for a step")
    panels[0].legend(loc="lower right")
    figure.savefig(args.plot, dpi=120)


if __name__ == "__main__":
    main()
