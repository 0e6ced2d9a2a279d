"""Cuts a step along a second axis, such as its tokens, where one row is too large.

The rules do not care which axis is cut. So the body of each loop over the rows is traced and
planned once more, with the positions of that axis in the place of rows.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_accum._support.aliases import Data, Function
from keras_accum.backend.tensorflow.classify import classifier
from keras_accum.backend.tensorflow.classify.builder import Target
from keras_accum.backend.tensorflow.classify.rules import random
from keras_accum.backend.tensorflow.emit.emitter import emit
from keras_accum.backend.tensorflow.emit.regions import Instruction
from keras_accum.backend.tensorflow.runtime import tf_internals
from keras_accum.backend.tensorflow.schedule import peaks, scheduler
from keras_accum.backend.tensorflow.schedule.program import Program
from keras_accum.backend.tensorflow.trace.signature import Signature
from keras_accum.plan import fitting, sizes
from keras_accum.plan.assumptions import Everything
from keras_accum.plan.memory import Allocation
from keras_accum.plan.nodes import Loop, Port


def lengths_to_cut(program: Program) -> list[int]:
    with_rows = [port for port, value in program.values.items() if value.axis is not None]
    shapes = [shape for port in with_rows if None not in (shape := _shape(program, port) or [None])]
    largest = max(shapes, key=np.prod, default=())
    return fitting.lengths_to_cut([spec.shape for spec in program.signature.specs], largest)


def _shape(program: Program, port: Port) -> list[Any] | None:
    """Returns the shape of a tensor in a micro-batch of one row, as far as it is known."""
    value = program.values.get(port)
    if value is None or value.shape is None or not value.has_rows or value.inside != port:
        return None

    def at_one_row(symbol: sizes.Symbol) -> sizes.Dim:
        return 1 if symbol in (program.batch, program.batch.local) else sizes.Size.of(symbol)

    dims = [sizes.substituted(dim, at_one_row) for dim in value.shape]
    return [dim if isinstance(dim, int) else None for dim in dims]


class Bodies:
    """Writes the bodies of a program's loops, each on a plan of its own.

    Args:
        length: That of the axis to cut.

    Attributes:
        part: How many of its positions one pass takes. It is a tensor of the graph being written.
    """

    def __init__(self, program: Program, length: int, keep_every: int | str) -> None:
        self._outer, self._length, self._keep_every = program, length, keep_every
        self._programs: dict[int, Program] = {}
        self.part: tf.Tensor = None
        runs = collections.Counter(node for loop in program.loops for node in loop.nodes)
        self._repeated_draws = {
            node
            for node, count in runs.items()
            if count > 1 and getattr(node.origin, "type", None) in random.RULES
        }

    def at_peaks(self, part: int) -> list[Sequence[Allocation]]:
        """Returns the tensors at the peak of each loop's body, once that has been written."""
        programs = (self._programs[id(loop)] for loop in self._outer.loops)
        return [peaks.planned(program, self._length, part).tensors for program in programs]

    def __call__(
        self, loop: Loop, body: Function, slices: Mapping[Port, tf.Tensor]
    ) -> Sequence[tf.Tensor]:
        known = {port: self._with_shape(port, tensor) for port, tensor in slices.items()}
        # An input that the model shifts by one position is a group of rows by itself.
        lengths = self._length, self._length + 1
        orders = {
            port: [axis, *(i for i in range(tensor.shape.rank) if i != axis)]
            for port, tensor in known.items()
            if tensor.shape.rank
            for axis in [i for i, dim in enumerate(tensor.shape) if dim in lengths][:1]
        }
        inputs = [tf.range(self._length), *(tf.transpose(known[p], o) for p, o in orders.items())]

        def with_positions_first(positions: tf.Tensor, *tensors: tf.Tensor) -> Data:
            undone = map(tf.transpose, tensors, map(np.argsort, orders.values()))
            return body(known | dict(zip(orders, undone, strict=True)), self._knowing_shapes)

        specs = [tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype) for tensor in inputs]
        groups = tuple(lengths.index(tensor.shape[0]) for tensor in inputs)
        signature = Signature(tuple(specs), groups, (...,) * len(inputs))
        function = tf.function(with_positions_first, autograph=False)
        concrete = function.get_concrete_function(*signature.at(lengths).specs)
        target = Target(
            in_xla=self._outer.is_compiled,
            refused=Everything(),
            rows=self._length,
            other_rows=lengths[1 : signature.group_count],
            has_fixed_rows=True,
            cuts_all_pairs=True,
            is_within_row=True,
            repeats_draws=not self._repeated_draws.isdisjoint(loop.nodes),
        )
        with tf_internals.without_strategy():
            classified = classifier.classify(concrete, signature, target)
            self._programs[id(loop)] = inner = scheduler.make_program(classified, self._keep_every)
            return inner.pack(emit(inner, [inputs], self.part))

    def _knowing_shapes(self, instruction: Instruction) -> Instruction:
        """Tells the inner trace the shapes that the outer plan has worked out."""

        def run(*inputs: tf.Tensor) -> Data:
            results = instruction.run(*inputs)
            if not instruction.writes:
                return results
            tensors = results if isinstance(results, list | tuple) else [results]
            return list(map(self._with_shape, instruction.writes, tensors))

        return instruction._replace(run=run)

    def _with_shape(self, port: Any, tensor: tf.Tensor) -> tf.Tensor:
        shape = _shape(self._outer, port)
        if not shape or tensor.dtype in (tf.variant, tf.resource):
            return tensor
        is_known = tensor.shape.is_subtype_of(tf.TensorShape(shape))
        return tensor if is_known else tf.ensure_shape(tensor, shape)
