"""Which executor a set of files gets."""

from collections.abc import Sequence

from stepscope.engine.executor import THREADS, Executor
from stepscope.engine.tasks import TraceTask
from stepscope.model.cores import core_count

# Past this, most of the time is spent in Python, which threads cannot share.
_MOST_FILES_ON_THREADS = 32


def executor_for(tasks: Sequence[TraceTask], requested: Executor | None) -> Executor:
    """The requested executor, or else processes for many files; but threads if it cannot read them all."""
    if not requested and len(tasks) > _MOST_FILES_ON_THREADS and core_count() > 1:
        from stepscope.engine.process_executor import ProcessExecutor

        requested = ProcessExecutor()
    return requested if requested and tasks and all(requested.can_read(task.file.source) for task in tasks) else THREADS
