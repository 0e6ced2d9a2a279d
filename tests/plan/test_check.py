"""Plans that are broken on purpose, and what comes of a bug of ours."""

import dataclasses

import models
import pytest
import tensorflow as tf
from planning import check as check_against_itself
from reference import assert_same, regression, state_of

from keras_accum import with_accumulation
from keras_accum.backend.tensorflow.classify import rule_table
from keras_accum.backend.tensorflow.graph.totals import Reduced
from keras_accum.plan import schedule
from keras_accum.plan.check import BrokenPlan, check
from keras_accum.plan.nodes import Branch, Kind, Loop, Node, Port

pytestmark = pytest.mark.each_value


class Sample:
    """`w += sum(noise * (h - sum(h)))`, where `h` is made from `w`. That takes two loops."""

    def __init__(self):
        self.nodes = []
        self.read = self.add(Kind.ONCE, reads=("w",))
        self.h = self.add(Kind.ROW, self.read)
        self.noise = self.add(Kind.ROW, is_repeatable=False)
        self.mean = self.add(Kind.MEET, self.h, self.noise)
        self.centered = self.add(Kind.ROW, self.h, self.mean, self.noise)
        self.total = self.add(Kind.MEET, self.centered)
        self.write = self.add(Kind.ONCE, self.total, is_effect=True, writes=("w",))
        self.new = self.add(Kind.ONCE, reads=("w",))
        kept = Port(self.noise)
        self.first = Loop([self.h, self.noise, self.mean], keeps=[kept], before=[self.read])
        self.second = Loop([self.h, self.centered, self.total], reads=[kept], frees=[kept])
        self.rest, self.results, self.pinned = [self.write, self.new], [Port(self.new)], []

    def add(self, kind, *parents, **fields):
        action = Reduced("Sum", tf.float32, (), buffer=0) if kind is Kind.MEET else None
        self.nodes.append(Node(kind, action, list(map(Port, parents)), **fields))
        return self.nodes[-1]

    def check(self):
        check(self.nodes, [self.first, self.second], self.rest, self.results, self.pinned)


def draw_again(plan):
    plan.second.reads.clear()
    plan.second.nodes.insert(0, plan.noise)


def use_a_meet_in_its_own_loop(plan):
    plan.first.nodes.append(plan.centered)


BREAKS = [
    ("before it is ready", lambda plan: plan.first.before.clear()),
    ("before it is ready", lambda plan: plan.second.nodes.remove(plan.h)),
    ("before it is ready", use_a_meet_in_its_own_loop),
    ("not kept", lambda plan: plan.first.keeps.clear()),
    ("does not compute", lambda plan: plan.first.keeps.append(Port(plan.centered))),
    ("out of order", lambda plan: plan.rest.reverse()),
    ("must follow", lambda plan: plan.read.after.append(plan.mean)),
    ("effect is lost", lambda plan: plan.rest.remove(plan.write)),
    ("happens again", lambda plan: plan.rest.insert(0, plan.write)),
    ("happens again", draw_again),
    ("keep its bits", lambda plan: plan.pinned.append(Port(plan.h))),
    ("two totals", lambda plan: plan.first.nodes.append(plan.add(Kind.MEET, plan.h))),
    ("without a meet", lambda plan: plan.results.append(Port(plan.h))),
    ("without a meet", lambda plan: plan.write.inputs.append(Port(plan.centered))),
    ("within a loop", lambda plan: plan.second.nodes.append(plan.new)),
    ("outside a loop", lambda plan: plan.rest.insert(0, plan.h)),
    (
        "outside the branch",
        lambda plan: setattr(plan.h, "guard", (Branch(Port(plan.read), 0, None),)),
    ),
]


@pytest.mark.parametrize(("complaint", "damage"), BREAKS)
def test_the_check_objects_to(complaint, damage):
    plan = Sample()
    plan.check()
    damage(plan)
    with pytest.raises(BrokenPlan, match=complaint):
        plan.check()


def without_the_updates(place_between):
    return lambda *args: [node for node in place_between(*args) if not node.is_effect]


@pytest.mark.parametrize("bug", [without_the_updates, lambda _: dataclasses.replace])
def test_a_bug_in_planning_says_that_it_is_ours_and_trains_nothing(bug, monkeypatch):
    monkeypatch.setattr(schedule, "place_between", bug(schedule.place_between))
    model = with_accumulation(models.Own())
    model.compile("sgd", micro_batch_size=3)
    before = state_of(model)
    with pytest.raises(RuntimeError, match=r"a bug in keras_accum.*Please report"):
        model.train_on_batch(*regression())
    assert_same(state_of(model), before)


@pytest.mark.with_a_bug
def test_a_rule_that_raises_leaves_nothing_behind(monkeypatch, caplog):
    def faulty(call):
        call.builder.require("This is left behind.", call.builder.constant(False, tf.bool))
        call.views.whole(call.inputs[0])
        raise IndexError

    monkeypatch.setitem(rule_table.RULES, "Tanh", faulty)
    planned = check_against_itself(lambda x: tf.tanh(tf.tanh(tf.sin(x))), regression()[0])
    assert "Tanh" in planned.whole
    assert caplog.text.count("The rule for `Tanh` failed") == 1 and "IndexError" in caplog.text
