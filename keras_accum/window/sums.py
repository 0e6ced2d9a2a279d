"""The state of the open window: its counters, and the gradients that have been added up so far."""

from collections.abc import Sequence

import keras
from keras import ops

from keras_accum._support import keras_internals
from keras_accum._support.aliases import Tensor, Variable
from keras_accum._support.dtypes import COUNT, wide
from keras_accum.window.held import Held
from keras_accum.window.pending_moments import PendingMoments
from keras_accum.window.runtime import Runtime
from keras_accum.window.variables import as_int, counter, is_overwritten, per_replica


class Window:
    """Weighted sums of gradients. The window's mean is `sums / weight`, both over all replicas.

    Checkpoints know these attributes by their names.

    Attributes:
        pending: The number of micro-batches that it holds.
        length: The number at which it is full, which is fixed when it opens.
        rows: The number of samples that it holds, if `samples_per_update` counts them.
        weight: The sum of the micro-batches' weights.
        moments: The pooled moments of the model's BatchNormalization layers.
        held: The batches that wait in place of their gradients. `pending` does not count them.
        sums: One accumulator for each of the optimizer's variables.
        seen: For each variable, how many micro-batches had a gradient for it. A variable that
            had none must not be updated, as it would be with a gradient of zero.
        is_weighed_by_samples: Whether it comes from a file of format 1 that JAX wrote, where
            `count_samples` weighed each batch. The rest of it must then be weighed so too.
    """

    def __init__(self, runtime: Runtime, moments: PendingMoments | None = None) -> None:
        self.runtime, self.moments, self.held = runtime, moments or PendingMoments(runtime), Held()
        self.pending = counter("pending_steps")
        self.length = counter("window_length")
        self.rows = counter("window_rows")
        self.weight = per_replica("window_weight", (), wide())
        self.sums: list[keras.Variable] = []
        self.seen: keras.Variable = None
        self.is_weighed_by_samples = False

    def build(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            name = getattr(variable, "path", variable.name).replace("/", "_") + "_accumulator"
            shape, dtype = variable.shape, "float64" if variable.dtype == "float64" else "float32"
            layout = keras_internals.layout_of(variable)
            with self.runtime.on_device_of(variable):
                if is_overwritten(variable):
                    total = keras.Variable("zeros", shape, dtype, trainable=False, name=name)
                else:
                    total = per_replica(name, shape, dtype, **layout)
            self.sums.append(total)
        self.seen = keras.Variable("zeros", (len(variables),), COUNT, trainable=False, name="seen")

    def state(self) -> list[keras.Variable]:
        scalars = [self.pending, self.length, self.rows, self.weight]
        return scalars if self.seen is None else [*scalars, self.seen, *self.sums]

    def open_moments(self) -> list[keras.Variable]:
        """Returns the moments as one more variable, for as long as the window holds any."""
        is_open = self.moments.rows and not self.runtime.is_tracing() and as_int(self.pending)
        return [self.moments.as_variable()] if is_open else []

    def add(self, index: int, gradient: Tensor, factor: Tensor | None) -> None:
        """Adds `gradient * factor` to a sum in place. A factor of 0 also silences NaN."""
        total = self.sums[index]
        values = ops.cast(self.runtime.dense(gradient), total.dtype)
        if factor is not None:
            factor = ops.cast(factor, total.dtype)
            values = ops.where(factor == 0, ops.zeros_like(factor), values * factor)
        self.runtime.increase(total, values)

    def keep_maximum(self, index: int, value: Tensor) -> None:
        # Maxima cannot be saved in shares, so replicas agree on these few numbers at once.
        total = self.sums[index]
        values = self.runtime.gather(ops.cast(value, total.dtype)[None])
        total.assign(ops.maximum(total, ops.max(values, axis=0)))

    def add_weight(self, weight: Tensor) -> None:
        self.runtime.increase(self.weight, ops.convert_to_tensor(weight, wide()))

    def once_per_window(self) -> Tensor:
        """Returns a number that sums to 1 over the window's steps and replicas."""
        return ops.cast(ops.equal(self.pending, 0), wide()) / self.runtime.replicas

    def mean(self, variables: Sequence[Variable]) -> list[Tensor]:
        """Returns the window's gradient over all replicas, in the types of the variables."""
        runtime = self.runtime
        weight = runtime.total(runtime.read(self.weight))
        values = [self._read_sum(index) for index in range(len(self.sums))]
        summed = [i for i, variable in enumerate(variables) if not is_overwritten(variable)]
        for dtype in ("float32", "float64"):
            if group := [i for i in summed if self.sums[i].dtype == dtype]:
                divisor = ops.cast(weight, ops.dtype(weight) if dtype == "float32" else dtype)
                factor = ops.cast(ops.divide_no_nan(1.0, divisor), dtype)
                totals = runtime.exchange([values[i] for i in group])
                for i, total in zip(group, totals, strict=True):
                    with runtime.on_device_of(self.sums[i]):
                        values[i] = total * factor
        return [ops.cast(value, v.dtype) for value, v in zip(values, variables, strict=True)]

    def clear(self, means: Sequence[Tensor] = ()) -> None:
        """Empties the window. `means` is what `mean` gave this replica, if it has been called."""
        taken = dict(zip(map(id, self.sums), means, strict=False))
        for variable in self.state():
            with self.runtime.on_device_of(variable):
                self._set_to_zero(variable, taken.get(id(variable)))
        self.moments.clear()

    def _read_sum(self, index: int) -> Tensor:
        """Returns this replica's sum without copying it."""
        return self.sums[index].value

    def _set_to_zero(self, variable: keras.Variable, mean: Tensor | None) -> None:
        """Clears one variable. For a sum, `mean` is the tensor computed from it, if any."""
        variable.assign(ops.zeros(variable.shape, variable.dtype))
