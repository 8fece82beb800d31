"""Slices nested by their times alone, as a viewer nests them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from stepscope import _native
from stepscope.model.arrays import UNKNOWN, Codes, Ids, Integers, Times
from stepscope.model.cores import threads_for


@dataclass(frozen=True)
class Forest:
    order: Ids  # by lane and start, parents first
    parent: Ids
    depth: Integers
    # Where a slice begins that starts inside this one and ends after it; else UNKNOWN.
    crossed_at: Integers

    @classmethod
    def of(cls, lane: Ids, start: Times, duration: Times, kind: Codes) -> Self:
        """Of slices with equal times, the lower kind is outside, and then the earlier one."""
        count = len(lane)
        order, parent, depth, frame = (np.empty(count, np.int32) for _ in range(4))
        crossings = _native.nest(
            np.ascontiguousarray(lane, np.int32),
            np.ascontiguousarray(start, np.int64),
            np.ascontiguousarray(duration, np.int64),
            (kind + (_native.FRAME_LEVEL + 1)).astype(np.uint8),  # past the level that has a tree of its own
            int(lane.max(initial=0)) + 1,
            False,
            order,
            parent,
            depth,
            frame,
            np.empty(count, np.int64),
            threads_for(count),
        )
        crossed_at = np.full(count, UNKNOWN)
        if crossings:
            # If anything crosses a slice, then so does the first slice after its descendants.
            size = np.ones(count, np.int64)
            _native.add_to_ancestors(order, parent, size)
            after = np.arange(count) + size[order]
            rows, following = order[after < count], order[after[after < count]]
            crosses = (lane[following] == lane[rows]) & (start[following] < start[rows] + duration[rows])
            crossed_at[rows[crosses]] = start[following[crosses]]
        return cls(order, parent, depth, crossed_at)
