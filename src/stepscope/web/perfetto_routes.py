"""The selection as Chrome trace JSON, to hand to Perfetto or to download."""

import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from stepscope.export.trace_part import TracePart
from stepscope.sources.cache_paths import cache_folder
from stepscope.sources.memory_bound import within_memory
from stepscope.web.endpoints import route
from stepscope.web.query import Query
from stepscope.web.workspace import Workspace

_CHUNK_BYTES = 1 << 20


class _Export(StreamingResponse):
    """The exporter writes into a pipe, so it runs no faster than the client reads, and stops if the client leaves."""

    def __init__(self, parts: list[TracePart], file_name: str) -> None:
        self._pipe: IO[bytes] | None = None
        headers = {"Content-Disposition": f'attachment; filename="{file_name}"'}
        super().__init__(self._chunks(parts), media_type="application/json", headers=headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            if self._pipe:
                self._pipe.close()

    def _chunks(self, parts: list[TracePart]) -> Iterator[bytes]:
        reading, writing = os.pipe()
        self._pipe, writer = os.fdopen(reading, "rb"), ThreadPoolExecutor(1, "stepscope-export")
        outcome = writer.submit(_write, parts, writing)
        writer.shutdown(wait=False)
        while chunk := self._pipe.read(_CHUNK_BYTES):
            yield chunk
        outcome.result()  # a failure breaks the connection, so half a file never passes for a whole one


def _write(parts: list[TracePart], descriptor: int) -> None:
    with suppress(BrokenPipeError), os.fdopen(descriptor, "wb") as pipe, within_memory(cache_folder()):
        from stepscope.export import chrome

        chrome.write(parts, pipe.write)


def _export(workspace: Workspace, query: Query) -> Response:
    subjects = workspace.timelines(query).subjects()
    identity = subjects[0].identity
    name = identity.worker if len(subjects) == 1 else identity.run
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_-")[:80] or "trace"
    return _Export([TracePart(subject) for subject in subjects], f"{stem}.json")


ROUTES = [route("api/perfetto", _export)]
