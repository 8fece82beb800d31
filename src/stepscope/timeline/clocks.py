"""What to add to each trace's times to put them all on one clock, and what that rests on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stepscope.derive.arrivals import Arrivals
from stepscope.derive.collectives import Collectives
from stepscope.model.arrays import Array
from stepscope.replay.clocks import align, shared_moments


def clocks(traces: Sequence[Collectives]) -> list[dict[str, Any]]:
    """The basis is "collectives" for those that meet, else "wall" where it is recorded, else "own"."""
    arrivals = Arrivals(traces)
    meetings, ends = shared_moments(traces, arrivals)
    # A double cannot hold a wall clock's nanoseconds, so each trace counts from its first meeting here.
    firsts = [int(each[0]) if len(each) else 0 for each in ends]
    origins = [
        None if each.origin_ns is None else each.origin_ns + first for each, first in zip(traces, firsts, strict=True)
    ]
    found = align(meetings, [each - first for each, first in zip(ends, firsts, strict=True)], origins)
    is_tied = _tied(meetings, len(arrivals.matched))
    # With no wall clock, the first trace keeps its times, so that those of traces which meet none still line up.
    base = firsts[0] if traces[0].origin_ns is None else 0
    return [
        {
            "offset": str(clock.offset_ns - first + (base if tied else first if each.origin_ns is None else 0)),
            "basis": "collectives" if tied else "own" if each.origin_ns is None else "wall",
            "error": clock.error_ns if tied else None,
        }
        for each, clock, first, tied in zip(traces, found, firsts, is_tied, strict=True)
    ]


def _tied(meetings: list[Array], count: int) -> list[bool]:
    """Which traces a chain of meetings joins to the first that has any."""
    reached, tied = np.zeros(count, bool), [False] * len(meetings)
    reached[next((each for each in meetings if len(each)), [])] = True
    while joining := [index for index, each in enumerate(meetings) if not tied[index] and reached[each].any()]:
        for index in joining:
            tied[index], reached[meetings[index]] = True, True
    return tied
