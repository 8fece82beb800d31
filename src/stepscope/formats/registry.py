"""Recognises a file by its content, and hands it to the reader of its producer."""

from importlib import import_module
from typing import Any

from stepscope.formats import exported
from stepscope.formats.chrome.document import Document
from stepscope.formats.chrome.opening import has_lost_its_start, looks_like_trace
from stepscope.formats.chrome.scan import scan
from stepscope.formats.lookalikes import name_of_lookalike
from stepscope.formats.probe import Probe
from stepscope.model.errors import FileError, NotATraceError
from stepscope.model.trace import Links, Trace
from stepscope.sources.content import HEAD_BYTES, Content
from stepscope.sources.overflow import overflowing
from stepscope.sources.scratch import Scratch

# Each module has `probe(content) -> Probe | None`, and `read(content, scratch) -> list[tuple[Trace, Links]]`.
_OTHER_READERS = (
    "nsight.export",
    "xla.xplane",
    "gaudi.hltv",
    "gaudi.event_table",
    "gaudi.node_table",
    "paddle.protobuf",
)
# Each has `probe(content)`, `claims(document) -> bool` and `read(document) -> tuple[Trace, Links]`.
# The first that claims a scanned document reads it.
_JSON_READERS = (
    "paddle.chrome",
    "gaudi.timeline",
    "gaudi.torch_trace",
    "ascend.timeline",
    "pytorch",
    "xla.chrome",
    "generic",
)


def _modules(names: tuple[str, ...]) -> list[Any]:
    return [import_module(f"stepscope.formats.{name}") for name in names]


def probe(content: Content) -> Probe:
    """From the first bytes alone. Raises NotATraceError for a file of any other kind."""
    if not is_json(content):
        return _other_reader(content)[1]
    for reader in (exported, *_modules(_JSON_READERS)):
        if found := reader.probe(content):
            return found  # type: ignore[no-any-return]
    if b"\0" in content.head and has_lost_its_start(content):
        return Probe("chrome")
    raise NotATraceError(content.path, "it is not a trace: the JSON has no trace events near its start")


def read(content: Content, scratch: Scratch) -> list[tuple[Trace, Links]]:
    with overflowing(scratch.folder):
        if not is_json(content):
            return list(_other_reader(content)[0].read(content, scratch))
        document = Document(scan(content, scratch), scratch)
        # Of all JSON, only our own exports can hold several traces.
        return exported.read(document) or [_read_dialect(document)]


def _read_dialect(document: Document) -> tuple[Trace, Links]:
    reader = next(reader for reader in _modules(_JSON_READERS) if reader.claims(document))
    return reader.read(document)  # type: ignore[no-any-return]


def is_json(content: Content) -> bool:
    head = content.head
    if lookalike := name_of_lookalike(head):
        raise NotATraceError(content.path, f"it is {lookalike}")
    if looks_like_trace(head) or (len(head) == HEAD_BYTES and not head.strip()):
        return True
    return has_lost_its_start(content) and not any(reader.probe(content) for reader in _modules(_OTHER_READERS))


def _other_reader(content: Content) -> tuple[Any, Probe]:
    for reader in _modules(_OTHER_READERS):
        if found := reader.probe(content):
            return reader, found
    head = content.head
    if content.flaws.corrupt_from is not None or content.flaws.is_cut:
        raise FileError(content.path, "its compressed data is cut or corrupt before the first event")
    if not head.removeprefix(b"\xef\xbb\xbf").strip():
        raise FileError(content.path, "it is empty")
    if head.startswith(b"version https://git-lfs"):
        raise FileError(content.path, "it is a Git LFS pointer; fetch the trace with `git lfs pull`")
    nature = "binary data" if b"\0" in head or "\ufffd" in head[:1024].decode(errors="replace")[:-1] else "text"
    raise NotATraceError(content.path, f"it is not a trace: {nature} in no format that stepscope reads")
