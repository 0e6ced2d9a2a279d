"""What the window needs of a backend, beyond `keras.ops`."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import keras
import numpy as np

from keras_accum._support.aliases import Context, Data, Function, Tensor, Variable

T = TypeVar("T")


class Runtime:
    """One optimizer's view of its devices, and of the code that is being traced or run.

    Code runs either on each replica or across replicas, which means once for all of them. On a
    single device the two are the same, and `once` and `each` are plain calls. This class is that
    case, with every op run at once, and a backend overrides what differs.
    """

    @property
    def replicas(self) -> int:
        """The number of replicas that run the present step, over all workers."""
        return 1

    @property
    def replicas_in_all(self) -> int:
        """The same, also where it is asked outside the devices' scope."""
        return 1

    def is_tracing(self) -> bool:
        """Whether ops go into a graph, so that tensors have no values yet."""
        return False

    # Moving between the replicas and the code across them

    def scope(self) -> Context:
        """Enters the code across replicas from outside any step."""
        return contextlib.nullcontext()

    def create(self, make: Callable[[], T]) -> T:
        """Calls a function that makes variables. It runs at once, even during a trace."""
        return make()

    def once(self, function: Callable[[], T]) -> T:
        """Waits for all replicas, and calls the function across them."""
        return function()

    def once_in_order(self, action: Callable[[], None]) -> None:
        """Like `once`, and the action's ops also wait for all that the replicas' ops wait for."""
        action()

    def each(self, function: Function, *args: Data) -> Data:
        """From across replicas, calls the function on each of them."""
        return function(*args)

    def first(self, per_replica: Data) -> Data:
        """Returns the first replica's part of what `each` gave."""
        return per_replica

    def evaluate(self, function: Callable[[], Tensor]) -> np.ndarray:
        """Runs the function on each replica now, and returns the first one's result."""
        return keras.ops.convert_to_numpy(function())

    # Exchanges, which each replica must call

    def total(self, value: Tensor) -> Tensor:
        """Sums a small tensor over the replicas."""
        return value

    def gather(self, value: Tensor) -> Tensor:
        """Concatenates the replicas' tensors along their first axis."""
        return value

    def exchange(self, gradients: list[Tensor]) -> list[Tensor]:
        """Sums gradients over the replicas."""
        return gradients

    def already_summed(self) -> Context:
        """Stops an optimizer from summing gradients that the replicas share already."""
        return contextlib.nullcontext()

    # Variables

    def has_values(self, variables: Sequence[Variable]) -> bool:
        """Whether they are initialised. Those that are made during a trace may not be yet."""
        return True

    def read(self, variable: Variable) -> Tensor:
        """Returns the value that the variable has now. On a replica it is that replica's."""
        return variable.value

    def increase(self, variable: Variable, amount: Tensor) -> None:
        """Adds to the variable in place."""
        variable.assign_add(amount)

    def on_device_of(self, variable: Variable) -> Context:
        """Puts new ops and variables on this variable's device."""
        return contextlib.nullcontext()

    def restored_on_error(self, variables: Iterable[Variable]) -> Context:
        """Puts the variables back as they were if the block raises."""
        return contextlib.nullcontext()

    # Control flow and updates

    def when(
        self,
        condition: Tensor,
        action: Callable[[], None],
        otherwise: Callable[[], None] = lambda: None,
    ) -> None:
        """Runs one of two actions, both of which may assign variables."""
        action() if condition else otherwise()

    def dense(self, gradient: Tensor) -> Tensor:
        """Sums the slices of a sparse gradient into a tensor of its variable's shape."""
        return keras.ops.convert_to_tensor(gradient, sparse=False)

    def apply(
        self, optimizer: keras.Optimizer, gradients: Sequence[Tensor], variables: Sequence[Variable]
    ) -> None:
        """Calls the method that this backend's `fit` does, which a subclass may override."""
        optimizer.apply(list(gradients), list(variables))

    def fused_update(
        self,
        optimizer: keras.Optimizer,
        step: Function,
        gradient: Tensor,
        variable: Variable,
        rate: Tensor,
    ) -> bool:
        """Does what the optimizer's `step` would do in a single kernel, or returns False."""
        return False
