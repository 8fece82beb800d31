"""Parsed traces, kept on disk. The cache is disposable: whatever goes wrong with it, the file is simply read again."""

import hashlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from typing import Any, BinaryIO

from stepscope import _native
from stepscope.model.cores import occupying, start_thread
from stepscope.model.trace import Trace
from stepscope.sources import plugins
from stepscope.sources.atomic import replacing
from stepscope.sources.cache_paths import SUFFIX, cache_folder, entry_path
from stepscope.sources.limits import size_setting
from stepscope.sources.temporary import remove_if_stale
from stepscope.sources.trace_file import map_traces, write_traces

_VERSION = 23
_DEFAULT_BYTES = 20 << 30
_KEPT_SHARE = 0.9  # of a full cache, so that the next entries fit
_RECOUNT_AFTER_S = 5  # other processes write to it too


class Cache:
    def __init__(self, *, writes_behind: bool = False) -> None:
        """With `writes_behind`, an entry may be written while its trace is analysed, and `flush` must be called."""
        self._writers: list[threading.Thread] | None = [] if writes_behind else None
        self.folder = cache_folder()
        self._capacity = size_setting("STEPSCOPE_CACHE_BYTES", _DEFAULT_BYTES)
        self._free_bytes, self._recount_at = 0, 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process uses the cache that its own environment names."""
        return _of_this_process, ()

    def get(self, identity: str, fingerprint: str) -> list[Trace] | None:
        path = entry_path(self.folder, identity)
        try:
            with open(path, "rb") as file:
                traces = map_traces(file, entry_key(identity, fingerprint))
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)
        return traces

    def put(self, identity: str, fingerprint: str, traces: list[Trace]) -> None:
        self._put(identity, lambda file: write_traces(file, entry_key(identity, fingerprint), traces))

    def put_bytes(self, identity: str, data: bytes) -> None:
        self._put(identity, lambda file: file.write(data))

    def _put(self, identity: str, write: Callable[[BinaryIO], object]) -> None:
        with suppress(OSError, RecursionError, MemoryError), self._new_entry(identity) as file:
            write(file)
            if file.tell() > self._capacity:
                raise OSError("larger than the whole cache")
            self._free_bytes -= file.tell()
        # Listing the folder for each of a thousand entries would take longer than reading them.
        if self._free_bytes <= 0 or time.monotonic() > self._recount_at:
            with suppress(OSError):
                self._evict()

    def put_in_background(self, identity: str, fingerprint: str, traces: list[Trace]) -> None:
        put = partial(self.put, identity, fingerprint, traces)
        if self._writers is not None and (writer := start_thread(occupying(1)(put), "stepscope-cache", daemon=False)):
            self._writers.append(writer)
        else:
            put()

    def flush(self) -> None:
        for writer in self._writers or ():
            writer.join()

    def get_probe(self, identity: str, fingerprint: str) -> dict[str, Any] | None:
        """The cached probe result for a remote file."""
        with suppress(OSError, ValueError), open(entry_path(self.folder, f"note {identity}"), "rb") as file:
            seal, _, text = file.read().partition(b"\n")
            if seal == _seal(identity, fingerprint, text):
                return dict(json.loads(text))
        return None

    def put_probe(self, identity: str, fingerprint: str, note: dict[str, Any]) -> None:
        text = json.dumps(note).encode()
        with suppress(OSError), self._new_entry(f"note {identity}") as file:
            file.write(_seal(identity, fingerprint, text) + b"\n" + text)

    def open_file(self, identity: str) -> BinaryIO:
        """An entry that `new_file` wrote. Raises OSError if there is none."""
        with suppress(OSError):
            os.utime(path := entry_path(self.folder, identity))
        return open(path, "rb")

    @contextmanager
    def new_file(self, identity: str) -> Iterator[BinaryIO]:
        """An entry that is read in place, with no checksum. Raises OSError if it is not kept."""
        with self._new_entry(identity, durable=True) as file:
            yield file
            if file.tell() > self._capacity / 2:
                raise OSError("it would leave no room for the tables that are read from it")
        self._evict()

    def _new_entry(self, identity: str, *, durable: bool = False) -> AbstractContextManager[BinaryIO]:
        os.makedirs(self.folder, mode=0o700, exist_ok=True)
        # A checksum catches an entry that a power cut left incomplete, so it need not be synced.
        return replacing(entry_path(self.folder, identity), durable=durable, mode=0o600)

    def _evict(self) -> None:
        """Removes the least recently used entries, and never a file that is not ours."""
        entries = []
        with os.scandir(self.folder) as listing:
            for entry in listing:
                remove_if_stale(entry)
                if entry.name.endswith(SUFFIX):
                    with suppress(OSError):
                        status = entry.stat()
                        entries.append((status.st_mtime_ns, status.st_size, entry.path))
        entries.sort(reverse=True)
        total = sum(size for _, size, _ in entries)
        goal = total if total <= self._capacity else _KEPT_SHARE * self._capacity
        while total > goal and len(entries) > 1:
            _, size, path = entries.pop()
            total -= size
            with suppress(OSError):
                os.unlink(path)
        self._free_bytes, self._recount_at = self._capacity - total, time.monotonic() + _RECOUNT_AFTER_S


@cache
def _of_this_process() -> Cache:
    return Cache()


def entry_key(identity: str, fingerprint: str) -> str:
    return f"{_VERSION} {_code_stamp()} {fingerprint} {identity}"


def _seal(identity: str, fingerprint: str, text: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(entry_key(identity, fingerprint)) + text).hexdigest().encode()


@cache
def _code_stamp() -> str:
    """Changes with the code that fills the cache and with plug-ins' versions, so that no older reading is used."""
    package = os.path.dirname(os.path.dirname(__file__))
    paths = [str(_native.__file__)]
    for part in ("model", "sources", "knowledge", "formats", "derive"):
        for folder, _, names in os.walk(os.path.join(package, part)):
            paths += (os.path.join(folder, name) for name in names if name.endswith(".py"))
    stamps = sorted((status.st_size, status.st_mtime_ns) for status in map(os.stat, paths))
    return hashlib.sha256(repr((stamps, [plugin.name for plugin in plugins.installed()])).encode()).hexdigest()[:16]
