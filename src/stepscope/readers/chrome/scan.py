"""Runs the native scanner over a file's content."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from stepscope import _native
from stepscope.model.arrays import Array
from stepscope.model.damage import Damage, Faults
from stepscope.model.errors import FileError, NotATraceError
from stepscope.sources import scratch as scratch_space
from stepscope.sources.content import Content
from stepscope.sources.scratch import Scratch, Spool

# Faults that a corrupt compressed block leaves behind, and that writers seldom do.
_SIGNS_OF_CORRUPTION = (
    Damage.UNREADABLE_TEXT,
    Damage.NOT_AN_EVENT,
    Damage.PUNCTUATION,
    Damage.BAD_VALUE,
    Damage.UNESCAPED_QUOTE,
)

Sink = Callable[[memoryview], object]


@dataclass(frozen=True)
class NameStyle:
    """What a producer is known to do with the names of slices."""

    timed: bool = False  # each ends in its duration, such as "[3.636 ms]", which is not part of the name
    literal: bool = False  # nothing before that is escaped, however it looks


@dataclass
class Scan:
    columns: dict[str, Array]  # as native/bind_scanner.cpp names them
    header: list[str]
    faults: Faults
    event_count: int
    is_cut: bool


def looks_like_trace(head: bytes) -> bool:
    opening = re.match(rb'(\xef\xbb\xbf)?\s*(\{[\s,]*("|\}|\Z)|\[[\s,]*([{\[\]"]|null|-?\d+\s*[],]|\Z))', head)
    # Text may come before the JSON, as when a log and the trace shared a stream. An archive's header is not text.
    before, key, _ = head.partition(b'"traceEvents"')
    return bool(opening) or (bool(key) and b"\0" not in before and before.rstrip().endswith((b"{", b",")))


def scan(content: Content, scratch: Scratch, style: NameStyle) -> Scan:
    whole = _scan(content, scratch, style, None, None)
    end = _trustworthy_end(content, whole)
    return whole if end is None else _scan(content, scratch, style, None, end)


def rewrite(content: Content, scratch: Scratch, style: NameStyle, open_sink: Callable[[], Sink]) -> Scan:
    """Writes the text as strictly valid JSON. `open_sink` is called again if the output must start over."""
    whole = _scan(content, scratch, style, open_sink(), None)
    end = _trustworthy_end(content, whole)
    return whole if end is None else _scan(content, scratch, style, open_sink(), end)


def _trustworthy_end(content: Content, whole: Scan) -> int | None:
    """A corrupt block inflates to plausible text with wrong numbers, so nothing after its first symptom is used."""
    if content.flaws.corrupt_from is None:
        return None
    faults = whole.faults
    signs = faults.offset[np.isin(faults.kind, _SIGNS_OF_CORRUPTION) & (faults.offset >= content.flaws.corrupt_from)]
    return int(signs.min()) if len(signs) else None


def _scan(content: Content, scratch: Scratch, style: NameStyle, sink: Sink | None, end: int | None) -> Scan:
    scanner = _native.Scanner(rewrite=sink is not None, timed_names=style.timed, literal_names=style.literal)
    spools: dict[str, Spool] = defaultdict(lambda: Spool(scratch))
    size = 0

    def wanted(batch: dict[str, memoryview]) -> dict[str, memoryview]:
        return {name: part for name, part in batch.items() if not sink or name.startswith("fault.")}

    try:
        with closing(content.chunks_read_ahead()) as chunks:
            for chunk in chunks:
                scanner.feed(chunk if end is None else chunk[: end - size])
                size += len(chunk)
                if sink:
                    sink(scanner.take_rewritten())
                if scanner.batch_bytes > scratch_space.SPILL_BYTES:
                    for name, part in wanted(scanner.take_batch()).items():
                        spools[name].spill(part)
                if end is not None and size >= end:
                    break
        columns = {name: np.asarray(table) for name, table in scanner.finish().items()}
    except _native.LimitError as error:
        raise FileError(content.path, f"past a limit: {error}") from None
    if sink:
        sink(scanner.take_rewritten())
    columns |= {name: spools[name].finish(part) for name, part in wanted(scanner.take_batch()).items()}

    faults = Faults(*(columns.pop(f"fault.{part}") for part in ("kind", "offset", "length")))
    _refuse_if_no_trace(content, scanner, faults)
    if content.encoding:
        faults = faults.plus(Damage.ENCODING, [0])
    if end is not None or content.flaws.corrupt_from is not None:
        faults = faults.plus(Damage.CORRUPT_COMPRESSION, [size if end is None else end])
    elif content.flaws.is_cut:
        faults = faults.plus(Damage.CUT_COMPRESSION, [size])
    elif content.flaws.has_trailing_data:
        faults = faults.plus(Damage.TRAILING_DATA, [size])
    return Scan(columns, scanner.header, faults, scanner.event_count, not scanner.is_event_list_closed)


def _refuse_if_no_trace(content: Content, scanner: _native.Scanner, faults: Faults) -> None:
    if not scanner.has_event_list:
        if content.flaws.corrupt_from is not None:
            raise FileError(content.path, "its compressed data is corrupt before the first event")
        if Damage.TRUNCATED in faults.kind and Damage.UNREADABLE_TEXT not in faults.kind:
            raise FileError(content.path, "it is cut off before its events begin")
        raise NotATraceError(content.path, 'it is not a trace: the JSON has no "traceEvents" list')
    if not scanner.event_count and np.isin(faults.kind, (Damage.NOT_AN_EVENT, Damage.UNREADABLE_TEXT)).any():
        raise NotATraceError(content.path, "it is not a trace: its list holds no trace events")
