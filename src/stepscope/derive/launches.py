"""The way from a launch to the device: relays through a runtime's own thread, and each stream's work in order."""

from dataclasses import dataclass

import numpy as np

from stepscope.derive.memo import once_per_trace
from stepscope.model.arrays import UNKNOWN, Ids, Times, follow, latest_match, split_by
from stepscope.model.kinds import FIRST_WORK_KIND, Role
from stepscope.model.trace import Trace

CLOCK_SLACK_NS = 20_000  # work can seem to end this long after the call that waited for it
_MOST_STREAMS = 24


@dataclass(frozen=True)
class Stream:
    """One stream's work, in order. Both times only grow, so they can be searched."""

    event: Ids
    issued: Times  # the start of its launch; work without one was issued no later than what follows it
    done: Times  # when it and all before it had ended

    def last_issued(self, times: Times) -> Ids:
        """The position of the last work launched before each time, or -1."""
        return np.searchsorted(self.issued, times) - 1

    def last_done(self, issued_by: Times, done_by: Times) -> Ids:
        """The position of the last work that was launched before one time and had ended by another, or -1."""
        done: Ids = np.searchsorted(self.done, done_by + CLOCK_SLACK_NS, "right") - 1
        return np.minimum(self.last_issued(issued_by), done, out=done)


@once_per_trace
def streams_of(trace: Trace) -> list[Stream]:
    """The busiest streams."""
    events = trace.events
    work = events.timed(events.in_order(events.kind >= int(FIRST_WORK_KIND)))
    streams = []
    for rows in sorted(split_by(work, events.track[work]), key=len)[-_MOST_STREAMS:]:
        if len(rows):
            issued = follow(events.start, events.launch[rows], UNKNOWN)
            issued = np.where(issued == UNKNOWN, events.start[rows], issued)
            done = np.maximum.accumulate(events.end(rows))
            streams.append(Stream(rows, np.minimum.accumulate(issued[::-1])[::-1].copy(), done))
    return streams


def passed_on(trace: Trace, calls: Ids) -> Times:
    """When a runtime's own thread had passed each launch on to the device; UNKNOWN where none had to."""
    events = trace.events
    relays = events.timed(events.with_role(Role.RELAY))
    if not len(relays):
        return np.full(len(calls), UNKNOWN)
    ticket = np.where(calls >= 0, trace.cells(calls, "ticket"), UNKNOWN)
    found = latest_match(trace.cells(relays, "ticket"), -events.end(relays), ticket, -events.start[calls])
    return follow(events.end(relays), np.where(ticket == UNKNOWN, -1, found), UNKNOWN)
