"""When the host issued each computation of a pipeline's stage: as the trace marks it, or else between messages."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from stepscope.derive.nesting import outermost
from stepscope.derive.stage_traffic import Issued, Traffic, issued_work, traffic_of
from stepscope.knowledge.stage_names import OWN_MARKS, WHOLE_PASSES, Pass, Source, mark_of
from stepscope.model.arrays import UNKNOWN, Ids, Integers, Mask, Times, follow, group_numbers, is_any, max_by, sum_by
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Trace

_MOST = 10**6  # stages or microbatches
# Where no backward passes tell how many forward ones there are.
_LEAST_FORWARD = 0.2  # of the longest
_LEAST_BUSY = 0.05  # all together, of the step


@dataclass(frozen=True)
class StageMarks:
    """In order of time. A number that is not known is -1."""

    event: Ids
    stage: Integers
    microbatch: Integers
    direction: Integers
    start: Times
    end: Times


def stage_marks(trace: Trace) -> StageMarks:
    if trace.states_order:
        return _whole_passes(trace)
    traffic = traffic_of(trace)
    if traffic or any(trace.names.find(name) >= 0 for name in OWN_MARKS):
        if marks := _marked(trace, traffic):
            return marks
        if traffic and len(issued_work(trace).event):
            return _between_messages(trace, traffic, issued_work(trace))
    return StageMarks(*np.zeros((6, 0), np.int64))


def _whole_passes(trace: Trace) -> StageMarks:
    events = trace.events
    rows = events.timed(events.work)
    direction = trace.names.classify(events.name[rows], lambda name: WHOLE_PASSES.get(name, -1), np.int64)
    kept = np.flatnonzero(direction >= 0)
    kept = kept[np.argsort(events.start[rows[kept]], kind="stable")]
    rows = rows[kept]
    stage, microbatch = _stated(trace, rows)
    return StageMarks(rows, stage, microbatch, direction[kept], events.start[rows], events.end(rows))


def _stated(trace: Trace, rows: Ids) -> list[Integers]:
    return [trace.arguments.integers(trace.events, rows, key).clip(-1, _MOST) for key in ("stage", "microbatch")]


def _marked(trace: Trace, traffic: Traffic | None) -> StageMarks | None:
    events, parsed = trace.events, cache(mark_of)
    rows = events.timed(np.flatnonzero(events.kind <= int(Kind.OP)))
    rows = rows[trace.track_device[events.track[rows]] < 0]
    sources = trace.names.classify(events.name[rows], lambda name: parsed(name).source)
    if not (source := sources.max(initial=0)):
        return None
    rows = rows[sources == source]
    rows = rows[np.lexsort((-events.duration[rows], events.start[rows]))]
    rows = rows[events.start[rows] >= np.maximum.accumulate(np.append([UNKNOWN], events.end(rows)[:-1] - 1_000))]
    names, inverse = np.unique(events.name[rows], return_inverse=True)
    _, direction, stage, microbatch = np.array([parsed(name) for name in trace.names.take(names)], np.int64)[inverse].T
    start, end = events.start[rows], events.end(rows)
    if source == Source.RECORDER:
        stage, microbatch = _stated(trace, rows)
    elif source == Source.FUNCTION and not (direction == Pass.FORWARD).any():
        return None
    if traffic and len(issued := issued_work(trace).start):
        if source == Source.SCHEDULE:
            first, last = np.searchsorted(issued, start), np.searchsorted(issued, end)
            middle = np.where(last > first, follow(issued, np.where(last > first, (first + last) // 2, -1)), start)
            start = np.maximum(start, traffic.last_edge(middle))
        else:
            end = np.where(direction == Pass.FORWARD, _with_loss(trace, traffic, rows, start, end), end)
    return StageMarks(rows, stage, microbatch, direction, start, end)


def _with_loss(trace: Trace, traffic: Traffic, rows: Ids, start: Times, end: Times) -> Times:
    """torch's last stage computes the loss after its forward pass has returned."""
    issued, step = issued_work(trace), trace.events.step[rows]
    limit = np.minimum(traffic.next_edge(end), np.append(np.where(step[1:] == step[:-1], start[1:], end[:-1]), end[-1]))
    ended: Times = follow(issued.end, np.searchsorted(issued.start, limit) - 1, UNKNOWN).clip(end, limit.clip(end))
    return ended


def _between_messages(trace: Trace, traffic: Traffic, issued: Issued) -> StageMarks:
    """Between two messages there is at most one backward pass, and a forward pass before or after it."""
    events = trace.events
    aside = np.flatnonzero(is_any(events.role, *map(int, (Role.OPTIMIZER, Role.GRADIENT_RESET, Role.DATA_LOADING))))
    rows = np.flatnonzero((events.step[issued.event] >= 0) & ~events.covered(aside).contains(issued.start))
    event, start, end = issued.event[rows], issued.start[rows], issued.end[rows]
    if not len(rows):
        return StageMarks(*np.zeros((6, 0), np.int64))
    step, place = events.step[event], np.arange(len(rows))
    gap, gaps = group_numbers(step, np.searchsorted(traffic.posted, start, "right"))
    back = _is_backward(trace, traffic, event)
    first_back = -max_by(gap[back], -place[back], len(gaps)).clip(-len(rows))
    last_back = max_by(gap[back], place[back], len(gaps))
    side = np.where(place < first_back[gap], 0, np.where(place <= last_back[gap], 1, 2))
    run, first = group_numbers(gap, side)
    is_backward = side[first] == 1
    kept = is_backward | _forward_runs(trace, step[first], is_backward, sum_by(run, issued.length[rows], len(first)))
    first, is_backward, end = first[kept], is_backward[kept], max_by(run, end, len(first))[kept]
    start, end = _up_to_messages(trace, traffic, step[first], start[first], end)
    unknown = np.full(len(first), -1)
    return StageMarks(event[first], unknown, unknown, is_backward.astype(np.int64), start, end)


def _is_backward(trace: Trace, traffic: Traffic, calls: Ids) -> Mask:
    events = trace.events
    nodes = events.with_role(Role.BACKWARD)
    if len(nodes := nodes[events.kind[nodes] == int(Kind.OP)]):
        return events.covered(outermost(events, nodes)).contains(events.start[calls])
    if len(events.of_kind(Kind.OP)):
        return np.zeros(len(calls), bool)
    return ~np.isin(events.track[calls], traffic.tracks)  # with launches alone, autograd's thread gives it away


def _forward_runs(trace: Trace, step: Ids, is_backward: Mask, length: Times) -> Mask:
    """A step has as many forward passes as backward ones: its longest runs of other work, before the last of those."""
    count, place = int(step.max(initial=0)) + 1, np.arange(len(step))
    if not is_backward.any():
        is_long = length >= _LEAST_FORWARD * max_by(step, length, count)[step]
        is_long &= (sum_by(step, length, count) >= _LEAST_BUSY * (trace.steps.end - trace.steps.start)[:count])[step]
        several: Mask = is_long & (sum_by(step, is_long, count)[step] > 1)
        return several
    may_be = ~is_backward & (place < max_by(step[is_backward], place[is_backward], count)[step])
    order = np.lexsort((-length, ~may_be, step))
    place[order] = np.arange(len(step)) - np.searchsorted(step[order], step[order])
    chosen: Mask = may_be & (place < sum_by(step, is_backward, count)[step])
    return chosen


def _up_to_messages(trace: Trace, traffic: Traffic, step: Ids, start: Times, end: Times) -> tuple[Times, Times]:
    """Python that runs between a message and an operator is part of the pass too."""
    if not len(step):
        return start, end
    continues = step[1:] == step[:-1]
    previous = np.where(np.append(False, continues), np.roll(end, 1), trace.steps.host_start[step])
    following = np.where(np.append(continues, False), np.roll(start, -1), end)
    before, after = traffic.last_edge(start), traffic.next_edge(end)
    return np.where(before >= previous, before, start), np.where(after <= following, after, end)
