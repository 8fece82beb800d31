"""Treats XLA's CPU backend as a device: it runs programs asynchronously, though on threads of the host."""

import numpy as np

from stepscope import _native
from stepscope.formats.editing import Editor
from stepscope.formats.slices import in_order
from stepscope.formats.xla import ROUNDING_NS
from stepscope.model.arrays import UNKNOWN, Array, Ids, follow, group_numbers, ids, latest_match
from stepscope.model.trace import Track

PLANE = "/device:CPU:"


def move_to_devices(editor: Editor, host: Ids) -> Ids:
    """Gives each CPU device a track, and returns the operations that were moved there."""
    events = editor.events
    rows = editor.having(host, "hlo_op")
    rows = events.timed(rows[editor.argument(rows, "correlation_id") == UNKNOWN])
    device = editor.integers(rows, "device_ordinal").clip(0, 1 << 20)
    _extend_to_end_marks(editor, rows, device, events.placed(editor.named(host, lambda name: name.startswith("end: "))))
    _move(editor, rows, device, np.zeros(len(rows), np.int32))
    return rows


def spread_over_lanes(editor: Editor, work: Ids, device: Ids) -> None:
    """Moves overlapping work to further tracks. The first stays the device's queue, which a replay runs in order."""
    events = editor.events
    start, duration, track = events.start[work], events.duration[work], events.track[work]
    order = in_order(events, work, track).astype(np.int32)
    lane, slack = np.zeros(len(work), np.int32), np.zeros(len(editor.draft.tracks), np.int64)
    _native.lay_out(order, track, np.zeros(len(work), bool), start, duration, ids(len(work)), slack, lane)
    _move(editor, work[lane > 0], device[lane > 0], lane[lane > 0])


def _move(editor: Editor, rows: Ids, device: Ids, lane: Ids) -> None:
    tracks, (group, examples) = editor.draft.tracks, group_numbers(device, lane)
    editor.events.track[rows] = len(tracks) + group
    for number, row in zip(device[examples].tolist(), lane[examples].tolist(), strict=True):
        plane, name = f"{PLANE}{number}", f"XLA Ops ({row + 1})" if row else "XLA Ops"
        tracks.append(Track(plane, str(row), name, plane, number, nests=False))


def _extend_to_end_marks(editor: Editor, rows: Ids, device: Ids, marks: Array) -> None:
    """Lengthens operations that hand work to a thread pool, up to the "end: " mark that the pool leaves."""
    events = editor.events
    chosen, marks = _match_end_marks(editor, rows, marks)
    returned, end = events.end(rows[chosen]), events.start[marks]
    # Before it leaves the mark, that thread runs the operations that were waiting for this one.
    lane = (events.track[rows].astype(np.int64) << 32) + device
    wanted = (events.track[marks].astype(np.int64) << 32) + device[chosen]
    following = latest_match(lane, -events.start[rows], wanted, -returned)
    end = np.where(following >= 0, np.minimum(end, events.start[rows[following]]), end)
    events.duration[rows[chosen]] += np.maximum(end - returned, 0)


def _match_end_marks(editor: Editor, rows: Ids, marks: Array) -> tuple[Array, Array]:
    """Returns indices into `rows`, and their end marks. The JSON has no ids, so there equal names pair in order."""
    events = editor.events
    if len(numbered := editor.having(marks, "_c")):
        ids = editor.argument(rows, "_p"), events.start[rows], editor.argument(numbered, "_c"), events.start[numbered]
        found = latest_match(*ids)
        return found[found >= 0], numbered[found >= 0]
    name = events.name[rows]
    ended = editor.draft.names.classify(events.name[marks], lambda text: editor.name(text[len("end: ") :]), np.int64)
    editor.save()
    track = events.track.astype(np.int64) << 32
    own = latest_match(track[rows] + name, events.start[rows], track[marks] + ended, events.start[marks])
    is_inside = (own >= 0) & (events.start[marks] <= follow(events.end(rows), own) + ROUNDING_NS)
    left, marks, ended = np.delete(np.arange(len(rows)), own[is_inside]), marks[~is_inside], ended[~is_inside]
    size = len(editor.draft.names)
    is_even = np.bincount(name[left], minlength=size) == np.bincount(ended, minlength=size)
    left, marks, ended = left[is_even[name[left]]], marks[is_even[ended]], ended[is_even[ended]]
    return left[in_order(events, rows[left], name[left])], marks[in_order(events, marks, ended)]
