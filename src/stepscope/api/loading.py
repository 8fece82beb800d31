"""From files to their derived traces, through the cache, on every core."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from stepscope.analyses.subject import Subject
from stepscope.api.discovery import Found
from stepscope.api.selection import WITHIN_FILE, Place, Ranges
from stepscope.model.errors import FileError
from stepscope.model.identity import Identity
from stepscope.model.trace import Trace
from stepscope.readers.file_names import sidecar_stamps
from stepscope.sources.cache import Cache
from stepscope.sources.content import Content, Progress
from stepscope.sources.scratch import Scratch
from stepscope.sources.source import Source

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")

_MOST_THREADS = 8
# A mapped trace keeps a file open, so a run of many files maps each only while it is asked about.
MOST_FILES_HELD = 64


def load_traces(
    source: Source, cache: Cache | None, progress: Progress | None = None, *, mapped: bool = False
) -> list[Trace]:
    """With `mapped`, a fresh trace is exchanged for its cache entry, which takes no memory of its own."""
    cache = cache if source.is_lasting else None
    fingerprint = _fingerprint(source) if cache else ""
    if cache and (traces := cache.get(source.identity, fingerprint)) is not None:
        if progress:
            progress(source.size)
        return traces

    from stepscope.derive.pipeline import derive
    from stepscope.readers import registry

    scratch = Scratch(cache.folder if cache else None)
    try:
        traces = [derive(trace, links, scratch) for trace, links in registry.read(Content(source, progress), scratch)]
    except MemoryError:
        raise FileError(source.path, "there is not enough memory to read it") from None
    # A file that changed while it was read may have given a mix of two contents.
    if cache and _fingerprint(source) == fingerprint:
        if mapped:
            cache.put(source.identity, fingerprint, traces)
            return cache.get(source.identity, fingerprint) or traces
        cache.put_soon(source.identity, fingerprint, traces)
    return traces


def _fingerprint(source: Source) -> str:
    return source.fingerprint() + sidecar_stamps(source)


@dataclass(frozen=True)
class Member:
    """One trace of a run."""

    found: Found
    index: int  # within its file
    process: str | None  # its name there, if the file holds several
    rank: int | None
    rank_source: str | None
    is_cut: bool
    held: Trace | None

    @property
    def worker(self) -> str:
        return self.found.name.worker + (f"{WITHIN_FILE}{self.process}" if self.process else "")

    @property
    def place(self) -> Place:
        return self.found.run, self.worker, self.rank, self.found.span

    def answers_to(self, worker: str) -> bool:
        """A file's name stands for all of its workers."""
        return worker in (self.worker, self.found.name.worker)

    def subject(self, trace_id: int, cache: Cache | None, steps: Ranges | None) -> Subject:
        found = self.found
        identity = Identity(
            trace_id,
            found.source.path,
            found.run,
            self.worker,
            found.span,
            self.rank,
            "file name and process" if self.process else "file name",
            found.span_source,
            self.rank_source,
        )
        return Subject(
            self.held or load_traces(found.source, cache)[self.index], identity, Content(found.source).chunks, steps
        )


def load_members(found: Found, cache: Cache | None, progress: Progress | None, among: int) -> list[Member]:
    """Reads one of `among` files. If it is cut or unreadable, a whole twin takes its place."""
    attempts: list[list[Member] | FileError] = []
    for each in (found, *found.twins):
        try:
            traces = load_traces(each.source, cache, progress, mapped=among > 1)
        except FileError as error:
            attempts.append(error)
            continue
        is_held = among <= MOST_FILES_HELD or not cache
        # What a file's name says of a rank cannot be true of several processes.
        named_rank = each.rank if len(traces) == 1 else (None, None)
        members = [
            Member(
                each,
                index,
                process,
                *(named_rank if trace.capture.rank is None else (trace.capture.rank, trace.capture.rank_source)),
                trace.capture.is_cut,
                trace if is_held else None,
            )
            for index, (trace, process) in enumerate(zip(traces, _process_names(traces), strict=True))
        ]
        if not any(member.is_cut for member in members):
            return members
        attempts.append(members)
    best = min(attempts, key=lambda attempt: isinstance(attempt, FileError))
    if isinstance(best, FileError):
        raise best
    return best


def _process_names(traces: list[Trace]) -> Sequence[str | None]:
    """Distinct names for the traces of one file. A lone one needs none."""
    if len(traces) == 1:
        return [None]
    captures = [trace.capture for trace in traces]
    names = [each.process or ("" if each.rank is None else f"rank{each.rank}") for each in captures]
    return [name if name and names.count(name) == 1 else f"{name}#{index}" for index, name in enumerate(names)]


def thread_count() -> int:
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, _MOST_THREADS)


def in_parallel(work: Callable[[_Item], _Value], items: Sequence[_Item]) -> Iterator[_Value]:
    """In order. Threads suffice, since scanning, inflating and NumPy release the GIL."""
    if len(items) < 2:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(thread_count(), thread_name_prefix="stepscope")
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
