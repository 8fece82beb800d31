"""A serving loop's iterations: when each ran, and what it fed to the model."""

from dataclasses import dataclass

import numpy as np

from stepscope.derive.iteration_marks import find_iterations
from stepscope.derive.memo import once_per_trace
from stepscope.derive.requests import ran_side_by_side
from stepscope.knowledge.serving_marks import Batch, Sums, known_sum
from stepscope.model.arrays import UNKNOWN, Ids, Mask, Times, follow, max_by, window_at
from stepscope.model.trace import Trace


@dataclass(frozen=True)
class Iterations:
    """In order of time. As a step does, each runs from the end of the one before to the end of its device work."""

    event: Ids  # its mark, or its first operator
    step: Ids  # a row of Steps; a step may hold several
    start: Times
    end: Times
    host_start: Times  # what is launched from here to `host_end` is its work
    host_end: Times
    batches: list[Batch]

    def __len__(self) -> int:
        return len(self.event)

    def of_mode(self, mode: str | None) -> Mask:
        return np.array([batch.mode == mode for batch in self.batches], bool)

    def at(self, host_time: Times) -> Ids:
        """The iteration that the host was in at each time, or -1."""
        return window_at(self.host_start, self.host_end, host_time)

    def of_work(self, trace: Trace, work: Ids) -> Ids:
        """The iteration that launched each kernel or copy, or -1."""
        return self.at(follow(trace.events.start, trace.events.origin(work), UNKNOWN))


@once_per_trace
def iterations_of(trace: Trace) -> Iterations:
    events, steps = trace.events, trace.steps
    rows, batches = find_iterations(trace)
    kept = np.flatnonzero(events.step[rows] >= 0)
    rows, batches = rows[kept], [batches[index] for index in kept.tolist()]
    step, host_start = events.step[rows], events.start[rows]
    if not len(rows) or ran_side_by_side(trace):
        return Iterations(rows, step, host_start, events.end(rows), host_start, events.end(rows), batches)
    is_first, is_last = np.diff(step, prepend=-1) != 0, np.diff(step, append=-1) != 0
    limit = np.where(steps.host_end == UNKNOWN, steps.end, steps.host_end)[step]
    host_end = np.where(is_last, limit, np.roll(host_start, -1))
    is_whole_step = is_first & is_last
    host_start = np.where(is_whole_step, steps.host_start[step], host_start)
    start, end = steps.start[step], steps.end[step]
    found = Iterations(rows, step, start, end, host_start, host_end, batches)
    if not is_whole_step.all():
        work = events.timed(events.work)
        owner = found.of_work(trace, work)
        last_work = max_by(owner[owner >= 0], events.end(work[owner >= 0]), len(rows))
        own_end = np.maximum.accumulate(np.maximum(host_end, last_work)).clip(start, end)
        end[:] = np.where(is_last, end, own_end)
        start[:] = np.where(is_whole_step, start, np.where(is_first, host_start.clip(start, end), np.roll(end, 1)))
    return found


@once_per_trace
def batches_of(trace: Trace) -> dict[int, Batch]:
    """By the row of each step that has an iteration. Several in one step add up, but for their requests."""
    iterations, batches = iterations_of(trace), dict[int, Batch]()
    for step, batch in zip(iterations.step.tolist(), iterations.batches, strict=True):
        batches[step] = _added(batches[step], batch) if step in batches else batch
    return batches


def _added(first: Batch, second: Batch) -> Batch:
    def added(one: Sums, other: Sums) -> Sums:
        return Sums(None, *map(known_sum, one[1:], other[1:]))

    mode, tokens = first.mode if first.mode == second.mode else "mixed", known_sum(first.tokens, second.tokens)
    return Batch(mode, None, tokens, added(first.context, second.context), added(first.generation, second.generation))
