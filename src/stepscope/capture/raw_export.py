"""The profiler's raw file, with what only the live process knows put back into it."""

import json
import mmap
import os
import re
import sys
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from stepscope import __version__
from stepscope.capture.collectors import Collectors
from stepscope.sources.compression import CHUNK_BYTES
from stepscope.sources.content import Content
from stepscope.sources.source import LocalSource

_LOST_NAME = re.compile(
    rb'"unknown"(?=,\s*"pid": *\d+,\s*"tid": *\d+,\s*"ts": *(\d+)\.(\d{3}),\s*"dur": *(\d+)\.(\d{3}))'
)

Patch = tuple[int, int, bytes]  # from, to, and what stands there instead


def rank_and_world_size() -> tuple[int | None, int | None]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    for names in (
        ("RANK", "WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_NTASKS"),
    ):
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal():
            return int(rank), int(size) if size.isdecimal() else None
    return None, None


class RawExport(Content):
    def __init__(self, path: str, profiler: Any, collectors: Collectors) -> None:
        super().__init__(LocalSource(path))
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            self._patches = sorted(
                [*_header(text, collectors), *_events(text, collectors), *_lost_names(text, profiler)]
            )

    def chunks(self) -> Generator[bytes, None, None]:
        with self.source.open() as file:
            for start, end, replacement in [*self._patches, (self.source.size, self.source.size, b"")]:
                while chunk := file.read(min(start - file.tell(), CHUNK_BYTES)):
                    yield chunk
                yield replacement
                file.seek(end)


def _header(text: mmap.mmap, collectors: Collectors) -> list[Patch]:
    opening = re.match(rb"\s*\{(?=\s*\")", text[:64])
    if not opening:
        return []
    fields: dict[str, Any] = {"stepscope_version": __version__, "python_version": sys.version.split()[0]}
    if torch := sys.modules.get("torch"):
        fields["torch_version"] = str(torch.__version__)
    rank, world_size = rank_and_world_size()
    if rank is not None:
        fields["distributedInfo"] = {"rank": rank} | ({"world_size": world_size} if world_size else {})
    if collected := collectors.fields():
        fields["stepscope"] = collected
    ends = text[:CHUNK_BYTES] + text[-CHUNK_BYTES:]
    added = "".join(
        f'\n  "{key}": {json.dumps(value)},' for key, value in fields.items() if f'"{key}":'.encode() not in ends
    )
    return [(opening.end(), opening.end(), added.encode())]


def _base_ns(text: mmap.mmap) -> int | None:
    base = re.search(rb'"baseTimeNanoseconds": *(\d+)', text[:CHUNK_BYTES] + text[-CHUNK_BYTES:])
    return int(base[1]) if base else None


def _events(text: mmap.mmap, collectors: Collectors) -> list[Patch]:
    """Ours go last, since other tools take a trace's first events for the profiler's own."""
    end = text.rfind(b'"Record Window End"')
    if end < 0 or not (events := collectors.events(_base_ns(text) or 0)):
        return []
    end = text.find(b"}", end) + 1
    return [(end, end, "".join(f",\n  {json.dumps(event)}" for event in events).encode())]


def _lost_names(text: mmap.mmap, profiler: Any) -> list[Patch]:
    """Patches for the non-ASCII names that Kineto wrote as `unknown`, from the events still in memory."""
    lost = [(*match.span(), int(match[1] + match[2]), int(match[3] + match[4])) for match in _LOST_NAME.finditer(text)]
    if not lost or (base := _base_ns(text)) is None:
        return []
    starts = {base + start for _, _, start, _ in lost}
    names = {}
    with suppress(AttributeError, RuntimeError):  # a torch that does not show its events
        for event in profiler.profiler.kineto_results.events():
            if event.start_ns() in starts and not ((name := _name_of(event)).isascii() and name.isprintable()):
                names[event.start_ns() - base, event.duration_ns()] = name
    return [
        (first, end, json.dumps(names[start, length]).encode())
        for first, end, start, length in lost
        if (start, length) in names
    ]


def _name_of(event: Any) -> str:
    try:
        return str(event.name())
    except UnicodeDecodeError as error:
        return error.object.decode(errors="replace")
