"""Saves a finished torch.profiler recording, and loses as little as possible when something goes wrong."""

import os
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stepscope.capture.raw_export import RawExport
from stepscope.capture.safety import signals_deferred, warn
from stepscope.engine.repairing import write_repaired
from stepscope.model.damage import Damage
from stepscope.model.errors import FileError


def trace_handler(
    dir: str | os.PathLike[str], worker_name: str | None = None, use_gzip: bool = True
) -> Callable[[Any], None]:
    """An `on_trace_ready` for `torch.profiler.profile`, in place of `tensorboard_trace_handler`.

    It writes `<worker>.<time>.pt.trace.json.gz` as strictly valid JSON, under that name only once it is whole. It never
    raises: on any failure it warns, and says where the raw export was kept.
    """
    folder = os.path.abspath(dir)

    def handle(profiler: Any) -> None:
        save(profiler, folder, worker_name, use_gzip)

    return handle


def save(profiler: Any, folder: str, worker_name: str | None, use_gzip: bool) -> str | None:
    """Returns the path of whatever was kept."""
    raw = None
    with signals_deferred():
        try:
            raw = _reserve(folder, (worker_name or f"{socket.gethostname()}_{os.getpid()}").replace(os.sep, "_"))
            _export(profiler, raw)
            if not os.path.getsize(raw):
                raise FileError(raw, "the exporter did not finish; is the disk full?")
            final = raw.removesuffix(".tmp") + ".gz" * use_gzip
            faults = write_repaired(RawExport(raw, profiler), final, refuse_cut=True).faults
            if lost := [
                str(kind.label)
                for kind, *_ in faults.tally()
                if kind.severity == "lost" and kind != Damage.NOT_AN_EVENT
            ]:
                warn(f"some of the export was past repair ({', '.join(lost)}), so {raw} is kept beside {final}")
            else:
                os.unlink(raw)
            return final
        except Exception as error:
            kept = _what_is_left(raw)
            where = f"The raw export is kept at {kept}, and stepscope can open it" if kept else "Nothing was written"
            warn(f"could not save the trace: {type(error).__name__}: {error}. {where}.")
            return kept


def _reserve(folder: str, worker: str) -> str:
    """Creates the raw file. The exporter can be called only once, so the folder is proved first."""
    try:
        os.makedirs(folder, exist_ok=True)
        return _create(folder, worker)
    except OSError as error:
        raw = _create(tempfile.mkdtemp(prefix="stepscope-"), worker[:100])
        warn(f"cannot write to {folder} ({error.strerror}), so the trace goes to {os.path.dirname(raw)}")
        return raw


def _create(folder: str, worker: str) -> str:
    stamp = time.time_ns()
    while True:
        name = os.path.join(folder, f"{worker}.{stamp}.pt.trace.json")
        with suppress(FileExistsError):
            open(f"{name}.tmp", "xb").close()
            if not os.path.exists(name) and not os.path.exists(f"{name}.gz"):
                return f"{name}.tmp"
            os.unlink(f"{name}.tmp")
        stamp += 1


def _export(profiler: Any, path: str) -> None:
    try:
        profiler.export_chrome_trace(path)
    except TypeError:
        # Some Gaudi bridges replace the inner profiler with one that takes fewer arguments than torch passes.
        profiler.profiler.export_chrome_trace(path)


def _what_is_left(raw: str | None) -> str | None:
    """Kineto writes under a further `.tmp`, and renames at the end."""
    kept = None
    for path in (f"{raw}.tmp", raw) if raw else ():
        with suppress(OSError):
            if os.path.getsize(path):
                kept = path
            else:
                os.unlink(path)
    return kept
