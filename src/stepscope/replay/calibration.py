"""The changes that turn the profiled steps into the job as it runs unprofiled, and as it would with a core to itself.

Each difference goes where it arose. The profiler's cost falls on the recorded events; a slower or busier machine
stretches the time in which the thread runs, and not its sleeps; and a slow loader takes up whatever time is left.
"""

from dataclasses import dataclass, field

import numpy as np

from stepscope.derive.timed_steps import StepClocks, timed_steps, unprofiled_steps
from stepscope.knowledge.job_settings import JobSettings
from stepscope.model.arrays import Floats, Ids
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Role
from stepscope.model.trace import Trace
from stepscope.replay.graph import Change, Graph
from stepscope.replay.host_time import HostTime
from stepscope.replay.overhead import measured_overhead, recording_overhead

_LEAST_OVERHEAD = 0.02  # of the host's time
_DRIFT = 0.05  # of the step: what a machine's speed varies by, however many steps are timed
_MOST_DRIFT = 1.5  # as a factor. Past it, the unprofiled steps did other work.
_LEAST_WAIT = 0.05  # of the step
_LEAST_WAITING = 0.1  # of the steps
_FACTOR_STEP = 0.02  # steps whose factors round alike share a layer


@dataclass(frozen=True)
class Calibration:
    overhead: Intervals  # the profiler's own, where it is worth counting
    # What else differs, once that is taken out.
    as_it_runs: Change = field(default_factory=Change)
    unstarved: Change = field(default_factory=Change)
    unprofiled_ns: float | None = None  # the mean step
    is_starved: bool = False
    more_loading_ns: float = 0  # what unprofiled steps wait for the loader, beyond the profiled ones


def calibration_of(trace: Trace, graph: Graph, host: HostTime, typical: Ids) -> Calibration:
    """`typical` are rows of the trace's steps, all of them in the graph."""
    overhead, clocks = recording_overhead(trace, host.rows) & host.whole, timed_steps(trace).profiled
    profiled = clocks[typical[clocks.cpu[typical] > 0]]
    if not len(profiled):
        return Calibration(_if_notable(overhead, host))
    unprofiled = unprofiled_steps(trace, len(typical))
    unprofiled = unprofiled and unprofiled.without_lone_stall
    usual = unprofiled if unprofiled and np.isfinite(unprofiled.cpu).all() and unprofiled.cpu.any() else profiled
    speed = 1.0
    if usual is not profiled:
        overhead, speed = _overhead_and_speed(trace, host, overhead, profiled, usual, len(graph.steps))
    overhead = _if_notable(overhead, host)
    as_it_runs = _rescaled(trace, graph, host, clocks[graph.steps], speed * _stretch(usual))
    unstarved = _rescaled(trace, graph, host, clocks[graph.steps], speed) if usual.is_starved else as_it_runs
    waits, more = (Change(), 0) if trace.devices else _loader_wait(trace, host, typical, profiled, usual)
    mean = float(unprofiled.length.mean()) if unprofiled else None
    if usual is profiled:
        as_it_runs, unstarved = Change(), unstarved if usual.is_starved else Change()
    return Calibration(overhead, as_it_runs + waits, unstarved + waits, mean, usual.is_starved, more)


def _if_notable(overhead: Intervals, host: HostTime) -> Intervals:
    return overhead if overhead.length > _LEAST_OVERHEAD * host.whole.length else Intervals.none()


def _stretch(steps: StepClocks) -> float:
    """How much longer running takes for lack of a core."""
    return 1 + float(np.nansum(steps.queued) / steps.cpu.sum())


def _overhead_and_speed(
    trace: Trace, host: HostTime, modelled: Intervals, profiled: StepClocks, unprofiled: StepClocks, count: int
) -> tuple[Intervals, float]:
    """The profiler's cost in `count` steps, and the factor on CPU time that is left to explain."""
    # CPU time is free of the noise of sleeps and of other processes. Beside a device, several threads do the work.
    on, off = (
        each.length - np.nan_to_num(each.queued) if trace.devices else each.cpu for each in (profiled, unprofiled)
    )
    cost, scale = float(np.median(on) - np.median(off)), count * _stretch(profiled)
    error = np.hypot(off.std() * np.sqrt(1 / len(on) + 1 / len(off)), _DRIFT * np.median(on))
    overhead = measured_overhead(trace, host.rows, modelled.length, cost * scale, error * scale, scale / count)
    overhead &= host.whole
    if trace.devices:  # what it costs while the device is busy does not show in the step
        return max(overhead, modelled, key=lambda time: time.length), 1.0
    speed = float(np.median(off)) / max(float(np.median(on)) - overhead.length / scale, 1)
    return (overhead, speed) if 1 / _MOST_DRIFT < speed < _MOST_DRIFT else (modelled, 1.0)


def _rescaled(trace: Trace, graph: Graph, host: HostTime, clocks: StepClocks, factor: float) -> Change:
    """Makes the time in which the thread ran, or was ready to, `factor` times its CPU time."""
    start, end = (graph.moments[nodes] for nodes in (graph.host_step_nodes[:-1], graph.host_step_nodes[1:]))
    is_known = clocks.cpu > 0
    running = np.where(is_known, factor * clocks.cpu / (clocks.cpu + np.nan_to_num(clocks.queued)).clip(1), 1)
    # A thread sleeps outside operators, if that leaves room for it.
    quiet = host.long_work | host.of_role(Role.DATA_LOADING)
    blocked = (np.nan_to_num(clocks.blocked) - graph.blocked.within(start, end)).clip(0)
    asleep = np.minimum(blocked, quiet.within(start, end))
    rest = (end - start - quiet.within(start, end) - graph.blocked.within(start, end)).clip(1)
    # Beside a device, it also sleeps while autograd's thread runs, which is as starved.
    shares = asleep / quiet.within(start, end).clip(1), ((blocked - asleep) / rest).clip(0, 1) * (not trace.devices)
    layers = []
    for time, share in zip((quiet, host.whole - quiet), shares, strict=True):
        factors = _rounded(share + (1 - share) * running)
        for each in np.unique(factors[factors != 1]).tolist():
            layers.append((time & Intervals.union_of(start[factors == each], end[factors == each]), each))
    return Change(host=tuple(layers))


def _rounded(factors: Floats) -> Floats:
    rounded: Floats = np.exp(np.round(np.log(factors.clip(1e-3)) / _FACTOR_STEP) * _FACTOR_STEP)
    return rounded


def _loader_wait(
    trace: Trace, host: HostTime, typical: Ids, profiled: StepClocks, usual: StepClocks
) -> tuple[Change, float]:
    """Workers deliver in bursts, and go on while the profiler slows the step, so a few steps misjudge the wait."""
    time = host.of_role(Role.DATA_LOADING)
    loading = float(time.within(trace.steps.start[typical], trace.steps.end[typical]).mean())
    waited, more = profiled.blocked.mean(), float(usual.blocked.mean() - profiled.blocked.mean())
    least = _LEAST_WAIT * profiled.length.mean()
    if not loading or loading < 0.8 * waited - least or abs(more) <= least:
        return Change(), 0
    # With no wait to go by, it takes workers, and waits more frequent than checkpoints are.
    if waited <= least and not (JobSettings(trace).has_workers and (usual.blocked > least).mean() > _LEAST_WAITING):
        return Change(), 0
    return Change(host=((time, max(1 + more / loading, 0)),)), more
