"""The options that the mixin adds to `compile`, and the rules among them."""

import dataclasses
from typing import Any

from keras_accum._support import checks, memory
from keras_accum._support.aliases import Config

SIZES = ("accumulation_steps", "samples_per_update", "micro_batch_size")
# What a model was trained with if its file does not say. Format 1 left these defaults out.
_FORMER_DEFAULTS = {"batch_norm": "pooled", "embedding_gradient": "summed"}


@dataclasses.dataclass
class Settings:
    """The options of `AccumulationMixin.compile`, checked. That method describes each of them."""

    accumulation_steps: int | None = None
    samples_per_update: int | None = None
    micro_batch_size: int | str | None = None
    partial_window: str = "flush"
    whole_batch_loss: bool = False
    batch_norm: str | None = None
    keep_every: int | str = "auto"
    embedding_gradient: str | None = None
    hold_batches: bool | str = "auto"
    memory_limit: Any = None

    def __post_init__(self) -> None:
        self._check_each()
        if self.memory_limit is not None:
            self.memory_limit = memory.parse_limit(self.memory_limit)
            self.micro_batch_size = self.micro_batch_size if self.size_option else "auto"
        self._check_together()

    def _check_each(self) -> None:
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
        if self.batch_norm is not None:
            checks.one_of("batch_norm", self.batch_norm, "pooled", "exact")
        if self.embedding_gradient is not None:
            checks.one_of("embedding_gradient", self.embedding_gradient, "summed", "sparse")

    def _check_together(self) -> None:
        given = [f"{name}={getattr(self, name)!r}" for name in SIZES if getattr(self, name)]
        if len(given) > 1:
            raise ValueError(
                "`accumulation_steps`, `samples_per_update` and `micro_batch_size` exclude one "
                f"another. Received: {', '.join(given)}. Keep one."
            )
        if self.needing_all_rows and self.hold_batches is False:
            raise ValueError(
                f"`{self.needing_all_rows}` needs the whole batch, which a streamed window never "
                "has. Leave `hold_batches=False` out, or use `micro_batch_size`."
            )
        if self.split and self.hold_batches != "auto":
            raise ValueError(
                "With `micro_batch_size` each batch is a whole window, so `hold_batches` has "
                "nothing to decide. Leave it out, or use `accumulation_steps`."
            )
        if self.split and self.partial_window == "carry":
            raise ValueError(
                'With `micro_batch_size` each batch is a whole window, so `partial_window="carry"` '
                "has nothing to carry. Leave it out."
            )
        if self.keep_every != "auto" and self.pools:
            raise ValueError('`keep_every` tunes `batch_norm="exact"`. Use that, or leave it out.')

    @property
    def split(self) -> bool:
        return self.micro_batch_size is not None

    @property
    def has_budget(self) -> bool:
        """Whether the size of a micro-batch is chosen by the memory that there is."""
        return self.micro_batch_size == "auto" or self.memory_limit is not None

    @property
    def keeps(self) -> tuple[int | str, ...]:
        """The values of `keep_every` that such a choice may take, the fastest first."""
        is_open = self.micro_batch_size == self.keep_every == "auto"
        return (1, "auto") if is_open else (self.keep_every,)

    @property
    def pools(self) -> bool:
        """Whether BatchNormalization may normalise each micro-batch by its own moments."""
        return self.batch_norm == "pooled"

    @property
    def sums_embeddings(self) -> bool:
        """Whether the gradients of an id's occurrences are added up for the optimizer."""
        return self.embedding_gradient == "summed"

    @property
    def needing_all_rows(self) -> str | None:
        """The first option that only a plan can honour, as the user has written it."""
        options = {
            'batch_norm="exact"': self.batch_norm == "exact",
            'embedding_gradient="sparse"': self.embedding_gradient == "sparse",
            "whole_batch_loss=True": self.whole_batch_loss,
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

    @property
    def size(self) -> dict[str, int | str]:
        return {name: getattr(self, name) for name in SIZES if getattr(self, name)}

    def named(self) -> Config:
        """Returns the options that the user has named, as far as their values show that."""
        return named_among(vars(self))

    def overridden(self, options: Config) -> "Settings":
        """Returns the settings after a call with these options, where these ones stand.

        Options that size the window replace all of these. Any others are added to them.
        """
        if named_among(options).keys() & set(SIZES):
            return Settings(**options)
        return Settings(**{**self.named(), **options})

    def get_config(self) -> Config:
        return {**self.named(), **{name: getattr(self, name) for name in _FORMER_DEFAULTS}}

    @classmethod
    def from_config(cls, config: Config) -> "Settings":
        return cls(**{**_FORMER_DEFAULTS, **config})


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


OPTIONS = tuple(field.name for field in dataclasses.fields(Settings))


def checked_names(function: str, options: Config) -> Config:
    """Returns the options that a function was given, or raises if it knows none by that name."""
    if unknown := sorted(options.keys() - set(OPTIONS)):
        raise TypeError(
            f"`{function}` takes the options {', '.join(OPTIONS)}. Received: {', '.join(unknown)}. "
            "Pass anything else to `compile`."
        )
    return options


def named_among(options: Config) -> Config:
    """Returns the options that do not have their default values."""

    def is_default(value: object, default: object) -> bool:
        return type(value) is type(default) and value == default

    defaults = vars(Settings())
    return {name: v for name, v in options.items() if not is_default(v, defaults[name])}
