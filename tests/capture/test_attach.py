"""`stepscope attach`, on processes that these tests start."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from support import cli

import stepscope
from stepscope.capture import py_spy
from stepscope.capture.watch_requests import Requests
from stepscope.cli import attach
from stepscope.model.errors import FileError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a prepared process is recognised through /proc")

JOB = """
import glob, os, signal, time, torch
signal.signal(signal.SIGUSR1, lambda *_: os._exit(9))  # the program's own, as Lightning's is under Slurm
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
def step():
    model(torch.ones(4)).sum().backward()
    optimizer.step()
step()
while "STEPSCOPE_WATCH" in os.environ and not glob.glob("watched/logs/*.notes"):
    time.sleep(0.02)
os.symlink(str(os.getpid()), "pid")
while not os.path.exists("end"):
    time.sleep(0.02)
    if not os.path.exists("pause"):
        step()
"""
UNPREPARED = """
import signal, sys
for number in (signal.SIGUSR1, signal.SIGRTMAX - 1):
    signal.signal(number, lambda *_: sys.exit(9))
def wait_for_input():
    print(flush=True); sys.stdin.read()
wait_for_input()
"""


@contextmanager
def running(warm, folder, command, *flags):
    pytest.importorskip("torch")
    (folder / "job.py").write_text(JOB)
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(warm, [*flags, "job.py"], folder, command=command)
        try:
            while not (folder / "pid").is_symlink() and not done.done():
                time.sleep(0.02)
            yield os.readlink(folder / "pid")
        finally:
            (folder / "end").touch()
        assert done.result().returncode == 0


@pytest.mark.parametrize("how", [("watch", "--max-captures", "0"), ("record", "--on-signal", "--no-summary")])
def test_a_prepared_job_gives_a_trace_and_goes_on(warm, tmp_path, how):
    with running(warm, tmp_path, *how) as pid:
        outcome = cli("attach", pid, "--no-summary")
    assert outcome.status == 0, outcome.err
    assert len(stepscope.load(outcome.out.strip()).steps().rows("steps")) == 3


def test_a_python_built_for_an_old_c_library_can_be_prepared():
    program = (
        "import os; vars(os).pop('memfd_create', None); from stepscope.capture import prepared; "
        "prepared.announce('logs', print); assert prepared.recording_folder(os.getpid()) == 'logs'"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_job_that_takes_no_step_is_not_waited_for_for_ever(warm, tmp_path):
    (tmp_path / "pause").touch()
    with running(warm, tmp_path, "watch") as pid:
        outcome = cli("attach", pid, "--timeout", "0")
    assert (outcome.status, "must take a few steps" in outcome.err) == (2, True)


def test_a_job_that_was_still_starting_is_asked_again(tmp_path, monkeypatch):
    monkeypatch.setattr(attach, "_ASK_AGAIN_S", 0)
    job, heard = [], []

    def is_running():
        job[:] = job or [Requests(str(tmp_path))]  # it begins to listen after the first request
        heard.append(job[0].take())
        return len(heard) < 2

    with pytest.raises(FileError, match="has ended"):
        attach._from_watched(str(tmp_path), 100, is_running)
    assert heard[:2] == [None, {"reason": "requested"}]


@pytest.fixture
def unprepared(tmp_path):
    """It has the variable of a recording, as any child of a recorded job has, but has not run our hook."""
    (tmp_path / "plain.py").write_text(UNPREPARED)
    environment = os.environ | {"STEPSCOPE_RECORD": '{"on_signal": true, "dir": "/"}'}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, tmp_path / "plain.py"], env=environment, **pipes) as process:
        process.stdout.readline()
        yield process.pid
    assert process.returncode == 0, "it was signalled"


def test_any_other_python_is_sampled_and_never_signalled(unprepared, tmp_path):
    outcome = cli("attach", unprepared, "--seconds", "1", "--source-root", tmp_path, "-o", tmp_path / "out.folded")
    if "refused permission" in outcome.err:
        pytest.skip("this system lets no process read another")
    assert "stacks are all that can be had" in outcome.err
    assert "100.0%  plain.py:6  print(flush=True); sys.stdin.read()" in outcome.out
    assert "wait_for_input" in (tmp_path / "out.folded").read_text()


def test_without_py_spy_it_names_the_extra(unprepared, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    outcome = cli("attach", unprepared)
    assert (outcome.status, "stepscope[attach]" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("user", "owner", "scope", "advice"),
    [(0, 0, "0", "SYS_PTRACE"), (7, 8, "0", "another user"), (7, 7, "1", "ptrace_scope is 1"), (0, 0, "3", "restarts")],
)
def test_a_refusal_is_explained(unprepared, tmp_path, monkeypatch, user, owner, scope, advice):
    refusal = "Permission Denied: Try running again with elevated permissions"
    (stand_in := tmp_path / "py-spy").write_text(f"#!/bin/sh\necho '{refusal}' >&2; exit 1")
    stand_in.chmod(0o755)
    (tmp_path / "scope").write_text(scope)
    monkeypatch.setattr(py_spy, "executable", lambda: str(stand_in))
    monkeypatch.setattr(py_spy, "_SCOPE_FILE", tmp_path / "scope")
    monkeypatch.setattr("os.geteuid", lambda: user)
    monkeypatch.setattr("psutil.Process.uids", lambda _: type("Ids", (), {"real": owner}))
    outcome = cli("attach", unprepared)
    assert (outcome.status, advice in outcome.err) == (2, True)


def test_a_process_that_has_ended():
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # it keeps its id
        outcome = cli("attach", process.pid)
    assert (outcome.status, "no running process" in outcome.err) == (2, True)
