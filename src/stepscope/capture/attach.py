"""What `stepscope record` does inside the program's processes before torch is imported. It imports nothing heavy."""

import atexit
import importlib.util
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from stepscope.capture.notices import tell

SETTINGS_VARIABLE = "STEPSCOPE_RECORD"


def attach() -> None:
    if SETTINGS_VARIABLE not in os.environ:
        return
    settings = json.loads(os.environ[SETTINGS_VARIABLE])
    sys.meta_path.insert(0, watcher := _TorchWatcher(settings))
    if settings["on_signal"]:
        signal.signal(signal.SIGUSR1, lambda *_: watcher.request())
    atexit.register(watcher.finish)


class _TorchWatcher:
    """Starts the recorder when the program imports torch, so that whatever it sets before that still counts."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._recorder: Any = None
        self._is_finding = self._is_requested = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch" or self._is_finding or self._recorder:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_attach(module: ModuleType) -> None:
                execute(module)
                self._start(module)

            spec.loader.exec_module = execute_and_attach  # type: ignore[method-assign]
        return spec

    def request(self) -> None:
        self._is_requested = True
        if self._recorder:
            self._recorder.request()

    def finish(self) -> None:
        if self._recorder:
            self._recorder.end()
        if os.getpid() == self._settings["pid"]:
            _summarise(self._settings)

    def _start(self, torch: ModuleType) -> None:
        try:
            from stepscope.capture.recorder import Recorder

            if self._settings["profile"].get("sampling"):
                from stepscope.capture import sampling_workers

                sampling_workers.install()  # now, since workers start before the recording does
            self._recorder = Recorder(torch, self._settings, self.finish)
            if self._is_requested or not self._settings["on_signal"]:
                self._recorder.request()
            else:
                tell(f"to record, run: kill -USR1 {os.getpid()}")
        except Exception as error:
            tell(f"cannot record this process, which goes on: {type(error).__name__}: {error}")


def _summarise(settings: dict[str, Any]) -> None:
    """Prints the summary of the new traces, from a fresh process, or says why none was saved."""
    import glob
    import shlex
    import subprocess

    found = glob.glob(os.path.join(glob.escape(settings["dir"]), "*.pt.trace.json*"))
    stamps = {path: path.rpartition(".pt.trace.json")[0].rpartition(".")[2] for path in found}
    new = sorted(path for path, stamp in stamps.items() if stamp.isdecimal() and int(stamp) >= settings["since_ns"])
    if os.environ.get("RANK", "0") != str(min(settings["profile"]["ranks"] or [0])) and "RANK" in os.environ:
        return
    raw, new = [path for path in new if path.endswith(".tmp")], [path for path in new if not path.endswith(".tmp")]
    if raw and not new:
        tell(f"the trace could not be saved whole; to see what there is, run: stepscope summary {shlex.join(raw)}")
    elif not new:
        needs = (
            "no signal came while it was stepping"
            if settings["on_signal"]
            else "it needs more optimizer steps or module calls than --wait and --warmup skip"
        )
        needs = "the program was stopped before any step was recorded" if hasattr(sys, "last_value") else needs
        tell(f"no trace was saved in {settings['dir']}: {needs}")
    elif settings["summary"]:
        with suppress(OSError, ValueError):  # the program may have closed it
            sys.stdout.flush()
        environment = {name: value for name, value in os.environ.items() if name != SETTINGS_VARIABLE}
        subprocess.run([settings["python"], "-m", "stepscope", "summary", *new], env=environment, check=False)
