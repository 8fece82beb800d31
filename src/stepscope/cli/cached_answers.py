"""What an analysis printed, kept so that the same command prints it again without importing NumPy.

An entry is named by the command and its surroundings. It is used only while all that was consulted is unchanged.
"""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from stepscope.cli import streams
from stepscope.sources import dependencies
from stepscope.sources.cache_paths import cache_folder, entry_path

_MOST_BYTES = 4 << 20
# The C library, the loader and the interpreter read these where no recorder sees it.
_NATIVE_VARIABLES = (b"DYLD_", b"LANG", b"LC_", b"LD_", b"PYTHON", b"TZ")


def print_or_run(arguments: Sequence[str], execute: Callable[[Sequence[str]], int]) -> int:
    """Prints the cached answer to a command, or else executes it and keeps its answer. Returns the exit status."""
    is_wanted = "--no-cache" not in arguments and os.environ.get("STEPSCOPE_CACHE_ANSWERS") != "0"
    if not arguments or not is_wanted or not (identity := _identity(arguments)):
        return execute(arguments)
    if cached := _read(identity):
        status, output = cached
        sys.stdout.buffer.write(output)
        return status

    from stepscope.engine.registry import BUILT_IN

    if arguments[0] not in BUILT_IN or {"-h", "--help"} & {*arguments}:
        return execute(arguments)
    with suppress(OSError):  # before the recording, since it may lie in a folder that gets listed
        os.makedirs(cache_folder(), mode=0o700, exist_ok=True)
    recorder, transcript = dependencies.Recorder(), streams.start_transcript(_MOST_BYTES)
    status = execute(arguments)
    sys.stdout.flush()
    sys.stderr.flush()
    # A failure or a warning may have a passing cause, such as a lack of memory.
    if status in (0, 1) and transcript.is_whole and not transcript.has_warnings:
        with suppress(OSError, MemoryError):
            _write(identity, arguments, recorder, status, bytes(transcript.output))
    return status


def _identity(arguments: Sequence[str]) -> str | None:
    """None if the working directory is gone."""
    try:
        folder = os.getcwd()
    except OSError:
        return None
    python = sys.executable, sys.version, tuple(sys.flags), sys.path, __file__
    variables = sorted(each for each in os.environb.items() if each[0].startswith(_NATIVE_VARIABLES))
    terminal = sys.stdout.encoding, [_terminal_width(descriptor) for descriptor in (0, 1, 2)]
    return f"answer {[*arguments]!a} {(folder, os.geteuid(), python, variables, terminal)!a}"


def _terminal_width(descriptor: int) -> int | None:
    with suppress(OSError):
        return os.get_terminal_size(descriptor).columns
    return 0 if os.isatty(descriptor) else None


def _read(identity: str) -> tuple[int, bytes] | None:
    with suppress(OSError, MemoryError):
        with open(path := entry_path(cache_folder(), identity), "rb") as file:
            seal, _, body = file.read().partition(b"\n")
        if seal == _seal(identity, body):
            head, _, output = body.partition(b"\n")
            status, consulted, digest = json.loads(head)
            if dependencies.digest(consulted) == digest:
                with suppress(OSError):
                    os.utime(path)
                return status, output
    return None


def _write(
    identity: str, arguments: Sequence[str], recorder: dependencies.Recorder, status: int, output: bytes
) -> None:
    from stepscope.sources import plugins
    from stepscope.sources.cache import Cache

    # Looking for plug-ins lists the folders on `sys.path`, so installing or upgrading any package shows.
    if not plugins.any_is_declared() and (recorded := recorder.finish()) and _identity(arguments) == identity:
        body = json.dumps([status, *recorded]).encode() + b"\n" + output
        Cache().put_bytes(identity, _seal(identity, body) + b"\n" + body)


def _seal(identity: str, body: bytes) -> bytes:
    """Covers the code that reads an entry too, so that no version parses another's."""
    code = dependencies.digest(("status", path) for path in (__file__, dependencies.__file__))
    return hashlib.sha256(f"{code} {identity}".encode() + body).hexdigest().encode()
