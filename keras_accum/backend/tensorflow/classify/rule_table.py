"""All rules in one table, by the type of their op. An op without a rule runs whole."""

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.call import Rule
from keras_accum.backend.tensorflow.classify.endings import run_whole
from keras_accum.backend.tensorflow.classify.rules import (
    branches,
    effects,
    entrywise,
    indexing,
    lists,
    loops,
    matrices,
    neural,
    products,
    python_functions,
    ragged,
    random,
    reductions,
    reshapes,
    shapes,
    slices,
    sparse,
)
from keras_accum.backend.tensorflow.runtime import tf_internals

_FAMILIES = (
    *(entrywise, shapes, reshapes, slices, reductions, products, neural, indexing, ragged, sparse),
    *(random, lists, branches, loops, effects, python_functions),
)
RULES: dict[str, Rule] = {kind: rule for f in _FAMILIES for kind, rule in f.RULES.items()}
RULES |= matrices.ahead_of(RULES)


def find(op: tf.Operation) -> Rule:
    if op.type in RULES:
        return RULES[op.type]
    if tf_internals.is_function(op):
        return branches.inline
    return run_whole
