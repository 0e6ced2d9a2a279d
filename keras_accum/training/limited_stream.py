"""Keeps a streamed batch within `memory_limit`, by planning the stream's own step."""

import dataclasses

from keras_accum._support.aliases import Data, Logs, Step
from keras_accum._support.messages import Messages
from keras_accum.backend import backend
from keras_accum.backend.protocol import PlannedStep, Untraceable
from keras_accum.plan.errors import Refused
from keras_accum.training.frames import FoldingFrames
from keras_accum.training.stream import Stream


class LimitedStream:
    """Runs a batch that fits by the `compiled` stream, and any other on a plan of that stream."""

    def __init__(self, stream: Stream, compiled: Step, messages: Messages, is_eager: bool) -> None:
        if backend.runtime(stream.model).replicas_in_all > 1:
            raise Refused(
                "On several replicas, `memory_limit` cannot cut a batch that is streamed. Pass "
                "`hold_batches=True`, or leave the limit out."
            )
        self._stream, self._compiled, self._is_eager = stream, compiled, is_eager
        # The stream pools the moments itself, so its plan must do just what the trace does.
        settings = dataclasses.replace(stream.settings, batch_norm=None)
        self._planner = backend.planner(stream.model, settings, messages)
        self._plans: PlannedStep | None = None

    def __call__(self, data: Data) -> Logs:
        stream = self._stream
        if self._plans is None:
            backend.sketch(stream.model, stream, data)  # It makes the stream's variables.
            (folding := FoldingFrames(stream.model, stream.phase, stream)).prove()
            given = stream.phase, folding, (), self._is_eager, stream.more_state()
            self._plans = backend.planned_step(self._planner, *given)
        if isinstance(planned := self._plans.for_batch(data), Untraceable):
            raise Refused(
                f"`{stream.phase}_step` cannot be traced at {planned.place}, so no plan can keep "
                "to `memory_limit`. Change that line, or leave the limit out."
            ) from planned.error
        return self._compiled(data) if planned.is_uncut else planned.run()
