"""The options that the mixin adds to `compile`, and the rules among them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from keras_accum._support import checks

SIZES = ("accumulation_steps", "samples_per_update", "micro_batch_size")


class _Default(str):
    """A value that the user did not pass."""


POOLED, SUMMED = _Default("pooled"), _Default("summed")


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
    embedding_gradient: str = SUMMED
    hold_batches: bool | str = "auto"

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
        checks.one_of("hold_batches", self.hold_batches, "auto", True, False)
        if self.batch_norm is not POOLED:
            checks.one_of("batch_norm", self.batch_norm, "pooled", "exact")
        if self.embedding_gradient is not SUMMED:
            checks.one_of("embedding_gradient", self.embedding_gradient, "summed", "sparse")

        given = [f"{name}={getattr(self, name)!r}" for name in SIZES if getattr(self, name)]
        if len(given) > 1:
            raise ValueError(
                "`accumulation_steps`, `samples_per_update` and `micro_batch_size` exclude one "
                f"another. Received: {', '.join(given)}. Keep one."
            )
        if self.whole_batch_loss and not self.split:
            raise ValueError(
                "`whole_batch_loss=True` needs the whole batch in one step. Compile with "
                "`micro_batch_size`, and give `fit` the large batch."
            )
        if self.needing_all_rows and self.hold_batches is False:
            raise ValueError(
                f"`{self.needing_all_rows}` needs the whole batch, which a streamed window never "
                "has. Leave `hold_batches=False` out, or compile with `micro_batch_size`."
            )
        if self.split and self.hold_batches != "auto":
            raise ValueError(
                "With `micro_batch_size` each batch is a whole window, so `hold_batches` has "
                "nothing to decide. Leave it out, or compile with `accumulation_steps`."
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
    def sparse(self) -> bool:
        return self.embedding_gradient == "sparse"

    @property
    def needing_all_rows(self) -> str | None:
        """The first option that only a plan can honour, as the user has written it."""
        options = {
            'batch_norm="exact"': self.exact,
            'embedding_gradient="sparse"': self.sparse,
            "hold_batches=True": self.hold_batches is True,
        }
        return next((option for option, is_set in options.items() if is_set), None)

    def check_without_window(self) -> None:
        """Refuses options that need a window, for a model that has none."""
        if self.needing_all_rows:
            raise ValueError(
                f"`{self.needing_all_rows}` needs the whole batch of an update, but nothing says "
                "how large that is. Add `micro_batch_size` or `accumulation_steps`."
            )

    @property
    def size_option(self) -> str | None:
        """The name of the option that sizes the window."""
        return next((name for name in SIZES if getattr(self, name)), None)

    def as_split(self) -> "Settings":
        """Returns the settings under which split mode would make the plan of a held window."""
        if self.split:
            return self
        kept = ("batch_norm", "keep_every", "embedding_gradient")
        return Settings(micro_batch_size="auto", **{name: getattr(self, name) for name in kept})

    def named(self) -> dict[str, Any]:
        """Returns the options that the user has named, as far as their values show that."""
        return _named(vars(self))

    def get_config(self) -> dict[str, Any]:
        # `accumulation_steps` lives on in the optimizer, where it may have changed.
        config = {**vars(self), "accumulation_steps": None, "batch_norm": str(self.batch_norm)}
        if self.embedding_gradient is SUMMED:
            del config["embedding_gradient"]
        if self.hold_batches == "auto":
            del config["hold_batches"]
        return {"format_version": checks.FORMAT_VERSION, **config}

    def overridden(self, options: Mapping[str, Any]) -> "Settings":
        """Returns the settings for a `compile` with these options, where these ones stand.

        Options that size the window replace all of these. Any others are added to them.
        """
        named = _named(options)
        return Settings(**named if named.keys() & set(SIZES) else {**self.named(), **named})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Settings":
        config = dict(config)
        checks.readable_format(config.pop("format_version", None))
        return cls(**config)


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


OPTIONS = tuple(field.name for field in dataclasses.fields(Settings))


def _named(options: Mapping[str, Any]) -> dict[str, Any]:
    def is_default(value: Any, default: Any) -> bool:
        return type(value) is type(default) and value == default

    defaults = vars(Settings())
    return {name: v for name, v in options.items() if not is_default(v, defaults[name])}
