"""Gives a model the mixin, in place or as a copy, and takes it off again."""

import contextlib
import dataclasses
from typing import Any

import keras

from keras_accum._support import checks, hooks, messages
from keras_accum._support.aliases import Config
from keras_accum._support.settings import Settings, checked_names
from keras_accum.classes import add_mixin, copy_with_mixin, plain_with_optimizer
from keras_accum.layers import references
from keras_accum.mixin import AccumulationMixin
from keras_accum.training import compiling
from keras_accum.training.methods import main_accumulator


def accumulate(model: keras.Model, **options: Any) -> keras.Model:
    """Makes this very model train in micro-batches, and returns it.

        keras_accum.accumulate(model, micro_batch_size=16)

    Call it before or after `compile`. The loss, the metrics, the optimizer and its state stay as
    they are. The options hold through each later `compile` that names none, also after the model
    has been saved and loaded. A second call replaces them if it names a size, adds to them if it
    does not, and clears them if it names nothing.

    Args:
        model: Any Keras model.
        **options: Those that `AccumulationMixin.compile` adds, such as `micro_batch_size`.
    """
    checks.require_supported_backend()
    checks.is_model(model)
    cls, settings = model.__class__, Settings(**checked_names("accumulate", options))
    if options and isinstance(model, AccumulationMixin):
        earlier = compiling.settings_of(model)
        earlier = earlier if earlier.size_option else model._accumulate_options
        if earlier.accumulation_steps and (accumulator := main_accumulator(model)):
            earlier = dataclasses.replace(earlier, accumulation_steps=accumulator.next_length())
        settings = earlier.overridden(options)
    if settings.size_option:
        checks.require_stream_or_trace(settings.hold_batches)
    if settings.memory_limit:
        checks.require_trace("`memory_limit`")
    add_mixin(model)
    try:
        if model.compiled:
            compiling.change_settings(model, settings)
        elif settings.size_option:
            compiling.check_model(model, settings)
        else:
            settings.check_without_window()
    except BaseException:
        model.__class__ = cls
        raise
    model._accumulate_options = settings
    return model


def with_accumulation(model: keras.Model) -> keras.Model:
    """Returns the model with `AccumulationMixin` in front of its class.

    The result shares its layers and variables with `model`, which stays as it is. A model that
    has the mixin already is returned itself. `accumulate` does the same without a copy.
    """
    checks.is_model(model)
    copy = copy_with_mixin(model)
    if copy is not model and (names := references.leading_to(model, copy)):
        messages.logger.warning(
            "keras_accum: `with_accumulation` returns a copy, but %s still refers to the original "
            "model. What is assigned to an attribute of one is not seen on the other, so the "
            "result can differ. `keras_accum.accumulate(model)` makes no copy.",
            ", ".join(f"`{name}`" for name in names),
        )
    return copy


def without_accumulation(model: keras.Model) -> keras.Model:
    """Returns a plain model that shares the layers and variables, and saves without keras_accum.

    If `model` is compiled, so is the result, with the inner optimizer. An unfinished window stays
    with `model`.
    """
    checks.is_model(model)
    return plain_with_optimizer(model)


@keras.saving.register_keras_serializable("keras_accum")
class Resuming:
    """Stands for the optimizer in a file that names a plain class, and has the model's options.

    Keras builds the optimizer right after it has compiled the loaded model, which then gets them.
    """

    def get_config(self) -> Config:
        raise NotImplementedError("Keras registers only classes that have this method.")

    @classmethod
    def from_config(cls, config: Config) -> keras.Optimizer:
        optimizer = keras.saving.deserialize_keras_object(config["optimizer"])

        def resume(*args: object) -> None:
            waiting.close()
            add_mixin(model := references.model_with(optimizer))
            model._accumulate_as_saved(dict(config["accumulation"]))
            optimizer.build(*args)

        waiting = contextlib.ExitStack()
        waiting.enter_context(hooks.replacing(optimizer, "build", resume))
        return optimizer
