"""Why training differs from the large batch, and what the user can do about it."""

import dataclasses
from collections.abc import Sequence


class NeedsSplit(str):
    """A fix that helps only if split mode can take the step."""


SPLIT = NeedsSplit("compile with `micro_batch_size`, which is exact")


@dataclasses.dataclass(frozen=True)
class Cause:
    """One reason for a difference.

    Attributes:
        problem: What goes wrong and where, in whole sentences.
        fixes: The alternatives that mend it, each as a clause such as "freeze the layers".
    """

    problem: str
    fixes: tuple[str, ...] = ()

    def text(self, can_split: bool = True) -> str:
        """Returns the problem and its fixes, leaving out those that cannot help."""
        fixes = [fix for fix in self.fixes if can_split or not isinstance(fix, NeedsSplit)]
        if not fixes:
            return self.problem
        advice = f"{', '.join(fixes[:-1])}, or {fixes[-1]}" if len(fixes) > 1 else fixes[0]
        return f"{self.problem} {advice[0].upper()}{advice[1:]}."


def pooled(layers: Sequence[str]) -> Cause:
    """Returns the cause for BatchNormalization layers that see one micro-batch at a time."""
    shown = ", ".join(f"'{name}'" for name in layers[:3])
    more = f" and {len(layers) - 3} more" if len(layers) > 3 else ""
    return Cause(
        f"BatchNormalization in training mode ({shown}{more}) normalises each micro-batch by its "
        "own moments, so gradients differ from the large batch's.",
        (
            NeedsSplit('compile with `batch_norm="exact"`'),
            "freeze the layers",
        ),
    )


def no_plan(phase: str, obstacle: object) -> str:
    return f"`{phase}_step` has no plan, because {obstacle}."


def not_analysed(obstacle: str) -> str:
    return (
        f"`train_step` cannot be analysed, because {obstacle}. So it is not known whether a window "
        "gives the large batch's update."
    )
