"""Who came last to each matched collective, and how long the others waited for it.

The rank that comes last waits for nobody, so the shortest duration is the transfer. That needs no shared clock.
"""

from collections.abc import Sequence

import numpy as np

from stepscope.derive.collectives import Collectives
from stepscope.derive.meetings import match
from stepscope.model.arrays import Array, follow, sum_by
from stepscope.model.kinds import Operation


class Arrivals:
    """The calls of all traces, end to end."""

    def __init__(self, traces: Sequence[Collectives]) -> None:
        self.matched = match(traces)
        self.trace = np.repeat(np.arange(len(traces)), [len(each) for each in traces])
        self.duration = np.concatenate([each.duration for each in traces])
        self.meeting = np.concatenate(self.matched.ids)
        self.is_matched = self.meeting >= 0

        rows = np.flatnonzero(self.is_matched)
        rows = rows[np.lexsort((self.duration[rows], self.meeting[rows]))]
        # Per meeting: the number of calls, and those with the shortest and the longest duration.
        self.ranks = np.bincount(self.meeting[rows], minlength=len(self.matched))
        firsts = np.cumsum(self.ranks) - self.ranks
        self.shortest, self.longest = rows[firsts], rows[firsts + self.ranks - 1]
        self.is_tie = self.duration[rows[firsts + 1]] == self.duration[self.shortest]

        self.transfer = follow(self.duration[self.shortest], self.meeting, 0)
        self.wait = np.where(self.is_matched, self.duration - self.transfer, 0)
        self.meeting_wait = sum_by(self.meeting[rows], self.wait[rows], len(self.matched))
        self.is_last = np.zeros(len(self.meeting), bool)
        self.is_last[self.shortest[~self.is_tie]] = True
        self.caused = follow(self.meeting_wait, self.meeting, 0) * self.is_last  # summed over the others

        sizes = (np.array([group.size or -1 for group in each.groups], np.int64)[each.group] for each in traces)
        self.group_size = np.concatenate(list(sizes))
        self.is_message = np.concatenate([each.operation >= Operation.SEND for each in traces])
        expected = np.where(self.is_message, 2, self.group_size)[self.shortest]
        # Per meeting: the ranks that were not found, any of which may have come later still; -1 if that is unknown.
        self.missing = np.where(expected < 0, -1, np.maximum(expected - self.ranks, 0))

    def by_trace(self, values: Array) -> list[Array]:
        return np.split(values, np.cumsum([len(each) for each in self.matched.ids])[:-1])
