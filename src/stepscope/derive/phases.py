"""The phases of a step: as the producer marked them, or else worked out from operators."""

from dataclasses import dataclass

import numpy as np

from stepscope.derive.nesting import nearest, outermost
from stepscope.derive.side_work import SideWork, side_work_of
from stepscope.derive.threads import driving_tracks
from stepscope.knowledge.python_frames import is_closure
from stepscope.model.arrays import UNKNOWN, Codes, Ids, Mask, Times, follow, is_any, max_by
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Kind, Phase, Role
from stepscope.model.trace import Trace

_PHASE_OF_ROLE = np.full(max(Role) + 1, Phase.OTHER, np.uint8)
_PHASE_OF_ROLE[Role.DATA_LOADING] = Phase.DATA_LOADING
_PHASE_OF_ROLE[[Role.FORWARD, Role.MODULE]] = Phase.FORWARD
_PHASE_OF_ROLE[Role.BACKWARD] = Phase.BACKWARD
_PHASE_OF_ROLE[[Role.OPTIMIZER, Role.GRADIENT_RESET]] = Phase.OPTIMIZER


@dataclass(frozen=True)
class Phases:
    """Stretches of host time, in order and without overlap, and the phase of every event."""

    start: Times
    end: Times
    phase: Codes
    step: Ids  # a row of Steps, or -1
    of_event: Codes  # device work has the phase of its launch
    are_marked: bool


def host_windows(trace: Trace) -> tuple[Times, Times]:
    """Where each step starts and ends on the host. One with no end there lasts as long as the step, or to the next."""
    steps = trace.steps
    start = steps.host_start.astype(np.int64)
    unmarked = np.minimum(steps.end, np.append(start[1:], steps.end[-1:]))
    return start, np.maximum(np.where(steps.host_end == UNKNOWN, unmarked, steps.host_end), start)


def find_phases(trace: Trace) -> Phases:
    events = trace.events
    driving = driving_tracks(trace)
    marked, closures = events.timed(events.of_kind(Kind.PHASE)), _steps_with_closures(trace)
    if len(marked):
        leading = np.zeros(len(trace.tracks), bool)
        leading[events.track[events.of_kind(Kind.STEP)]] = True
        rows = marked[leading[events.track[marked]]] if leading[events.track[marked]].any() else marked
        rows = rows[np.argsort(events.start[rows], kind="stable")]
        start, end, step = events.start[rows], events.end(rows), events.step[rows]
        phase = _PHASE_OF_ROLE[events.role[rows]]
    else:
        start, end, phase, step = _inferred(trace, driving, closures)
        leading = driving
    end = np.maximum.accumulate(end)
    start = np.maximum(start, np.concatenate([start[:1], end[:-1]]))
    if (side := side_work_of(trace)).whole.length:
        start, end, phase, step = _with_side_work(trace, side, start, end, phase)
    of_event = _phase_by_time(trace, leading, start, end, phase)
    # What names its own phase keeps it, and so does all inside it, whatever other threads do meanwhile.
    if not len(named := marked):
        roles = map(int, (Role.DATA_LOADING, Role.BACKWARD, Role.OPTIMIZER, Role.GRADIENT_RESET))
        names_itself = is_any(events.role, *roles) & driving[events.track]
        names_itself[closures] = False
        named = outermost(events, np.flatnonzero(names_itself))
    if len(named := named[~side.whole.contains(events.start[named])]):
        own = nearest(events, named)
        of_event[own >= 0] = _PHASE_OF_ROLE[events.role[own[own >= 0]]]
    of_event[closures] = Phase.OPTIMIZER
    _pass_to_device_work(trace, of_event)
    return Phases(start, end, phase, step, of_event, len(marked) > 0)


def _steps_with_closures(trace: Trace) -> Ids:
    """The calls of `optimizer.step(closure)`, inside which the forward and backward passes run."""
    events = trace.events
    updates = events.timed(events.with_role(Role.OPTIMIZER))
    if not len(updates):
        return updates
    backward = events.placed(events.with_role(Role.BACKWARD))
    found = [updates[:0]]
    for track in np.unique(events.track[updates]).tolist():
        # The backward pass may have a thread of its own, but one that also updates is another trainer.
        own = (events.track[backward] == track) | ~np.isin(events.track[backward], events.track[updates])
        starts, rows = np.sort(events.start[backward[own]]), updates[events.track[updates] == track]
        found.append(rows[np.searchsorted(starts, events.end(rows)) > np.searchsorted(starts, events.start[rows])])
    rows = np.concatenate(found)
    # An optimizer that a hook runs during the backward pass has no closure.
    return rows[nearest(events, backward)[rows] < 0] if len(rows) else rows


def _with_side_work(
    trace: Trace, side: SideWork, start: Times, end: Times, phase: Codes
) -> tuple[Times, Times, Codes, Ids]:
    """Evaluations and checkpoints take their time from whatever else ran in them, such as loading their data."""
    whole = side.whole
    edges = np.unique(np.concatenate([start, end, side.evaluation.start, side.evaluation.end, whole.start, whole.end]))
    begin = edges[:-1]
    stretch = np.searchsorted(start, begin, "right") - 1
    stretch[begin >= follow(end, stretch, UNKNOWN)] = -1
    stretch[side.evaluation.contains(begin)], stretch[side.checkpoint.contains(begin)] = len(start), len(start) + 1
    opens = np.flatnonzero(np.diff(stretch, prepend=-2) != 0)
    begin, finish, stretch = edges[opens], edges[np.append(opens[1:], [len(edges) - 1])], stretch[opens]
    begin, finish, stretch = begin[stretch >= 0], finish[stretch >= 0], stretch[stretch >= 0]
    first, last = host_windows(trace)
    step = np.searchsorted(first, begin, "right") - 1
    step[begin >= follow(last, step, UNKNOWN)] = -1
    return begin, finish, np.append(phase, np.array([Phase.EVALUATION, Phase.CHECKPOINT], np.uint8))[stretch], step


def _phase_by_time(trace: Trace, leading: Mask, start: Times, end: Times, phase: Codes) -> Codes:
    """Per event, the phase that it starts in. `leading` masks the tracks that the phases were taken from."""
    events = trace.events
    # On a thread of its own, a slice takes the phase that holds the whole of its outermost ancestor.
    anchor = np.arange(len(events))
    if (aside := ~leading[events.track] & (trace.track_device < 0)[events.track]).any():
        anchor[aside] = nearest(events, np.flatnonzero(aside & (events.parent < 0)))[aside]
    span = np.searchsorted(start, events.start[anchor], "right") - 1
    limit = follow(end, span, UNKNOWN)
    inside = np.where(aside, events.end(anchor) <= limit, events.start < limit) & (events.start != UNKNOWN)
    return np.where(inside & (events.kind != int(Kind.STEP)), follow(phase, span, 0), Phase.OTHER).astype(np.uint8)


def _pass_to_device_work(trace: Trace, of_event: Codes) -> None:
    events = trace.events
    of_event[(trace.track_device >= 0)[events.track]] = Phase.OTHER
    work = events.work
    of_event[work] = follow(of_event, events.origin(work), Phase.OTHER)
    if len(trace.device_operators):
        compiled = work[np.isin(events.operator[work], trace.device_operators, kind="table")]
        labels = {each.label: each for each in Phase}
        category = events.category[events.operator[compiled]]
        of_event[compiled] = trace.names.classify(category, lambda label: labels.get(label, Phase.OTHER))


def _inferred(trace: Trace, driving: Mask, closures: Ids) -> tuple[Times, Times, Codes, Ids]:
    """Loading, backward and the optimizer name themselves. Forward runs from the first operator that computes, up to
    the last that a module holds or that the backward pass differentiates."""
    events = trace.events
    is_driving, named = driving[events.track], _PHASE_OF_ROLE[events.role]
    named[closures], is_driving[closures] = Phase.OTHER, False
    rows, phase = _top_level_events(trace, is_driving, named)
    start, end, step = events.start[rows], events.end(rows), events.step[rows]
    if not len(rows):
        return start, end, phase, step
    is_named = phase != Phase.OTHER
    computes = ~is_named & ~is_any(events.role[rows], int(Role.SETUP), int(Role.PROGRAM))
    modules = events.covered(np.flatnonzero(is_driving & (named == Phase.FORWARD)))
    is_forward = _is_forward(trace, rows, modules, computes)
    in_side_work = side_work_of(trace).whole.contains(start)
    is_forward, computes = is_forward & ~in_side_work, computes & ~in_side_work
    stands_alone = is_any(phase, Phase.DATA_LOADING, Phase.OPTIMIZER) | in_side_work
    if len(closures):
        updates = _updates_after_closures(trace, closures, start, end, phase, is_forward)
        phase[updates], is_named[updates], is_forward[updates] = Phase.OPTIMIZER, True, False
    _widen_to_modules(start, end, np.flatnonzero(~is_named & ~in_side_work & modules.contains(start)), modules)

    opens = np.ones(len(rows), bool)
    opens[1:] = (np.diff(phase) != 0) | (np.diff(step) != 0) | stands_alone[1:]
    run, count = np.cumsum(opens) - 1, int(opens.sum())
    may_start, may_end = is_named | is_forward | computes, is_named | is_forward
    first, last = -max_by(run[may_start], -start[may_start], count), max_by(run[may_end], end[may_end], count)
    real, phase = last != UNKNOWN, np.where(is_named, phase, Phase.FORWARD).astype(np.uint8)
    return first[real], last[real], phase[opens][real], step[opens][real]


def _updates_after_closures(
    trace: Trace, closures: Ids, start: Times, end: Times, phase: Codes, is_forward: Mask
) -> Mask:
    """Which top-level operators are the optimizer's own: those after a backward pass, until the closure runs again.
    The last of each call is lengthened to that call's end."""
    events = trace.events
    calls, frames = outermost(events, closures), events.of_kind(Kind.PYTHON)
    frames = frames[events.covered(calls).contains(events.start[frames])]
    in_closure = events.covered(frames[trace.names.classify(events.name[frames], is_closure, bool)]).contains(start)
    call = np.searchsorted(events.start[calls], start, "right") - 1
    call[start >= follow(events.end(calls), call, UNKNOWN)] = -1
    is_landmark = (phase != Phase.OTHER) | (is_forward & (events.forward >= 0).any()) | (np.diff(call, prepend=-2) != 0)
    latest = np.maximum.accumulate(np.where(is_landmark, np.arange(len(start)), 0))
    updates: Mask = (call >= 0) & ~is_landmark & (phase[latest] == Phase.BACKWARD) & ~in_closure
    is_last = updates & (np.diff(call, append=-2) != 0)
    end[is_last] = np.maximum(end[is_last], events.end(calls[call[is_last]]))
    return updates


def _top_level_events(trace: Trace, is_driving: Mask, named: Codes) -> tuple[Ids, Codes]:
    """The outermost operators and events that name a phase, in order of time, and that phase or OTHER."""
    events = trace.events
    is_named = is_driving & (named != Phase.OTHER) & (named != Phase.FORWARD)
    rows = outermost(events, np.flatnonzero(is_named | (is_driving & (events.kind == int(Kind.OP)))))
    phase = np.where(is_named[rows], named[rows], Phase.OTHER).astype(np.uint8)
    # On a thread that only runs the backward pass, old versions leave gradient sums outside any named operator.
    is_backward, is_other = phase == Phase.BACKWARD, phase == Phase.OTHER
    backward, other, rest = (
        np.bincount(events.track[rows[chosen]], minlength=len(trace.tracks))
        for chosen in (is_backward, is_other, ~is_backward & ~is_other)
    )
    only_backward = (backward > other) & (rest == 0)
    only_backward[events.track[np.append(events.of_kind(Kind.STEP), events.forward[events.forward >= 0])]] = False
    phase[only_backward[events.track[rows]]] = Phase.BACKWARD
    # Whatever other threads do while a named event lasts belongs to it.
    reach = np.maximum.accumulate(np.where(phase != Phase.OTHER, events.end(rows), UNKNOWN))
    kept = (phase != Phase.OTHER) | (events.start[rows] >= reach)
    return rows[kept], phase[kept]


def _is_forward(trace: Trace, rows: Ids, modules: Intervals, computes: Mask) -> Mask:
    """Which of `rows` a module holds, or the backward pass differentiates."""
    events = trace.events
    is_forward = modules.contains(events.start[rows])
    is_forward |= np.isin(rows, nearest(events, rows)[events.forward[events.forward >= 0]], kind="table")
    if not is_forward.any():
        # With no such evidence, forward is all that computes, unless it lies between backward and the optimizer.
        landmarks = np.flatnonzero(is_any(events.role[rows], Role.BACKWARD, Role.OPTIMIZER))
        following = np.append(events.role[rows[landmarks]], Role.NONE if len(landmarks) else Role.BACKWARD)
        is_forward = computes & (following[np.searchsorted(landmarks, np.arange(len(rows)))] == Role.BACKWARD)
    return is_forward


def _widen_to_modules(start: Times, end: Times, held: Ids, modules: Intervals) -> None:
    """A module's own Python, before its first operator and after its last, is part of the forward pass too."""
    module = np.searchsorted(modules.start, start[held], "right") - 1
    before = np.concatenate([[UNKNOWN], np.maximum.accumulate(end)[:-1]])
    after = np.append(start[1:], [np.iinfo(np.int64).max])
    start[held] = np.clip(before[held], modules.start[module], start[held])
    end[held] = np.maximum(end[held], np.minimum(modules.end[module], after[held]))
