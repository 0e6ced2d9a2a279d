"""The CPU time of the first step, which traces and plans. Each is timed in a fresh process."""

import measure
import subjects
from workloads import Workload, resnet_50


def main() -> None:
    measure.heading("First step of ResNet-50", "optimizer", "plain Keras", "split", "pooled")
    workload = Workload(resnet_50, 8)
    for optimizer in ("adam", "sgd"):
        ways = None, {}, {"batch_norm": "pooled"}
        makers = [subjects.large_batch(workload, 32, options, optimizer) for options in ways]
        plain, *others = map(measure.first_step, makers)
        cells = (f"{seconds:.1f} s, {seconds / plain:.1f}x" for seconds in others)
        measure.row([optimizer, f"{plain:.1f} s", *cells])


if __name__ == "__main__":
    main()
