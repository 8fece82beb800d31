"""Worker processes: how they fail, and what they leave alone."""

import errno
import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
from support import write

from stepscope import StepscopeError
from stepscope.engine import process_executor
from stepscope.engine.process_executor import ProcessExecutor


def results(work, *tasks):
    return list(ProcessExecutor().map(work, tasks))


def workers():
    return [each for each in psutil.Process().children() if "--pipe" in each.cmdline()]


def test_only_a_killed_worker_suggests_lack_of_memory():
    with pytest.raises(StepscopeError, match="was killed, perhaps for lack of memory"):
        results(signal.raise_signal, signal.SIGKILL)
    with pytest.raises(StepscopeError, match=r"ended unexpectedly: EXIT\(3\)$"):
        results(os._exit, 3)


def test_other_failures_come_back_as_they_are():
    with pytest.raises(ValueError, match="invalid literal"):
        results(int, "1", "x")
    with pytest.raises(TypeError, match="cannot pickle"):
        results(lambda _: threading.Lock(), 1)


def test_busy_workers_end_when_nobody_waits_for_them():
    environment = dict(os.environ)
    pending = ProcessExecutor().map(time.sleep, [0, 600, 600])
    next(pending)
    assert workers()
    pending.close()
    assert not workers()
    assert dict(os.environ) == environment
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_a_worker_that_grows_is_not_restarted(monkeypatch):
    def grow(seconds):
        vars(sys).setdefault("kept", []).append(b"x" * (8 << 20))
        time.sleep(seconds)
        return os.getpid()

    monkeypatch.setenv("LOKY_MAX_MEMORY_LEAK_SIZE", "1e6")
    monkeypatch.setenv("STEPSCOPE_CORES", "1")
    assert len(set(results(grow, 0, 1.1, 0))) == 1


def test_without_semaphores_threads_do_the_work(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(process_executor, "ProcessPoolExecutor", refuse)
    assert results(abs, -1, -2) == [1, 2]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("allowed", [0, 1])
def test_work_is_done_where_the_pools_threads_cannot_start(allowed, monkeypatch):
    def start_within_cap(thread):
        if next(starts) >= allowed:
            raise RuntimeError("can't start new thread")
        start(thread)

    start, starts = threading.Thread.start, itertools.count()
    monkeypatch.setenv("STEPSCOPE_CORES", "1")
    monkeypatch.setattr(threading.Thread, "start", start_within_cap)
    assert results(abs, -1, -2) == [1, 2]
    assert not psutil.wait_procs(workers(), 30)[1]


def test_workers_run_neither_the_script_nor_files_in_the_working_directory(tmp_path):
    script = b"""
from stepscope.engine.process_executor import ProcessExecutor
print("started", flush=True)
print(list(ProcessExecutor().map(abs, [-1, -2])))
"""
    for module in ("loky", "multiprocessing", "pickle"):
        write(tmp_path / "traces" / f"{module}.py", b"print('imported')")
    command = [sys.executable, write(tmp_path / "script.py", script)]
    done = subprocess.run(command, cwd=tmp_path / "traces", capture_output=True, timeout=120)
    assert (done.stdout, done.stderr) == (b"started\n[1, 2]\n", b"")


def test_workers_need_no_standard_streams():
    program = """
from stepscope.cli.streams import take_over
from stepscope.engine.process_executor import ProcessExecutor
take_over()
assert list(ProcessExecutor().map(abs, [-1, -2])) == [1, 2]
"""
    assert subprocess.call(["sh", "-c", '"$0" -c "$1" <&- >&- 2>&-', sys.executable, program], timeout=120) == 0
