"""Paddle's protobuf format: exact times, true names, and the only copy of some shapes."""

import json
import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from stepscope.formats.builder import ArgumentColumns, Builder, Coded
from stepscope.formats.draft import LATEST_NS
from stepscope.formats.paddle import common
from stepscope.formats.paddle.messages import (
    Allocation,
    Call,
    Copy,
    DeviceEvent,
    Host,
    Kernel,
    Memset,
    ProfileMessages,
    Supplement,
)
from stepscope.formats.protobuf import MessageColumns
from stepscope.model.arrays import UNKNOWN, Array, Ids, Times, follow, latest_match
from stepscope.model.damage import Damage
from stepscope.model.format import Probe
from stepscope.model.kinds import Kind
from stepscope.model.texts import Texts
from stepscope.model.trace import Links, Trace, Track
from stepscope.sources.content import Content
from stepscope.sources.scratch import Scratch

_OPENING = rb"\x0a\x051\.\d\.\d\x10([\x80-\xff]{0,4}[\x00-\x7f])([\x1a\x22]|\Z)"
_LARGEST_FILE = 2**31 - 1  # of any protobuf message
_KEY, _VALUE = 1, 2  # the fields of a pair, and of a list of keys with a list of values
# A device's fields in order of their numbers, named as in the JSON.
_DEVICE_FIELDS = (
    "id name totalGlobalMem computeMajor computeMinor maxThreadsPerBlock maxThreadsPerMultiprocessor regsPerBlock "
    "regsPerMultiprocessor warpSize sharedMemPerBlock sharedMemPerMultiprocessor smCount sharedMemPerBlockOptin"
)
_MEMORY_ARGUMENTS = {
    "addr": Allocation.ADDRESS,
    "increase_bytes": Allocation.SIZE,
    "current_allocated": Allocation.ALLOCATED,
    "current_reserved": Allocation.RESERVED,
    "peak_allocated": Allocation.PEAK_ALLOCATED,
    "peak_reserved": Allocation.PEAK_RESERVED,
}
_OPERATOR, _CALL, _KERNEL, _COPY, _MEMSET = 0, 3, 4, 5, 6


def probe(content: Content) -> Probe | None:
    if not (opening := re.match(_OPENING, content.head)):
        return None
    span = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(opening[1]))
    return Probe("paddle", span=span, twin_key=common.twin_key(content.path), fidelity=1)


def read(content: Content, scratch: Scratch) -> list[tuple[Trace, Links]]:
    profile, tables = ProfileMessages(content.whole(_LARGEST_FILE)), _ProfileBuilder(scratch)
    tables.add_hosts(profile.nodes.hosts, profile.nodes.parent, profile.nodes.supplements)
    tables.add_calls(profile.nodes.calls)
    tables.add_work(profile.nodes.work)
    tables.add_memory(profile.nodes.memory)
    extra = dict(zip(profile.extra.single(_KEY).texts(), profile.extra.single(_VALUE).texts(), strict=True))
    devices = _devices(profile.devices)
    header = {"schemaVersion": profile.version, "deviceProperties": devices, "ExtraInfo": extra}

    draft = tables.draft()
    _, draft.memory = common.memory_of(draft)
    for total in (draft.memory.allocated, draft.memory.reserved):
        total[total < 0] = UNKNOWN  # Paddle's unsigned counters wrap when one thread frees what another took
    draft.is_cut, draft.lost_bytes = profile.lost_events, sum(profile.skipped.values())
    draft.add_faults(Damage.CORRUPT_COMPRESSION, int(content.flaws.corrupt_from is not None))
    draft.add_faults(Damage.UNREADABLE_TEXT, sorted(profile.skipped))
    draft.add_faults(Damage.TRUNCATED, [] if profile.cut_at is None else [profile.cut_at])
    draft.add_faults(Damage.INVALID_UTF8, tables.invalid_names)
    draft.header = Texts.of(f'"{key}": {json.dumps(value)}' for key, value in header.items())
    common.classify(draft)
    return [common.finish(draft, extra, devices)]


def _devices(messages: MessageColumns) -> list[dict[str, Any]]:
    devices: list[dict[str, Any]] = [{} for _ in range(len(messages))]
    for number, key in enumerate(_DEVICE_FIELDS.split(), 1):
        texts, (rows, numbers) = messages.repeated(number), messages.given(number)
        owners, values = (texts.owner, texts.texts()) if key == "name" else (rows, numbers.tolist())
        for row, value in zip(owners, values, strict=True):
            devices[row][key] = value
    return devices


def _coded(
    messages: MessageColumns, number: int, decode: Callable[[MessageColumns], list[Any]] = MessageColumns.texts
) -> Coded:
    """A string or message field, decoded once per distinct value. Its last value, None, is for where it is absent."""
    found = messages.repeated(number)
    values, which = found.distinct()
    codes = np.full(len(messages), len(values))
    codes[found.owner] = which
    return Coded(codes, [*decode(values), None])


def _grouped(values: list[Any], owner: Ids, count: int) -> list[list[Any]]:
    """A list of its values for each of `count` owners."""
    return [values[first:end] for first, end in pairwise(np.searchsorted(owner, np.arange(count + 1)).tolist())]


def _by_input(messages: MessageColumns, decode: Callable[[MessageColumns], list[Any]]) -> list[Any]:
    """For each message, a dictionary from an input's name to a decoded item for each of its tensors."""
    keys, lists = messages.repeated(_KEY), messages.repeated(_VALUE)
    items = lists.repeated(1)
    names = _grouped(keys.texts(), keys.owner, len(messages))
    values = _grouped(_grouped(decode(items), items.owner, len(lists)), lists.owner, len(messages))
    return [
        dict(zip(*pairs, strict=False)) if is_whole else None
        for is_whole, *pairs in zip(messages.are_whole, names, values, strict=True)
    ]


def _sizes(shapes: MessageColumns) -> list[list[int]]:
    owner, sizes = shapes.given(1)
    return _grouped(sizes.tolist(), owner, len(shapes))


class _ProfileBuilder(Builder):
    """Turns decoded messages into events and marks. Arguments get the names that they have in the JSON."""

    invalid_names = 0

    def add_hosts(self, hosts: MessageColumns, parent: Ids, supplements: MessageColumns) -> None:
        kept = np.flatnonzero(parent >= 0)  # each thread has a placeholder for a root
        process, thread, kind = (hosts.integers(field)[kept] for field in (Host.PROCESS, Host.THREAD, Host.TYPE))
        start, duration = (column[kept] for column in _times(hosts, Host.START, Host.END))

        # A supplement can hang on an inner stage of its operator, so it is matched by time.
        operators, time = np.flatnonzero(kind == _OPERATOR), supplements.integers(Supplement.TIME)
        found = latest_match(thread[operators], start[operators], supplements.integers(Supplement.THREAD), time)
        owner = follow(operators, found)
        matched = np.flatnonzero((owner >= 0) & (time <= follow(start, owner) + follow(duration, owner)))
        supplement = np.full(len(kept), -1)
        supplement[owner[matched]] = matched
        columns = {
            "input_shapes": _coded(supplements, Supplement.SHAPES, lambda each: _by_input(each, _sizes)),
            "input_dtypes": _coded(supplements, Supplement.DTYPES, lambda each: _by_input(each, MessageColumns.texts)),
            "callstack": _coded(supplements, Supplement.STACK),
            "op_type": _coded(supplements, Supplement.OP_TYPE),
        }
        arguments: ArgumentColumns = {
            **{key: Coded(follow(column.codes, supplement), column.values) for key, column in columns.items()},
            "op_id": follow(supplements.integers(Supplement.OP_ID, UNKNOWN), supplement, UNKNOWN),
        }
        name = self._names_of(hosts, Host.NAME)[kept]
        self._add(start, duration, self._threads(process, thread), name, kind, arguments)

    def add_calls(self, calls: MessageColumns) -> None:
        track = self._threads(calls.integers(Call.PROCESS), calls.integers(Call.THREAD))
        arguments = {
            "correlation id": calls.integers(Call.CORRELATION),
            "callback id": calls.integers(Call.CALLBACK, UNKNOWN),
        }
        start, duration = _times(calls, Call.START, Call.END)
        self._add(start, duration, track, self._names_of(calls, Call.NAME), np.full(len(calls), _CALL), arguments)

    def add_work(self, work: MessageColumns) -> None:
        kind, device, stream = map(work.integers, (DeviceEvent.TYPE, DeviceEvent.DEVICE, DeviceEvent.STREAM))
        start, duration = _times(work, DeviceEvent.START, DeviceEvent.END)
        name = self._names_of(work, DeviceEvent.NAME)
        track = self.tracks_for("stream", _stream_track, device, stream)
        shared = {"device": device, "context": work.integers(DeviceEvent.CONTEXT), "stream": stream}
        shared["correlation id"] = work.integers(DeviceEvent.CORRELATION)
        details = {_KERNEL: _kernel_arguments, _COPY: _copy_arguments, _MEMSET: _memset_arguments}
        for each in np.unique(kind).tolist():
            rows = np.flatnonzero(kind == each)
            arguments = {key: column[rows] for key, column in shared.items()}
            arguments |= details[each](work[rows]) if each in details else {}
            self._add(start[rows], duration[rows], track[rows], name[rows], kind[rows], arguments)

    def add_memory(self, memory: MessageColumns) -> None:
        kind, process, thread = map(memory.integers, (Allocation.TYPE, Allocation.PROCESS, Allocation.THREAD))
        numbers = {key: memory.integers(field) for key, field in _MEMORY_ARGUMENTS.items()}
        self.add_marks(
            memory.integers(Allocation.TIME).clip(0, LATEST_NS),
            "i",
            {"place": _coded(memory, Allocation.PLACE), **numbers},
            track=self._threads(process, thread),
            category=self.names(common.MEMORY_TYPES)[kind.clip(0, len(common.MEMORY_TYPES) - 1)],
            name=self.name("[memory]"),
        )

    def _add(self, start: Times, length: Times, track: Ids, name: Ids, kind: Array, arguments: ArgumentColumns) -> None:
        known = dict(enumerate(name for name, *_ in common.EVENT_TYPES))
        category = self.names_for(lambda number: known.get(number, f"type {number}"), kind)
        self.add_events(start, arguments, track=track, name=name, duration=length, category=category, kind=Kind.OTHER)

    def _names_of(self, events: MessageColumns, number: int) -> Array:
        names, which = events.single(number).distinct()
        texts = names.texts()
        written = (names.data[first:end].tobytes() for first, end in zip(names.start, names.end, strict=True))
        is_invalid = np.array([text.encode() != raw for text, raw in zip(texts, written, strict=True)], bool)
        self.invalid_names += int(is_invalid[which].sum())
        return self.names(texts)[which]

    def _threads(self, process: Array, thread: Array) -> Array:
        return self.tracks_for("thread", lambda pid, tid: Track(str(pid), str(tid)), process, thread)


def _stream_track(device: int, stream: int) -> Track:
    return Track(str(device), str(stream), device=max(device, 0), nests=False)


def _times(events: MessageColumns, start_field: int, end_field: int) -> tuple[Times, Times]:
    """Starts and durations."""
    start, end = events.integers(start_field), events.integers(end_field)
    has_start, has_end = ((time >= 0) & (time < LATEST_NS) for time in (start, end))
    return np.where(has_start, start, UNKNOWN), np.where(has_start & has_end, end - start, -1)


def _kernel_arguments(work: MessageColumns) -> dict[str, Any]:
    kernels = work.repeated(DeviceEvent.KERNEL)
    if not np.array_equal(kernels.owner, np.arange(len(work))):
        return {}
    column = kernels.integers
    return {
        "registers per thread": column(Kernel.REGISTERS),
        "shared memory": column(Kernel.DYNAMIC_SHARED) + column(Kernel.STATIC_SHARED),
        "dynamic shared memory": column(Kernel.DYNAMIC_SHARED),
        "local memory per thread": column(Kernel.LOCAL_PER_THREAD),
        "local memory total": column(Kernel.LOCAL_TOTAL),
        "grid": np.stack([*map(column, (Kernel.GRID_X, Kernel.GRID_Y, Kernel.GRID_Z))], axis=1),
        "block": np.stack([*map(column, (Kernel.BLOCK_X, Kernel.BLOCK_Y, Kernel.BLOCK_Z))], axis=1),
        **{field.name.lower(): column(field) for field in (Kernel.QUEUED, Kernel.SUBMITTED, Kernel.COMPLETED)},
        "blocks per SM": kernels.floats(Kernel.BLOCKS_PER_SM).round(6),
        "warps per SM": kernels.floats(Kernel.WARPS_PER_SM).round(6),
        "theoretical achieved occupancy %": (kernels.floats(Kernel.OCCUPANCY) * 100).round(3),
    }


def _copy_arguments(work: MessageColumns) -> dict[str, Any]:
    copies = work.single(DeviceEvent.COPY)
    texts = {"copy kind": Copy.KIND, "source kind": Copy.SOURCE, "destination kind": Copy.DESTINATION}
    return {"bytes": copies.integers(Copy.SIZE, UNKNOWN)} | {key: _coded(copies, field) for key, field in texts.items()}


def _memset_arguments(work: MessageColumns) -> dict[str, Any]:
    memsets = work.single(DeviceEvent.MEMSET)
    return {
        "bytes": memsets.integers(Memset.SIZE, UNKNOWN),
        "value": memsets.integers(Memset.VALUE, UNKNOWN),
        "memory kind": _coded(memsets, Memset.KIND),
    }
