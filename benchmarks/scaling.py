"""How time and memory grow at ten times the window, and at ten times the variables."""

import argparse
import functools

import measure
import subjects
from workloads import Workload, dense

# The hidden layers, and the micro-batches in a window. Each layer has two variables.
CASES = {"8 variables, window 8": (3, 8), "window 80": (3, 80), "80 variables": (39, 8)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    makers = {
        (case, name): subjects.maker(name, Workload(functools.partial(dense, depth, 256), 8), steps)
        for case, (depth, steps) in CASES.items()
        for name in ("built-in", "mixin", "split")
    }
    group = {key: measure.Subject(make) for key, make in makers.items()}
    measure.interleave(group.values(), 5, args.rounds)
    measure.heading("Scaling", "case", "subject", "ms a window", "tracing s", "MB")
    for key, subject in group.items():
        costs = (f"{cost:.1f}" for cost in measure.costs(makers[key]))
        measure.row([*key, measure.milliseconds(subject, 5), *costs])


if __name__ == "__main__":
    main()
