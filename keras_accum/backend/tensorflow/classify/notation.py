"""The tables at the end of each family of rules, in which most rules are one line of text."""

import re
from collections.abc import Mapping, Sequence

from keras_accum._support.aliases import Function
from keras_accum.backend.tensorflow.classify.axes import Names, by_axes, right_aligned
from keras_accum.backend.tensorflow.classify.call import Call, Rule
from keras_accum.backend.tensorflow.classify.values import Value


def table(rules: Mapping[Rule | str, str], is_heavy: bool = False) -> dict[str, Rule]:
    """Turns a mapping from rules to the names of their ops into one from each name to its rule.

    A rule may be given as the text of a `signature`.
    """
    return {
        kind: signature(rule, is_heavy) if isinstance(rule, str) else rule
        for rule, kinds in rules.items()
        for kind in kinds.split()
    }


def signature(text: str, is_heavy: bool = False, action: Function | None = None) -> Rule:
    """Makes a rule from a line such as `"...mk ...kn -> ...mn"`, which names axes for `by_axes`.

    `...` stands for axes that broadcast, `_` for one without a name, and `*` for any number of
    those. `-` is an input without rows, `#` marks one that gives a shape, and `+` is a result that
    is summed over the rows. The last entry of a side serves for any further ones.
    """
    before, after = (side.split() for side in text.split("->"))
    way = "Sum" if after == ["+"] else None

    def rule(call: Call) -> list[Value]:
        entries = _repeating_last(before, len(call.inputs))
        inputs = [_of_input(call, i, entry) for i, entry in enumerate(entries)]
        results = zip(_repeating_last(after, len(call.op.outputs)), call.op.outputs, strict=True)
        outputs = [_of_result(entry, tensor.shape.rank, inputs) for entry, tensor in results]
        shaped = [i for i, entry in enumerate(entries) if entry.startswith("#")]
        return by_axes(
            call, inputs, outputs, shape_inputs=shaped, way=way, is_heavy=is_heavy, action=action
        )

    return rule


def _repeating_last(entries: Sequence[str], count: int) -> list[str]:
    return [entries[min(i, len(entries) - 1)] for i in range(count)]


def _of_input(call: Call, index: int, entry: str) -> Names | None:
    if entry == "-":
        return None
    return _names(entry, len(call.sizes(index)) if entry[0] == "#" else call.inputs[index].rank)


def _of_result(entry: str, rank: int | None, inputs: Sequence[Names | None]) -> Names | None:
    """Returns the names of a result's axes. An unknown rank is that of the first named input."""
    if entry == "+":
        return None
    named = [names for names in inputs if names is not None]
    if "..." in entry:
        broadcast = max(sum(isinstance(name, int) for name in names) for names in named)
        rank = broadcast + len(entry.replace("...", ""))
    return _names(entry, len(named[0]) if rank is None else rank)


def _names(entry: str, rank: int) -> Names:
    parts = re.findall(r"\.\.\.|[^#]", entry)
    rest = rank - len(parts) + 1
    expanded: dict[str, Names] = {"...": right_aligned(rest), "*": [None] * rest, "_": [None]}
    return [name for part in parts for name in expanded.get(part, [part])]
