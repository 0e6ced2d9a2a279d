"""Takes one of a model's steps through the phases, and says why if it can have no plan."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_accum._support import keras_internals, messages
from keras_accum._support.aliases import Data, Run
from keras_accum._support.settings import Settings
from keras_accum.backend.tensorflow.classify import classifier
from keras_accum.backend.tensorflow.classify.builder import Target
from keras_accum.backend.tensorflow.graph import places
from keras_accum.backend.tensorflow.runtime import batching, distribute, keras_on_tf, tf_internals
from keras_accum.backend.tensorflow.schedule import findings, scheduler
from keras_accum.backend.tensorflow.schedule.program import Program
from keras_accum.backend.tensorflow.trace import blocks, tracing
from keras_accum.backend.tensorflow.trace.signature import Signature, with_shape
from keras_accum.models.step import has_own_step, is_keras, running
from keras_accum.plan import errors
from keras_accum.plan.assumptions import Assumption
from keras_accum.plan.errors import NoPlan, TwoReadings
from keras_accum.plan.report import PlanReport, Reason
from keras_accum.statistics.norm_layers import batch_norms
from keras_accum.window.accumulator import Accumulator, accumulator_of, is_wrapper


@dataclasses.dataclass(eq=False)
class Traced:
    """One trace of a step, of which several plans can be made.

    Attributes:
        idle: The accumulators of the variables that it updates. They are idle in split mode.
        has_plain_loop: Whether the step can do without a plan.
        is_valid_whole: Tells whether the step's shapes fit the batch's true number of rows.
    """

    model: keras.Model
    settings: Settings
    signature: Signature
    function: Any
    idle: Sequence[tf.Variable]
    has_plain_loop: bool
    is_valid_whole: Callable[[], bool]

    def planned(self, refused: Container[Assumption] = (), seed_offset: int = 0) -> Program:
        """Makes one plan. It raises `NoPlan`, or an error for a step that has no other path."""
        size, strategy = self.settings.micro_batch_size, self.model.distribute_strategy
        # A step that could be written for the plain loop may hold the size of its micro-batches.
        held = size if self.has_plain_loop and isinstance(size, int) and size > 1 else None
        target = Target(
            strategy.num_replicas_in_sync,
            tracing.uses_xla(self.model),
            distribute.has_workers(strategy),
            refused,
            seed_offset,
            held,
        )
        try:
            with messages.blaming_us(errors.Refused, errors.ConstantRows):
                classified = classifier.classify(self.function, self.signature, target)
                return scheduler.make_program(classified, self.settings.keep_every, self.idle)
        except errors.ConstantRows as error:
            if not self.has_plain_loop:
                raise _no_other_path(self.model, str(error)) from None
            is_ambiguous = isinstance(error, errors.MaybeConstantRows) and self.is_valid_whole()
            raise (TwoReadings if is_ambiguous else NoPlan)(str(error)) from error


def trace(
    model: keras.Model,
    settings: Settings,
    phase: str,
    method: Run,
    signature: Signature,
    rows: int | None,
    for_one_batch: bool = False,
) -> Traced:
    """Traces the step. It raises `NoPlan`, or an error for a step that has no other path.

    If the trace is `for_one_batch`, the step's Python is run a second time only where it must be.
    """
    _check_layers(model, settings)
    is_own = has_own_step(model, phase)
    if model.run_eagerly and not is_own:
        raise NoPlan("the model runs eagerly")
    reached: list[bool] = []
    idle: dict[int, tf.Variable] = {}
    kinds: list[Reason] = []

    def inherited(name: str, run: Run, data: Any) -> Any:
        reached.append(is_keras(run, name) and name == phase)
        if model.run_eagerly and reached[-1]:
            raise NoPlan("the model runs eagerly")
        return run(data)

    def step(data: Any) -> Any:
        nonlocal kinds
        with (
            running(model, inherited),
            blocks.marking(model, functools.partial(_normalizing, model, settings)) as kinds,
            _updating_at_once(model, settings, idle)
            if settings.split
            else contextlib.nullcontext(),
        ):
            return method(data)

    hooked = _hooked(model)

    def needs_another() -> bool:
        nonlocal hooked
        earlier, hooked = hooked, _hooked(model)
        # A marked function takes in the weights that the model had when it was called.
        return not for_one_batch or hooked != earlier or Reason.VOUCHED in kinds

    def is_valid_whole() -> bool:
        return _traces(model, step, signature, rows)

    try:
        function = tracing.trace(model, step, signature, needs_another)
    except (errors.Refused, NoPlan):
        raise
    except Exception as error:
        if phase != "train" or not is_own or any(reached) or _calls_mixins(model):
            raise NoPlan(places.why_untraceable(error)) from error
        if not _is_about_tracing(error) and not (model.run_eagerly or is_valid_whole()):
            raise
        raise _no_other_path(model, places.why_untraceable(error)) from error
    has_plain_loop = phase != "train" or not is_own or any(reached)
    return Traced(
        model, settings, signature, function, [*idle.values()], has_plain_loop, is_valid_whole
    )


def _hooked(model: keras.Model) -> list[int]:
    """Returns the ids of the layers and variables that must be hooked before the step uses them."""
    layers = [layer for layer in keras_internals.all_layers(model) if blocks.is_block(layer)]
    return [*map(id, layers), *map(id, _guarded_statistics(model))]


def _normalizing(model: keras.Model, settings: Settings, layer: keras.Layer) -> blocks.Normalizing:
    """Returns how a layer normalises.

    Renormalisation has no pooled form, and a synchronised layer asks for the rows of all replicas.
    """
    is_shared = tf_internals.replicas_of(model.distribute_strategy) > 1
    if settings.exact or getattr(layer, "renorm", False) or (is_shared and layer.synchronized):
        return blocks.Normalizing.EXACT
    return blocks.Normalizing.POOLED


def _check_layers(model: keras.Model, settings: Settings) -> None:
    for layer in keras_internals.all_layers(model) if settings.split else ():
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            raise errors.Refused(
                f"Layer '{layer.name}' is stateful: it holds a state for each row of the batch, so "
                "the batch cannot be split. Use `stateful=False` and pass `initial_state`, or "
                "feed smaller batches without `micro_batch_size`."
            )


@contextlib.contextmanager
def _updating_at_once(
    model: keras.Model, settings: Settings, idle: dict[int, tf.Variable]
) -> Iterator[None]:
    """Makes each `apply` update, since its gradients are those of a whole window.

    The accumulators of their variables then have nothing to hold, and are put into `idle`.
    """
    if not is_wrapper(getattr(model, "optimizer", None)):
        yield
        return
    accumulator = accumulator_of(model.optimizer)

    def receive(gradients: Sequence[Any], variables: Sequence[Any], weight: Any) -> None:
        for index in accumulator.indices(variables):
            total = keras_on_tf.tf_variable(accumulator.window.sums[index])
            idle[index] = distribute.all_copies(total)[0]
        if not settings.sparse:
            accumulator.on_gradients(gradients, variables)
            gradients = list(map(_dense, gradients, variables))
        accumulator.update_now(gradients, variables, weight)

    with (
        accumulator.redirected(receive),
        _dropping_statistics(model, accumulator),
    ):
        yield


def _dense(gradient: Any, variable: Any) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, variable.shape[0])
    return tf.convert_to_tensor(gradient)


def _guarded_statistics(model: keras.Model) -> list[keras.Variable]:
    optimizer = getattr(model, "optimizer", None)
    if not (is_wrapper(optimizer) and accumulator_of(optimizer).guarded()):
        return []
    layers = [layer for layer in batch_norms(model) if layer.trainable]
    return [variable for layer in layers for variable in layer.non_trainable_weights]


@contextlib.contextmanager
def _dropping_statistics(model: keras.Model, accumulator: Accumulator) -> Iterator[None]:
    """Puts the moving statistics back if the update is dropped for its gradient."""
    variables = _guarded_statistics(model)
    before = [tf.convert_to_tensor(variable) for variable in variables]
    skipped = tf.convert_to_tensor(accumulator.skipped) if variables else None
    yield
    for variable, old in zip(variables, before, strict=True):
        variable.assign(tf.where(accumulator.skipped > skipped, old, variable))


def _is_about_tracing(error: BaseException) -> bool:
    return "symbolic" in str(error).lower() or isinstance(
        error, tf.errors.OperatorNotAllowedInGraphError
    )


def _traces(model: keras.Model, step: Run, signature: Signature, rows: int | None) -> bool:
    """Whether it does with a known number of rows. If not, the error is the step's own."""
    specs = [
        with_shape(spec, [rows, *spec.shape[1:]]) if has_rows else spec
        for spec, has_rows in zip(signature.specs, signature.has_rows, strict=True)
    ]
    try:
        tracing.trace(model, step, Signature(tuple(specs), signature.has_rows, signature.structure))
    except Exception:
        return False
    return True


def _calls_mixins(model: keras.Model) -> bool:
    """Whether a step that failed on its way there was written to call the mixin's `train_step`."""
    order = type(model).__mro__
    after = next(
        (
            i
            for i, cls in enumerate(order)
            if getattr(vars(cls).get("train_step"), "as_written", ...) is None
        ),
        0,
    )
    following = next(
        vars(cls)["train_step"] for cls in order[after + 1 :] if "train_step" in vars(cls)
    )
    methods = [
        inspect.unwrap(m)
        for cls in order[:after]
        for m in vars(cls).values()
        if inspect.isfunction(m)
    ]
    names = {
        name
        for method in methods
        for name in getattr(getattr(method, "__code__", None), "co_names", ())
    }
    return is_keras(following, "train") and "train_step" in names


def _no_other_path(model: keras.Model, reason: str) -> ValueError:
    return ValueError(
        f"`{type(model).__name__}.train_step` cannot be split, because {reason}. Take the number "
        "of rows from `keras.ops.shape(x)[0]`, use `keras.ops.cond` for an `if` on tensors, and "
        "put NumPy code into `tf.numpy_function`. Or feed micro-batches, with `accumulation_steps` "
        "in place of `micro_batch_size`."
    )


def report_on_plan(model: keras.Model, settings: Settings, data: Data) -> PlanReport:
    """Plans `train_step` for this batch without running it. It raises as `trace` does."""
    rows = int(batching.count_rows(data))
    with distribute.scope(model.distribute_strategy):
        traced = trace(model, settings, "train", model.train_step, Signature.of([data]), rows)
        size = getattr(model, "micro_batch_size", None)
        return findings.report(model, traced.planned(), rows, size)
