"""The steps that are much slower than the rest, and what each lost its time to."""

from dataclasses import dataclass

import numpy as np

from stepscope.derive.idle_server import idle_time, trains
from stepscope.derive.side_work import side_work_of
from stepscope.derive.startup import startup_of
from stepscope.derive.threads import driving_tracks
from stepscope.derive.timed_steps import timed_steps
from stepscope.derive.waits.account import waits_of
from stepscope.findings.holders import Holders
from stepscope.findings.sampled import samples_of
from stepscope.model.arrays import Floats, Ids, Mask, is_any, sum_by
from stepscope.model.intervals import Intervals, partition
from stepscope.model.kinds import Family, Kind, Role
from stepscope.model.trace import Trace

# Causes that have a finding of their own, by its code.
ROLES = {
    "garbage-collection": Role.GARBAGE_COLLECTION,
    "recompilation": Role.COMPILATION,
    "allocator-churn": Role.ALLOCATION,
    "input-pipeline": Role.DATA_LOADING,
}
_SHORTEST_NS = 20_000_000  # a busy machine stops a thread for up to about this long
_SHORTEST_HOLDER_NS = 100_000
# How many times the usual step a cause must make one. The less it says, the likelier it is noise.
_NAMED, _UNNAMED, _IN_OPERATORS = 1.25, 2, 5


@dataclass(frozen=True)
class SlowSteps:
    steps: Ids
    lengths: Floats
    usual_ns: float
    lost: dict[str, Floats]  # by cause: what each of those steps spent on it beyond the usual
    time: dict[str, Intervals]  # by cause: when, in those steps
    holders: Holders


def slow_steps(trace: Trace, typical: Ids, least_share: float) -> SlowSteps | None:
    """None unless they lose that share of all the steps' time."""
    length = (trace.steps.end - trace.steps.start)[typical].astype(float)
    # A step that is slow only for lack of a core has no stall.
    is_slow = _are_slow(length) & _are_slow(length - np.nan_to_num(timed_steps(trace).profiled.queued[typical]))
    usual = float(np.median(length[~is_slow]))
    excess = length[is_slow] - usual
    if excess.sum() <= least_share * length.sum():
        return None
    slow, holders = typical[is_slow], _long_events(trace)
    layers = _layers(holders, _windows(trace, slow), _rare_functions(holders, typical[~is_slow], excess.min() / 4))
    parts = partition(list(layers.values()), trace.steps.start[typical], trace.steps.end[typical])
    factors = _least_factors(trace, slow, typical)
    lost = {}
    for cause, part in zip(layers, parts, strict=False):
        extra = part[is_slow] - np.median(part[~is_slow])
        counts = (extra > excess / 5) & (length[is_slow] > factors.get(cause, _NAMED) * usual)
        lost[cause] = np.where(counts, extra, 0)
    is_explained = sum(lost.values()) > excess / 2
    lost = {cause: each[is_explained] for cause, each in lost.items() if each[is_explained].any()}
    if sum(each.sum() for each in lost.values()) <= least_share * length.sum():
        return None
    time = {cause: layers[cause] & _windows(trace, slow[is_explained][each > 0]) for cause, each in lost.items()}
    return SlowSteps(slow[is_explained], length[is_slow][is_explained], usual, lost, time, holders)


def _are_slow(length: Floats) -> Mask:
    middle = np.sort(length)[(len(length) - 1) // 2]
    chosen: Mask = length > max(_NAMED * middle, middle + _SHORTEST_NS)
    return chosen


def _windows(trace: Trace, steps: Ids) -> Intervals:
    return Intervals.union_of(np.minimum(trace.steps.start, trace.steps.host_start)[steps], trace.steps.end[steps])


def _long_events(trace: Trace) -> Holders:
    events = trace.events
    rows = events.timed(np.flatnonzero((events.duration >= _SHORTEST_HOLDER_NS) | (events.role == int(Role.MODULE))))
    return Holders(trace, rows[driving_tracks(trace)[events.track[rows]]])


def _rare_functions(holders: Holders, usual: Ids, least_ns: float) -> Ids:
    """The user's functions and ranges that last this long, and seldom do in the usual steps."""
    events, rows = holders.trace.events, holders.rows
    is_label = (events.kind[rows] == int(Kind.ANNOTATION)) & (events.role[rows] == int(Role.NONE))
    rows = rows[(holders.is_users | is_label) & ~holders.is_loop & (events.duration[rows] > least_ns)]
    if samples := samples_of(holders.trace):
        rows = np.append(rows, samples.long_lines(least_ns))
    calls = sum_by(events.name[rows], np.isin(events.step[rows], usual), len(holders.trace.names))
    found: Ids = rows[calls[events.name[rows]] <= len(usual) / 2]
    return found


def _layers(holders: Holders, windows: Intervals, functions: Ids) -> dict[str, Intervals]:
    """When the job was in each cause. Where they overlap, the first counts."""
    trace, events, side_work = holders.trace, holders.trace.events, side_work_of(holders.trace)
    is_call = is_any(events.kind, int(Kind.OP), int(Kind.RUNTIME))
    calls = events.covered(np.flatnonzero(is_call & driving_tracks(trace)[events.track]))
    is_collective = events.family[events.work] == int(Family.COMMUNICATION)
    communicating, computing = (events.covered(events.work[each]) for each in (is_collective, ~is_collective))
    waiting = waits_of(trace).for_peers | (communicating - computing)
    return {
        "checkpoint": side_work.checkpoint,
        "evaluation": side_work.evaluation,
        "start-up": startup_of(trace)[0],
        "idle": idle_time(trace),
        **{code: events.covered(events.with_role(role)) for code, role in ROLES.items()},
        "function": events.covered(functions) - waiting,
        "peers": waiting,
        "device": computing,
        "host": (windows - calls).at_least(_SHORTEST_NS),
        "operators": calls,
    }


def _least_factors(trace: Trace, slow: Ids, typical: Ids) -> dict[str, float]:
    """By cause, where it is not that of named work."""
    # A prefill is slower than a decode, and a step that updates than one that accumulates.
    updates = np.intersect1d(trace.events.step[trace.events.with_role(Role.OPTIMIZER)], typical)
    does_more = not trains(trace) or (len(updates) > 0 and np.isin(updates, slow).all())
    on_device = _UNNAMED if trace.work_by_device else _IN_OPERATORS
    own_work = {"peers": on_device, "device": on_device, "operators": _IN_OPERATORS}
    factors = {"start-up": np.inf, "idle": np.inf, "host": _UNNAMED, "input-pipeline": _UNNAMED}
    return factors | {cause: np.inf if does_more else factor for cause, factor in own_work.items()}
