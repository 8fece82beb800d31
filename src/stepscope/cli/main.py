"""The one place where failures become messages and exit statuses."""

import gc
import io
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from stepscope.cli.arguments import parse
from stepscope.cli.record import record
from stepscope.model.display import printable
from stepscope.model.errors import FileError, StepscopeError, cause_of
from stepscope.sources.cache_paths import cache_folder, entry_path
from stepscope.sources.source import LocalSource

_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(arguments: Sequence[str]) -> int:
    """Runs one command, and returns its exit status."""
    try:
        options = parse(arguments)
        if options.command == "record":
            return record(options)
        _start_reading(options)
        from stepscope.cli import commands

        status = commands.execute(options)
        sys.stdout.flush()
    except SystemExit as stop:
        return int(stop.code or 0)
    except StepscopeError as error:
        return _fail(printable(str(error), keep="" if isinstance(error, FileError) else "\n"))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        return _PIPE_CLOSED
    except OSError as error:
        return _fail(printable(f"{error.filename or 'cannot write the result'}: {cause_of(error)}"))
    except MemoryError:
        return _fail("there is not enough memory for this; choose fewer steps or ranks")
    return status


def _start_reading(options: Namespace) -> None:
    """Importing NumPy takes as long as scanning 100 MB, so a lone file that is not in the cache is begun first."""
    paths: list[str] = getattr(options, "paths", [])
    if len(paths) != 1 or options.command in ("ls", "find") or not os.path.isfile(paths[0]):
        return
    if options.command == "serve" or getattr(options, "scheduler", None):
        return
    source = LocalSource(paths[0])
    if options.no_cache or not os.path.exists(entry_path(cache_folder(), source.identity)):
        from stepscope.readers.chrome import head_start

        head_start.begin(source)


def _fail(message: str) -> int:
    print(f"stepscope: {message}", file=sys.stderr)
    return 2


def run() -> NoReturn:
    """The program's entry. It makes the economies that suit a process about to end, and that a library must not."""
    gc.disable()
    sys.setswitchinterval(0.0005)  # threads that release the GIL between chunks get it back sooner
    if sys.argv[1:2] != ["record"]:  # a recorded program must get the user's own environment
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's would spin on the cores that the scan needs
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    status = main(sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)
