"""Records the files, folders and variables that this process consults, so that a later one can tell if any changed.

It watches Python's own calls, so no reader or analysis has to declare what it reads. Where it cannot see, as into
another process, it gives up. It imports nothing heavy, since a cached answer waits for it.
"""

import hashlib
import os
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from importlib.machinery import EXTENSION_SUFFIXES
from types import FrameType
from typing import Any

from stepscope.sources.cache_paths import SAMPLE_BYTES, is_entry

Dependency = tuple[str, str]  # a key of `_STATES`, then a path or a variable's name

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# Past these, checking would take a good part of the time that it saves.
_MOST_DEPENDENCIES = 10_000
_MOST_SAMPLED_BYTES = 32 << 20
_START_UP_NS = 100_000_000  # a few modules were imported before the recording began
_CLOCK_SKEW_NS = 60 * 10**9  # of a file server

# What these modules do has no bearing on a result. Imported code is recorded at the end.
_UNRECORDED_CALLERS = {
    "importlib._bootstrap",
    "importlib._bootstrap_external",
    "stepscope.sources.cache",
    "stepscope.sources.memory_bound",
    "stepscope.sources.scratch",
    "stepscope.sources.temporary",
    __name__,
}
_WRITES_FOR_OTHERS = "stepscope.sources.atomic"
# Native code is not watched. These packages' is given only bytes and arrays.
_KNOWN_NATIVE = {"backports", "isal", "numpy", "stepscope", *sys.stdlib_module_names} - {"_multiprocessing"}
# Python's audit events for what reaches outside the process, or changes what a repeat would have to change too.
_UNREPEATABLE_EVENTS = {
    *("os.exec", "os.fork", "os.posix_spawn", "os.system", "subprocess.Popen", "socket.__new__"),
    *("os.chdir", "os.link", "os.mkdir", "os.remove", "os.rename", "os.symlink"),
}
_STREAMS = ("/dev/stdin", "/dev/fd/", "/proc/")

_stat, _lstat, _readlink = os.stat, os.lstat, os.readlink


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """A folder's dates change with any entry, so they are left to its listing."""
    if not stat.S_ISREG(status.st_mode):
        return (status.st_mode,)
    return status.st_mode, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _link(path: str) -> object:
    return _readlink(path) if stat.S_ISLNK((status := _lstat(path)).st_mode) else _stamp(status)


def _content(path: str) -> object:
    """As the cache of tables judges a file. The samples catch a rewrite within one tick of a coarse clock."""
    if not stat.S_ISREG((status := _stat(path)).st_mode):
        return _stamp(status)
    with open(path, "rb") as file:
        sample = zlib.crc32(file.read(SAMPLE_BYTES))
        file.seek(max(status.st_size - SAMPLE_BYTES, file.tell()))
        return _stamp(os.fstat(file.fileno())), zlib.crc32(file.read(SAMPLE_BYTES), sample)


def _listing(path: str) -> object:
    with os.scandir(path) as entries:
        return [
            (entry.name, _state("status", entry.path) if entry.is_symlink() else entry.is_dir())
            for entry in entries
            if entry.name != "__pycache__" and not is_entry(entry.name)
        ]


_STATES: dict[str, Callable[[str], object]] = {
    "status": lambda path: _stamp(_stat(path)),
    "link": _link,
    "content": _content,
    "listing": _listing,
    "variable": lambda name: os.environb.get(os.fsencode(name)),
}


def _state(kind: str, name: str) -> object:
    try:
        return _STATES[kind](name)
    except (OSError, ValueError) as error:
        return f"failed: {getattr(error, 'errno', None)}"


def digest(dependencies: Iterable[Dependency]) -> str:
    """Of their present states."""
    return _digest(_state(kind, name) for kind, name in dependencies)


def _digest(states: Iterable[object]) -> str:
    return hashlib.sha256(ascii([*states]).encode()).hexdigest()


class Recorder:
    """Watches the whole process from now on. Python cannot remove an audit hook, so a library must not make one."""

    def __init__(self) -> None:
        self._states: dict[Dependency, object] = {}
        self._sampled_bytes = 0
        self._started_ns = time.time_ns() - _START_UP_NS
        self._earlier_modules = set(sys.modules)
        self._is_recording = True
        sys.addaudithook(self._audit)
        # These raise no audit event.
        for name, kind in (("stat", "status"), ("access", "status"), ("lstat", "link"), ("readlink", "link")):
            self._watch_function(name, kind)
        self._watch_environment()

    def finish(self) -> tuple[list[Dependency], str] | None:
        """The dependencies and their digest; None if some are unknown, or changed while they were in use."""
        was_recording, self._is_recording = self._is_recording, False
        if not was_recording or any(map(_is_unknown_native, set(sys.modules) - self._earlier_modules)):
            return None
        states = dict(self._states)
        if digest(states) != _digest(states.values()):
            return None
        latest_ns = time.time_ns() + _CLOCK_SKEW_NS
        for path in _code_files():
            try:
                status = _stat(path)
            except OSError:
                return None
            if self._started_ns <= status.st_ctime_ns <= latest_ns:  # the version that ran may be an older one
                return None
            states["status", path] = _stamp(status)
        return [*states], _digest(states.values())

    def _record(self, kind: str, name: str) -> None:
        """Takes the state before its first use, so that any later change shows."""
        if self._is_recording and (kind, name) not in self._states:
            self._states.setdefault((kind, name), _state(kind, name))
            if len(self._states) > _MOST_DEPENDENCIES:
                self._is_recording = False

    def _record_path(self, kind: str, path: Any) -> None:
        if isinstance(path, int):  # recorded when it was opened
            return
        name = os.fsdecode("." if path is None else path)
        if name.startswith(_STREAMS) or (kind == "content" and not self._can_sample(name)):
            self._is_recording = False
        elif kind == "content" or not is_entry(name):
            self._record(kind, name)

    def _can_sample(self, path: str) -> bool:
        if ("content", path) in self._states:
            return True
        try:
            status = _stat(path)
        except (OSError, ValueError):
            return True
        self._sampled_bytes += min(status.st_size, 2 * SAMPLE_BYTES)
        return stat.S_ISREG(status.st_mode) and self._sampled_bytes <= _MOST_SAMPLED_BYTES

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        is_listing = event in ("os.listdir", "os.scandir")
        if not (is_listing or event == "open" or event in _UNREPEATABLE_EVENTS) or not self._concerns(sys._getframe(1)):
            return
        if is_listing:
            self._record_path("listing", arguments[0])
        elif event != "open" or arguments[0] in (0, 1):
            self._is_recording = False
        elif isinstance(arguments[0], int) or not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self._record_path("content", arguments[0])
        else:
            self._is_recording = False

    def _concerns(self, frame: FrameType | None) -> bool:
        """Whether a call is recorded. The nearest caller that is ours, or is the import system, decides."""
        while frame and self._is_recording:
            module = frame.f_globals.get("__name__", "")
            if module in _UNRECORDED_CALLERS:
                return False
            if module.startswith("stepscope.") and module != _WRITES_FOR_OTHERS:
                break
            frame = frame.f_back
        return self._is_recording

    def _watch_function(self, name: str, kind: str) -> None:
        function = getattr(os, name)

        @wraps(function)
        def watched(path: Any, *rest: Any, **options: Any) -> Any:
            if self._concerns(sys._getframe(1)):
                if options.get("dir_fd") is not None:
                    self._is_recording = False
                self._record_path(kind if options.get("follow_symlinks", True) else "link", path)
            return function(path, *rest, **options)

        setattr(os, name, watched)
        # `shutil.rmtree` looks in these to decide whether it can be safe from links.
        for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if function in supported:
                supported.add(watched)

    def _watch_environment(self) -> None:
        recorder = self

        class Watched(os._Environ[str]):
            def __getitem__(self, name: str) -> str:
                recorder._record("variable", name)
                return super().__getitem__(name)

            def __iter__(self) -> Iterator[str]:
                recorder._is_recording = False
                return super().__iter__()

        os.environ.__class__ = Watched


def _is_unknown_native(module: str) -> bool:
    is_native = module in sys.builtin_module_names or _file_of(module).endswith(tuple(EXTENSION_SUFFIXES))
    return is_native and module.partition(".")[0] not in _KNOWN_NATIVE


def _file_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__file__", None) or ""


def _code_files() -> set[str]:
    """Every imported module, and all of ours: those that filled the cache of tables may not have run this time."""
    paths = {*filter(None, map(_file_of, [*sys.modules]))}
    for folder, inner, names in os.walk(_PACKAGE):
        inner[:] = (name for name in inner if name != "__pycache__")
        paths.update(os.path.join(folder, name) for name in names if name.endswith(".py"))
    return paths
