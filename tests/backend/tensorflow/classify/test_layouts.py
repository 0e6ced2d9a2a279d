"""The arithmetic of reshapes, against NumPy on the numbers of the rows."""

import numpy as np
import pytest

from keras_accum.backend.tensorflow.classify.rules.reshapes import layout_after
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven
from keras_accum.plan.sizes import RowGroup, Size

ROWS, COUNT = Size.of(RowGroup(None, grows=True, count=None, offset=None)), 5


def exactly(elements, width):
    if (quotient := sizes.quotient(elements, width)) is None:
        raise Unproven
    return quotient


def after_reshape(old, new):
    return layout_after(old, old.index(ROWS), new, new.index(-1), exactly)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((2, ROWS, 6), (-1, 3)),
        ((ROWS, 4, 3), (-1, 3)),
        ((6, ROWS, 2), (2, -1)),
        ((2, 3, ROWS), (6, -1, 1)),
    ],
)
@pytest.mark.each_value
def test_the_layout_says_whose_each_entry_is(old, new):
    (segment,) = sizes.segments_of(after_reshape(old, new))
    owners = np.indices([COUNT if dim is ROWS else dim for dim in old])[old.index(ROWS)]
    expected = np.tile(np.repeat(np.arange(COUNT), segment.inner), segment.outer)
    assert (np.moveaxis(owners.reshape(new), new.index(-1), -1) == expected).all()


@pytest.mark.parametrize(("old", "new"), [((ROWS, 3), (-1, 2)), ((ROWS, 6), (2, -1))])
@pytest.mark.each_value
def test_rows_that_would_mix_are_not_proved(old, new):
    with pytest.raises(Unproven):
        after_reshape(old, new)
