"""Two replicas and two workers, against Keras's step, which exchanges on every micro-batch."""

import argparse
import os
import pathlib
import sys

import measure
import subjects
import tensorflow as tf
from workloads import WORKLOADS

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
from multi_worker import start_two_workers

WINDOWS = 2


def loopback_bytes() -> int:
    """Linux only."""
    return int(pathlib.Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def compare(strategy: tf.distribute.Strategy, rounds: int, workers: bool) -> None:
    with strategy.scope():
        names = ("every step", "mixin", "split")
        group = {n: measure.Subject(subjects.maker(n, WORKLOADS["transformer"])) for n in names}
    measure.interleave(group.values(), WINDOWS, rounds)
    title = "Two workers" if workers else "Two replicas"
    measure.heading(title, "subject", "throughput", "ms a window", "MB sent a window")
    for name, subject in group.items():
        before = loopback_bytes()
        subject.fit(WINDOWS)
        sent = f"{(loopback_bytes() - before) / WINDOWS / 1e6:.1f}" if workers else "in memory"
        times = measure.ratio(group["every step"], subject), measure.milliseconds(subject, WINDOWS)
        measure.row([name, *times, sent])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if "TF_CONFIG" in os.environ:
        compare(tf.distribute.MultiWorkerMirroredStrategy(), args.rounds, workers=True)
        return
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    compare(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), args.rounds, workers=False)
    start_two_workers()


if __name__ == "__main__":
    main()
