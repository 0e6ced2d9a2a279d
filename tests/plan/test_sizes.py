"""What holds of sizes as polynomials must hold of the numbers that they stand for."""

import functools
import math
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_accum.plan import sizes
from keras_accum.plan.sizes import RowGroup, Segment, Size, Symbol

pytestmark = pytest.mark.each_value

BATCH = RowGroup(None, grows=True, least=1, count=None, offset=None)
SELECTION = RowGroup(None, grows=True, count=None, offset=None)
WIDTH, NUMBER = Symbol(None), Symbol(None, is_size=False)
rows, selected, width, number = map(Size.of, (BATCH, SELECTION, WIDTH, NUMBER))

seeded = functools.partial(settings, derandomize=True, deadline=None, database=None)
ways = st.sampled_from([operator.add, operator.sub, operator.mul])
dims = st.recursive(
    st.sampled_from([rows, selected, width, number, -1, 0, 1, 2, 3]),
    lambda inner: st.builds(lambda way, a, b: way(a, b), ways, inner, inner),
    max_leaves=5,
)
batches = st.fixed_dictionaries(
    {
        BATCH: st.integers(1, 5),
        SELECTION: st.integers(0, 5),
        WIDTH: st.integers(0, 5),
        NUMBER: st.integers(-5, 5),
    }
)


def value(dim, batch):
    return sum(k * math.prod(map(batch.get, m)) for m, k in sizes.terms_of(dim).items())


@seeded(max_examples=200)
@given(dims, dims, ways, batches)
def test_arithmetic_bounds_and_layouts(first, second, way, batch):
    result = way(first, second)
    assert value(result, batch) == way(value(first, batch), value(second, batch))
    assert not sizes.is_at_least(result, value(result, batch) + 1)
    if parts := sizes.segments_of(result):
        assert sum(value(part.size(), batch) for part in parts) == value(result, batch)


@seeded(max_examples=200)
@given(dims, dims, st.booleans(), batches)
def test_a_quotient_leaves_nothing_over(first, second, is_multiple, batch):
    dividend = first * second if is_multiple else first
    if (found := sizes.quotient(dividend, second)) is not None:
        assert value(found, batch) * value(second, batch) == value(dividend, batch)


def test_quotients_that_rules_need():
    assert sizes.quotient(rows * width * 6, width * 2) == rows * 3
    assert sizes.quotient(rows * 3, 2) is None and sizes.quotient(rows, 0) is None


def test_only_the_batch_is_known_to_have_a_row():
    assert sizes.is_at_least(2 * rows + selected, 2) and not sizes.is_at_least(selected, 1)
    assert not sizes.is_at_least(number, -9) and not sizes.is_at_least(rows - width, 0)


def test_equal_lengths_may_be_laid_out_differently():
    stacked, repeated = rows + rows, rows * 2
    assert stacked == repeated and not sizes.same_layout(stacked, repeated)
    assert (stacked.segments, repeated.segments) == (
        (Segment(2, BATCH, 1),),
        (Segment(1, BATCH, 2),),
    )
    assert sizes.between(stacked, rows, 2 * rows) == rows
    assert sizes.between(repeated, 0, rows) is None and sizes.between(stacked, 1, rows) is None


def test_a_block_sees_sizes_that_do_not_grow():
    assert sizes.localized(rows * width + 1) == Size.of(BATCH.local) * width + 1
    assert sizes.grows(rows * width) and not sizes.grows(sizes.localized(rows * width))
