"""`Catalog`: watches directories and loads their traces in the background, for long-running programs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Self, Unpack

from stepscope.analyses.checks import check_table
from stepscope.api.browsing import FILES, describe
from stepscope.api.run import Run
from stepscope.engine.discovered_file import DiscoveredFile
from stepscope.engine.discovery import Roots, discover, named_roots
from stepscope.engine.loading import TraceHandle, keep_mode, load_handles
from stepscope.engine.selection import Choices, Selection
from stepscope.engine.trace_set import TraceSet, captures_among
from stepscope.model.cores import core_count
from stepscope.model.errors import FileError, UsageError
from stepscope.model.inputs import TIMELINE, WATCH_LOG
from stepscope.model.message import say
from stepscope.sources.abandonment import Abandoned
from stepscope.sources.cache import Cache

_QUICK_BYTES = 8 << 20


@dataclass
class _WatchedFile:
    file: DiscoveredFile
    state: str = "pending"
    error: str | None = None
    bytes_read: int = 0
    members: list[TraceHandle] = field(default_factory=list)
    is_updating: bool = False
    warnings: list[str] = field(default_factory=list)

    @property
    def version(self) -> list[tuple[str, str]]:
        return [(each.source.identity, each.source.stamp) for each in (self.file, *self.file.twins)]

    @property
    def is_settled(self) -> bool:
        return self.state in ("ready", "failed") and not self.is_updating

    def row(self) -> dict[str, Any]:
        progress = 1.0 if self.state == "ready" else min(self.bytes_read / (self.file.source.size or 1), 1.0)
        is_cut = any(member.is_cut for member in self.members)
        return describe(self.file) | {"state": self.state, "error": self.error, "partial": is_cut, "progress": progress}


class Catalog:
    """Loads the traces under some paths in the background. Use it in a `with` block, or call `close`.

    The paths are those of `stepscope.load`, and need not exist yet. Every method may be called from any thread.
    """

    def __init__(self, path: Roots, *more: Roots, cache: bool = True) -> None:
        self._prepare(named_roots(path, *more), cache)
        self.refresh()

    def _prepare(self, roots: list[tuple[str | None, str]], cache: bool) -> None:
        self._roots = roots
        self._cache = Cache() if cache else None
        # Large and remote files have threads of their own, so that they never hold up the quick ones.
        self._pools = {
            is_slow: ThreadPoolExecutor(max(core_count(), 2), thread_name_prefix="stepscope-catalog")
            for is_slow in (False, True)
        }
        self._changed = threading.Condition()
        self._refreshing = threading.Lock()
        self._entries: dict[str, _WatchedFile] = {}
        self._seen: list[DiscoveredFile] = []
        self._errors: list[FileError] = []
        self._is_closed = False

    def refresh(self) -> None:
        """Looks for new, changed and removed files, and tries failed ones again. It does not wait for them to load.

        A file caught half-written has changed by the time that it is whole, so it is read again.
        """
        self._refresh(retry=True)

    def _trace_set(self, members: list[TraceHandle], errors: list[FileError]) -> TraceSet:
        skipped = tuple(file for file in self._seen if file.status == "skipped")
        captures = captures_among(self._seen)
        return TraceSet(self._roots, dict(enumerate(members)), errors, self._cache, captures=captures, skipped=skipped)

    def _refresh(self, *, retry: bool, confined: bool = False) -> None:
        with self._refreshing:
            self._require_open()
            discovery = discover(self._roots, self._cache, self._seen, may_be_absent=True, confined=confined)
            with self._changed:
                self._require_open()
                self._seen, self._errors = discovery.files, discovery.errors
                files = discovery.with_status("trace", "error")
                self._entries = {file.source.identity: self._entry(file, retry) for file in files}
                self._changed.notify_all()

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until nothing is left to load. Returns False if `timeout` seconds pass first."""
        with self._changed:
            return self._changed.wait_for(
                lambda: self._is_closed or all(entry.is_settled for entry in self._entries.values()),
                timeout,
            )

    def files(self) -> list[dict[str, Any]]:
        """The columns of `ls`, with `state` (pending, loading, ready or failed), `error`, `progress` and `partial`."""
        # With plain strings, since serialisers such as YAML's refuse a subclass.
        return [
            {key: str(each) if isinstance(each, str) else each for key, each in row.items()} for row in self._rows()
        ]

    def _rows(self) -> list[dict[str, Any]]:
        blank = dict.fromkeys(column.name for column in FILES.columns)
        with self._changed:
            rows = [entry.row() for entry in self._entries.values()]
            failed = {"status": "error", "state": "failed", "partial": False, "progress": 0.0}
            rows += (failed | {"path": error.path, "error": error.cause} for error in self._errors)
        return [blank | row for row in rows]

    def load(self, **choices: Unpack[Choices]) -> Run:
        """The traces that are ready now, as a `Run` that later refreshes leave alone.

        Beyond 64 files, traces are not held open, so the `Run` reads a file as it is when asked.
        """
        with self._changed:
            self._require_open()
            entries = list(self._entries.values())
            members = [member for entry in entries for member in entry.members]
            errors = [*self._errors, *(FileError(each.file.source.path, each.error) for each in entries if each.error)]
        if not members:
            raise UsageError(say("no trace is ready; call wait(), and see files() for the state of each"))
        traces = self._trace_set(members, errors)
        return Run(traces.select(Selection.of(choices)))

    def close(self) -> None:
        """Abandons reads in progress, and returns once its threads have ended."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for pool in self._pools.values():
            pool.shutdown(cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._is_closed:
            raise UsageError(say("the catalog is closed"))

    def _entry(self, file: DiscoveredFile, retry: bool) -> _WatchedFile:
        entry, old = _WatchedFile(file), self._entries.get(file.source.identity)
        if file.status == "error":
            entry.state, entry.error = "failed", file.reason
        elif old and (old.is_updating or (old.version == entry.version and not (retry and old.state == "failed"))):
            # New neighbours can change its span.
            if not old.is_updating:
                old.file, old.members = file, _with_current_file(old.members, file)
            return old
        else:
            if file.input is WATCH_LOG:
                # A log may change faster than it can be read. Its last reading stands until the next is done.
                entry.is_updating = True
                if old and old.members:
                    entry.state, entry.members = old.state, old.members
            self._pools[file.source.is_remote or file.source.size > _QUICK_BYTES].submit(self._load, entry)
        return entry

    def _load(self, entry: _WatchedFile) -> None:
        def progress(more_bytes: int) -> None:
            entry.bytes_read += more_bytes
            if self._is_closed or self._entries.get(entry.file.source.identity) is not entry:
                raise Abandoned

        with self._changed:
            entry.state = "ready" if entry.members else "loading"
            keep = keep_mode(max(len(self._entries), 2), self._cache)  # from two, a trace is mapped from the cache
        members, warnings, error = [], [], None
        try:
            # A log's entry in the cache would be out of date at once.
            cache = None if entry.is_updating and keep != "nothing" else self._cache
            members = load_handles(entry.file, cache, progress, keep)
            warnings = self._warnings(members)
            members = [replace(each, trace=None) for each in members] if keep == "nothing" else members
        except Abandoned:
            return
        except Exception as failure:  # a file must end as ready or failed, or `wait` would never return
            error = failure.cause if isinstance(failure, FileError) else f"{type(failure).__name__}: {failure}"
        with self._changed:
            entry.members, entry.warnings, entry.error = _with_current_file(members, entry.file), warnings, error
            entry.state, entry.is_updating = "failed" if error else "ready", False
            self._changed.notify_all()

    def _warnings(self, members: list[TraceHandle]) -> list[str]:
        return []


def _with_current_file(members: list[TraceHandle], file: DiscoveredFile) -> list[TraceHandle]:
    current = {each.source.identity: each for each in (file, *file.twins)}
    return [replace(member, file=current[member.file.source.identity]) for member in members]


class ServedCatalog(Catalog):
    """A server's catalog: it lists no files until `look` is called, and follows no link out of its roots."""

    def __init__(self, roots: list[tuple[str | None, str]], *, cache: bool) -> None:
        self._prepare(roots, cache)
        self.paths = [path for _, path in roots]

    def look(self, *, retry: bool) -> None:
        """Without `retry`, a failed file is read again only if it has changed."""
        self._refresh(retry=retry, confined=True)

    def listing(self) -> list[dict[str, Any]]:
        """`files`, each with its `warnings`; then, in the state "skipped", the others that `ls` lists."""
        with self._changed:
            warnings = {entry.file.source.path: entry.warnings for entry in self._entries.values()}
            rows = [row | {"warnings": warnings.get(row["path"], [])} for row in self._rows()]
            skipped = FILES.table(describe(file) for file in self._seen if file.status in ("skipped", "twin")).rows()
        return rows + [row | {"state": "skipped", "progress": 0.0} for row in skipped]

    def _warnings(self, members: list[TraceHandle]) -> list[str]:
        """What the trust checks say may be lost or wrong."""
        traces = (each.subject(0, self._cache, None) for each in members if each.file.input is TIMELINE)
        rows = (row for subject in traces for row in check_table(subject).where(level="warning"))
        return list(dict.fromkeys(row["message"] for row in rows))

    def awaits_log(self) -> bool:
        """Whether there are watch logs, and the first of them is still being read."""
        with self._changed:
            logs = [entry for entry in self._entries.values() if entry.file.input is WATCH_LOG]
            return any(entry.is_updating for entry in logs) and not any(entry.members for entry in logs)

    def ready(self) -> TraceSet:
        """The traces that are ready, which may be none."""
        with self._changed:
            members = [member for entry in self._entries.values() for member in entry.members]
            return self._trace_set(members, [])
