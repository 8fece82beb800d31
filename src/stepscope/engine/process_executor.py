"""Runs tasks in a process per core. It uses loky, since `multiprocessing` would run the user's script again in each."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, Pipe
from typing import TypeVar

from loky.process_executor import BrokenProcessPool, ProcessPoolExecutor, TerminatedWorkerError

from stepscope.engine import threads
from stepscope.engine.executor import LocalExecutor
from stepscope.model.cores import core_count
from stepscope.model.errors import StepscopeError
from stepscope.model.message import say
from stepscope.sources.abandonment import exit_with_parent
from stepscope.sources.source import Source

_Task = TypeVar("_Task")
_Value = TypeVar("_Value")

_CHILD_ENVIRONMENT = {
    "PYTHONSAFEPATH": "1",  # the working directory may hold someone else's files, which must not be imported
    "PYTHONWARNINGS": "ignore:resource_tracker",  # it cleans up after Ctrl-C, and need not say so
    "PYTHONFAULTHANDLER": "",  # loky would switch it on, which fails where standard error is closed
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # or it would take a large trace for a leak, restart the worker, and warn
    "OPENBLAS_NUM_THREADS": "1",
    "STEPSCOPE_CORES": "1",  # each worker has one
}
_starting = threading.Lock()


class ProcessExecutor(LocalExecutor):
    def can_read(self, source: Source) -> bool:
        return source.is_lasting and not source.is_remote and not source.is_private

    def map(self, work: Callable[[_Task], _Value], tasks: Sequence[_Task]) -> Iterator[_Value]:
        (child_end, parent_end), pool, cores = Pipe(duplex=False), None, core_count()
        try:
            try:
                with _starting_children():
                    pool = ProcessPoolExecutor(cores, initializer=_watch_parent, initargs=[child_end])
                    results = pool.map(work, tasks)
            except (OSError, RuntimeError):  # no semaphores, as without /dev/shm, or no more processes or threads
                results = threads.in_parallel(work, tasks)
            yield from results
        except TerminatedWorkerError as error:
            if "SIGKILL" in str(error):  # which is how the system ends a process when memory runs out
                raise StepscopeError(say("a worker process was killed, perhaps for lack of memory")) from None
            codes = str(error).partition("{")[2].partition("}")[0] or say("no exit code")
            raise StepscopeError(say("a worker process ended unexpectedly: {codes}", codes=codes)) from None
        except BrokenProcessPool as error:
            if "can't start new thread" not in str(error.__cause__):
                raise
            # loky starts its last thread with the first task, so no result has been given yet.
            yield from threads.in_parallel(work, tasks)
        finally:
            if pool:
                with suppress(RuntimeError):  # its thread never started; closing the pipe ends its workers
                    pool.shutdown(kill_workers=True)
            parent_end.close()


@contextmanager
def _starting_children() -> Iterator[None]:
    """Children inherit this environment and a blocked SIGINT, which leaves Ctrl-C to the parent.

    loky's own `env` option would not reach its resource trackers.
    """
    with _starting:
        earlier = {name: os.environ[name] for name in _CHILD_ENVIRONMENT if name in os.environ}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        try:
            os.environ.update(_CHILD_ENVIRONMENT)
            resource_tracker.ensure_running()  # first, because starting it unblocks SIGINT
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            yield
        finally:
            for name in _CHILD_ENVIRONMENT:
                os.environ.pop(name, None)
            os.environ.update(earlier)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _watch_parent(pipe: Connection) -> None:
    exit_with_parent(os.dup(pipe.fileno()))
