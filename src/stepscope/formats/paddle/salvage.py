"""Decodes what can be decoded of a cut or corrupt protobuf file, node by node."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import DecodeError

from stepscope.formats.paddle.schema import message

_THREADS, _NODES = 3, 2


@dataclass
class Salvaged:
    file: Any
    cut_at: int | None = None
    lost_events: bool = False
    skipped: dict[int, int] = field(default_factory=dict)  # lengths, by offset


def is_aligned(columns: Any) -> bool:
    """Every field of an event is always written, or never: else its columns could not be read side by side."""
    counts = {len(value) for described, value in columns.ListFields() if not described.message_type}
    children = (value for described, value in columns.ListFields() if described.message_type)
    return len(counts) <= 1 and all(map(is_aligned, children))


def salvage(data: bytes, holes: list[tuple[int, int]]) -> Salvaged:
    """`holes` are the starts and ends of what is known to be overwritten, though it may decode."""
    result, position = Salvaged(message("File")), 0
    for number, first, body, end in _fields(data, 0, len(data)):
        if number == _THREADS:
            _salvage_thread(data, body, end, holes, result)
        elif end <= len(data) and _decoded("File", data[first:end]) is not None:
            result.file.MergeFromString(data[first:end])
        elif end <= len(data):
            result.skipped[first] = end - first
        position = end if end <= len(data) else first
    if position < len(data):
        result.cut_at = result.cut_at or position
        result.lost_events |= not result.file.extra
    for start, end in holes:
        if start < (result.cut_at or len(data)) and not any(
            at < end and start < at + length for at, length in result.skipped.items()
        ):
            result.skipped[start] = end - start
    return result


def _salvage_thread(
    data: bytes, position: int, thread_end: int, holes: list[tuple[int, int]], result: Salvaged
) -> None:
    for number, first, body, end in _fields(data, position, min(thread_end, len(data))):
        if end > min(thread_end, len(data)):
            break
        if number == _NODES:
            node = _decoded("Node", data[body:end])
            if (
                node is not None
                and not any(start < end and first < stop for start, stop in holes)
                and is_aligned(node)
                and len(node.event.ListFields()) == len(node.event.DESCRIPTOR.fields)
            ):
                result.file.threads.nodes.MergeFrom(node)
            else:
                result.skipped[first] = end - first
        position = end
    if position < thread_end:
        result.lost_events = True
        if thread_end > len(data):
            result.cut_at = position
        else:
            result.skipped[position] = thread_end - position


def _decoded(name: str, data: bytes) -> Any:
    try:
        (decoded := message(name)).MergeFromString(data)
    except DecodeError:
        return None
    return decoded


def _fields(data: bytes, position: int, limit: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, start, body and end, which may lie past the limit. Stops at what cannot be a field."""
    while position < limit and (tag := data[position]) < 0x80 and tag >> 3 and tag & 7 in (0, 2):
        value, body = 0, position + 1
        for shift in range(0, 70, 7):
            if body >= limit:
                return
            value |= (data[body] & 0x7F) << shift
            body += 1
            if data[body - 1] < 0x80:
                break
        end = body + value if tag & 7 == 2 else body
        yield tag >> 3, position, body, end
        position = end
