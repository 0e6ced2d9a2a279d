"""The inputs of cases that are given as text, such as "ops.sum(x, 1)"."""

import numpy as np
from reference import rng


def usual(rows):
    random = rng(rows)

    def uniform(*shape):
        return random.uniform(0.1, 0.9, (rows, *shape)).astype("float32")

    def whole_numbers(stop, *shape):
        return random.integers(0, stop, (rows, *shape)).astype("int32")

    square, lengths = uniform(3, 3), whole_numbers(4) + 1
    corners = np.sort(uniform(5, 2, 2), axis=2).reshape(rows, 5, 4)
    return {
        "x": uniform(4),
        "y": uniform(4),
        "v": uniform(),
        "n": whole_numbers(4, 4),
        "k": whole_numbers(3, 4) + 1,
        "label": whole_numbers(4),
        "length": lengths,
        "b": uniform(4) > 0.5,
        "keep": (np.arange(rows) % 7 < 2) | (np.arange(rows) % 7 == 6),
        "c": (uniform(2, 2, 4) + 1j * uniform(2, 2, 4)).astype("complex64"),
        "seq": uniform(6, 4),
        "wave": uniform(32),
        "image": uniform(6, 6, 3),
        "volume": uniform(4, 4, 4, 2),
        "m": (square @ square.transpose(0, 2, 1) + np.diag([1, 2, 4])).astype("float32"),
        "boxes": corners,
        "shared": uniform(4)[:1],
        "signed": whole_numbers(4),
    }


def awkward(rows):
    """Ties, zeros, empty rows, a selection that is nearly empty, and negative or huge integers."""
    random, plain = rng(rows), usual(rows)
    lengths = random.integers(0, 3, rows).astype("int32") * (np.arange(rows) % 3 > 0)
    return plain | {
        "x": np.round(2 * plain["x"] - 0.5) / 2,
        "y": np.repeat(plain["y"][:1], rows, 0),
        "v": np.round(plain["v"]),
        "length": lengths.astype("int32"),
        "label": np.zeros(rows, "int32"),
        "b": plain["b"] & (lengths > 0)[:, None],
        "keep": np.arange(rows) == 5,
        "signed": random.choice([-2, -1, 0, 1, 2**31 - 1], rows).astype("int32"),
    }
