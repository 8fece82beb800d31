"""Work on every core for runs of many files, whose cost is mostly Python's and so gains nothing from threads.

`multiprocessing` would run the user's script again in each process, or else fork one that has threads.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from stepscope.engine.threads import in_parallel
from stepscope.model.errors import StepscopeError
from stepscope.sources.abandonment import exit_with_parent

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")


def in_processes(work: Callable[[_Item], _Value], items: Sequence[_Item]) -> Iterator[_Value]:
    """In order. Each thread keeps one process busy."""
    own, started, is_over = threading.local(), list[subprocess.Popen[bytes]](), threading.Event()

    def delegate(item: _Item) -> _Value:
        if not hasattr(own, "process"):
            started.append(process := _start())
            own.process = process
            if is_over.is_set():
                process.kill()
        try:
            pickle.dump((work, item), own.process.stdin)
            own.process.stdin.flush()
            has_failed, outcome = pickle.load(own.process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            raise StepscopeError(
                "a worker process was killed, perhaps for lack of memory; choose fewer ranks"
            ) from None
        if has_failed:
            raise outcome
        value: _Value = outcome
        return value

    try:
        yield from in_parallel(delegate, items)
    finally:
        is_over.set()
        for process in started:
            process.kill()
        for process in started:
            with suppress(OSError), process:
                pass


def _start() -> subprocess.Popen[bytes]:
    settings = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | settings,
        process_group=0,  # Ctrl-C is the parent's to handle
    )


def _serve() -> None:
    """Until the parent closes the pipe, or dies."""
    exit_with_parent()
    results, sys.stdout = sys.stdout.buffer, sys.stderr
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            work, item = pickle.load(sys.stdin.buffer)
            outcome: tuple[bool, Any]
            try:
                outcome = False, work(item)
            except Exception as error:
                outcome = True, error
            pickle.dump(outcome, results, pickle.HIGHEST_PROTOCOL)
            results.flush()
    os._exit(0)


if __name__ == "__main__":
    _serve()
