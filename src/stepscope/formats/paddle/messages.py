"""Paddle's protobuf messages as columns. Of a cut or corrupt file, every node that is intact is kept."""

import re
from enum import IntEnum

import numpy as np

from stepscope.formats.protobuf import BYTES, VARINT, MessageColumns
from stepscope.model.arrays import Ids, Mask
from stepscope.sources.holes import find_holes

# Each message's fields, in order of their numbers, from 1.
File = IntEnum("File", "VERSION SPAN THREADS EXTRA DEVICES")
Thread = IntEnum("Thread", "ID NODES")
Node = IntEnum("Node", "ID PARENT HOST CALLS MEMORY SUPPLEMENTS")
Wrapper = IntEnum("Wrapper", "EVENT WORK")  # holds a call, device work, a memory event or a supplement
Host = IntEnum("Host", "NAME TYPE START END PROCESS THREAD")
Call = IntEnum("Call", "NAME START END PROCESS THREAD CORRELATION CALLBACK")
DeviceEvent = IntEnum("DeviceEvent", "NAME TYPE START END DEVICE CONTEXT STREAM CORRELATION KERNEL COPY MEMSET")
Kernel = IntEnum(
    "Kernel",
    "BLOCK_X BLOCK_Y BLOCK_Z GRID_X GRID_Y GRID_Z DYNAMIC_SHARED STATIC_SHARED REGISTERS LOCAL_PER_THREAD LOCAL_TOTAL "
    "QUEUED SUBMITTED COMPLETED BLOCKS_PER_SM WARPS_PER_SM OCCUPANCY",
)
Copy = IntEnum("Copy", "SIZE KIND SOURCE DESTINATION")
Memset = IntEnum("Memset", "SIZE KIND VALUE")
Allocation = IntEnum(
    "Allocation", "TIME TYPE ADDRESS PROCESS THREAD SIZE PLACE ALLOCATED RESERVED PEAK_ALLOCATED PEAK_RESERVED"
)
Supplement = IntEnum("Supplement", "TIME OP_TYPE PROCESS THREAD SHAPES DTYPES STACK OP_ID")

_MOST_HOLES = 64


class Nodes:
    """A host event for each node, and what hangs on it. `are_intact` tells which nodes have all that Paddle writes."""

    def __init__(self, nodes: MessageColumns) -> None:
        self.parent = nodes.integers(Node.PARENT)
        self.are_intact = nodes.are_whole & nodes.have(_tags(Node.PARENT))
        calls, memory, supplements = map(nodes.repeated, (Node.CALLS, Node.MEMORY, Node.SUPPLEMENTS))
        work = calls.repeated(Wrapper.WORK)
        node_of_work = calls.owner[work.owner]
        self.hosts = self._checked(nodes.single(Node.HOST), np.arange(len(nodes)), _tags(Host.THREAD))
        self.calls = self._unwrapped(calls, calls.owner, _tags(Call.CORRELATION))
        self.work = self._unwrapped(work, node_of_work, _tags(DeviceEvent.CORRELATION))
        self.memory = self._unwrapped(memory, memory.owner, _tags(Allocation.PEAK_RESERVED))
        self.supplements = self._unwrapped(supplements, supplements.owner, _tags(Supplement.THREAD))
        required = {DeviceEvent.KERNEL: _tags(Kernel.COMPLETED), DeviceEvent.COPY: [], DeviceEvent.MEMSET: []}
        for number, tags in required.items():
            details = self.work.repeated(number)
            self._checked(details, node_of_work[details.owner], tags)

    def _unwrapped(self, wrappers: MessageColumns, node: Ids, required: list[int]) -> MessageColumns:
        return self._checked(self._checked(wrappers, node, []).single(Wrapper.EVENT), node, required)

    def _checked(self, messages: MessageColumns, node: Ids, required: list[int]) -> MessageColumns:
        self.are_intact[node[~(messages.are_whole & messages.have(required))]] = False
        return messages


def _tags(last: IntEnum) -> list[int]:
    """The tags of a message's fields up to `last`."""
    fields = (field for field in type(last) if field <= last)
    return [field << 3 | (BYTES if field.name in ("NAME", "PLACE", "OP_TYPE") else VARINT) for field in fields]


class ProfileMessages:
    """A file's messages, and what of it could not be read."""

    def __init__(self, data: bytes) -> None:
        file = MessageColumns.whole(np.frombuffer(data, np.uint8))
        self.skipped: dict[int, int] = {}  # lengths, by offset
        self.version = file.single(File.VERSION).texts()[0]
        extra, devices = map(file.repeated, (File.EXTRA, File.DEVICES))
        self.extra, self.devices = self._kept(extra, extra.are_whole), self._kept(devices, devices.are_whole)
        # The use of the CPU is always written, after the events. Without it the file is cut, even between two threads.
        self.lost_events = not len(self.extra)
        self.cut_at = next(iter(file.faults.tolist()), len(data) if self.lost_events else None)

        threads = self._threads(file, data)
        holes = find_holes(data)[:_MOST_HOLES]
        self.nodes = self._intact_nodes(threads.repeated(Thread.NODES), holes)
        for start, end in holes:
            is_counted = any(at < end and start < at + length for at, length in self.skipped.items())
            if start < (self.cut_at or len(data)) and not is_counted:
                self.skipped[start] = end - start

    def _threads(self, file: MessageColumns, data: bytes) -> MessageColumns:
        """The whole threads, and one that the end of the file cuts."""
        threads = file.repeated(File.THREADS)
        for at, end in zip(threads.faults.tolist(), threads.end[~threads.are_whole].tolist(), strict=True):
            self.skipped[at], self.lost_events = end - at, True
        tag_and_length = re.compile(rb"\x1a[\x80-\xff]{0,9}[\x00-\x7f]")
        if self.cut_at is None or not (opening := tag_and_length.match(data, self.cut_at)):
            return threads
        start, end = np.append(threads.start, [opening.end()]), np.append(threads.end, [len(data)])
        threads = MessageColumns(file.data, start, end, np.zeros(len(start), np.int32), {})
        self.cut_at, self.lost_events = next(iter(threads[-1:].faults.tolist()), len(data)), True
        return threads

    def _intact_nodes(self, messages: MessageColumns, holes: list[tuple[int, int]]) -> Nodes:
        """`holes` are the starts and ends of what is known to be overwritten, though it may decode."""
        nodes = Nodes(messages)
        for start, end in holes:
            nodes.are_intact &= (messages.end <= start) | (messages.field_start >= end)
        return nodes if nodes.are_intact.all() else Nodes(self._kept(messages, nodes.are_intact))

    def _kept(self, messages: MessageColumns, is_kept: Mask) -> MessageColumns:
        lost = messages[~is_kept]
        self.skipped |= zip(lost.field_start.tolist(), (lost.end - lost.field_start).tolist(), strict=True)
        return messages[is_kept]
