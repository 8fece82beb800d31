"""The part of a trace that an export keeps."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stepscope.model.arrays import UNKNOWN, Ids, Mask, Times, is_any
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import FIRST_WORK_KIND, Kind
from stepscope.model.subject import Subject


@dataclass(frozen=True)
class TracePart:
    subject: Subject
    kinds: tuple[Kind, ...] = ()  # none for all

    @cached_property
    def events(self) -> Mask:
        """A mask of the events to export."""
        trace, events = self.subject.trace, self.subject.trace.events
        kept = np.ones(len(events), bool)
        if self.subject.step_ranges is not None:
            # No step owns a device's waits and echoes of annotations, so those go by their time.
            on_device = (trace.track_device >= 0)[events.track]
            kept = on_device & (events.kind < int(FIRST_WORK_KIND)) & self.holds(events.track, events.start)
            kept[self.subject.chosen(np.arange(len(events)))] = True
        return kept & is_any(events.kind, *map(int, self.kinds)) if self.kinds else kept

    def holds(self, track: Ids, time: Times) -> Mask:
        """Which points lie in the chosen steps. The host is often steps ahead of the device, so each has its own."""
        trace, steps = self.subject.trace, self.subject.trace.steps
        chosen = self.subject.chosen_steps
        if self.subject.step_ranges is None or (steps.method == "window" and chosen.any()):
            return np.ones(len(time), bool)
        if not chosen.any():
            return np.zeros(len(time), bool)
        host_end = np.where(steps.host_end == UNKNOWN, steps.end, steps.host_end)
        on_host = Intervals.union_of(steps.host_start[chosen], host_end[chosen]).contains(time)
        on_device = Intervals.union_of(steps.start[chosen], steps.end[chosen]).contains(time)
        return np.where(trace.track_device[track] < 0, on_host, on_device)


def distinct_labels(parts: list[TracePart]) -> list[str]:
    """A unique label for each trace."""
    labels = [part.subject.identity.label for part in parts]
    return [
        label if labels.count(label) == 1 else f"{label} (trace {part.subject.trace_id})"
        for label, part in zip(labels, parts, strict=True)
    ]
