"""Puts the ranks of a job on one clock. A collective that all must enter ends at nearly the same moment on each."""

from dataclasses import dataclass

import numpy as np

from stepscope.model.arrays import Array


@dataclass(frozen=True)
class Clock:
    offset_ns: int  # added to the trace's times
    error_ns: int | None  # None if it shares no collective with another
    collectives: int


def align(meetings: list[Array], ends: list[Array], origins: list[int | None]) -> list[Clock]:
    """Per trace: the meetings that it took part in, and when each ended for it."""
    base = next((origin for origin in origins if origin is not None), 0)
    wall = [0 if origin is None else origin - base for origin in origins]
    clocks: dict[int, Clock] = {}
    ended = np.full(max((int(each.max(initial=-1)) for each in meetings), default=-1) + 1, np.nan)
    waiting = list(range(len(meetings)))
    while waiting:
        # The best connected rank comes next, so that ranks of other groups are reached through those that share one.
        shared = [np.flatnonzero(~np.isnan(ended[meetings[each]])) for each in waiting]
        most = max(map(len, shared))
        for index, known in [pair for pair in zip(waiting, shared, strict=True) if len(pair[1]) * 2 >= most][
            : None if most else 1
        ]:
            clocks[index] = Clock(wall[index], 0 if len(meetings[index]) else None, len(meetings[index]))
            if len(known):
                offsets = ended[meetings[index][known]] - ends[index][known]
                middle = float(np.median(offsets))
                error = round(float(np.percentile(np.abs(offsets - middle), 75))) if len(known) > 1 else None
                # Clocks that already agree within the error are better than the estimate.
                agrees = origins[index] is not None and abs(middle - wall[index]) <= (error or 0)
                clocks[index] = Clock(wall[index] if agrees else round(middle), error, len(known))
            new = np.isnan(ended[meetings[index]])
            ended[meetings[index][new]] = ends[index][new] + clocks[index].offset_ns
        waiting = [each for each in waiting if each not in clocks]
    return [clocks[index] for index in range(len(meetings))]
