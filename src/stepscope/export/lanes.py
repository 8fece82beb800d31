"""Spreads each track over lanes in which any two slices are disjoint or nested. Perfetto drops the others."""

from dataclasses import dataclass

import numpy as np

from stepscope import _native
from stepscope.derive.forest import Forest
from stepscope.model.arrays import UNKNOWN, Array, Codes, Ids, Mask, Times
from stepscope.model.kinds import FIRST_WORK_KIND, Kind

_NESTING_LANES = 2  # past these, a lane holds one slice at a time, which always succeeds
_DEEPEST = 250  # Perfetto has dropped slices from a depth of 255


@dataclass(frozen=True)
class Slices:
    track: Ids
    start: Times
    duration: Times
    kind: Codes

    def __getitem__(self, rows: Array) -> "Slices":
        return Slices(self.track[rows], self.start[rows], self.duration[rows], self.kind[rows])

    def forest(self, lane: Ids) -> Forest:
        return Forest.of(lane, self.start, self.duration, self.kind)


def spread(slices: Slices, on_device: Mask) -> tuple[Ids, Ids]:
    """Each slice's lane, 0 for its track's own; and an order to write them in, parents first."""
    lane = np.zeros(len(slices.track), np.int32)
    # One kernel within another's time is concurrent with it, not a part of it.
    is_work = slices.kind >= int(FIRST_WORK_KIND)
    lane[is_work] = np.minimum(_disjoint_lanes(slices[is_work]), _NESTING_LANES)
    # These give way first, so that operators stay under their annotations, and kernels on their stream.
    moves_first = (slices.kind == int(Kind.PYTHON)) | (on_device & ~is_work)
    for number in range(_NESTING_LANES):
        rows = np.flatnonzero(lane == number)
        ends_inside = slices[rows].forest(slices.track[rows]).crossed_at != UNKNOWN
        has_crossing = np.isin(slices.track[rows], slices.track[rows[ends_inside]], kind="table")
        rows, ends_inside = rows[has_crossing], ends_inside[has_crossing]
        if number == 0:
            moves = moves_first[rows] & (ends_inside | _starts_inside(slices[rows]))
            lane[rows[moves]] += 1
            rows = rows[~moves]
        lane[rows[_starts_inside(slices[rows])]] += 1
    rest = lane == _NESTING_LANES
    lane[rest] += _disjoint_lanes(slices[rest])

    key = slices.track.astype(np.int64) << 32 | lane
    forest = slices.forest(np.searchsorted(np.unique(key), key) if lane.any() else slices.track)
    deep = forest.depth >= _DEEPEST
    if deep.any():
        _, block = np.unique(lane[deep].astype(np.int64) << 32 | forest.depth[deep] // _DEEPEST, return_inverse=True)
        lane[deep] = lane.max() + 1 + block
    return lane, forest.order


def _starts_inside(slices: Slices) -> Mask:
    """A mask of the later slice of each crossing pair, found by nesting with time reversed."""
    back = slices[np.arange(len(slices.track))[::-1]]
    forest = Forest.of(back.track, -(back.start + back.duration), back.duration, back.kind)
    later: Mask = forest.crossed_at[::-1] != UNKNOWN
    return later


def _disjoint_lanes(slices: Slices) -> Ids:
    """Each slice's lane, using the fewest in which none overlap. After a pause, a track starts again from lane 0."""
    lane = np.zeros(len(slices.track), np.int32)
    rows = np.flatnonzero(slices.duration > 0)
    rows = rows[np.lexsort((slices.start[rows], slices.track[rows]))]
    track, start, count = slices.track[rows], slices.start[rows], len(rows)
    end = start + slices.duration[rows]
    if not ((track[1:] == track[:-1]) & (start[1:] < end[:-1])).any():
        return lane
    # Each end frees a lane, for a later start to take. At equal times ends come first.
    points = np.lexsort((np.concatenate([end, start]), np.concatenate([track, track])))
    frees = points < count
    running = np.cumsum(np.where(frees, -1, 1))
    burst = np.cumsum(~frees & (running == 1))
    partner = np.empty(2 * count, np.int64)
    _native.pair_up(burst, frees, False, partner)
    # The starts keep their order, so they line up with `rows`.
    freed, burst = partner[~frees], burst[~frees]
    predecessor = np.where(freed < 0, -1, points[freed]).astype(np.int32)
    opened = np.cumsum(freed < 0)
    number = np.where(freed < 0, opened - opened[np.searchsorted(burst, burst)], -1).astype(np.int32)
    _native.inherit(np.arange(count, dtype=np.int32), predecessor, number)
    lane[rows] = number
    return lane
