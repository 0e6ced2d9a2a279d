"""Where the time goes on the small workload: in the traced step, or around it in `fit`."""

import functools
import statistics
import timeit

import measure
import subjects
import tensorflow as tf
from workloads import WORKLOADS

WINDOWS, ROUNDS = 40, 25


def main() -> None:
    names = ("built-in", "wrapper", "mixin", "split", "floor")
    group = {name: measure.Subject(subjects.maker(name, WORKLOADS["small"])) for name in names}
    steps, in_step = {}, {name: [] for name in names}
    for _ in range(ROUNDS):
        for name, subject in group.items():
            batch = next(iter(subject.data))
            if name not in steps:
                steps[name] = tf.function(subject.model.train_step).get_concrete_function(batch)
            call = functools.partial(steps[name], batch)
            in_step[name].append(timeit.timeit(call, number=WINDOWS * len(subject.data)))
            subject.times.append(subject.fit(WINDOWS))

    measure.heading("A window of small", "subject", "ms in `fit`", "in the step", "variables")
    for name, subject in group.items():
        step = f"{1000 * statistics.median(in_step[name]) / WINDOWS:.1f}"
        variables = sum(value.dtype == tf.resource for value in steps[name].captured_inputs)
        measure.row([name, measure.milliseconds(subject, WINDOWS), step, variables])


if __name__ == "__main__":
    main()
