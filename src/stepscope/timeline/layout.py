"""What there is to show of a trace: its bands in groups, its steps and curves, and where to look first."""

from collections import defaultdict
from typing import Any

import numpy as np

from stepscope.derive.samples import sampled_track
from stepscope.model.arrays import Times
from stepscope.model.kinds import Kind, Role
from stepscope.model.subject import Subject
from stepscope.timeline.curves import Curves
from stepscope.timeline.index import ASIDE, INSTANTS, MAIN, PARTS, SliceIndex

_FIRST_STEPS = 3
_LEAST_FIRST_SHARE = 1 / 3  # of the events, for the steps to stand for the trace
_FEWEST_LEFT_OUT = 10
_BUSY_ROW = 4  # slices a step, from which a level of Python frames says something


def layout(index: SliceIndex, curves: Curves, subject: Subject) -> dict[str, Any]:
    trace, steps = index.trace, index.trace.steps
    real = slice(0 if steps.method == "window" else None)
    times = [index.extent, *((curve.time[[0, -1]] - index.zero).tolist() for curve in curves.curves)]
    return {
        "zero": str(index.zero),
        "extent": [min(first for first, _ in times), max(last for _, last in times)],
        "body": [0, index.body_end],
        "focus": _focus(index, subject),
        "steps": {
            "number": steps.number[real].tolist(),
            "start": (steps.start[real] - np.int64(index.zero)).tolist(),
            "end": (steps.end[real] - np.int64(index.zero)).tolist(),
            "partial": steps.partial[real].astype(bool).tolist(),
            "inferred": steps.method == "repetition",
        },
        "kindless": bool((trace.events.kind == int(Kind.OTHER)).all()),
        "groups": _groups(index),
        "curves": [
            {
                "meaning": curve.meaning,
                "name": curve.name,
                "device": curve.device,
                "lowest": float(curve.value.min()),
                "highest": float(curve.value.max()),
            }
            for curve in curves.curves
        ],
        "unplaced": len(trace.events) - int(np.count_nonzero(index.ids < len(trace.events))),
        "notes": [subject.lacks("", "device")] if trace.capture.missing_device_time else [],
    }


def activity(index: SliceIndex, edges: Times) -> dict[str, list[float]]:
    """Per bucket: the share of it in which any device works, and how many host events start in it."""
    events = index.trace.events
    busy = events.covered(events.work).within(edges[:-1] + index.zero, edges[1:] + index.zero) / np.diff(edges)
    started = np.zeros(len(edges) - 1, np.int64)
    for row in np.flatnonzero(index.trace.track_device[index.row_band // len(PARTS)] < 0):
        started += np.diff(index.starts[index.row_first[row] : index.row_first[row + 1]].searchsorted(edges))
    return {
        "device": busy.round(3).tolist() if len(events.work) else [],
        "host": started.tolist() if started.any() else [],
    }


def _focus(index: SliceIndex, subject: Subject) -> list[int]:
    """The chosen steps, else a few typical ones, else the part of the trace where things happen."""
    steps = index.trace.steps
    if steps.method == "window" or not len(subject.typical_steps):
        return _busiest_range(index)
    if subject.step_ranges is not None:
        rows = np.flatnonzero(subject.chosen_steps)
    elif (index.trace.events.step >= 0).mean() < _LEAST_FIRST_SHARE:
        return _busiest_range(index)
    else:
        rows = subject.typical_steps[max(len(subject.typical_steps) - _FIRST_STEPS, 0) // 2 :][:_FIRST_STEPS]
    # A host that runs ahead of its device begins a step early.
    begin = min(steps.start[rows].min(), steps.host_start[rows].min())
    return [int(begin) - index.zero, int(steps.end[rows].max()) - index.zero]


def _busiest_range(index: SliceIndex) -> list[int]:
    """The shortest stretch that holds nine slices in ten, if it is a small part of the trace; else all of it."""
    starts, ends = index.sample()
    order = np.argsort(starts)
    starts, ends, few = starts[order], ends[order], len(starts) // 10
    if few >= _FEWEST_LEFT_OUT:
        first = int(np.argmin(starts[-few:] - starts[:few]))
        begin, end = int(starts[first]), int(starts[first - few])
        if 0 < 5 * (end - begin) < index.body_end:
            margin = (end - begin) // 4
            return [max(begin - margin, 0), min(max(end + margin, int(np.median(ends))), index.body_end)]
    return [0, index.body_end]


def _groups(index: SliceIndex) -> list[dict[str, Any]]:
    """Devices, and then the host's processes. The thread that marks steps comes first, then the busiest tracks."""
    trace, sizes = index.trace, np.diff(index.row_first)
    bands: dict[int, list[dict[str, Any]]] = defaultdict(list)
    weights: dict[int, list[float]] = defaultdict(lambda: [0.0] * len(PARTS))
    for band, first, rows in np.column_stack([index.bands, index.band_first_row, index.band_rows]).tolist():
        number, part = divmod(band, len(PARTS))
        on_device, own = trace.tracks[number].device is not None, sizes[first : first + rows]
        kind = {MAIN: "work" if on_device else "calls", ASIDE: "spans" if on_device else "frames", INSTANTS: "instants"}
        telling = int(np.argmax(own >= _BUSY_ROW * max(len(trace.steps), 1))) if kind[part] == "frames" else 0
        slices = int(own.sum())
        bands[number].append(
            {"id": band, "kind": kind[part], "first": first, "rows": rows, "slices": slices, "telling": telling}
        )
        weights[number][part] = float(index.row_time[first : first + rows].sum()) if on_device else slices

    groups: dict[tuple[int, str], dict[str, Any]] = {}
    stepping = set(trace.events.track[trace.steps.marker[trace.steps.marker >= 0]].tolist())
    stepping = stepping or set(trace.events.track[trace.events.with_role(Role.PROGRAM)].tolist())
    sampled = sampled_track(trace).tolist()

    def importance(number: int) -> tuple[bool, list[float], bool]:
        """A thread's samples follow it."""
        leader = number if sampled[number] < 0 else sampled[number]
        return leader in stepping, weights[leader], leader == number

    for number in sorted(bands, key=importance, reverse=True):
        track = trace.tracks[number]
        key = (-1, track.process) if track.device is None else (track.device, track.engine or "")
        if key not in groups:
            device = None if track.device is None else trace.device_by_id.get(track.device)
            name = track.process_name if track.device is None else device and device.name
            owner = {"device": track.device, "engine": track.engine, "process": track.process, "name": name}
            groups[key] = {**owner, "tracks": []}
        groups[key]["tracks"].append({"name": track.name, "thread": track.thread, "bands": bands[number]})
    return [groups[key] for key in sorted(groups, key=lambda key: (key[0] < 0, key[0]))]
