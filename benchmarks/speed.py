"""`fit`'s throughput in windows of 8, as multiples of the first subject's, the built-in option."""

import argparse

import measure
import subjects
from workloads import WORKLOADS

# Many short rounds, so that a busy moment of the machine hits all subjects alike.
WINDOWS = {"small": 60, "wide": 3, "embedding": 4, "conv": 5, "transformer": 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--subjects", nargs="+", choices=subjects.names(), default=subjects.names())
    args = parser.parse_args()

    measure.heading("Speed", "workload", "subject", "throughput", "ms a window", "tracing s", "MB")
    for name in args.workloads:
        makers = {key: subjects.maker(key, WORKLOADS[name]) for key in args.subjects}
        group = {key: measure.Subject(make) for key, make in makers.items()}
        measure.interleave(group.values(), WINDOWS[name], args.rounds)
        for key, subject in group.items():
            throughput = measure.ratio(group[args.subjects[0]], subject)
            time = measure.milliseconds(subject, WINDOWS[name])
            costs = (f"{cost:.1f}" for cost in measure.costs(makers[key]))
            measure.row([name, key, throughput, time, *costs])


if __name__ == "__main__":
    main()
