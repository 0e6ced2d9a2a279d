"""Peak memory and time of split mode on a residual net, against plain Keras on the large batch."""

import argparse
import functools
from typing import Any

import keras
import measure
from workloads import LOSS, Workload, residual

import keras_accum

PLAIN = "plain Keras"
EXACT = {"batch_norm": "exact"}
MODES = {
    "split": {},
    "split, whole_batch_loss": {"whole_batch_loss": True},
    "exact": EXACT,
    "exact, keep_every=1": {**EXACT, "keep_every": 1},
}


def make(workload: Workload, rows: int, mode: str) -> tuple[keras.Model, Any]:
    model = workload.make()
    if mode == PLAIN:
        model.compile("adam", LOSS)
    else:
        model = keras_accum.with_accumulation(model)
        model.compile("adam", LOSS, micro_batch_size=workload.micro_batch, **MODES[mode])
    return model, workload.dataset(model, rows, 1)


def compare(title: str, workload: Workload, rows: int, modes: list[str], rounds: int) -> None:
    makers = {mode: functools.partial(make, workload, rows, mode) for mode in (PLAIN, *modes)}
    costs = {mode: measure.costs(maker) for mode, maker in makers.items()}
    group = {mode: measure.Subject(maker) for mode, maker in makers.items()}
    measure.interleave(group.values(), 1, rounds)
    measure.heading(title, "mode", "MB", "of plain", "time, of plain", "tracing s")
    for mode, (tracing, megabytes) in costs.items():
        memory = f"{megabytes:.0f}", f"{megabytes / costs[PLAIN][1]:.3f}"
        measure.row([mode, *memory, measure.ratio(group[mode], group[PLAIN]), f"{tracing:.0f}"])


def resnet_50() -> keras.Model:
    arguments = {"input_shape": (64, 64, 3), "classes": 10, "classifier_activation": None}
    return keras.applications.ResNet50(weights=None, **arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--resnet-50", action="store_true", help="measure ResNet-50 instead")
    args = parser.parse_args()
    if args.resnet_50:
        compare("ResNet-50, batch 64", Workload(resnet_50, 8), 64, ["split", "exact"], args.rounds)
        return
    workload = Workload(residual, 16)
    compare("Memory, batch 512", workload, 512, list(MODES), args.rounds)
    measure.heading("Split at ten times the batch", "batch", "MB", "of which inputs")
    for rows in (512, 5120):
        _, megabytes = measure.costs(functools.partial(make, workload, rows, "split"))
        measure.row([rows, f"{megabytes:.0f}", f"{rows * 32 * 32 * 3 * 4 / 1e6:.0f}"])


if __name__ == "__main__":
    main()
