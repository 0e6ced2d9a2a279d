"""Marks blocks, which run on each micro-batch by itself without a proof that they may.

While a step is traced, each tensor that enters or leaves a block passes through a marker, which is
called an edge. `classify/rules/blocks.py` reads them.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf
from keras import layers

from keras_accum._support import hooks, keras_internals
from keras_accum._support.aliases import Data, Function
from keras_accum.backend.tensorflow.graph import markers
from keras_accum.backend.tensorflow.runtime import keras_on_tf
from keras_accum.layers import marks, stock_layers
from keras_accum.plan.errors import Refused
from keras_accum.plan.report import Reason
from keras_accum.statistics import norm_layers

_Edge = Callable[[tf.Tensor], tf.Tensor]
_OF_MARK = {marks.ROW_WISE: Reason.VOUCHED, marks.WHOLE_BATCH: Reason.WHOLE}


def is_block(layer: keras.Layer) -> bool:
    """Whether `marking` may give the layer's calls edges."""
    return isinstance(layer, layers.BatchNormalization) or _trust_in(layer) is not None


def _trust_in(layer: keras.Layer) -> Reason | None:
    if mark := marks.mark_of(layer):
        return _OF_MARK[mark]
    return Reason.STOCK if stock_layers.is_row_wise(layer) else None


@contextlib.contextmanager
def marking(
    model: keras.Layer,
    pools: Callable[[keras.Layer], bool] = lambda _: False,
    rows: int | None = None,
    by_batch: Data = None,
) -> Iterator[list[Reason]]:
    """Gives the model's blocks their edges. It yields a growing list of why each is trusted.

    A BatchNormalization layer is a block if it `pools`, and otherwise is traced as it is written.
    `rows` is their number, if the trace knows it. A block must not, since it gets fewer.
    If the step's data is given as `by_batch`, the model's own call is a block.
    """
    marker = _BlockMarker(rows)
    with contextlib.ExitStack() as stack:
        for layer in keras_internals.all_layers(model):
            if isinstance(layer, layers.BatchNormalization):
                hook = functools.partial(marker.batch_norm, layer, pools(layer))
                stack.enter_context(hooks.intercept(layer, "call", hook, layers.BatchNormalization))
            if trust := _trust_in(layer):
                hook = functools.partial(marker.block, trust, layer, layer.name)
                stack.enter_context(hooks.intercept(layer, "call", hook))
        if by_batch is not None:
            hook = functools.partial(marker.whole_model, model, by_batch)
            stack.enter_context(hooks.intercept(model, "call", hook))

        def handle(mark: str, /, *args: Data, **kwargs: object) -> Data:
            return marker.block(_OF_MARK[mark], model, *args, **kwargs)

        stack.enter_context(marks.handling_functions(handle))
        yield marker.blocks


class _BlockMarker:
    """Marks the blocks of one trace. Each is known by its place in `blocks`."""

    def __init__(self, rows: int | None) -> None:
        self._rows = rows
        self.blocks: list[Reason] = []
        self._is_in_block = self._must_see_all = False
        self._inputs: list[tf.Tensor] = []

    def whole_model(
        self, model: keras.Layer, data: Data, call: Function, /, *args: object, **kwargs: object
    ) -> Data:
        """Calls the model as a block whose results may have the rows of any input of the step."""
        has_targets = isinstance(data, tuple | list) and len(data) > 1
        ordered = _parts([data[1] if has_targets else None, data])
        self._inputs = [_with_open_rows(tensor) for tensor in ordered if tensor.shape.rank]

        def opened(*args: object, **kwargs: object) -> Data:
            return _through(_with_open_rows, call(*args, **kwargs))

        args, kwargs = _through(_with_open_rows, (args, kwargs)) if self._rows else (args, kwargs)
        return self.block(Reason.BY_BATCH, model, model.name, opened, *args, **kwargs)

    def block(
        self,
        trust: Reason,
        owner: keras.Layer,
        name: str,
        function: Function,
        /,
        *args: object,
        **kwargs: object,
    ) -> Data:
        """Calls the function between edges. `owner` holds the weights that it may use."""
        if trust == Reason.WHOLE:
            with self._seeing_all(name):
                return function(*args, **kwargs)
        if self._is_in_block or self._must_see_all or tf.executing_eagerly():
            return function(*args, **kwargs)
        rows = next(filter(None, map(self._known_rows, _parts((args, kwargs)))), None)
        if rows:
            args, kwargs = _through(self._without_rows, (args, kwargs))
        tensors = [t for t in _parts((args, kwargs)) if t.shape.rank and None in t.shape]
        if not tensors:
            return function(*args, **kwargs)
        number, losses = len(self.blocks), _count_losses(owner)
        self.blocks.append(trust)
        markers.mark(trust, self._inputs if trust == Reason.BY_BATCH else tensors, number)
        edges = itertools.count()

        def edge(side: str) -> _Edge:
            return lambda tensor: markers.edge(side, tensor, number, next(edges))

        args, kwargs = _through(edge("in"), (args, kwargs), edge("indices"))
        with self._inside(owner, edge("weight")):
            results = function(*args, **kwargs)
        if any(tensor.shape[0] is None for tensor in tensors):
            _check_results(trust, name, results, any(map(int.__gt__, _count_losses(owner), losses)))
        results = _through(edge("out"), results)
        markers.mark("end", tensors[:1], number)
        return _through(functools.partial(_with_rows, rows), results) if rows else results

    @contextlib.contextmanager
    def _inside(self, owner: keras.Layer, edge: _Edge) -> Iterator[None]:
        """Within the block, the owner's trainable weights come in by this edge."""
        with contextlib.ExitStack() as stack:
            for variable in owner.weights:
                if variable.trainable:
                    _enter_weight(stack, variable, edge)
            stack.callback(setattr, self, "_is_in_block", False)
            self._is_in_block = True
            yield

    def _known_rows(self, tensor: tf.Tensor) -> int | None:
        length = tensor.shape[0] if self._rows and tensor.shape.rank else None
        return length if length and not length % self._rows else None

    def _without_rows(self, tensor: tf.Tensor) -> tf.Tensor:
        return _with_open_rows(tensor) if self._known_rows(tensor) else tensor

    @contextlib.contextmanager
    def _seeing_all(self, name: str) -> Iterator[None]:
        """Within the block, no other one begins."""
        if self._is_in_block:
            raise Refused(
                f"'{name}' is marked `whole_batch`, but it lies within a call that is marked "
                "`row_wise` and so sees only a micro-batch. Take one of the two marks off."
            )
        outer, self._must_see_all = self._must_see_all, True
        try:
            yield
        finally:
            self._must_see_all = outer

    def batch_norm(
        self,
        layer: layers.BatchNormalization,
        pools: bool,
        call: Function,
        inputs: tf.Tensor,
        training: bool | None = None,
        mask: tf.Tensor = None,
    ) -> tf.Tensor:
        """Stands in for BatchNormalization's own `call`."""
        pools, is_training = pools and not self._must_see_all, training and layer.trainable
        if is_training and self._is_in_block and not pools:
            raise Refused(
                f"Layer '{layer.name}' is to normalise by the whole batch, but it lies within a "
                "call that is marked `row_wise`. Mark only the parts before and after it, or pass "
                '`batch_norm="pooled"`.'
            )
        call = functools.partial(call, training=training)
        if not (is_training and pools) or tf.executing_eagerly():
            return call(inputs, mask=mask)
        moments: list[tf.Tensor] = []

        def note(_: keras.Layer, inputs: tf.Tensor, mask: tf.Tensor, *of_batch: tf.Tensor) -> None:
            moments.extend([norm_layers.count(layer, inputs, mask), *of_batch])

        with norm_layers.watching([layer], note):
            outputs = self.block(Reason.POOLED, layer, layer.name, call, inputs, mask=mask)
        _update_from_pooled(layer, *moments[:3])
        return outputs


def _with_open_rows(tensor: tf.Tensor) -> tf.Tensor:
    if not tensor.shape.rank or tensor.shape[0] is None:
        return tensor
    return tf.raw_ops.PlaceholderWithDefault(input=tensor, shape=[None, *tensor.shape[1:]])


def _with_rows(rows: int, tensor: tf.Tensor) -> tf.Tensor:
    is_open = tensor.shape.rank and tensor.shape[0] is None
    return tf.ensure_shape(tensor, [rows, *tensor.shape[1:]]) if is_open else tensor


def _update_from_pooled(
    layer: layers.BatchNormalization, count: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor
) -> None:
    """Moves the statistics by marked moments, which the plan replaces by the whole batch's."""
    width = layer.moving_mean.shape
    moments = tf.broadcast_to(count, width), tf.reshape(mean, width), tf.reshape(variance, width)
    norm_layers.take_step(layer, *markers.mark("moments", list(map(tf.stop_gradient, moments))))


def _parts(structure: Data) -> list[tf.Tensor]:
    leaves = tf.nest.flatten(structure, expand_composites=True)
    return [leaf for leaf in leaves if isinstance(leaf, tf.Tensor)]


def _through(edge: _Edge, structure: Data, for_indices: _Edge | None = None) -> Data:
    """Passes all tensors of a structure through an edge, together with their Keras masks.

    The indices of a sparse tensor may have an edge of their own.
    """

    def one(leaf: Data) -> Data:
        if for_indices and isinstance(leaf, tf.SparseTensor):
            return tf.nest.map_structure(
                lambda part: (for_indices if part is leaf.indices else edge)(part),
                leaf,
                expand_composites=True,
            )
        if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
            return tf.nest.map_structure(edge, leaf, expand_composites=True)
        if not isinstance(leaf, tf.Tensor):
            return leaf
        result, mask = edge(leaf), keras_internals.get_mask(leaf)
        if mask is not None:
            keras_internals.set_mask(result, edge(mask))
        return result

    return tf.nest.map_structure(one, structure)


def _enter_weight(stack: contextlib.ExitStack, variable: keras.Variable, enter: _Edge) -> None:
    """Lets a weight in by an edge, so that its gradient is summed where it leaves by that edge."""
    entered = enter(tf.convert_to_tensor(keras_on_tf.tf_variable(variable)))

    def assign(original: Function, value: tf.Tensor) -> tf.Tensor:
        nonlocal entered
        result = original(value)
        entered = enter(tf.convert_to_tensor(keras_on_tf.tf_variable(variable)))
        return result

    read = lambda _: tf.cast(entered, variable.dtype)  # noqa: E731
    stack.enter_context(hooks.intercept(variable, "value", read))
    stack.enter_context(hooks.intercept(variable, "assign", assign))


def _count_losses(owner: keras.Layer) -> list[int]:
    return [len(keras_internals.own_losses(layer)) for layer in keras_internals.all_layers(owner)]


def _check_results(trust: Reason, name: str, results: Data, adds_loss: bool) -> None:
    """Refuses a block whose results do not show one entry for each of its rows."""
    if trust == Reason.POOLED:
        return
    if trust == Reason.STOCK and any(t.shape[:1].is_fully_defined() for t in _parts(results)):
        raise ValueError(f"An argument of '{name}' holds the rows as a constant.")
    does = "is marked `row_wise`" if trust == Reason.VOUCHED else "runs on each batch apart"
    if adds_loss:
        raise Refused(
            f"'{name}' {does}, but it calls `add_loss`, which would see one micro-batch. Return "
            "the term for each row, and add its mean outside that call."
        )
    for result in filter(tf.is_tensor, tf.nest.flatten(results)):
        if not (isinstance(result, tf.Tensor) and result.shape.rank and result.shape[0] is None):
            raise Refused(
                f"'{name}' {does}, so all its results must be dense tensors with one entry for "
                f"each row. Received a {type(result).__name__} of shape {result.shape}. Return one "
                "value per row, and reduce outside that call."
            )
