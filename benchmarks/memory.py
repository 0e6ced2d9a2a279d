"""Peak memory, of tensors and of the whole process, against plain Keras on the large batch."""

import argparse
import functools

import measure
import subjects
from workloads import Workload, embedding, residual

PLAIN = "plain Keras"
MODES = {
    PLAIN: None,
    "split": {},
    "split, keep_every=1": {"keep_every": 1},
    "pooled": {"batch_norm": "pooled"},
}
RESIDUAL = Workload(residual, 16)
IDS, TABLE_MEGABYTES = 1_000_000, 256


def of_residual_net(rounds: int) -> None:
    makers = {mode: subjects.large_batch(RESIDUAL, 512, options) for mode, options in MODES.items()}
    peaks = {m: (measure.costs(f)[1], measure.process_megabytes(f)) for m, f in makers.items()}
    group = {mode: measure.Subject(maker) for mode, maker in makers.items()}
    measure.interleave(group.values(), 1, rounds)
    columns = "tensors, MB", "of plain", "process, MB", "of plain", "time, of plain"
    measure.heading("Memory, batch 512", "mode", *columns)
    for mode, own in peaks.items():
        pairs = zip(own, peaks[PLAIN], strict=True)
        cells = [cell for ours, plain in pairs for cell in (f"{ours:.0f}", f"{ours / plain:.3f}")]
        measure.row([mode, *cells, measure.ratio(group[mode], group[PLAIN])])

    measure.heading("Pooled at ten times the batch", "batch", "tensors, MB", "of which inputs")
    _, megabytes = measure.costs(subjects.large_batch(RESIDUAL, 5120, MODES["pooled"]))
    measure.row([5120, f"{megabytes:.0f}", f"{5120 * 32 * 32 * 3 * 4 / 1e6:.0f}"])


def of_embedding() -> None:
    workload = Workload(functools.partial(embedding, IDS), 16, IDS)
    measure.heading(f"Adam on a table of {TABLE_MEGABYTES} MB", "subject", "process, in tables")
    for name in ("built-in", "wrapper", "mixin", "split"):
        megabytes = measure.process_megabytes(subjects.maker(name, workload))
        measure.row([name, f"{megabytes / TABLE_MEGABYTES:.1f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    of_residual_net(parser.parse_args().rounds)
    of_embedding()


if __name__ == "__main__":
    main()
