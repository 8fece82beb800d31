"""How a process under `record --on-signal` shows that it may be signalled. Linux only.

Its environment proves nothing: every child inherits it, and a program may take SIGUSR1 for its own ends, as
Lightning does under Slurm. So our start-up hook handles a signal that programs leave alone, and keeps a file open.
"""

import glob
import os
import signal
from collections.abc import Callable
from contextlib import suppress

from stepscope.capture.relay import is_python_that_handles

_NAME = "stepscope-record-on-signal"
_MOST_BYTES = 4096
_MFD_CLOEXEC = 1


def request_signal() -> int:
    return signal.SIGRTMAX - 1


def announce(folder: str, request: Callable[[int], None]) -> None:
    with suppress(ImportError, OSError, AttributeError):
        import ctypes

        # conda's builds of Python lack `os.memfd_create`, though the C library that they run on has it.
        descriptor = ctypes.CDLL(None).memfd_create(_NAME.encode(), _MFD_CLOEXEC)
        os.write(descriptor, os.fsencode(folder))
        signal.signal(request_signal(), lambda number, _: request(number))


def recording_folder(pid: int) -> str | None:
    """Where that process records when it gets `request_signal`; None unless it is sure to."""
    for descriptor in glob.glob(f"/proc/{pid}/fd/*"):
        with suppress(OSError, ValueError, IndexError):
            if os.readlink(descriptor) == f"/memfd:{_NAME} (deleted)" and is_python_that_handles(pid, request_signal()):
                with open(descriptor, "rb") as file:
                    return os.fsdecode(file.read(_MOST_BYTES))
    return None
