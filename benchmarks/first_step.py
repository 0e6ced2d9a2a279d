"""The CPU time of the first step, which traces and plans. Each is timed in a fresh process."""

import functools

import measure
import subjects
from workloads import Workload, centered, residual, resnet_50

MODELS = {
    "ResNet-50": resnet_50,
    "residual net, 25 BatchNormalization layers": functools.partial(residual, 12),
    "the same, 101 layers": functools.partial(residual, 50),
    "20 layers that each subtract the batch's mean": functools.partial(centered, 20),
    "the same, 40 layers": functools.partial(centered, 40),
}


def main() -> None:
    measure.heading("First step", "model", "plain Keras", "across steps", "split", "exact")
    for name, make in MODELS.items():
        workload = Workload(make, 8)
        makers = [
            subjects.large_batch(workload, 32, None),
            subjects.maker("mixin", workload, 4),
            *(subjects.large_batch(workload, 32, {"batch_norm": n}) for n in ("pooled", "exact")),
        ]
        plain, *others = map(measure.first_step, makers)
        measure.row([name, f"{plain:.1f} s", *(f"{s:.1f} s, {s / plain:.1f}x" for s in others)])


if __name__ == "__main__":
    main()
