"""The host work that every step does beside its model, told apart from random pauses and idle time."""

from typing import NamedTuple

import numpy as np

from stepscope.derive.timed_steps import timed_steps
from stepscope.findings.compiled_code import LONGEST_SWITCH_NS, regions_of
from stepscope.findings.holders import Holders
from stepscope.findings.sampled import FEW_SAMPLES_NS, samples_of
from stepscope.knowledge.python_frames import is_profiler_frame
from stepscope.knowledge.pytorch_names import is_anonymous_frame
from stepscope.model.arrays import Ids, follow, group_numbers, sum_by
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Kind
from stepscope.model.trace import Trace

_LEAST_SHARE = 0.05  # of the step, for one function or place
_SHORTEST_UNNAMED_NS = 500_000  # a framework can take nearly this long between two calls
_LONGEST_STEPPING_NS = 2_000_000
_COMPUTING_NS = 200_000  # a shorter operator is mostly dispatch


class HostWork(NamedTuple):
    blamed: Intervals
    scattered: Intervals  # it comes back in every step, but no one function holds much of it


def host_work(holders: Holders, long: Intervals, explained: Intervals, steps: Ids) -> HostWork:
    """`long` are the long stretches of these steps, and `explained` is the time that has another cause."""
    trace, events, rows = holders.trace, holders.trace.events, holders.rows
    windows = Intervals.union_of(trace.steps.start[steps], trace.steps.end[steps])
    explained = explained | _between_steps(holders, long)
    least = _LEAST_SHARE * windows.length
    found = _recurring(holders, long - explained, steps, 0 if trace.devices else least)
    recurring = found - (_calls_beside_a_busy_device(holders) | _entering_graphs(trace, found))
    if not holders.is_frame.any():
        blamed = recurring.at_least(_SHORTEST_UNNAMED_NS)
        if samples := samples_of(trace):
            if not trace.devices:
                blamed |= (samples.beside_the_model(windows) & windows) - (explained | _heavy_operators(holders))
            # What no one function holds is a framework's own loop.
            blamed = blamed if samples.blame(blamed) or blamed.length < FEW_SAMPLES_NS else Intervals.none()
        return HostWork(blamed, found - blamed)
    time = recurring if trace.devices else recurring | ((_in_small_operators(holders) & windows) - explained)
    rows = rows[~holders.is_loop]
    held = sum_by(events.name[rows], time.within(events.start[rows], events.end(rows)), len(trace.names))
    rows = rows[held[events.name[rows]] >= least]
    rows = rows[~trace.names.classify(events.name[rows], is_anonymous_frame, bool)]
    blamed = (time & events.covered(rows)) | (recurring & _own_lines_of_loops(holders))
    return HostWork(blamed, found - blamed)


def _recurring(holders: Holders, long: Intervals, steps: Ids, least_ns: float) -> Intervals:
    """The stretches at places where most steps have one. A busy machine stops a thread at any place."""
    trace, events = holders.trace, holders.trace.events
    if len(steps) < 2 or not long.length:
        return long
    calls = holders.rows[np.isin(events.kind[holders.rows], (Kind.OP, Kind.RUNTIME))]
    calls = calls[np.argsort(events.start[calls], kind="stable")]
    following = np.searchsorted(events.start[calls], long.end)
    place, firsts = group_numbers(follow(events.name, follow(calls, np.where(following < len(calls), following, -1))))
    step = np.searchsorted(trace.steps.host_start, (long.start + long.end) // 2, "right") - 1
    counts = np.isin(step, steps)
    per_step = np.zeros((len(firsts), len(steps)))
    np.add.at(per_step, (place[counts], np.searchsorted(steps, step[counts])), (long.end - long.start)[counts])
    # What ends a step comes before the next one's first call, which the last step lacks.
    usual = np.quantile(per_step, 0.5, axis=1, method="lower") * len(steps)
    is_last = following >= len(calls)
    return long.where(counts & ((usual > least_ns)[place] | (is_last & (usual > least_ns).any())))


def _between_steps(holders: Holders, long: Intervals) -> Intervals:
    """The time that the profiler takes to go from one step to the next, by its frames or else by its place."""
    trace, frames = holders.trace, holders.rows[holders.is_frame]
    if len(frames):
        return trace.events.covered(frames[trace.names.classify(trace.events.name[frames], is_profiler_frame, bool)])
    if not np.isfinite(timed_steps(trace).profiled.length).any():  # only our own recorder does much there
        return Intervals.none()
    edges = np.append(trace.steps.host_start, trace.steps.host_end[-1:])
    has_edge = np.searchsorted(edges, long.end, "right") > np.searchsorted(edges, long.start)
    return long.where(has_edge & (long.end - long.start < _LONGEST_STEPPING_NS))


def _entering_graphs(trace: Trace, stretches: Intervals) -> Intervals:
    """The brief stretches at the edges of compiled code are torch.compile's own, whichever function is on the stack."""
    compiled = trace.events.covered(regions_of(trace))
    touches = compiled.within(stretches.start - _COMPUTING_NS, stretches.end + _COMPUTING_NS) > 0
    return stretches.where(touches & (stretches.end - stretches.start < LONGEST_SWITCH_NS))


def _calls_beside_a_busy_device(holders: Holders) -> Intervals:
    """A runtime call that lasts for as long as the device works is likelier a wait than work."""
    events = holders.trace.events
    calls = holders.rows[
        (events.kind[holders.rows] == int(Kind.RUNTIME)) & (events.duration[holders.rows] >= _SHORTEST_UNNAMED_NS)
    ]
    if not len(calls):
        return Intervals.none()
    busy = events.covered(events.work).within(events.start[calls], events.end(calls))
    return events.covered(calls[busy > 0.9 * events.duration[calls]])


def _in_small_operators(holders: Holders) -> Intervals:
    """The user's functions beside the model, less their heavy operators. A loop over a tensor has no long stretch."""
    events, rows = holders.trace.events, holders.rows
    if not len(holders.model_events):
        return Intervals.none()
    own = events.covered(rows[holders.is_users & ~holders.is_loop])
    return own - (_heavy_operators(holders) | events.covered(holders.model_events))


def _heavy_operators(holders: Holders) -> Intervals:
    events, rows = holders.trace.events, holders.rows
    return events.covered(rows[(events.kind[rows] == int(Kind.OP)) & (events.duration[rows] >= _COMPUTING_NS)])


def _own_lines_of_loops(holders: Holders) -> Intervals:
    """When one of the user's loops ran its own lines, and no call."""
    events, frames = holders.trace.events, holders.rows[holders.is_frame]
    loops = holders.rows[holders.is_users & holders.is_loop]
    time = Intervals.none()
    for depth in np.unique(events.depth[loops]).tolist():
        own = loops[events.depth[loops] == depth]
        time |= events.covered(own) - events.covered(frames[np.isin(events.parent[frames], own)])
    return time
