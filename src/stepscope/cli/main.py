"""The one place where failures become messages and exit statuses.

It imports nothing of ours until `run` has taken over Ctrl-C, which would otherwise print a traceback.
"""

import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from argparse import Namespace

_INTERRUPTED = 130
# How a cap on memory looks to a thread that starts, a library that loads, and DuckDB.
_SIGNS_OF_NO_MEMORY = ("can't start new thread", "failed to map segment", "Out of Memory Error")


def main(arguments: Sequence[str]) -> int:
    """Runs one command, and returns its exit status."""
    return _reporting_failures(_execute, arguments)


def _reporting_failures(execute: Callable[[Sequence[str]], int], arguments: Sequence[str]) -> int:
    from stepscope.model.errors import FileError, StepscopeError, cause_of
    from stepscope.model.message import say

    try:
        status = execute(arguments)
        sys.stdout.flush()
    except SystemExit as stop:
        return int(stop.code or 0)
    except StepscopeError as error:
        return _fail(error.message, arguments, keep="" if isinstance(error, FileError) else "\n")
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        return _fail(FileError(error.filename or say("cannot write the result"), cause_of(error)).message, arguments)
    except Exception as error:
        if not isinstance(error, MemoryError) and not any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY):
            raise
        return _fail(say("there is not enough memory for this; choose fewer steps or ranks"), arguments)
    return status


def _execute_unless_cached(arguments: Sequence[str]) -> int:
    from stepscope.cli.cached_answers import print_or_run

    return print_or_run(arguments, partial(_execute, owns_process=True))


def _execute(arguments: Sequence[str], *, owns_process: bool = False) -> int:
    from stepscope.cli.arguments import parse

    try:
        options = parse(arguments)
    except SystemExit as stop:  # after help, which may yet fail to be written
        return int(stop.code or 0)
    # A command that prints no answer names a handler of its own.
    if handler := getattr(options, "_handler", None):
        return int(handler(options))
    if owns_process:
        from stepscope import _native

        _native.keep_freed_memory()
    return _answer(options)


def _answer(options: "Namespace") -> int:
    _start_reading(options)
    from stepscope.cli import commands

    return commands.execute(options)


def _start_reading(options: "Namespace") -> None:
    """Starts to scan a single uncached file at once, since importing NumPy takes as long as scanning 100 MB."""
    from stepscope.sources.cache_paths import cache_folder, entry_path
    from stepscope.sources.source import LocalSource

    paths: list[str] = options.paths if getattr(options, "reads_traces", False) else []
    if len(paths) != 1 or not os.path.isfile(paths[0]) or getattr(options, "scheduler", None):
        return
    source = LocalSource(paths[0])
    if options.no_cache or not os.path.exists(entry_path(cache_folder(), source.identity)):
        from stepscope.engine.formats import start_reading

        start_reading(source)


def _fail(message: str, arguments: Sequence[str], keep: str = "") -> int:
    from stepscope.model.display import printable

    with suppress(ImportError, MemoryError, OSError):  # a lack of memory or of descriptors must still be told
        from stepscope.cli.language import translated

        message = translated(message, arguments)
    print(f"stepscope: {printable(message, keep)}", file=sys.stderr)
    return 2


def run() -> NoReturn:
    """The program's entry. It disables garbage collection and skips teardown, which a library must not do."""
    _exit_on_signals()
    gc.disable()
    sys.setswitchinterval(0.0005)  # threads that release the GIL between chunks get it back sooner
    # NumPy's threads would spin on the cores that the scan needs. This bypasses `os.environ`, which a recorded
    # program gets and which must stay the user's own.
    os.putenv("OPENBLAS_NUM_THREADS", os.environ.get("OPENBLAS_NUM_THREADS", "1"))
    from stepscope.cli import streams

    streams.take_over()
    status = _reporting_failures(_execute_unless_cached, sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, SystemExit):
            stream.flush()
    os._exit(status)


def _exit_on_signals() -> None:
    """Exits at once on a signal. That is safe: outputs are atomic, and children exit with their parent."""
    # Until ours is in place, the signal waits.
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    from stepscope import _native

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Arrow and asyncio replace a handler that Python knows of
    _native.exit_on_signals()
    signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
