"""A progress bar that appears only on a terminal, and only once a read has proved long."""

import sys
import threading
import time
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import rich.progress

_DELAY_S = 0.7


class ReadProgress:
    def __init__(self) -> None:
        self._total = self._done = 0
        self._show_from = time.monotonic() + _DELAY_S if sys.stderr.isatty() else float("inf")
        self._bar: rich.progress.Progress | None = None
        self._lock = threading.Lock()

    def start(self, total_bytes: int) -> Self:
        self._total += total_bytes
        return self

    def __call__(self, more_bytes: int) -> None:
        with self._lock:
            self._done += more_bytes
            if not self._bar and time.monotonic() >= self._show_from:
                self._bar = _start_bar()
            if self._bar:
                self._bar.update(self._bar.task_ids[0], completed=self._done, total=self._total)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._show_from = float("inf")
            if self._bar:
                self._bar.stop()


def _start_bar() -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console

    from stepscope.cli.streams import stderr_for_progress

    columns = ("Reading", progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    console = Console(file=stderr_for_progress())
    bar = progress.Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    bar.add_task("")
    bar.start()
    bar.console.show_cursor()  # a signal ends the process with no chance to bring it back
    return bar
