"""Times `fit` and reads the peak memory of tensors and of the process."""

import concurrent.futures
import gc
import multiprocessing
import os
import pathlib
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import keras
import numpy as np
import tensorflow as tf

Make = Callable[[], tuple[keras.Model, tf.data.Dataset]]
T = TypeVar("T")


def device() -> str:
    return "GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"


class _Clock(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self.start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self.seconds = time.perf_counter() - self.start


class Subject:
    """A compiled model and one window of its data, warmed up."""

    def __init__(self, make: Make) -> None:
        keras.utils.set_random_seed(0)
        self.model, self.data = make()
        self.first_fit = self.fit(1)
        self.times: list[float] = []

    def fit(self, windows: int) -> float:
        """The seconds of one epoch."""
        clock = _Clock()
        self.model.fit(self.data.repeat(windows), shuffle=False, verbose=0, callbacks=[clock])
        return clock.seconds


def afresh(function: Callable[..., T], *arguments: object) -> T:
    """Calls it in a new process, where no other subject has left tensors or caches."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def costs(make: Make) -> tuple[float, float]:
    """Seconds of tracing, and megabytes of tensors at the peak, weights and slots included."""
    return afresh(_costs, make)


def _costs(make: Make) -> tuple[float, float]:
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # The default one counts large tensors only.
    subject = Subject(make)
    tf.config.experimental.reset_memory_stats(device())
    tracing = subject.first_fit - subject.fit(1)
    return tracing, tf.config.experimental.get_memory_info(device())["peak"] / 1e6


class Profile(NamedTuple):
    """A step's bytes of tensors at the peak and at rest, its median time, and the first one's."""

    peak: int
    resident: int
    seconds: float
    first_seconds: float


def profile(make: Make, rounds: int) -> Profile:
    return afresh(_profile, make, rounds)


def _profile(make: Make, rounds: int) -> Profile:
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
    subject = Subject(make)
    gc.collect()
    tf.config.experimental.reset_memory_stats(device())
    seconds = statistics.median(subject.fit(1) for _ in range(rounds))
    use = tf.config.experimental.get_memory_info(device())
    return Profile(use["peak"], use["current"], seconds, subject.first_fit)


def first_step(make: Make) -> float:
    return afresh(_first_step, make)


def _first_step(make: Make) -> float:
    model, data = make()
    start = time.process_time()
    model.fit(data, shuffle=False, verbose=0)
    return time.process_time() - start


def process_megabytes(make: Make) -> float:
    """How far the resident memory rises above that after the imports. Linux only."""
    return afresh(_process_megabytes, make)


def _process_megabytes(make: Make) -> float:
    def status(field: str) -> float:
        text = pathlib.Path("/proc/self/status").read_text()
        return int(text.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6

    before = status("VmRSS")
    Subject(make).fit(2)
    return status("VmHWM") - before


def interleave(subjects: Iterable[Subject], windows: int, rounds: int) -> None:
    """Each round times every subject once, and starts with another one."""
    order = list(subjects)
    for i in range(rounds):
        for subject in order[i % len(order) :] + order[: i % len(order)]:
            subject.times.append(subject.fit(windows))


def ratio(numerator: Subject, denominator: Subject) -> str:
    """The median of the rounds' ratios of time, and their quartiles."""
    ratios = [a / b for a, b in zip(numerator.times, denominator.times, strict=True)]
    low, median, high = np.percentile(ratios, [25, 50, 75])
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def milliseconds(subject: Subject, windows: int) -> str:
    return f"{1000 * statistics.median(subject.times) / windows:.1f}"


def heading(title: str, *columns: str) -> None:
    versions = f"TensorFlow {tf.__version__}, Keras {keras.__version__}"
    print(f"\n{title} ({versions}, {device()}, {os.cpu_count()} cores)\n")
    row(columns)
    row(["---"] * len(columns))


def row(cells: Sequence[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
