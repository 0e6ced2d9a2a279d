"""Small batches that leave the device idle: what `steps_per_execution` and a larger batch give."""

import argparse
import functools
from typing import Any

import measure
import subjects
from workloads import LOSS, WORKLOADS

ROWS = 256
CASES = {
    "batches of 8": (8, 1),
    "batches of 8, `steps_per_execution=32`": (8, 32),
    "one batch of 256": (256, 1),
}


def make(batch_size: int, steps_per_execution: int) -> Any:
    model = WORKLOADS["small"].make()
    model.compile("adam", LOSS, steps_per_execution=steps_per_execution)
    return model, subjects.dataset(WORKLOADS["small"], model, batch_size, ROWS // batch_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    group = {name: measure.Subject(functools.partial(make, *case)) for name, case in CASES.items()}
    measure.interleave(group.values(), 20, args.rounds)
    measure.heading("256 rows in plain Keras", "way", "updates", "throughput")
    for name, subject in group.items():
        measure.row([name, ROWS // CASES[name][0], measure.ratio(group["batches of 8"], subject)])


if __name__ == "__main__":
    main()
