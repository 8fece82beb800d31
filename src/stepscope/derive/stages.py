"""What a rank of a pipeline computes: each forward and backward pass of one microbatch through one stage."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from stepscope.derive.memo import once_per_trace
from stepscope.derive.stage_marks import StageMarks, stage_marks
from stepscope.derive.stage_places import Place, common_place, numbered, possible_places
from stepscope.derive.waits.account import waits_of
from stepscope.knowledge.stage_names import Pass
from stepscope.model.arrays import UNKNOWN, Array, Ids, Integers, Mask, Times, follow, max_by, window_at
from stepscope.model.intervals import covered_by
from stepscope.model.kinds import Family
from stepscope.model.trace import Trace

__all__ = ["Pass", "Stages", "launched_work", "pipeline_places", "stages_of"]


@dataclass(frozen=True)
class Stages:
    """One row per computation, in the order of issue. A number that is not known is -1."""

    event: Ids  # the host event that marks it; without marks, its first operator or launch
    step: Ids  # a row of Steps
    stage: Integers  # counted over the whole model, so a rank of an interleaved schedule has several
    microbatch: Integers
    direction: Integers  # a Pass
    host_start: Times
    host_end: Times
    start: Times  # with a device, those of the work that it launched; else the host's
    end: Times
    busy: Times  # that work without communication; else the host's time without its waits for other ranks

    def __len__(self) -> int:
        return len(self.event)

    def take(self, kept: Array) -> Self:
        return type(self)(*(getattr(self, column.name)[kept] for column in fields(self)))

    def issuing(self, times: Times) -> Ids:
        """The computation that the host was in at each time, or -1."""
        return window_at(self.host_start, self.host_end, times)


@once_per_trace
def _placed(trace: Trace) -> tuple[StageMarks, tuple[Place, ...]]:
    marks = stage_marks(trace)
    places = possible_places(trace, marks) if len(marks.event) else ()
    return numbered(marks, trace.events.step[marks.event], common_place(places)), places


def pipeline_places(trace: Trace) -> tuple[Place, ...]:
    """Each that this trace alone allows."""
    return _placed(trace)[1]


@once_per_trace
def stages_of(trace: Trace) -> Stages:
    marks = _placed(trace)[0]
    place = marks.event, trace.events.step[marks.event], marks.stage, marks.microbatch, marks.direction
    stages = Stages(*place, marks.start, marks.end, marks.start, marks.end, marks.end - marks.start)
    if not len(stages) or trace.states_order:
        return stages
    work, row = launched_work(trace, stages)
    if len(work):
        start, end, busy, ran = _on_device(trace, work, row, len(stages))
        return Stages(*place, marks.start, marks.end, start, end, busy).take(ran)
    return Stages(*place, marks.start, marks.end, marks.start, marks.end, _on_host(trace, marks))


def launched_work(trace: Trace, stages: Stages) -> tuple[Ids, Ids]:
    """The device work of the computations, without communication, and the computation of each.

    It goes by time, since the backward pass launches from a thread of its own.
    """
    if trace.states_order:
        return stages.event, np.arange(len(stages))
    events = trace.events
    work = events.timed(events.work[events.family[events.work] != int(Family.COMMUNICATION)])
    row = stages.issuing(follow(events.start, events.origin(work), UNKNOWN))
    return work[row >= 0], row[row >= 0]


def _on_device(trace: Trace, work: Ids, row: Ids, count: int) -> tuple[Times, Times, Times, Mask]:
    start, end = trace.events.start[work], trace.events.end(work)
    last = max_by(row, end, count)
    return -max_by(row, -start, count), last, covered_by(row, start, end, count), last != UNKNOWN


def _on_host(trace: Trace, marks: StageMarks) -> Times:
    waits = waits_of(trace)
    return marks.end - marks.start - (waits.for_peers | waits.for_device).within(marks.start, marks.end)
