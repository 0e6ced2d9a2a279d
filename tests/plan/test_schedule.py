"""Scheduling and keeping, on graphs of nodes that have no TensorFlow ops behind them."""

import functools
import itertools

import pytest
import tensorflow as tf
from reference import rng

from keras_accum.backend.tensorflow.graph.totals import Reduced
from keras_accum.plan import keeping, schedule
from keras_accum.plan.check import check
from keras_accum.plan.nodes import Kind, Node, Port

pytestmark = pytest.mark.each_value


class Graph(list):
    def add(self, kind, *parents, **fields):
        action = Reduced("Sum", tf.float32, ()) if kind is Kind.MEET else None
        self.append(Node(kind, action, list(map(Port, parents)), **fields))
        return self[-1]

    def row(self, *parents, work=1.0, **fields):
        return self.add(Kind.ROW, *parents, sizes=(1.0,), work=work, **fields)

    def meet(self, *parents):
        return self.add(Kind.MEET, *parents)

    def planned(self, keep_every="auto", pinned=()):
        """The loops and the rest, once they have passed the check."""
        nodes = schedule.needed(self, [self[-1]])
        loops = keeping.loops_for(nodes, schedule.meets_by_loop(nodes), pinned, keep_every)
        rest = schedule.place_between(nodes, loops)
        check(self, loops, rest, [Port(self[-1])], pinned)
        return loops, rest


def random_graph(seed):
    random, graph = rng(seed), Graph()
    graph.row(work=0)
    for _ in range(40):
        own = [node for node in graph if node.kind is Kind.ROW]
        shared = [node for node in graph if node.kind is not Kind.ROW]
        kind = random.choice(["row", "row", "meet", "once"])
        if kind == "row":
            parents = [random.choice(own[-3:]), random.choice(graph)]
            graph.row(*parents, work=random.choice([0, 1, 8]), is_repeatable=random.random() > 0.1)
        elif kind == "meet" or not shared:
            graph.meet(random.choice(own[-3:]))
        else:
            graph.add(Kind.ONCE, *random.choice(shared, 2))
    graph.meet(*own[-2:])
    return graph


@functools.cache
def meets_in_a_row(node):
    return max(map(meets_in_a_row, node.parents()), default=0) + (node.kind is Kind.MEET)


@pytest.mark.parametrize("keep_every", [1, 2, "auto"])
def test_random_graphs_take_the_fewest_loops_and_free_all_that_they_keep(keep_every):
    for seed in range(100):
        graph = random_graph(seed)
        loops, _ = graph.planned(keep_every)
        assert sum(bool(loop.meets) for loop in loops) == meets_in_a_row(graph[-1])
        assert sum(len(loop.keeps) - len(loop.frees) for loop in loops) == 0


def test_a_meet_joins_the_loop_that_computes_its_input_anyway():
    graph = Graph()
    count, hidden = graph.meet(graph.row()), graph.row(work=8)
    logged, gradient = graph.meet(hidden), graph.meet(graph.row(hidden, count))
    unused, result = graph.meet(hidden), graph.add(Kind.ONCE, logged, gradient)
    (first, second), rest = graph.planned()
    assert (first.meets, second.meets, rest) == ([count], [logged, gradient], [result])
    assert hidden not in first.nodes and unused not in second.nodes


@pytest.mark.parametrize("reason", [None, "draws", "pinned", "asked"])
def test_a_tensor_is_computed_again_unless_there_is_a_reason_to_keep_it(reason):
    graph = Graph()
    hidden = graph.row(work=8, is_repeatable=reason != "draws")
    graph.meet(graph.row(hidden, graph.meet(hidden)))
    pinned = [Port(hidden)] * (reason == "pinned")
    (first, second), _ = graph.planned(1 if reason == "asked" else "auto", pinned)
    assert first.keeps == second.reads == [Port(hidden)] * bool(reason)
    assert (hidden in second.nodes) == (not reason)


def test_a_deep_chain_is_kept_in_segments():
    """Each of 36 stages needs a meet on the way forward and on the way back."""
    graph = Graph()
    stages, x = [], graph.row(work=0)
    for _ in range(36):
        stages.append(graph.row(x, work=8))
        x = graph.row(stages[-1], graph.meet(stages[-1]))
    for stage in reversed(stages):
        x = graph.row(x, stage, graph.meet(graph.row(x, stage)), work=8)
    graph.meet(x)

    def most_kept_and_work(keep_every):
        loops, _ = graph.planned(keep_every)
        kept = itertools.accumulate(len(loop.keeps) - len(loop.frees) for loop in loops)
        return max(kept), sum(node.work for loop in loops for node in loop.nodes)

    (everything, least_work), (few, work) = most_kept_and_work(1), most_kept_and_work("auto")
    assert everything >= 36 and few <= 2 * 36**0.5 and work <= 2 * least_work
