"""Runs the native scanner over a file's content."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from stepscope import _native
from stepscope.formats.chrome import head_start
from stepscope.formats.chrome.feeding import Feeder
from stepscope.model.arrays import Array
from stepscope.model.damage import Damage, Faults
from stepscope.model.errors import FileError, NotATraceError
from stepscope.model.message import say
from stepscope.sources import limits
from stepscope.sources.content import Content
from stepscope.sources.native_refusals import refusal_of
from stepscope.sources.scratch import Scratch, Spool

# Faults that a corrupt compressed block leaves behind, and that writers seldom do.
_SIGNS_OF_CORRUPTION = (
    Damage.UNREADABLE_TEXT,
    Damage.NOT_AN_EVENT,
    Damage.PUNCTUATION,
    Damage.BAD_VALUE,
    Damage.UNESCAPED_QUOTE,
)

_LATER_BATCHES = 64  # once columns go to files, small batches reuse memory that is still in the processor's cache

Sink = Callable[[memoryview], object]


@dataclass
class Scan:
    columns: dict[str, Array]  # as native/bind_scanner.cpp names them
    header: list[str]
    faults: Faults
    event_count: int
    is_cut: bool
    lost_bytes: int
    content: Content


def scan(content: Content, scratch: Scratch, open_sink: Callable[[], Sink] | None = None) -> Scan:
    """With `open_sink`, the text is written as strictly valid JSON instead of kept. It is called at each start."""
    end: int | None = None
    seams: list[int] = []
    while True:  # each of the two reasons to start again can arise only once
        try:
            return _scan(content, scratch, open_sink() if open_sink else None, end, seams)
        except _Rescan as again:
            end, seams = again.end, again.seams


@dataclass
class _Rescan(Exception):
    """The whole file showed that part of what was read is damage, so the scan must start again without that part."""

    end: int | None  # the offset at which corrupt compressed data begins
    seams: list[int]  # the offsets of events that only look whole, since a hole joined two halves


def _start_of_corruption(content: Content, faults: Faults) -> int | None:
    """The offset of the first sign of a corrupt compressed block, which inflates to plausible but wrong numbers."""
    flaws = content.flaws
    if flaws.unverified_from is None:
        return None
    # A stream that merely ends early may be sound, so it takes a surer sign.
    kinds = _SIGNS_OF_CORRUPTION[: 2 if flaws.corrupt_from is None else None]
    signs = faults.offset[np.isin(faults.kind, kinds) & (faults.offset >= flaws.unverified_from)]
    return int(signs.min()) if len(signs) else None


def _scan(content: Content, scratch: Scratch, sink: Sink | None, end: int | None, seams: list[int]) -> Scan:
    if feeder := head_start.claim(content.source) if type(content) is Content and not sink else None:
        feeder.content.report_to(content.progress)
    else:
        feeder = Feeder(content, rewrite=sink is not None, seams=seams)
    content, scanner = feeder.content, feeder.scanner
    spools: dict[str, Spool] = defaultdict(lambda: Spool(scratch))
    spilled_bytes = 0

    def wanted(batch: dict[str, memoryview]) -> dict[str, memoryview]:
        return {name: part for name, part in batch.items() if not sink or name.startswith("fault.")}

    def pass_on() -> None:
        nonlocal spilled_bytes
        if sink:
            sink(scanner.take_rewritten())
        content.check_expansion(say("its list of events"), spilled_bytes + scanner.batch_bytes, limits.TABLES)
        if scanner.batch_bytes > scratch.spill_bytes // (_LATER_BATCHES if spilled_bytes else 1):
            spilled_bytes += scanner.batch_bytes
            for name, part in wanted(scanner.take_batch()).items():
                spools[name].spill(part)

    refusal = None
    with closing(feeder.remaining) as chunks:
        try:
            while feeder.feed_more(end):
                pass_on()
            columns = {name: np.asarray(table) for name, table in feeder.finish().items()}
            pass_on()
        except _native.LimitError as error:
            columns, refusal = {}, FileError(content.path, say("past a limit: {cause}", cause=refusal_of(error)))
            # Garbage from a corrupt block can hit a limit too, and only the stream's end tells.
            for _ in chunks if scanner.event_count and content.is_compressed else ():
                pass
    columns |= {name: spools[name].finish(part) for name, part in wanted(scanner.take_batch()).items()}

    faults = Faults(*(columns.pop(f"fault.{part}") for part in ("kind", "offset", "length")))
    if end is None and (corrupt_from := _start_of_corruption(content, faults)) is not None:
        raise _Rescan(corrupt_from, seams)
    if refusal:
        raise refusal
    if not seams and scanner.seams:
        raise _Rescan(end, scanner.seams)
    _refuse_if_no_trace(content, scanner, faults)
    if content.encoding:
        faults = faults.plus(Damage.ENCODING, [0])
    if end is not None or content.flaws.corrupt_from is not None:
        faults = faults.plus(Damage.CORRUPT_COMPRESSION, [feeder.size if end is None else end])
    elif content.flaws.is_cut:
        faults = faults.plus(Damage.CUT_COMPRESSION, [feeder.size])
    elif content.flaws.has_trailing_data:
        faults = faults.plus(Damage.TRAILING_DATA, [feeder.size])
    is_cut = not scanner.is_event_list_closed
    return Scan(columns, scanner.header, faults, scanner.event_count, is_cut, scanner.lost_bytes, content)


def _refuse_if_no_trace(content: Content, scanner: _native.Scanner, faults: Faults) -> None:
    if not scanner.has_event_list:
        if content.flaws.corrupt_from is not None:
            raise FileError(content.path, say("its compressed data is corrupt before the first event"))
        if Damage.TRUNCATED in faults.kind and Damage.UNREADABLE_TEXT not in faults.kind:
            raise FileError(content.path, say("it is cut off before its events begin"))
        raise NotATraceError(content.path, say('it is not a trace: the JSON has no "traceEvents" list'))
    if not scanner.event_count and np.isin(faults.kind, (Damage.NOT_AN_EVENT, Damage.UNREADABLE_TEXT)).any():
        raise NotATraceError(content.path, say("it is not a trace: its list holds no trace events"))
