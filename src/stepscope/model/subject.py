"""What an analysis is given: one trace, its place in the run, and the steps asked for."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stepscope.model.arrays import Ids, Mask, follow
from stepscope.model.identity import Identity
from stepscope.model.message import say
from stepscope.model.trace import Trace

_WARM_UP_FACTOR = 1.5


@dataclass(frozen=True)
class Subject:
    trace: Trace
    identity: Identity
    read_text: Callable[[], Generator[bytes, None, None]]
    step_ranges: tuple[tuple[int, int], ...] | None = None  # inclusive step numbers; None for the whole trace
    # Traces that hold the capture of a graph that this one may replay, itself among them.
    graph_captures: Callable[[], list[Trace]] = list

    @property
    def trace_id(self) -> int:
        return self.identity.trace_id

    def lacks(self, what: str, feature: str) -> str:
        """A note that says what is missing, and which capture option supplies it."""
        if feature == "device" and self.trace.capture.missing_device_time:
            return say("Device time is unknown: {why}.", why=self.trace.capture.missing_device_time)
        return self.advised(what, feature)

    def advised(self, what: str, feature: str) -> str:
        option = self.trace.capture.options.get(feature)
        return say("{what}: {option}.", what=what, option=option) if option else say("{phrase}.", phrase=what)

    @cached_property
    def chosen_steps(self) -> Mask:
        """A mask over the trace's steps."""
        number = self.trace.steps.number
        chosen = np.full(len(number), self.step_ranges is None)
        for first, last in self.step_ranges or ():
            chosen |= (number >= first) & (number <= last)
        return chosen

    def chosen(self, rows: Ids) -> Ids:
        """Those of `rows` that the chosen steps own. With no choice of steps, that is all of them."""
        if self.step_ranges is None:
            return rows
        return rows[follow(self.chosen_steps, self.trace.events.step[rows], False)]

    @cached_property
    def warm_up(self) -> Mask:
        """A mask of the leading steps that are much slower than the median and than every step in the second half."""
        steps = self.trace.steps
        whole = np.flatnonzero(steps.partial == 0)
        slow = np.zeros(len(steps), bool)
        if len(whole) >= 3:
            length = (steps.end - steps.start)[whole]
            later = length[len(whole) // 2 :]
            limit = _WARM_UP_FACTOR * max(float(np.median(length)), float(later.max()))
            slow[whole[np.logical_and.accumulate(length > limit)]] = True
        return slow

    @cached_property
    def typical_steps(self) -> Ids:
        """The chosen steps that averages rest on: without partial and warm-up steps, unless there are no others."""
        whole = self.chosen_steps & (self.trace.steps.partial == 0)
        for candidates in (whole & ~self.warm_up, whole):
            if candidates.any():
                return np.flatnonzero(candidates)
        return np.flatnonzero(self.chosen_steps)
