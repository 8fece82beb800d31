"""What a recording says of the way in which its program ended."""

import json

import pytest
from support import cli, finding_codes, rows

import stepscope
from stepscope.capture.endings import described

PROGRAM = """\
import sys, torch
def fail():
    torch.ones(1) + torch.empty(1 << 46)
def train(failing, count):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(count):
        model(torch.ones(2, 4)).sum().backward()
        if step == failing:
            fail()
        optimizer.step()
failing, count = map(int, sys.argv[1:3])
try:
    train(failing, count)
except Exception:
    if "caught" in sys.argv:
        sys.exit(1)
    raise
"""


@pytest.fixture
def record(warm, tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(PROGRAM)
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        done = warm(["--no-summary", "job.py", *map(str, arguments)], tmp_path)
        return done, stepscope.load(tmp_path / "traces")

    return run


@pytest.mark.parametrize(
    ("arguments", "when", "whole_steps"),
    [
        ([1, 9], "In step 1, before any was recorded:", None),
        ([4, 9], "In step 4:", [(2,), (3,)]),
        ([300, 309, "caught"], "In step 300, after the recorded ones:", [(2,), (3,), (4,)]),
    ],
)
def test_the_summary_leads_with_the_exception(record, arguments, when, whole_steps):
    done, run = record(*arguments)
    assert (done.returncode, "Traceback" in done.stderr) == (1, "caught" not in arguments)
    holders, first, *_ = run.summary().findings
    assert (holders["code"], first["code"]) == ("out-of-memory", "exception")
    assert first["title"] == "The program ran out of memory"
    assert first["evidence"].startswith(f"An allocation of 256 TiB failed. {when} RuntimeError")
    source = first["source"]
    assert (source["line"], source["text"][source["column"] : source["end_column"]]) == (3, "torch.empty(1 << 46)")
    assert not whole_steps or rows(run, "select step from steps where not partial") == whole_steps


def test_shutdown_is_no_step(record):
    _, run = record(-1, 4)
    assert rows(run, "select step from steps") == [(2,), (3,)]
    assert "exception" not in finding_codes(run)


def test_a_loader_workers_line_is_named():
    text = 'Caught KeyError in worker 0.\nOriginal Traceback (most recent call last):\n  File "data.py"'
    found = described(RuntimeError(text + ", line 7, in __getitem__\n    rows[key]\nKeyError: 3\n"), 2)
    assert found["frames"] == [{"file": "data.py", "line": 7, "function": "__getitem__"}]
    assert found["message"] == "Caught KeyError in worker 0. KeyError: 3"


def written(path, exception, rank=0):
    event = {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "pid": 1, "tid": 1, "ts": 1, "dur": 5}
    header = {"schemaVersion": 1, "distributedInfo": {"rank": rank, "world_size": 3}}
    path.write_text(json.dumps(header | {"stepscope": {"version": 1, "exception": exception}, "traceEvents": [event]}))
    return path


@pytest.mark.parametrize(
    "frames", [7, [None, {"file": 1}], [{"file": "/etc/passwd", "line": 1, "function": "f\x1b", "bytes": [5, "x"]}]]
)
def test_the_exception_is_untrusted(tmp_path, frames):
    text = "\x1b[2J<script>{step}[bold]" * 500
    path = written(tmp_path / "a.json", {"type": text, "message": text, "step": "x", "frames": frames})
    outcome = cli("summary", path)
    assert (outcome.status, "[exception]" in outcome.out) == (0, True)
    assert "\x1b" not in outcome.out
    assert "root:" not in outcome.out
    assert len(outcome.out) < 3000


def test_the_rank_that_failed_first_leads(tmp_path):
    for rank, message in enumerate(["Connection closed by peer", "Connection closed by peer", "bad label"]):
        kind = "ValueError" if rank == 2 else "RuntimeError"
        written(tmp_path / f"rank{rank}.json", {"type": kind, "message": message, "time_ns": rank}, rank)
    found = stepscope.load(tmp_path).summary().findings
    assert [(each["rank"], each["evidence"]) for each in found] == [
        (2, "On rank 2. After the recorded steps: ValueError: bad label"),
        (None, "On rank 0, rank 1. After the recorded steps: RuntimeError: Connection closed by peer"),
    ]


@pytest.mark.parametrize(
    ("cause", "last_ms", "is_partial"),
    [("interruption", 9, 1), ("interruption", 500, 0), ("exception", 500, 1), ("exception", 5000, 0), ([], 9, 0)],
)
def test_an_unfinished_step_counts_only_if_it_had_stalled(tmp_path, cause, last_ms, is_partial):
    events = [
        {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": 1, "ts": step * 10_000, "dur": length * 1000}
        for step, ms in enumerate([10, 10, last_ms])
        for category, name, length in [("user_annotation", f"ProfilerStep#{step}", ms), ("cpu_op", "aten::mm", 5)]
    ]
    trace = {"schemaVersion": 1, "stepscope": {"version": 1, "cut_short_by": cause}, "traceEvents": events}
    (tmp_path / "a.json").write_text(json.dumps(trace))
    assert rows(stepscope.load(tmp_path), "select partial from steps order by step") == [(0,), (0,), (is_partial,)]


@pytest.mark.parametrize(
    ("ending", "steps"),
    [("os._exit(3)", [(2,), (3,), (4,)]), ("threading.Thread(target=os._exit, args=[3]).start(); time.sleep(9)", None)],
)
def test_a_hard_exit_keeps_the_trace_if_it_can_and_leaves_no_folder(warm, tmp_path, ending, steps):
    (scratch := tmp_path / "scratch").mkdir()
    start = "import os, threading, time; from stepscope.capture import sampling_workers as w; import torch; "
    start += f"w.channel().folder = w.Path({str(scratch)!r}, 'samples')\n"
    program = start + PROGRAM.replace("torch.ones(1) + torch.empty(1 << 46)", ending)
    assert warm(["--no-summary", "--", "-c", program, "4", "9"], tmp_path).returncode == 3
    assert not list(scratch.iterdir())
    assert not steps or rows(stepscope.load(tmp_path / "traces"), "select step from steps") == steps
