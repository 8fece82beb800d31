"""Finds which of a device's rows hold its work. The others repeat that time as modules, scopes or source lines."""

import re
from dataclasses import dataclass, replace

import numpy as np

from stepscope.formats.editing import Editor
from stepscope.formats.slices import enclosing, in_order, outermost
from stepscope.formats.xla import ROUNDING_NS, cpu, hlo
from stepscope.model.arrays import UNKNOWN, Array, Ids, Integers, follow, hashed_group_numbers, split_by
from stepscope.model.kinds import Kind, Phase
from stepscope.model.trace import Track

_PLANE = r"/device:[A-Z_]+:(\d{1,9})( SparseCore)?"
_STREAM_KEYS = ("hlo_op", "name", "tf_op", "kernel_details", "memcpy_details", "Memset_details")


@dataclass
class DeviceWork:
    """The events that are device work. `meaning` and `module` have one entry for each of `rows`."""

    rows: Ids
    meaning: Array  # an index into `meanings`
    module: Array  # the event of the XLA module that holds it, or -1
    meanings: list[hlo.WorkMeaning]
    planes: dict[int, str]  # by device; none for the CPU's


def is_host(track: Track) -> bool:
    return not re.search(r"/(device|virtualdevice):|#Chip", track.process_name or "")


def rows_named(editor: Editor, pattern: str) -> Ids:
    """The events on device tracks whose name matches the pattern."""
    chosen = editor.draft.on_tracks(lambda track: track.device is not None and re.fullmatch(pattern, track.name or ""))
    return np.flatnonzero(chosen)


def find_work(editor: Editor) -> DeviceWork:
    """Gives tracks their devices, and work its kinds."""
    planes = _number_devices(editor)
    streams = rows_named(editor, r"Stream\b.*|.*\((Kernel|Compute)\).*")
    other = editor.argument(streams, "memalloc_details", "MemFree_details", "MemoryResidency_details", "marker_payload")
    streams = editor.named(streams[other == UNKNOWN], lambda name: not name.startswith("NVTX:"))
    # On a GPU the row of operations is derived from the streams. On a TPU it is all there is.
    operations = rows_named(editor, "XLA Ops")
    operations = operations[~np.isin(device_of(editor, operations), device_of(editor, streams), kind="table")]
    if on_cpu := not len(streams) + len(operations):
        operations = cpu.move_to_devices(editor, np.flatnonzero(editor.draft.on_tracks(is_host)))

    group, of_streams = editor.describe(streams, _STREAM_KEYS, hlo.on_stream)
    own, meanings = editor.describe(operations, ("long_name", "hlo_category", "tf_op"), hlo.operation)
    is_control_flow = np.array([each.may_hold_others for each in meanings], bool)[own]
    lane = device_of(editor, operations) if on_cpu else editor.events.track[operations]
    is_graph = editor.argument(streams, "cuda_graph_exec_id") != UNKNOWN
    is_graph &= editor.argument(streams, "kernel_details") == UNKNOWN
    holds = [
        _is_container(editor, streams, device_of(editor, streams), is_graph, any_name=False),
        _is_container(editor, operations, lane, is_control_flow, any_name=not on_cpu),
    ]
    kept = ~np.concatenate(holds)
    rows, meaning = np.append(streams, operations)[kept], np.append(group, own + len(of_streams))[kept]
    work = DeviceWork(rows, meaning, np.full(len(rows), -1), of_streams + meanings, planes)
    editor.events.kind[work.rows] = np.array([each.kind for each in work.meanings], np.uint8)[work.meaning]
    _undo_rounding(editor, operations[~holds[1]])
    if on_cpu:
        cpu.spread_over_lanes(editor, work.rows, device_of(editor, work.rows))
    editor.rename(operations, own, (each.name for each in meanings))
    editor.add_arguments(work.rows, work.meaning, [each.arguments for each in work.meanings])

    # The rows of a device that did nothing stay in the timeline, but are no device.
    busy = {editor.draft.tracks[track].device for track in editor.tracks_of(work.rows)}
    for track in editor.draft.tracks:
        track.device = track.device if track.device in busy else None
    work.module = _modules_around(editor, work.rows)
    _add_module_to_shared_names(editor, work, np.flatnonzero(np.flatnonzero(kept) >= len(streams)))
    return work


def device_of(editor: Editor, rows: Ids) -> Ids:
    numbers = [-1 if track.device is None else track.device for track in editor.draft.tracks]
    return np.array(numbers, np.int64)[editor.events.track[rows]]


def _number_devices(editor: Editor) -> dict[int, str]:
    planes: dict[int, str] = {}
    numbers: dict[str, int] = {}
    for track in editor.draft.tracks:
        track.nests &= is_host(track)
        if (plane := re.search(_PLANE, track.process_name or "")) and not plane[2]:
            if track.process not in numbers:
                # A file that joins several hosts has each number several times.
                numbers[track.process] = max(planes) + 1 if int(plane[1]) in planes else int(plane[1])
                planes[numbers[track.process]] = track.process_name or ""
            track.device = numbers[track.process]
    return planes


def _is_container(editor: Editor, rows: Ids, lane: Array, is_control_flow: Array, *, any_name: bool) -> Array:
    """A mask of the rows that enclose others: control flow, and with `any_name` whatever others fill by half."""
    events, holds = editor.events, np.zeros(len(rows), bool)
    if not any_name and not is_control_flow.any():
        return holds
    order = np.flatnonzero((events.duration[rows] > ROUNDING_NS) & (events.start[rows] != UNKNOWN))
    order = order[in_order(events, rows[order], lane[order])]
    for part in split_by(order, lane[order]):
        start, duration = events.start[rows[part]], events.duration[rows[part]]
        running, after = np.append([0], np.cumsum(duration)), np.arange(len(part)) + 1
        inside = running[np.maximum(np.searchsorted(start, start + duration - ROUNDING_NS), after)] - running[after]
        next_fits = np.append((start + duration)[1:] <= (start + duration)[:-1] + ROUNDING_NS, False)[: len(part)]
        holds[part] = np.where(is_control_flow[part], inside > 0, any_name & next_fits & (2 * inside > duration))
    return holds


def _undo_rounding(editor: Editor, rows: Ids) -> None:
    """Trims overlaps that rounding made between operations, which would count as compute hiding a collective."""
    events = editor.events
    rows = events.timed(rows)
    rows = rows[np.lexsort((events.duration[rows], events.start[rows], events.track[rows]))]
    excess = events.end(rows[:-1]) - events.start[rows[1:]]
    events.duration[rows[:-1]] -= excess * ((excess > 0) & (excess <= ROUNDING_NS) & (np.diff(events.track[rows]) == 0))


def _modules_around(editor: Editor, rows: Ids) -> Integers:
    events = editor.events
    modules = events.timed(rows_named(editor, "XLA Modules"))
    modules = modules[np.argsort(events.start[modules], kind="stable")]
    device, found = device_of(editor, rows), np.full(len(rows), -1)
    for number in np.unique(device_of(editor, modules)).tolist():
        own, chosen = modules[device_of(editor, modules) == number], np.flatnonzero(device == number)
        middle = events.start[rows[chosen]] + events.known_duration(rows[chosen]) // 2
        at = np.searchsorted(events.start[own], middle, "right") - 1
        found[chosen] = np.where(middle <= events.end(own)[at] + ROUNDING_NS, follow(own, at), -1)
    return found


def _add_module_to_shared_names(editor: Editor, work: DeviceWork, chosen: Array) -> None:
    """Adds the module to each name that several modules use: every one has its own `fusion.1`."""
    events, names, rows = editor.events, editor.draft.names, work.rows[chosen]
    module, cell = follow(events.name, work.module[chosen], 0), editor.argument(rows, "hlo_module")
    group, examples = hashed_group_numbers(events.name[rows], module, cell)
    pairs = [
        (names[events.name[rows[at]]], names[module[at]].partition("(")[0] or editor.draft.arguments.value(cell[at]))
        for at in examples
    ]
    users: dict[str, set[str]] = {}
    for name, user in pairs:
        users.setdefault(name, set()).update([str(user)] if user else [])
    editor.rename(rows, group, (f"{name} [{user}]" if user and len(users[name]) > 1 else name for name, user in pairs))


def add_operators(editor: Editor, work: DeviceWork, launch: Ids) -> tuple[Ids, Ids]:
    """A row on each device for the operators that its work names: they ran when the program was traced, not now.

    Returns the work and its operators. Work that the host launched inside an operator of that name has no need of one.
    """
    events, tracks = editor.events, editor.draft.tracks
    label = editor.names(each.operator for each in work.meanings)[work.meaning]
    phases = editor.names("" if each.phase == Phase.OTHER else each.phase.label or "" for each in work.meanings)
    caller = enclosing(events, outermost(events, events.of_kind(Kind.OP)), launch)
    is_own = (launch >= 0) & (follow(events.name, caller) == label)
    chosen = np.flatnonzero((label != editor.name("")) & ~is_own & (events.start[work.rows] != UNKNOWN))
    chosen = chosen[in_order(events, work.rows[chosen], events.track[work.rows[chosen]])]
    rows, label, phase = work.rows[chosen], label[chosen], phases[work.meaning[chosen]]
    if not len(rows):
        editor.save()
        return rows, rows
    # One operation may take several kernels in a row. The same kernel again is another call.
    operation = editor.argument(rows, "hlo_op")
    opens = np.ones(len(rows), bool)
    opens[1:] = (np.diff(events.name[rows]) == 0) | (editor.argument(rows[1:], "correlation_id") == UNKNOWN)
    for column in (events.track[rows], label, phase, operation):
        opens[1:] |= column[1:] != column[:-1]
    firsts = np.flatnonzero(opens)
    homes = {tracks[track].device: tracks[track] for track in editor.tracks_of(rows)}
    numbers, first_track = sorted(number for number in homes if number is not None), len(tracks)
    tracks += (replace(homes[number], thread="operators", name="Operators") for number in numbers)
    start = events.start[rows[firsts]]
    part: dict[str, Array | int] = {
        "track": first_track + np.searchsorted(numbers, device_of(editor, rows[firsts])),
        "name": label[firsts],
        "category": phase[firsts],
        "start": start,
        "duration": np.maximum.reduceat(events.end(rows), firsts) - start,
        "kind": Kind.OTHER,
    }
    return rows, editor.add_events([part])[np.cumsum(opens) - 1]
