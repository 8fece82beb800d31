"""Paddle's protobuf format: exact times, true names, and the only copy of some shapes."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stepscope.formats.builder import ArgumentColumns, Builder
from stepscope.formats.paddle import common
from stepscope.model.arrays import UNKNOWN, Array, follow, group_numbers, latest_match
from stepscope.model.damage import Damage, Faults
from stepscope.model.errors import FileError
from stepscope.model.format import Probe
from stepscope.model.kinds import Kind
from stepscope.model.texts import Texts
from stepscope.model.trace import Links, Memory, Trace, Track
from stepscope.sources.content import Content
from stepscope.sources.runs import long_runs
from stepscope.sources.scratch import Scratch

_OPENING = rb"\x0a\x051\.\d\.\d\x10([\x80-\xff]{0,4}[\x00-\x7f])([\x1a\x22]|\Z)"
_LARGEST_FILE = 2**31 - 1  # of any protobuf message
_RULERS = b"=-_*#"  # which a name may repeat
_MOST_HOLES = 64
_LATEST_TIME = 4 * 10**18
_OPERATOR, _CALL, _KERNEL, _COPY, _MEMSET = 0, 3, 4, 5, 6


def probe(content: Content) -> Probe | None:
    if not (opening := re.match(_OPENING, content.head)):
        return None
    span = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(opening[1]))
    return Probe("paddle", span=span, twin_key=common.twin_key(content.path), fidelity=1)


def read(content: Content, scratch: Scratch) -> list[tuple[Trace, Links]]:
    file, faults, is_cut, lost_bytes = _decode(content)
    nodes, reader = file.threads.nodes, _Reader(scratch)
    try:
        reader.add_hosts(nodes.event, _numbers(nodes.parent), nodes.supplements.event)
        reader.add_calls(nodes.calls.event)
        reader.add_work(nodes.calls.work.event)
        memory = reader.add_memory(nodes.memory.event)
    except _Misaligned:
        raise FileError(
            content.path, "its protobuf is corrupt: some events lack fields that Paddle always writes"
        ) from None
    extra = {_text(b"".join(pair.key)): _text(b"".join(pair.value)) for pair in file.extra}
    devices = [{field.name: _plain(values[-1]) for field, values in device.ListFields()} for device in file.devices]
    header = {"schemaVersion": _text(b"".join(file.version)), "deviceProperties": devices, "ExtraInfo": extra}

    draft = reader.builder.draft()
    draft.memory, draft.is_cut, draft.lost_bytes = memory, is_cut, lost_bytes
    draft.faults = faults.plus(Damage.INVALID_UTF8, [-1] * reader.invalid_names)
    draft.header = Texts.of(f'"{key}": {json.dumps(value)}' for key, value in header.items())
    common.classify(draft)
    return [common.finish(draft, extra, devices)]


def _decode(content: Content) -> tuple[Any, Faults, bool, int]:
    from google.protobuf.message import DecodeError

    from stepscope.formats.paddle.salvage import is_aligned, salvage
    from stepscope.formats.paddle.schema import message

    data = content.whole(_LARGEST_FILE)
    faults = Faults.none().plus(Damage.CORRUPT_COMPRESSION, [-1] * (content.flaws.corrupt_from is not None))
    holes = [(start, end) for start, end in long_runs(data) if data[start] not in _RULERS][:_MOST_HOLES]
    try:
        (file := message("File")).MergeFromString(data)
        if not holes and is_aligned(file.threads.nodes):
            # The use of the CPU is always written, after the events. Without it the cut fell between two threads.
            return file, faults.plus(Damage.TRUNCATED, [] if file.extra else [len(data)]), not file.extra, 0
    except DecodeError:
        pass
    saved = salvage(data, holes)
    faults = faults.plus(Damage.UNREADABLE_TEXT, list(saved.skipped))
    faults = faults.plus(Damage.TRUNCATED, [] if saved.cut_at is None else [saved.cut_at])
    return saved.file, faults, saved.lost_events, sum(saved.skipped.values())


class _Misaligned(Exception):
    pass


def _numbers(field: Sequence[int], count: int | None = None) -> Array:
    if count is not None and len(field) != count:
        raise _Misaligned
    return np.array(field[:], np.int64)


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def _plain(value: bytes | int) -> str | int:
    return _text(value) if isinstance(value, bytes) else value


def _spread(values: Sequence[Any], rows: Array, count: int, convert: Callable[[Any], Any] | None = None) -> Any:
    """An argument column that has `values` at `rows`. A field that this version does not write is absent."""
    if len(values) != len(rows):
        return np.full(count, UNKNOWN)
    if convert is None:
        column = np.full(count, UNKNOWN)
        column[rows] = values[:]
        return column
    converted = {value: convert(value) for value in set(values)}
    listed: list[Any] = [None] * count
    for row, value in zip(rows.tolist(), values, strict=True):
        listed[row] = converted[value]
    return listed


def _named_lists(kind: str, items: Callable[[Any], Any]) -> Callable[[bytes], Any]:
    from google.protobuf.message import DecodeError

    from stepscope.formats.paddle.schema import message

    def decode(raw: bytes) -> Any:
        try:
            (named := message(kind)).MergeFromString(raw)
        except DecodeError:
            return None
        return {_text(key): items(each) for key, each in zip(named.keys, named.lists, strict=False)}

    return decode


class _Reader:
    """Arguments take the names that they have in the JSON."""

    def __init__(self, scratch: Scratch) -> None:
        self.builder = Builder(scratch)
        self.invalid_names = 0
        self._tracks: dict[tuple[int, int, bool], int] = {}

    def add_hosts(self, host: Any, parent: Array, supplement: Any) -> None:
        count = len(parent)
        kept = np.flatnonzero(parent >= 0)  # each thread has a placeholder for a root
        process, thread, kind = (_numbers(field, count)[kept] for field in (host.process, host.thread, host.type))
        start, duration = (column[kept] for column in self._times(host, count))

        # A supplement can hang on an inner stage of its operator, so it is matched by time.
        operators, time = np.flatnonzero(kind == _OPERATOR), _numbers(supplement.time)
        owner = follow(
            operators, latest_match(thread[operators], start[operators], _numbers(supplement.thread, len(time)), time)
        )
        owner[(follow(start, owner) + follow(duration, owner)) < time] = len(kept)
        owner[owner < 0] = len(kept)
        arguments = {
            key: _spread(field[:], owner, len(kept) + 1, convert)[:-1]
            for key, field, convert in (
                (
                    "input_shapes",
                    supplement.shapes,
                    _named_lists("Shapes", lambda each: [s.sizes[:] for s in each.shapes]),
                ),
                ("input_dtypes", supplement.dtypes, _named_lists("Dtypes", lambda each: [*map(_text, each.dtypes)])),
                ("callstack", supplement.stack, _text),
                ("op_type", supplement.op_type, _text),
                ("op_id", supplement.op_id, None),
            )
            if len(field)
        }
        self._add(start, duration, self._track(process, thread), self._names(host.name, count)[kept], kind, arguments)

    def add_calls(self, call: Any) -> None:
        count = len(call.name)
        track = self._track(_numbers(call.process, count), _numbers(call.thread, count))
        arguments = {
            "correlation id": _numbers(call.correlation, count),
            "callback id": _spread(call.callback, np.arange(count), count),
        }
        self._add(*self._times(call, count), track, self._names(call.name, count), np.full(count, _CALL), arguments)

    def add_work(self, work: Any) -> None:
        count = len(work.name)
        kind, device, stream = (_numbers(field, count) for field in (work.type, work.device, work.stream))
        (start, duration), name = self._times(work, count), self._names(work.name, count)
        track = self._track(device, stream, on_device=True)
        shared = {"device": device, "context": _numbers(work.context, count), "stream": stream}
        shared["correlation id"] = _numbers(work.correlation, count)
        details = {_KERNEL: _kernel_arguments, _COPY: _copy_arguments, _MEMSET: _memset_arguments}
        for each in np.unique(kind).tolist():
            rows = np.flatnonzero(kind == each)
            arguments = {key: column[rows] for key, column in shared.items()}
            arguments |= details[each](work, len(rows)) if each in details else {}
            self._add(start[rows], duration[rows], track[rows], name[rows], kind[rows], arguments)

    def add_memory(self, memory: Any) -> Memory:
        count = len(memory.time)
        kind, process, thread = (_numbers(field, count) for field in (memory.type, memory.process, memory.thread))
        if len(memory.place) != count:
            raise _Misaligned
        places = _spread(memory.place[:], np.arange(count), count, _text)
        devices = {place: common.device_of_place(place) for place in set(places)}
        columns = [_numbers(field, count) for field in (memory.address, memory.size, memory.allocated, memory.reserved)]
        table = Memory(
            self._track(process, thread),
            _numbers(memory.time).clip(0, _LATEST_TIME),
            np.array([devices[place] for place in places], np.int64),
            address=columns[0],
            size=columns[1],
            # Paddle's unsigned counters wrap when one thread frees what another took.
            allocated=np.where(columns[2] < 0, UNKNOWN, columns[2]),
            reserved=np.where(columns[3] < 0, UNKNOWN, columns[3]),
            is_reservation=kind >= 2,
        )
        keys = ("addr", "increase_bytes", "current_allocated", "current_reserved", "peak_allocated", "peak_reserved")
        columns += [_numbers(memory.peak_allocated, count), _numbers(memory.peak_reserved, count)]
        category = self.builder.names(common.MEMORY_TYPES)[kind.clip(0, len(common.MEMORY_TYPES) - 1)]
        arguments = {"place": places, **dict(zip(keys, columns, strict=True))}
        self.builder.add_marks(
            table.start, "i", arguments, track=table.track, name=self.builder.name("[memory]"), category=category
        )
        return table

    def _add(
        self, start: Array, duration: Array, track: Array, name: Array, kind: Array, arguments: ArgumentColumns
    ) -> None:
        numbers, inverse = np.unique(kind, return_inverse=True)
        known = dict(enumerate(name for name, *_ in common.EVENT_TYPES))
        category = self.builder.names(known.get(number, f"type {number}") for number in numbers.tolist())[inverse]
        self.builder.add_events(
            start, arguments, track=track, name=name, duration=duration, category=category, kind=Kind.OTHER
        )

    def _times(self, event: Any, count: int) -> tuple[Array, Array]:
        start, end = _numbers(event.start, count), _numbers(event.end, count)
        has_start, has_end = ((time >= 0) & (time < _LATEST_TIME) for time in (start, end))
        return np.where(has_start, start, UNKNOWN), np.where(has_start & has_end, end - start, -1)

    def _names(self, field: Sequence[bytes], count: int) -> Array:
        raw = field[:]
        if len(raw) != count:
            raise _Misaligned
        known = {name: self.builder.name(_text(name)) for name in dict.fromkeys(raw)}
        if invalid := {name for name in known if _text(name).encode() != name}:
            self.invalid_names += sum(name in invalid for name in raw)
        return np.fromiter(map(known.__getitem__, raw), np.int32, count)

    def _track(self, process: Array, thread: Array, *, on_device: bool = False) -> Array:
        group, examples = group_numbers(process, thread)
        tracks = []
        for owner, lane in zip(process[examples].tolist(), thread[examples].tolist(), strict=True):
            if (key := (owner, lane, on_device)) not in self._tracks:
                track = Track(str(owner), str(lane), device=max(owner, 0) if on_device else None, nests=not on_device)
                self._tracks[key] = self.builder.add_track(track)
            tracks.append(self._tracks[key])
        per_row: Array = np.array(tracks, np.int32)[group]
        return per_row


def _kernel_arguments(work: Any, count: int) -> dict[str, Any]:
    kernel = work.kernel
    if len(kernel.block_x) != count:
        return {}

    def column(name: str) -> Array:
        return _numbers(getattr(kernel, name), count)

    arguments = {
        "registers per thread": column("registers"),
        "shared memory": column("dynamic_shared") + column("static_shared"),
        "dynamic shared memory": column("dynamic_shared"),
        "local memory per thread": column("local_per_thread"),
        "local memory total": column("local_total"),
        **{name: np.stack([column(f"{name}_{axis}") for axis in "xyz"], axis=1) for name in ("grid", "block")},
        **{name: column(name) for name in ("queued", "submitted", "completed")},
    }
    for key, field, scale in (
        ("blocks per SM", kernel.blocks_per_sm, 1),
        ("warps per SM", kernel.warps_per_sm, 1),
        ("theoretical achieved occupancy %", kernel.occupancy, 100),
    ):
        if len(field) == count:
            arguments[key] = np.round(np.array(field[:]) * scale, 6 if scale == 1 else 3)
    return arguments


def _copy_arguments(work: Any, count: int) -> dict[str, Any]:
    rows, copy = np.arange(count), work.copy
    texts = {"copy kind": copy.kind, "source kind": copy.source, "destination kind": copy.destination}
    return {
        "bytes": _spread(copy.size, rows, count),
        **{key: _spread(field[:], rows, count, _text) for key, field in texts.items()},
    }


def _memset_arguments(work: Any, count: int) -> dict[str, Any]:
    rows, memset = np.arange(count), work.memset
    return {
        "bytes": _spread(memset.size, rows, count),
        "value": _spread(memset.value, rows, count),
        "memory kind": _spread(memset.kind[:], rows, count, _text),
    }
