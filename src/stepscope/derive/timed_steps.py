"""The step times that `record` and `profile` took by their own clocks, with the profiler on and off."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stepscope.derive.idle_server import idle_time
from stepscope.derive.memo import once_per_trace
from stepscope.knowledge.recorded import recorded_fields
from stepscope.model.arguments import as_count
from stepscope.model.arrays import Floats, Ids, Mask
from stepscope.model.subject import Subject
from stepscope.model.trace import Trace

STARVED_SHARE = 0.2  # of the step, spent waiting for a core
_LEAST_STEPS = 4
_START_UP_STEPS = 2
_STALL_FACTOR = 3
_MOST_IDLE = 0.1
_LARGEST = 2**48


@dataclass(frozen=True)
class StepClocks:
    """Per step, in nanoseconds. NaN is unknown. All but `length` are of the thread that takes the steps."""

    number: Floats
    length: Floats
    cpu: Floats
    queued: Floats  # ready to run, but without a core
    throttled: Floats  # by its cgroup's quota, summed over cores

    def __len__(self) -> int:
        return len(self.number)

    def __getitem__(self, rows: Ids | Mask | slice) -> "StepClocks":
        return StepClocks(*(column[rows] for column in vars(self).values()))

    @property
    def blocked(self) -> Floats:
        """Asleep, or waiting for something other than a core."""
        return (self.length - self.cpu - np.nan_to_num(self.queued)).clip(0)

    @property
    def queued_share(self) -> float:
        """NaN if unknown."""
        return float(self.queued.sum() / self.length.sum()) if self.length.sum() > 0 else np.nan

    @property
    def is_starved(self) -> bool:
        """Whether most steps wait long for a core. Steps shorter than a time slice do so only now and then."""
        if not self.queued_share > STARVED_SHARE:
            return False
        parts = np.array_split(np.arange(len(self)), min(len(self), 5))
        return bool(np.median([self[part].queued_share for part in parts]) > STARVED_SHARE / 2)

    @property
    def without_lone_stall(self) -> "StepClocks":
        """One step far slower than all others holds an evaluation or a checkpoint. It would swamp the mean."""
        *_, second, first = np.sort(self.length)
        return self[self.length < first] if first > _STALL_FACTOR * second and len(self) > _LEAST_STEPS else self


@dataclass(frozen=True)
class TimedSteps:
    profiled: StepClocks  # per row of the trace's steps
    unprofiled: StepClocks  # without start-up, and the steps that saving the trace disturbed
    first_job_step: int | None  # what the job's own count was at marker 0
    cores: int | None


@once_per_trace
def timed_steps(trace: Trace) -> TimedSteps:
    fields, steps = _fields(trace), trace.steps
    columns = fields["timed_steps"] if isinstance(fields.get("timed_steps"), dict) else {}
    states = columns["profiler"] if isinstance(columns.get("profiler"), list) else []
    number, wall, device, cpu, queued, throttled = (
        _numbers(columns.get(name), len(states)) * (1 if name == "step" else 1000)
        for name in ("step", "wall_us", "device_us", "cpu_us", "queued_us", "throttled_us")
    )
    is_on, is_off = (np.array([each == state for each in states], bool) & (wall > 0) for state in ("on", "off"))
    timed = StepClocks(number, wall, np.minimum(cpu, wall), np.minimum(queued, wall), throttled)

    on = timed[is_on & (number >= 0)]
    on = on[np.argsort(on.number)]
    place = np.where(np.isin(steps.number, on.number), np.searchsorted(on.number, steps.number), -1)
    length = (steps.end - steps.start).astype(float)
    clocked, *parts = (np.append(each, [np.nan])[place] for each in (on.length, on.cpu, on.queued, on.throttled))
    profiled = StepClocks(steps.number.astype(float), length, *(np.minimum(each, length) for each in parts))

    # The host may run ahead of a device, so there only the device's clock tells how long a step takes.
    runs_ahead = trace.devices and fields.get("steps_wait_for_device") is not True
    off = StepClocks(number, device if runs_ahead else wall, timed.cpu, timed.queued, throttled)
    off = off[is_off & (off.length > 0) & (number >= 0)]
    # Our clock runs on while a server waits for requests, and would then measure the traffic.
    if len(off) and (idle_time(trace).length > _MOST_IDLE * length.sum() or np.nansum(clocked) > 2 * length.sum()):
        off = off[:0]
    first_job_step, cores = (_count(fields.get(name)) for name in ("first_job_step", "cores"))
    return TimedSteps(profiled, _settled(off, on.number.min(initial=np.inf)), first_job_step, cores)


def unprofiled_steps(trace: Trace, profiled_count: int) -> StepClocks | None:
    """None if they are too few, alone or beside so many profiled steps."""
    steps = timed_steps(trace).unprofiled
    return steps if len(steps) >= max(_LEAST_STEPS, profiled_count / 2) else None


def unprofiled_steps_of(subject: Subject) -> StepClocks | None:
    """None also where some steps were chosen, since the question is then about those."""
    return None if subject.step_ranges is not None else unprofiled_steps(subject.trace, len(subject.typical_steps))


def _settled(steps: StepClocks, first_profiled: float) -> StepClocks:
    """A job's first steps are slow. Those after the save are fast, as the loader's workers got ahead during it."""
    before = np.flatnonzero((steps.number < first_profiled) & (steps.number >= _START_UP_STEPS))
    after = np.flatnonzero(steps.number > first_profiled)
    unsettled = max(min(len(after) // 4, len(after) - _LEAST_STEPS), 0)
    return steps[np.append(before[(len(before) + 1) // 2 :], after[unsettled:])]


def _fields(trace: Trace) -> dict[str, Any]:
    if trace.capture.framework != "pytorch" or trace.steps.method != "markers":
        return {}
    return recorded_fields(trace)


def _count(value: object) -> int | None:
    return as_count(value, _LARGEST)


def _numbers(values: object, count: int) -> Floats:
    if not isinstance(values, list) or len(values) != count:
        return np.full(count, np.nan)
    return np.array([_count(each) for each in values], float)
