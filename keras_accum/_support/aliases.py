"""Names for types that Keras leaves open, since they differ from backend to backend."""

import contextlib
from collections.abc import Callable, MutableMapping
from typing import Any, TypeAlias

# A tensor of the active backend.
Tensor: TypeAlias = Any
# A Keras variable, or one of the backend's own.
Variable: TypeAlias = Any
# What a step gets: tensors, nested as `fit` nests inputs, targets and weights.
Data: TypeAlias = Any
# What a step returns: its logs, or the outputs if it predicts.
Logs: TypeAlias = Any
# A function of one batch that reads and assigns Keras variables, on any backend.
Step: TypeAlias = Callable[[Data], Logs]
# A step's method, or what stands in for it. It takes a batch and returns logs or outputs.
# On JAX it also takes and returns the model's state.
Run: TypeAlias = Callable[..., Any]
# What `hooks.intercept` calls in place of a method. It gets the original as its first argument.
Hook: TypeAlias = Callable[..., Any]
Context: TypeAlias = contextlib.AbstractContextManager[Any]
# Any function, such as one of the user's that is only passed on.
Function: TypeAlias = Callable[..., Any]
# What `get_config` returns.
Config: TypeAlias = dict[str, Any]
# One object's group of arrays in a weights file.
Store: TypeAlias = MutableMapping[str, Tensor]
# What `fit` reads its data through. Keras does not export the class.
DataAdapter: TypeAlias = Any
