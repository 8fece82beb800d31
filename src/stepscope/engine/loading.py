"""From a file to its derived traces, through the cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from stepscope.engine.discovered_file import DiscoveredFile
from stepscope.engine.file_names import sidecar_stamps
from stepscope.engine.selection import WITHIN_FILE, Place, Ranges
from stepscope.model.arrays import runs_of
from stepscope.model.errors import FileError
from stepscope.model.identity import Identity
from stepscope.model.message import say
from stepscope.model.subject import Subject
from stepscope.model.trace import Trace
from stepscope.sources.cache import Cache
from stepscope.sources.content import Content, Progress
from stepscope.sources.scratch import Scratch
from stepscope.sources.source import Source

# A trace is kept in "memory", or "mapped" from its cache entry, which takes no memory of its own.
Keep = Literal["memory", "mapped", "nothing"]

# A run of more files maps each only while it is analysed, which other processes can then do.
MOST_FILES_HELD = 64


def keep_mode(files: int, cache: Cache | None) -> Keep:
    """How to keep the traces of a run that will be analysed more than once."""
    return "memory" if files == 1 or not cache else "mapped" if files <= MOST_FILES_HELD else "nothing"


def load_traces(
    source: Source, cache: Cache | None, progress: Progress | None = None, keep: Keep = "nothing"
) -> list[Trace]:
    cache = cache if source.is_lasting else None
    fingerprint = _fingerprint(source) if cache else ""
    if cache and (traces := cache.get(source.identity, fingerprint)) is not None:
        if progress:
            progress(source.size)
        return traces

    from stepscope.derive.pipeline import derive
    from stepscope.engine import reading

    scratch = Scratch(cache.folder if cache else None)
    try:
        content = Content(source, progress)
        traces = reading.read_records(content, scratch) or [
            derive(trace, links, scratch) for trace, links in reading.read(content, scratch)
        ]
    except MemoryError:
        raise FileError(source.path, say("there is not enough memory to read it")) from None
    # A file that changed while it was read may have given a mix of two contents.
    if cache and _fingerprint(source) == fingerprint:
        (cache.put_in_background if keep == "memory" else cache.put)(source.identity, fingerprint, traces)
        if keep == "mapped":
            return cache.get(source.identity, fingerprint) or traces
    return traces


def _fingerprint(source: Source) -> str:
    return source.fingerprint() + sidecar_stamps(source)


@dataclass(frozen=True)
class TraceHandle:
    """One trace of a run: where it is and whose it is, whether or not it is in memory."""

    file: DiscoveredFile
    index: int  # within its file
    process: str | None  # its name there, if the file holds several
    rank: int | None
    rank_source: str | None
    is_cut: bool
    step_numbers: Ranges
    trace: Trace | None  # None once freed; `subject` then loads it again

    @property
    def worker(self) -> str:
        return self.file.name.worker + (f"{WITHIN_FILE}{self.process}" if self.process else "")

    @property
    def place(self) -> Place:
        return self.file.run, self.worker, self.rank, self.file.span

    def answers_to(self, worker: str) -> bool:
        """Whether that name selects this trace: its worker's, or its file's."""
        return worker in (self.worker, self.file.name.worker)

    def subject(self, trace_id: int, cache: Cache | None, steps: Ranges | None) -> Subject:
        file = self.file
        identity = Identity(
            trace_id,
            file.source.path,
            file.run,
            self.worker,
            file.span,
            self.rank,
            "file name and process" if self.process else "file name",
            file.span_source,
            self.rank_source,
        )
        trace = self.trace or load_traces(file.source, cache)[self.index]
        # A copy shares the columns, and lets what is worked out from them go with the subject.
        return Subject(replace(trace, events=replace(trace.events)), identity, Content(file.source).chunks, steps)


def load_handles(file: DiscoveredFile, cache: Cache | None, progress: Progress | None, keep: Keep) -> list[TraceHandle]:
    """Reads a file's traces. If it is cut or unreadable, a whole copy of the same recording takes its place."""
    cut, errors = list[list[TraceHandle]](), list[FileError]()
    for each in (file, *file.twins):
        try:
            traces = load_traces(each.source, cache, progress, keep)
        except FileError as error:
            from traceback import clear_frames

            clear_frames(error.__traceback__)  # the error is kept, and they hold all that was read of the file
            errors.append(error.with_traceback(None))  # a cleared frame still holds its closure
            continue
        # What a file's name says of a rank cannot be true of several processes.
        named_rank = each.rank if len(traces) == 1 else (None, None)
        handles = [
            TraceHandle(
                each,
                index,
                process,
                *(named_rank if trace.capture.rank is None else (trace.capture.rank, trace.capture.rank_source)),
                trace.capture.is_cut,
                runs_of(trace.steps.number),
                trace,
            )
            for index, (trace, process) in enumerate(zip(traces, _process_names(traces), strict=True))
        ]
        if not any(handle.is_cut for handle in handles):
            return handles
        cut.append(handles)
    if not cut:
        raise errors[0]
    return cut[0]


def _process_names(traces: list[Trace]) -> Sequence[str | None]:
    """Distinct names for the traces of one file. A lone one needs none."""
    if len(traces) == 1:
        return [None]
    captures = [trace.capture for trace in traces]
    names = [each.process or ("" if each.rank is None else f"rank{each.rank}") for each in captures]
    return [name if name and names.count(name) == 1 else f"{name}#{index}" for index, name in enumerate(names)]
