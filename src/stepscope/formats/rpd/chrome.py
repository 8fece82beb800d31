"""Reads the Chrome trace that rpd2tracing makes of a database, by turning it back into that database's records."""

import re

import numpy as np

from stepscope.formats.chrome.json_draft import JsonDraft
from stepscope.formats.rpd import FORMAT, RPD, twin_key
from stepscope.knowledge.pytorch_names import role_of_call
from stepscope.model.arguments import Scope, as_integer
from stepscope.model.arrays import UNKNOWN, Array, follow, is_any, latest_match
from stepscope.model.format import Probe
from stepscope.model.kinds import Role
from stepscope.model.trace import Capture, Links, Trace
from stepscope.sources.content import Content

_ARROW_LEAD_NS = 1000  # an arrow starts at least this long before the end of its call


def probe(content: Content) -> Probe | None:
    threads = rb'"pid": ?"(\d+)", ?"tid": ?"(\d+)", ?"args": ?\{"name": ?"Hip \2"'
    if b'"Hip ' not in content.head or not (processes := {pid for pid, _ in re.findall(threads, content.head)}):
        return None
    return Probe(FORMAT.name, twin_key=twin_key(content.path), has_several_workers=len(processes) > 1)


def claims(draft: JsonDraft) -> bool:
    return any(track.name == f"Hip {track.thread}" for track in draft.tracks) and not draft.events.category.any()


def read(draft: JsonDraft) -> list[tuple[Trace, Links]]:
    import pyarrow as pa

    from stepscope.formats.rpd.records import Records, traces_of
    from stepscope.model.arrow import from_texts

    is_instant = np.append(np.zeros(len(draft.events), bool), np.ones(len(rows := draft.marks_of("i")), bool))
    events, marks = draft.events, draft.marks
    every = {name: np.append(getattr(events, name), getattr(marks, name)[rows]) for name in ("track", "name", "start")}
    every["duration"] = np.append(events.duration, np.zeros(len(rows), np.int64))
    every |= {"offset": np.append(events.offset, draft.mark_offset[rows]), "is_instant": is_instant}
    pid, tid = (
        np.array([_number(getattr(track, part)) for track in draft.tracks], np.int64)[every["track"]]
        for part in ("process", "thread")
    )
    is_queue = np.array([track.process_name == f"GPU{track.process}" for track in draft.tracks], bool)
    is_queue &= np.array([track.name != f"Hip {track.thread}" for track in draft.tracks], bool)
    on_host, on_device = np.flatnonzero(~is_queue[every["track"]]), np.flatnonzero(is_queue[events.track])

    # The converter also draws graphs and ranges over the work that they hold. Only work has a type as its `desc`.
    cells, place = np.unique(draft.arguments.cells_of(events, on_device, "desc"), return_inverse=True)
    types = [draft.arguments.value(cell) for cell in cells.tolist()]
    is_work = np.array([isinstance(each, str) and not each.startswith("UserMarker") for each in types], bool)[place]
    on_device, place = on_device[is_work], place[is_work]
    labels = pa.array([str(each).encode(errors="replace") for each in types], pa.large_binary())
    texts = pa.concat_arrays([from_texts(draft.names).cast(pa.large_binary()), labels])

    host = {name: column[on_host] for name, column in (every | {"pid": pid, "tid": tid}).items()}
    host |= dict.fromkeys(("detail", "category"), np.zeros(len(on_host), np.int64))
    device = {name: column[on_device] for name, column in (every | {"gpuId": pid, "queueId": tid}).items()}
    device |= {"type": len(draft.names) + place, "call": _calls(draft, host, device)}
    if not len(on_host) and not len(on_device):
        return []
    capture = Capture(FORMAT.name, RPD.name, is_in_time_order=False)  # work comes first, then calls, then arrows
    return traces_of(Records(texts, host, device, draft), capture, draft.content.path, draft.scratch)


def _number(text: str) -> int:
    return UNKNOWN if (number := as_integer(text)) is None else number


def _calls(draft: JsonDraft, host: dict[str, Array], device: dict[str, Array]) -> Array:
    """The host row that launched each device row, or -1. An arrow ends where the work starts, but may start before
    its call, so the call is the first on that thread which can launch work and ends late enough."""
    marks = draft.marks
    starts, ends = (rows[marks.start[rows] != UNKNOWN] for rows in (draft.marks_of("s"), draft.marks_of("f")))
    start_ids, end_ids = (draft.arguments.cells_of(marks, rows, "id", scope=Scope.OUTER) for rows in (starts, ends))
    roles = draft.names.classify(host["name"], role_of_call)
    can_launch = is_any(roles, int(Role.LAUNCH), int(Role.GRAPH_LAUNCH), int(Role.COPY_CALL))
    calls = np.flatnonzero(can_launch & (host["start"] != UNKNOWN))
    ended = host["start"][calls] + host["duration"][calls].clip(0)
    first_late = latest_match(host["track"][calls], -ended, marks.track[starts], -marks.start[starts] - _ARROW_LEAD_NS)
    call_of_end = follow(follow(calls, first_late), latest_match(start_ids, start_ids, end_ids, end_ids))
    arrow = latest_match(marks.track[ends], marks.start[ends], device["track"], device["start"])
    arrow[follow(marks.start[ends], arrow) != device["start"]] = -1
    return follow(call_of_end, arrow)
