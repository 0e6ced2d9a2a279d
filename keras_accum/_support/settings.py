"""The options that the mixin adds to `compile`, and the rules among them."""

import dataclasses
from typing import Any

from keras_accum._support import checks

SIZES = ("accumulation_steps", "samples_per_update", "micro_batch_size")


class _Default(str):
    """A value that the user did not pass."""


POOLED = _Default("pooled")


@dataclasses.dataclass
class Settings:
    """The options of `AccumulationMixin.compile`, checked. That method describes each of them."""

    accumulation_steps: int | None = None
    samples_per_update: int | None = None
    micro_batch_size: int | str | None = None
    partial_window: str = "flush"
    whole_batch_loss: bool = False
    batch_norm: str = POOLED
    keep_every: int | str = "auto"

    def __post_init__(self) -> None:
        for name in (*SIZES, "keep_every"):
            value = getattr(self, name)
            may_be_auto = name in ("micro_batch_size", "keep_every")
            if (value is None and name in SIZES) or (may_be_auto and _is_auto(value)):
                continue
            advice = 'Pass a whole number or "auto".' if may_be_auto else ""
            setattr(self, name, checks.positive_int(name, value, advice))
        checks.one_of("partial_window", self.partial_window, "flush", "carry")
        checks.one_of("whole_batch_loss", self.whole_batch_loss, False, True)
        if self.batch_norm is not POOLED:
            checks.one_of("batch_norm", self.batch_norm, "pooled", "exact")

        given = [f"{name}={getattr(self, name)!r}" for name in SIZES if getattr(self, name)]
        if len(given) > 1:
            raise ValueError(
                "`accumulation_steps`, `samples_per_update` and `micro_batch_size` exclude one "
                f"another. Received: {', '.join(given)}. Keep one."
            )
        if not self.split and (self.whole_batch_loss or self.exact):
            option = "whole_batch_loss=True" if self.whole_batch_loss else 'batch_norm="exact"'
            raise ValueError(
                f"`{option}` needs the whole batch in one step. Compile with `micro_batch_size`, "
                "and give `fit` the large batch."
            )
        if self.split and self.partial_window == "carry":
            raise ValueError(
                'With `micro_batch_size` each batch is a whole window, so `partial_window="carry"` '
                "has nothing to carry. Leave it out."
            )
        if self.keep_every != "auto" and not self.exact:
            raise ValueError('`keep_every` tunes `batch_norm="exact"`. Add that, or leave it out.')

    @property
    def split(self) -> bool:
        return self.micro_batch_size is not None

    @property
    def exact(self) -> bool:
        return self.batch_norm == "exact"

    @property
    def size_option(self) -> str | None:
        """The name of the option that sizes the window."""
        return next((name for name in SIZES if getattr(self, name)), None)

    def get_config(self) -> dict[str, Any]:
        # `accumulation_steps` lives on in the optimizer, where it may have changed.
        config = {**dataclasses.asdict(self), "accumulation_steps": None}
        config["batch_norm"] = "exact" if self.exact else "pooled"
        return {"format_version": checks.FORMAT_VERSION, **config}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Settings":
        config = dict(config)
        checks.readable_format(config.pop("format_version", None))
        return cls(**config)


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"
