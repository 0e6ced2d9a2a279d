"""On JAX: the time of a window, the compiler's account of memory, and the first step."""

import argparse
import os
import time
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np
from workloads import LOSS, WORKLOADS, Workload, resnet_50

import keras_accum

STEPS = 8
SUBJECTS = "built-in", "large batch", "wrapper", "split", "across steps"


class Subject:
    """A compiled model, and the data of a few windows."""

    def __init__(self, name: str, workload: Workload, windows: int) -> None:
        keras.utils.set_random_seed(0)
        self.model, optimizer = workload.make(), keras.optimizers.Adam()
        if name == "built-in":
            optimizer = keras.optimizers.Adam(gradient_accumulation_steps=STEPS)
        elif name == "wrapper":
            optimizer = keras_accum.AccumulatingOptimizer(optimizer, STEPS)
        self.model.compile(optimizer, LOSS)
        if name == "split":
            keras_accum.accumulate(self.model, micro_batch_size=workload.micro_batch)
        elif name == "across steps":
            keras_accum.accumulate(self.model, accumulation_steps=STEPS)
        self.rows = workload.micro_batch * (STEPS if name in ("large batch", "split") else 1)
        self.data = workload.batch(self.model, workload.micro_batch * STEPS * windows)
        self.window = [array[: workload.micro_batch * STEPS] for array in self.data]
        self.times: list[float] = []

    def fit(self, data: Any) -> float:
        start = time.perf_counter()
        self.model.fit(*data, batch_size=self.rows, shuffle=False, verbose=0)
        return time.perf_counter() - start

    def megabytes(self) -> float:
        """The compiler's account of a step, with its state and its batch."""
        model, batch = self.model, tuple(array[: self.rows] for array in self.data)
        if isinstance(model, keras_accum.AccumulationMixin):
            return keras_accum.explain(model, *batch).peak / 1e6
        groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
        state = tuple([v.value for v in group] for group in (*groups, model.metrics_variables))
        compiled = jax.jit(model.train_step, donate_argnums=0).lower(state, batch).compile()
        use = compiled.memory_analysis()
        return (use.argument_size_in_bytes + use.temp_size_in_bytes) / 1e6


def first_steps() -> None:
    print("\n| ResNet-50's first step, CPU s | plain Keras | split |\n| --- | --- | --- |")
    workload = Workload(resnet_50, 8)
    for optimizer in ("adam", "sgd"):
        seconds = []
        for options in ({}, {"micro_batch_size": workload.micro_batch}):
            model = workload.make()
            model.compile(optimizer, LOSS)
            model.optimizer.build(model.trainable_variables)
            model = keras_accum.accumulate(model, **options) if options else model
            batch, start = workload.batch(model, 32), time.process_time()
            model.train_on_batch(*batch)
            seconds.append(f"{time.process_time() - start:.1f}")
        print(f"| {optimizer} |", " | ".join(seconds), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--windows", type=int, default=8)
    args = parser.parse_args()
    print(f"JAX {jax.__version__}, Keras {keras.__version__}, {jax.devices()[0].device_kind}\n")
    print("| workload | subject | time, of built-in | ms a window | MB | first step, s |")
    print("|" + " --- |" * 6)
    for name in args.workloads:
        # So that no subject pays for the small kernels that all of them share.
        warm = Subject("wrapper", WORKLOADS[name], 1)
        warm.fit(warm.window)
        group = {key: Subject(key, WORKLOADS[name], args.windows) for key in SUBJECTS}
        first = {key: subject.fit(subject.window) for key, subject in group.items()}
        for _ in range(args.rounds):
            for subject in group.values():
                subject.times.append(subject.fit(subject.data))
        for key, subject in group.items():
            ratio = np.median(np.divide(subject.times, group["built-in"].times))
            each = 1000 * np.median(subject.times) / args.windows
            memory = subject.megabytes()
            cells = name, key, f"{ratio:.2f}", *(f"{n:.1f}" for n in (each, memory, first[key]))
            print("|", " | ".join(cells), "|", flush=True)
    first_steps()


if __name__ == "__main__":
    main()
