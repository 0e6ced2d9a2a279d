"""What the window needs of a backend, beyond `keras.ops`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

import keras
import numpy as np

from keras_accum._support.aliases import Context, Tensor, Variable

T = TypeVar("T")


class Runtime(Protocol):
    """One optimizer's view of its devices, and of the code that is being traced or run.

    Code runs either on each replica or across replicas, which means once for all of them. On a
    single device the two are the same, and `once` and `each` are plain calls.
    """

    @property
    def replicas(self) -> int:
        """The number of replicas that run the present step, over all workers."""

    def is_tracing(self) -> bool:
        """Whether ops go into a graph, so that tensors have no values yet."""

    # Moving between the replicas and the code across them

    def scope(self) -> Context:
        """Enters the code across replicas from outside any step."""

    def create(self, make: Callable[[], T]) -> T:
        """Calls a function that makes variables. It runs at once, even during a trace."""

    def once(self, function: Callable[[], T]) -> T:
        """Waits for all replicas, and calls the function across them."""

    def together(self, action: Callable[[], None]) -> None:
        """Like `once`, and the action's ops also wait for all that the replicas' ops wait for."""

    def each(self, function: Callable[..., Any], *args: Any) -> Any:
        """From across replicas, calls the function on each of them."""

    def first(self, per_replica: Any) -> Any:
        """Returns the first replica's part of what `each` gave."""

    def evaluate(self, function: Callable[[], Tensor]) -> np.ndarray:
        """Runs the function on each replica now, and returns the first one's result."""

    # Exchanges, which each replica must call

    def total(self, value: Tensor) -> Tensor:
        """Sums a small tensor over the replicas."""

    def gather(self, value: Tensor) -> Tensor:
        """Concatenates the replicas' tensors along their first axis."""

    def exchange(self, gradients: list[Tensor]) -> list[Tensor]:
        """Sums gradients over the replicas."""

    def already_summed(self) -> Context:
        """Stops an optimizer from summing gradients that the replicas share already."""

    # Variables

    def has_values(self, variables: Sequence[Variable]) -> bool:
        """Whether they are initialised. Those that are made during a trace may not be yet."""

    def read(self, variable: Variable) -> Tensor:
        """Returns the value that the variable has now. On a replica it is that replica's."""

    def increase(self, variable: Variable, amount: Any) -> None:
        """Adds to the variable in place."""

    def beside(self, variable: Variable) -> Context:
        """Puts new ops and variables on this variable's device."""

    def restored_on_error(self, variables: Iterable[Variable]) -> Context:
        """Puts the variables back as they were if the block raises."""

    # Control flow and updates

    def when(
        self,
        condition: Tensor,
        action: Callable[[], None],
        otherwise: Callable[[], None] = ...,
    ) -> None:
        """Runs one of two actions, both of which may assign variables."""

    def dense(self, gradient: Tensor) -> Tensor:
        """Sums the slices of a sparse gradient into a tensor of its variable's shape."""

    def fused_update(
        self, optimizer: keras.Optimizer, step: Any, gradient: Tensor, variable: Variable, rate: Any
    ) -> bool:
        """Does what the optimizer's `step` would do in a single kernel, or returns False."""
