"""What the rest of the package needs of a framework.

The methods' bodies are those for one device on which each op runs at once, as on PyTorch.
A *step* here is a function of a batch that reads and assigns Keras variables, and a *phase* is
"train", "test" or "predict".
"""

import abc
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import keras
import numpy as np

from keras_accum._support import batches
from keras_accum._support.aliases import (
    Context,
    Data,
    DataAdapter,
    Logs,
    Run,
    Step,
    Tensor,
    Variable,
)
from keras_accum._support.messages import Messages, OurBug
from keras_accum._support.settings import Settings
from keras_accum.layers.snapshot import Snapshot
from keras_accum.plan.errors import Refused
from keras_accum.plan.fitting import Budget, Sizes
from keras_accum.plan.outline import HardCodedNumber, Outline
from keras_accum.plan.report import Finding, Place, PlanReport
from keras_accum.window.accumulator import Accumulator
from keras_accum.window.runtime import Runtime

T = TypeVar("T")


class Untraceable(NamedTuple):
    """The error that kept a function from being traced, and the user's line that led to it."""

    error: Exception
    place: Place


def traced(trace: Callable[[], T], place_of: Callable[[Exception], Place]) -> T | Untraceable:
    """Returns what `trace` does, or why the user's code has failed in it."""
    try:
        return trace()
    except (Refused, OurBug):
        raise
    except Exception as error:
        return Untraceable(error, place_of(error))


class Sketch(NamedTuple):
    """What one trace shows of a function, for inputs of known shapes.

    Attributes:
        results: What it returns, with anything that has a `shape` in place of each tensor.
        outline: Returns its ops in outline.
        variables: The variables that it uses, as far as they may lie outside the model.
    """

    results: Data
    outline: Callable[[], Outline]
    variables: Sequence[Variable] = ()


class Planned(NamedTuple):
    """A large batch with its plan.

    Attributes:
        run: Runs the step on it.
        report: What there is to tell of the plan.
        at_risk: The variables that the run may have changed if it fails before any update.
        constants: Returns the numbers in the step that may count rows or replicas.
        is_uncut: Whether the batch fits into the memory that there is without being cut.
        needs_stacking: Whether it would fail on pieces that differ in their lengths.
    """

    run: Callable[[], Logs]
    report: PlanReport | None = None
    at_risk: Sequence[Variable] = ()
    constants: Callable[[], Sequence[HardCodedNumber]] = list
    is_uncut: bool = False
    needs_stacking: bool = False


class Planner:
    """What the plans of one compiled model share, such as the size of micro-batch.

    Args:
        free_memory: Returns the bytes that one device has left, if it can tell.

    Attributes:
        stated_size: The size that the user has given, if any.
        budget: Chooses sizes by memory, if the settings ask for that.
    """

    def __init__(
        self,
        model: keras.Model,
        settings: Settings,
        messages: Messages,
        free_memory: Callable[[], int | None],
    ) -> None:
        self.model, self.settings, self.messages = model, settings, messages
        size = settings.micro_batch_size
        self.stated_size = size if isinstance(size, int) else None
        self.budget: Budget | None = None
        if settings.has_budget:
            self.budget = Budget(settings.memory_limit, settings.keeps, free_memory)

    @property
    def micro_batch_size(self) -> int | None:
        """The rows in a micro-batch, once they are known."""
        return (self.budget and self.budget.rows_in_use) or self.stated_size

    def announce(self, sizes: Sizes, rows: int, phase: str) -> None:
        """Is told of a run that would have had micro-batches of so many rows without a budget."""
        if self.budget:
            news = self.budget.note_use(sizes, rows, phase == "train")
            is_as_stated = self.settings.micro_batch_size != "auto" and sizes.rows >= rows
            self.messages.announce(None if is_as_stated and not sizes.length else news)


@dataclasses.dataclass(eq=False)
class PlannedStep(abc.ABC):
    """The plans of one step, which are made as its batches call for them.

    Attributes:
        accumulators: Those that update at once within the step.
        is_eager: Whether the step's Python must run anew for each batch.
        more_state: The variables of ours that it assigns.
    """

    planner: Planner
    phase: str
    step: Step
    accumulators: Sequence[Accumulator]
    is_eager: bool
    more_state: Sequence[keras.Variable] = ()

    @abc.abstractmethod
    def for_batch(self, data: Data) -> Planned | Untraceable:
        """Plans the large batch as Keras feeds it."""

    @abc.abstractmethod
    def for_window(self, pieces: Sequence[Data], by_batch: bool) -> Planned | Untraceable:
        """Plans pieces in host memory as one batch. With `by_batch`, the model runs on each."""

    @abc.abstractmethod
    def explain(self, data: Data) -> PlanReport | Untraceable:
        """Reports on the plan for one batch, and runs nothing."""


class RowWiseProof(Protocol):
    """Finds out whether a function treats each row of a batch by itself."""

    # Whether the proofs so far hold for each shape alone, so that a step must be traced for each.
    needs_shapes: bool

    def obstacle(self, data: Data) -> Finding | Untraceable | None:
        """Returns None if that is proved for all batches like this one, whatever their rows."""


class Backend(Protocol):
    """One framework."""

    # The arguments of `train_step`.
    step_arguments: tuple[str, ...] = ("data",)
    # What the mixin inherits from.
    model_base: type = type("ModelBase", (), {})
    # Whether a trace can show a whole step, which all but the stream need.
    can_trace: bool = False
    # Whether a plan can run on pieces that differ in their lengths.
    plans_any_lengths: bool = False
    # How a traced step calls NumPy code, in the words of a message.
    python_callback: str = ""
    # The class that owns an optimizer's window.
    accumulator_type: type[Accumulator] = Accumulator
    # The class that plans a step. A backend that `can_trace` gives a subclass.
    planned_step: Callable[..., PlannedStep] = PlannedStep
    # The class that keeps the values of variables, to put them back.
    snapshot: type[Snapshot] = Snapshot
    # The framework's own variables, which a model may hold beside Keras's.
    variable_type: type = keras.Variable

    # The optimizer and its devices

    def runtime(self, owner: keras.Model | keras.Optimizer) -> Runtime:
        """Returns the view of the devices that a model or an optimizer runs on."""
        return Runtime()

    def data_replicas(self, model: keras.Model) -> int:
        """Returns how many devices share the rows of a batch."""
        return self.runtime(model).replicas_in_all

    def scope(self, owner: keras.Model | keras.Optimizer) -> Context:
        """Enters the scope of the devices that a model or an optimizer runs on."""
        return contextlib.nullcontext()

    def check_model(self, model: keras.Model, optimizers: Sequence[keras.Optimizer] = ()) -> None:
        """Refuses a model whose devices are not supported, or not those of these optimizers."""
        return None

    def check_optimizer(
        self, optimizer: keras.Optimizer, variables: Sequence[Variable] = ()
    ) -> None:
        """Refuses an optimizer whose devices are not supported, or not those of these variables."""
        return None

    def check_in_replica(self, optimizer: keras.Optimizer) -> None:
        """Refuses an `apply` that is not called by one of the optimizer's replicas."""
        return None

    def as_one_replica(self) -> Context:
        """Hides the other replicas, so that no loss divides itself by their number."""
        return contextlib.nullcontext()

    def is_fit_failing(self) -> bool:
        """Whether `fit` is tidying up after an error, as it does on JAX."""
        return False

    def add_to_message(self, error: BaseException, text: str) -> None:
        if isinstance(error, Exception) and [type(arg) for arg in error.args] == [str]:
            error.args = (f"{error.args[0]} {text}",)
        else:
            error.add_note(text)

    # Tensors and batches

    def known_value(self, tensor: Tensor) -> np.ndarray | None:
        """Returns the tensor's value, or None if only a run can tell it."""
        return keras.ops.convert_to_numpy(tensor)

    def may_have_shape(self, tensor: Tensor, shape: Sequence[int]) -> bool:
        return tensor is None or tuple(getattr(tensor, "shape", shape)) == tuple(shape)

    def as_tensors(self, data: Data) -> Data:
        """Converts the arrays of a batch that has not come through `fit`."""
        return batches.map_tensors(keras.ops.convert_to_tensor, data)

    def count_rows(self, data: Data) -> int | Tensor:
        return batches.count_rows(data)

    def slice_rows(self, data: Data, start: int, stop: int) -> Data:
        """Returns the rows from `start` to `stop`. What all rows share stays as it is."""
        return batches.map_tensors(lambda t: t[start:stop] if t.shape[:1] > (1,) else t, data)

    def bytes_of(self, tensor: Tensor) -> int:
        return tensor.nbytes

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return keras.ops.concatenate(parts)

    def pieces(self, model: keras.Model, data: Data) -> Sequence[Data]:
        """Returns what each replica in this process gets of a batch."""
        return [data]

    def to_host(self, model: keras.Model, data: Data) -> Sequence[Data]:
        """Returns copies of the pieces in host memory."""
        raise _needs_trace()

    def sum_over_workers(self, model: keras.Model, numbers: Sequence[int]) -> int:
        """Adds up one number for each piece, over all processes."""
        return sum(numbers)

    def exporter(self) -> Callable[[Tensor], Tensor | None]:
        """Returns a function that makes a tensor usable here, and cuts it off from its gradient.

        That gives None for one from within a branch, a loop or a function that is traced apart.
        """
        return keras.ops.stop_gradient

    # Running a step as it is written

    def unconverted(self, function: T) -> T:
        """Keeps the framework's compiler from rewriting a function of ours."""
        return function

    def python_function(self, method: Run) -> Run | None:
        """Returns the Python code within a compiled function, or None for any other."""
        return None

    def as_step(self, model: keras.Model, phase: str, method: Run) -> Step:
        """Makes a step of a method such as `train_step`."""
        return method

    def by_hand(self, model: keras.Model, phase: str, step: Step) -> Run:
        """Undoes `as_step`, and so returns what the user can call in place of the method."""
        return lambda data: step(self.as_tensors(data))

    def is_in_users_function(self) -> bool:
        """Whether the user traces this call, or runs it on each replica, so nothing can wait."""
        return False

    def compiled(
        self,
        model: keras.Model,
        phase: str,
        step: Step,
        more_state: Callable[[], Sequence[keras.Variable]] = list,
        needs_shapes: bool = False,
        is_eager: bool = False,
    ) -> Step:
        """Returns a function that runs the step on each replica, compiled as the model asks.

        `more_state` lists variables of ours that it assigns. If it `needs_shapes`, it is traced for
        each of them.
        """
        return step

    def next_batches(self, model: keras.Model, iterator: Iterator[Data]) -> Sequence[Data]:
        """Takes one item from the iterator that Keras passes, and returns the batches in it."""
        return [next(iterator)]

    def in_one_call(
        self, step: Any, iterator: Iterator[Data], count: int, logs: Logs, any_shapes: bool
    ) -> Logs | None:
        """Runs a compiled step on up to so many more batches, if that needs no Python in between.

        Unless the step takes `any_shapes`, they must be sure to be as long as the last one.
        """
        return None

    def while_reading(
        self, model: keras.Model, run: Callable[[], T], read: Callable[[], None]
    ) -> T:
        """Calls `run`, and `read` while the devices are busy with it."""
        return run()

    def for_keras(self, model: keras.Model, phase: str, function: Run) -> Run:
        """Returns what Keras is to call. `function` takes an iterator, or to predict one batch."""
        raise _needs_trace()

    def function_for_replicas(self, model: keras.Model, phase: str) -> Run | None:
        """For a model that does not accumulate, replaces Keras's function where that one fails."""
        return None

    # Tracing

    def sketch(
        self, model: keras.Model, step: Step, piece: Data, copies: int = 1
    ) -> Sketch | Untraceable:
        """Traces a step for so many copies of a piece, stacked. Nothing is run."""
        raise _needs_trace()

    def row_wise_proof(self, model: keras.Model, function: Step) -> RowWiseProof:
        """Returns a prover for a function that may assign only seeds and return only rows."""
        raise _needs_trace()

    def has_sparse_gradient(self, model: keras.Model, function: Step, piece: Data) -> bool:
        """Whether a weight's gradient would have one slice for each id that the function reads."""
        return False

    def planner(self, model: keras.Model, settings: Settings, messages: Messages, /) -> Planner:
        raise _needs_trace()

    # For `verify` and `recalibrate_statistics`

    def for_comparing(self, copy: keras.Model) -> Context:
        """Runs a copy of a model on one device and at full precision."""
        raise _needs_trace()

    def running_total(self, shape: Sequence[int]) -> "RunningTotal":
        raise _needs_trace()

    def data_set(
        self, model: keras.Model, adapter: DataAdapter, steps: int | None
    ) -> Iterable[Data]:
        """Returns up to so many batches from one of Keras's data adapters, ready for the model."""
        first = itertools.islice(adapter.get_numpy_iterator(), steps)
        return (self.as_tensors(batches.preprocess(model, batch)) for batch in first)


class RunningTotal(Protocol):
    """Gets numbers out of a compiled step, without being part of the model's state."""

    def add(self, tensor: Tensor) -> None:
        """Is called within the step."""

    def numpy(self) -> np.ndarray: ...


def _needs_trace() -> NotImplementedError:
    return NotImplementedError("Only a backend that `can_trace` is asked for this.")
