"""Plans a function of tensors, and holds the plan to the function itself on the whole input."""

import keras
import numpy as np
import tensorflow as tf
from reference import assert_array_alike, scope

from keras_accum.backend.tensorflow.classify.builder import Target
from keras_accum.backend.tensorflow.classify.classifier import classify
from keras_accum.backend.tensorflow.emit.emitter import emit
from keras_accum.backend.tensorflow.runtime.snapshot import Snapshot
from keras_accum.backend.tensorflow.schedule import scheduler
from keras_accum.backend.tensorflow.trace import blocks, tracing
from keras_accum.backend.tensorflow.trace.signature import Signature
from keras_accum.plan import assumptions


class Planned:
    """`function` with its plan. `layers` are those that it calls, so that blocks are found."""

    def __init__(
        self, function, inputs, strategy=None, layers=(), xla=False, signature=None, **target
    ):
        self.strategy, self._target = strategy, target
        with scope(strategy):
            model = keras.Model()
            model.held = list(layers)
            model.compile(jit_compile=xla)

            def step(data):
                with blocks.marking(model, rows=rows):
                    return function(*data)

            signature = signature or Signature.of([tensors(inputs)])
            rows = target.get("rows") if target.get("has_fixed_rows") else None
            self.traced = tracing.trace(model, step, signature.at([rows]) if rows else signature)
        self._xla, self._signature = tracing.uses_xla(model), signature
        # The assumptions that inputs have broken.
        self.broken = set()
        self._plan()

    def _plan(self):
        replicas = self.strategy.num_replicas_in_sync if self.strategy else 1
        specs = [list(self._signature.specs)] * replicas, tf.TensorSpec((), "int32")
        with scope(self.strategy):
            self.program = scheduler.make_program(
                classify(
                    self.traced,
                    self._signature,
                    Target(replicas, self._xla, refused=self.broken, **self._target),
                )
            )
            self._run = tf.function(
                lambda shares, size: self.program.pack(emit(self.program, shares, size)),
                autograph=False,
            ).get_concrete_function(*specs)

    @property
    def whole(self):
        """The names of the ops that run on all rows."""
        return [note.op.name for note in self.program.notes if note.kind == "whole"]

    @property
    def loops(self):
        return len(self.program.loops)

    def run(self, inputs, size=3, shares=None):
        """On replicas the first gets a third of the rows, unless `shares` are given."""
        shares = shares or [inputs]
        if self.strategy and len(shares) == 1:
            edge = max(len_of(value) for value in inputs) // 3
            shares = [cut(inputs, self.program.signature, own) for own in ((0, edge), (edge, None))]
        backup = Snapshot(self.program.written_before_checks)
        try:
            return self._run([list(tensors(share)) for share in shares], tf.constant(size))
        except tf.errors.OpError as error:
            if not (broken := assumptions.broken(error.message, self.program.assumptions)):
                raise
        backup.restore()
        self.broken.add(broken)
        self._plan()
        return self.run(inputs, size, shares)

    def check(self, inputs, size=3, tolerance=1e-4, shares=None):
        """Results and variables must be those of the function as it was traced."""
        variables = [v for v in self.program.captures if isinstance(v, tf.Variable)]
        backup = Snapshot(variables)
        with tf.device(self.strategy.extended.worker_devices[0] if self.strategy else None):
            expected = self.traced(*tensors(inputs))
        used = {id(handle) for handle in self.traced.captured_inputs}
        variables = [variable for variable in variables if id(variable.handle) in used]
        after = [variable.numpy() for variable in variables]
        backup.restore()
        assert_alike(self.run(inputs, size, shares), expected, tolerance)
        assert_alike([variable.numpy() for variable in variables], after, tolerance)
        return self


def check(function, *inputs, size=3, tolerance=1e-4, **options):
    return Planned(function, inputs, **options).check(inputs, size, tolerance)


def tensors(inputs):
    return tuple(tf.constant(v) if isinstance(v, np.ndarray | np.generic) else v for v in inputs)


def len_of(value):
    return value.shape[0] if len(value.shape) else 1


def cut(inputs, signature, edges):
    def one(value):
        if not isinstance(value, tf.SparseTensor):
            return value[slice(*edges)]
        stop = value.shape[0] if edges[1] is None else edges[1]
        rest = value.shape[1:].as_list()
        return tf.sparse.slice(value, [edges[0], *[0] * len(rest)], [stop - edges[0], *rest])

    pairs = zip(inputs, signature.has_rows, strict=True)
    return [one(value) if has_rows else value for value, has_rows in pairs]


def assert_alike(ours, expected, tolerance):
    """Relative to each tensor's largest entry."""
    tf.nest.assert_same_structure(ours, expected)
    paths = tf.__internal__.nest.yield_flat_paths(expected, expand_composites=True)
    flat = (tf.nest.flatten(own, expand_composites=True) for own in (ours, expected))
    for path, a, b in zip(paths, *flat, strict=True):
        assert_array_alike(a, b, tolerance, path)


def differentiated(function):
    """Also returns the gradients of a loss on the results, for the inputs and any variables."""

    def both(*inputs):
        floats = floats_of(inputs)
        with tf.GradientTape() as tape:
            tape.watch(floats)
            results = function(*inputs)
            terms = [tf.reduce_mean(tf.sin(tf.cast(r, "float32"))) for r in floats_of(results)]
            loss = sum(terms, tf.constant(0.0))
        try:
            gradients = tape.gradient(loss, [*floats, *tape.watched_variables()])
        except (LookupError, NotImplementedError):  # TensorFlow has no gradient for an op.
            gradients = []
        return results, [tf.convert_to_tensor(g) for g in gradients if g is not None]

    return both


def floats_of(structure):
    leaves = tf.nest.flatten(structure, expand_composites=True)
    return [leaf for leaf in leaves if isinstance(leaf, tf.Tensor) and leaf.dtype.is_floating]
