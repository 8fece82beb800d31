"""Recognises a file by its content, and hands it to the reader of its producer."""

from stepscope.model.errors import FileError, NotATraceError
from stepscope.model.trace import Links, Trace
from stepscope.readers import generic, pytorch
from stepscope.readers.chrome.document import Document
from stepscope.readers.chrome.scan import looks_like_trace, scan
from stepscope.readers.lookalikes import name_of_lookalike
from stepscope.sources.content import HEAD_BYTES, Content
from stepscope.sources.scratch import Scratch


def read(content: Content, scratch: Scratch) -> list[tuple[Trace, Links]]:
    require_json_trace(content)
    document = Document(scan(content, scratch), scratch)
    return [(pytorch if pytorch.claims(document) else generic).read(document)]


def require_json_trace(content: Content) -> None:
    head = content.head
    if lookalike := name_of_lookalike(head):
        raise NotATraceError(content.path, f"it is not a profiler trace but {lookalike}")
    if looks_like_trace(head) or (len(head) == HEAD_BYTES and not head.strip()):
        return
    if content.flaws.corrupt_from is not None or content.flaws.is_cut:
        raise FileError(content.path, "its compressed data is cut or corrupt before the first event")
    if not head.removeprefix(b"\xef\xbb\xbf").strip():
        raise FileError(content.path, "it is empty")
    if head.startswith(b"version https://git-lfs"):
        raise FileError(content.path, "it is a Git LFS pointer; fetch the trace with `git lfs pull`")
    nature = "binary data" if b"\0" in head or "\ufffd" in head[:1024].decode(errors="replace")[:-1] else "text"
    raise NotATraceError(content.path, f"it is not a trace: {nature} in no format that stepscope reads")
