"""`Training`: how one compiled model accumulates."""

import functools
from collections.abc import Hashable

import keras

from keras_accum._support import checks
from keras_accum._support.aliases import Data, Logs, Run
from keras_accum._support.messages import Messages
from keras_accum._support.settings import Settings
from keras_accum.backend import backend
from keras_accum.training import methods
from keras_accum.training.phase import PHASES, Phase
from keras_accum.training.runner import Runner


class Training:
    """Gives Keras its functions, and runs the steps that the user calls by hand.

    Attributes:
        optimizer: The one that the model had when this was made.
        phases: What the runners of each phase share.
    """

    def __init__(self, model: keras.Model, settings: Settings, is_silent: bool = False) -> None:
        self.model, self.settings, messages = model, settings, Messages(is_silent)
        self.optimizer: keras.Optimizer | None = getattr(model, "optimizer", None)
        self._planner = functools.cache(lambda: backend.planner(model, settings, messages))
        self.phases = {
            name: Phase(name, model, settings, messages, self._planner) for name in PHASES
        }
        self._by_hand: dict[Hashable, Run] = {}
        if settings.memory_limit:
            checks.require_trace("`memory_limit`")
        if settings.split and backend.can_trace:
            self._planner()  # It refuses what cannot work.

    @property
    def micro_batch_size(self) -> int | None:
        return self._planner().micro_batch_size if self.settings.split else None

    def runner(self, phase: str, method: Run, is_by_hand: bool = False) -> Runner:
        if phase == "train":
            checks.require_stream_or_trace(self.settings.hold_batches)
        return Runner(self.phases[phase], method, is_by_hand)

    def function(self, phase: str) -> Run | None:
        """Returns what Keras is to call for each batch, or None if its own function will do.

        That one calls the step's method, which leads to `call_by_hand`.
        """
        if self._is_left_to_keras(phase) or not backend.can_trace:
            return None
        runner = self.runner(phase, getattr(self.model, f"{phase}_step"))
        function = runner.feed if phase == "predict" else runner.run_iterator
        return backend.for_keras(self.model, phase, function)

    def call_by_hand(self, phase: str, method: Run, *arguments: Data) -> Logs:
        """Runs in place of a step method, with the same arguments and results."""
        if self._is_left_to_keras(phase):
            with methods.running(self.model):
                return method(*arguments)
        # What is traced within the user's function, or has arguments of theirs, cannot be reused.
        if backend.runtime(self.model).is_tracing() or isinstance(method, functools.partial):
            return self._new_by_hand(phase, method)(*arguments)
        key = phase, getattr(method, "__func__", method), backend.is_in_users_function()
        if key not in self._by_hand:
            self._by_hand[key] = self._new_by_hand(phase, method)
        return self._by_hand[key](*arguments)

    def _new_by_hand(self, phase: str, method: Run) -> Run:
        runner = self.runner(phase, method, is_by_hand=True)

        def step(data: Data) -> Logs:
            runner.begin()
            return runner.feed(data)

        return backend.by_hand(self.model, phase, step)

    def _is_left_to_keras(self, phase: str) -> bool:
        if phase == "train":
            return False
        if not backend.can_trace:
            return phase == "predict" or self.settings.hold_batches is not False
        return phase == "predict" and not (self.settings.split or self.settings.memory_limit)

    def reset_logs(self) -> None:
        """Forgets what the open windows have logged, as Keras does with its metrics."""
        for phase in self.phases.values():
            phase.log.reset()
            if phase.epoch:
                phase.holder.latest = None
