"""The table of rules. A rule speaks of one op alone, so a test can check each cut by itself."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from keras_accum._support.aliases import Function
from keras_accum._support.messages import logger
from keras_accum.backend.jax.graph.forms import Along, Combined, Cut, Cutting, Form
from keras_accum.backend.jax.graph.ops import Op, Value

# Gets an op, a position among its values and a form. Gives the cuts in which that value has it.
Rule = Callable[[Op, int, Along], Iterable[Cut]]
RULES: dict[str, list[Rule]] = {}


class Link(NamedTuple):
    """Axes that are cut at the same places: one for each of an op's values, or another form.

    `run(forms, part, *inputs)` computes the results, where the op as it was traced will not do.
    """

    axes: Sequence[int | Combined | None]
    run: Function | None = None


Links = Callable[[Op], Iterable[Link]]


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for name in names.split():
            RULES.setdefault(name, []).append(function)
        return function

    return register


def linked(names: str) -> Callable[[Links], Function]:
    """Makes a rule of a function that lists an op's links."""

    def register(links: Links) -> Function:
        @rule(names)
        def cuts(op: Op, position: int, form: Along) -> Iterator[Cut]:
            for axes, run in links(op):
                if axes[position] == form.axis:
                    forms: tuple[Form, ...] = tuple(
                        a if a is None or isinstance(a, Combined) else Along(int(a), form.segments)
                        for a in axes
                    )
                    yield Cut(forms, run and (lambda *args, f=forms, run=run: run(f, *args)))

        return links

    return register


def cuts_of(op: Op, position: int, form: Along, cutting: Cutting) -> list[Cut]:
    """Returns the right cuts of an op in which the value at this position has this form."""
    if not op.may_be_cut or op.params.get("cutting", cutting) != cutting:
        return []
    cuts: list[Cut] = []
    with whole_on_error(op):
        cuts = [cut for each in RULES.get(op.name, ()) for cut in each(op, position, form)]
    return [cut for cut in cuts if all(map(cutting.fits, cut.forms))]


@contextlib.contextmanager
def whole_on_error(op: Op) -> Iterator[None]:
    """Lets the op run whole if the block raises, as a rule may on a newer JAX."""
    try:
        yield
    except Exception:
        op.may_be_cut = False
        logger.debug("`%s` runs whole, because its rule failed.", op.name, exc_info=True)


def axes_of(value: Value, but: Sequence[int] = ()) -> list[int]:
    return [axis for axis in range(len(value.shape)) if axis not in but]


def resizing(op: Op, name: str, position: int = -1) -> Function:
    """Runs an op whose parameter `name` is a shape, with the axes of the value at `position`."""
    shape = op.params[name]
    return lambda forms, part, *args: op.bind(*args, **{name: part.shape(shape, forms[position])})
