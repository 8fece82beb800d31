"""From a file to its derived traces, through the cache."""

from stepscope.model.errors import FileError
from stepscope.model.trace import Trace
from stepscope.sources.cache import Cache
from stepscope.sources.content import Content, Progress
from stepscope.sources.scratch import Scratch
from stepscope.sources.source import Source


def load_traces(source: Source, cache: Cache | None, progress: Progress | None = None) -> list[Trace]:
    cache = cache if source.is_lasting else None
    fingerprint = source.fingerprint() if cache else ""
    if cache and (traces := cache.get(source.identity, fingerprint)) is not None:
        if progress:
            progress(source.size)
        return traces

    from stepscope.derive.pipeline import derive
    from stepscope.readers.registry import read

    scratch = Scratch(cache.folder if cache else None)
    try:
        traces = [derive(trace, links, scratch) for trace, links in read(Content(source, progress), scratch)]
    except MemoryError:
        raise FileError(source.path, "there is not enough memory to read it") from None
    # A file that changed while it was read may have given a mix of two contents.
    if cache and source.fingerprint() == fingerprint:
        cache.put(source.identity, fingerprint, traces)
    return traces
