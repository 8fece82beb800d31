"""The arrows of a Chrome export: one from each launch to its work, and the producer's others."""

from dataclasses import dataclass

import numpy as np

from stepscope.derive.nesting import enclosing
from stepscope.export.trace_part import TracePart
from stepscope.model.arguments import Scope
from stepscope.model.arrays import UNKNOWN, Ids, Integers, Mask, follow, group_numbers, is_any

FLOW_PHASES = b"stf"


@dataclass(frozen=True)
class Flows:
    rows: Ids  # of marks
    arrow: Integers  # numbered from 0
    owner: Ids  # the slice that each point is on, or -1


def launched(part: TracePart, is_written: Mask) -> Ids:
    """The written device work whose launch is written too. Each gets an arrow, which most formats lack."""
    events = part.subject.trace.events
    return events.work[is_written[events.work] & follow(is_written, events.launch[events.work], False)]


def recorded_flows(part: TracePart, is_written: Mask) -> Flows:
    """The producer's own arrows that lie wholly in the exported part, other than those of launches."""
    trace, marks = part.subject.trace, part.subject.trace.marks
    rows = np.flatnonzero(is_any(marks.phase, *FLOW_PHASES))
    identifier = trace.arguments.cells_of(marks, rows, "id", "id2", scope=Scope.OUTER)
    arrow, examples = group_numbers(marks.category[rows], identifier)

    def with_any(points: Mask) -> Mask:
        return np.bincount(arrow[points], minlength=len(examples))[arrow] > 0

    kept = with_any(marks.phase[rows] == ord("s")) & with_any(marks.phase[rows] != ord("s"))
    kept &= ~with_any(marks.start[rows] == UNKNOWN)
    if (trace.events.launch[trace.events.work] >= 0).any():
        on_device = trace.track_device[marks.track[rows]] >= 0
        kept &= ~(with_any(on_device) & with_any(~on_device))
    rows, arrow = rows[kept], arrow[kept]
    if not len(rows):
        return Flows(rows, arrow, rows)
    owner = enclosing(trace.events, marks.track[rows], marks.start[rows])
    inside = np.where(owner >= 0, follow(is_written, owner, False), part.holds(marks.track[rows], marks.start[rows]))
    kept = ~with_any(~inside)
    return Flows(rows[kept], np.unique(arrow[kept], return_inverse=True)[1], owner[kept])
