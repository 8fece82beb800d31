"""Paddle's JSON."""

import re
from dataclasses import replace

import numpy as np

from stepscope.formats.chrome.json_draft import JsonDraft
from stepscope.formats.paddle import common, signs
from stepscope.model.arrays import Times, follow, latest_match
from stepscope.model.format import Probe
from stepscope.model.kinds import Kind
from stepscope.model.trace import Links, Memory, Trace
from stepscope.sources.content import Content

_THREAD = re.compile(r"(\d+)\((Python|C\+\+)\)")
_EARLY_NS = 10**9  # for this long, a 32-bit float of microseconds is good to 64 ns


def probe(content: Content) -> Probe | None:
    if not signs.is_json(content.head):
        return None
    span = re.search(signs.SPAN, content.head)
    return Probe("paddle", span=int(span[1]) if span else None, twin_key=common.twin_key(content.path))


def claims(draft: JsonDraft) -> bool:
    has_span = any(draft.field(key, object) is not None for key in ("span_index", "span_indx"))
    return has_span or any(_THREAD.fullmatch(track.thread) for track in draft.tracks)


def read(draft: JsonDraft) -> list[tuple[Trace, Links]]:
    events = draft.events
    _join_lanes(draft)
    common.classify(draft)
    work = events.work
    process = [
        int(track.process) if track.process.isdecimal() and len(track.process) < 19 else 0 for track in draft.tracks
    ]
    draft.put_on_devices(work, np.array(process, np.int64)[events.track[work]])
    nesting = _refine_times(draft)
    draft.memory = _memory(draft)
    devices = draft.field("deviceProperties", list) or []
    return [common.finish(draft, draft.field("ExtraInfo", dict) or {}, devices, nesting)]


def _join_lanes(draft: JsonDraft) -> None:
    """Merges the two tracks of each thread, `7(Python)` and `7(C++)`, whose events nest into one tree."""
    tracks, kept = draft.tracks, dict[tuple[str, str], int]()
    target = np.zeros(len(tracks), np.int32)
    draft.tracks = []
    for index, track in enumerate(tracks):
        target[index] = kept.setdefault((track.process, _THREAD.sub(r"\1(host)", track.thread)), len(kept))
        if target[index] == len(draft.tracks):
            track.thread = _THREAD.sub(r"\1", track.thread)
            draft.tracks.append(track)
    draft.events.track, draft.marks.track = target[draft.events.track], target[draft.marks.track]


def _refine_times(draft: JsonDraft) -> tuple[Times, Times] | None:
    """`ts` is rounded down to microseconds. The times in the arguments are finer, but drift, being 32-bit floats.

    Together they give better starts. Their rounding keeps order, so those times alone tell what is inside what.
    """
    events, arguments = draft.events, draft.arguments
    rows = np.arange(len(events))

    def nanoseconds(key: str) -> Times | None:
        times = arguments.as_floats(arguments.cells_of(events, rows, key), unit=" us")
        if not -1e12 < times.min() <= times.max() < 1e12:
            return None
        times *= 1000
        return np.rint(times, out=times).astype(np.int64)

    if not len(events) or events.start.min() <= 0:
        return None
    start, end = nanoseconds("start_time"), nanoseconds("end_time")
    if start is None or end is None:
        return None
    distance = np.abs(start)
    early = distance <= max(distance.min(), _EARLY_NS)
    origin = int((events.start[early] - start[early]).max())
    np.clip(origin + start, events.start, events.start + 999, out=events.start)
    return start, end - start


def _memory(draft: JsonDraft) -> Memory:
    events, (rows, memory) = draft.events, common.memory_of(draft)
    # A slice's own memory events follow it in the file, which is surer than their rounded times.
    hosts = np.flatnonzero(events.kind < int(Kind.RUNTIME))
    owner = latest_match(events.track[hosts], events.offset[hosts], memory.track, draft.mark_offset[rows])
    return replace(memory, owner=follow(hosts, owner))
