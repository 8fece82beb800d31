"""`stepscope record` on programs that answer requests. A stand-in has the shape of transformers' `generate()`."""

import subprocess
import sys

import pytest
from support import cli, one, rows
from torch_features import needs_all_threads, needs_gloo_recorder

import stepscope
from stepscope.capture.relay import can_relay

GENERATION = """
import time, torch
class GenerationMixin:
    def prepare_inputs_for_generation(self, input_ids, cached=0):
        return {"input_ids": input_ids[:, cached:]}
    def generate(self, inputs, new, use_cache=True):
        cached = 0
        for _ in range(new):
            scores = self(**self.prepare_inputs_for_generation(inputs, cached=cached))
            cached = inputs.shape[1] * use_cache
            inputs = torch.cat([inputs, scores[:, -1:].argmax(-1)], 1)
        return inputs
"""
GENERATOR = """
import threading, time, torch
from transformers.generation.utils import GenerationMixin
class Model(torch.nn.Embedding, GenerationMixin):
    def forward(self, input_ids):
        time.sleep(0.0005 * input_ids.shape[1])
        return super().forward(input_ids)
model, prompt = Model(8, 8), torch.ones(2, 20, dtype=torch.long)
"""
SERVER = """
import glob, os, queue, signal, sys, threading, time, torch
model, waiting = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()), queue.Queue()
def tokenize():
    time.sleep(0.02)
def serve():
    while True:
        waiting.get()
        tokenize()
        model(torch.ones(2, 4))
        waiting.task_done()
def ask(count):
    for _ in range(count):
        waiting.put(None)
        waiting.join()
        time.sleep(0.05)
for _ in range(3):
    threading.Thread(target=serve, daemon=True).start()
"""


@pytest.fixture
def record(warm, tmp_path):
    (tmp_path / "transformers/generation").mkdir(parents=True)
    for name, text in (("__init__", ""), ("generation/__init__", ""), ("generation/utils", GENERATION)):
        (tmp_path / f"transformers/{name}.py").write_text(text)

    def run(program, *flags):
        (tmp_path / "job.py").write_text(program)
        done = warm(["--no-summary", *flags, "job.py"], tmp_path)
        assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
        return stepscope.load(tmp_path / "traces")

    return run


def columns(table, *names):
    return [tuple(row[name] for name in names) for row in table]


@pytest.mark.parametrize("is_old_torch", [pytest.param(False, marks=needs_all_threads), True])
def test_generate_is_recorded_in_whole_requests_with_its_token_counts(record, tmp_path, is_old_torch):
    program = GENERATOR + "from stepscope.capture.hooks.generate import listeners\n"
    program += f"listeners[0]._sees_all_threads = {not is_old_torch}\n"
    program += "model(prompt)\nmodel.generate(prompt, 3)\nmodel.generate(prompt, 2, use_cache=False)\n"
    run = record(program + "assert 'prepare_inputs_for_generation' not in vars(model)")
    steps = run.steps()
    assert columns(steps.rows("steps"), "mode", "requests", "tokens", "kv_length") == [
        ("prefill", 2, 40, 20),
        ("decode", 2, 2, 21),
        ("decode", 2, 2, 22),
        ("prefill", 2, 40, 20),
        ("decode", 2, 42, 21),
    ]
    assert columns(steps.rows("requests"), "step", "batch", "prompt_tokens", "new_tokens") == [
        (0, 2, 20, 3),
        (3, 2, 20, 2),
    ]
    assert rows(run, "select count(*) from events where name = 'aten::embedding' group by step") == [(1,)] * 5
    summary = cli("summary", tmp_path / "traces").out
    for part in ("Step   prefill ", " decode ", "2 requests of 20 prompt tokens and 2 to 3 new ones"):
        assert part in summary


def test_counts_that_are_given_count_iterations(record):
    run = record(GENERATOR + "model.generate(prompt, 9)", "--active", "2")
    assert columns(run.steps().rows("steps"), "step", "kv_length") == [(2, 22), (3, 23)]


@needs_all_threads
def test_requests_side_by_side_share_steps_but_not_modes(record):
    program = "threads = [threading.Thread(target=model.generate, args=(prompt.repeat(1, 10), 4)) for _ in range(2)]\n"
    run = record(GENERATOR + program + "[each.start() for each in threads]")
    assert columns(run.summary().rows("statistics"), "mode", "steps") == [("prefill", 2), ("decode", 6)]
    assert run.summary().rows("step_time")[0]["shared"]


def test_a_job_that_trains_keeps_its_steps_though_it_generates(record):
    program = "optimizer = torch.optim.SGD(model.parameters())\nfor _ in range(6):\n"
    program += "    model(model.generate(prompt, 2)).sum().backward(); optimizer.step()"
    assert columns(record(GENERATOR + program).steps().rows("steps"), "mode") == [(None,)] * 3


@needs_all_threads
def test_each_signal_records_a_pool_of_threads_and_only_its_waiting_is_idle(record):
    program = "for count in (1, 2):\n    os.kill(os.getpid(), signal.SIGUSR1)\n"
    program += "    while len(glob.glob('traces/*.gz')) < count: ask(1)\n"
    run = record(SERVER + program, "--on-signal")
    calls = "select count(*), count(distinct track_id) from events where name = 'aten::addmm' group by trace_id"
    assert rows(run, calls) == [(3, 3)] * 2
    summary = run.summary()
    for step in summary.rows("step_time"):
        assert (step["steps"] + step["warm_up_steps"] + step["empty_tail_steps"], step["partial_steps"]) == (3, 0)
        assert step["idle_ns"] > 30e6
        assert step["max_ns"] > 12e6  # tokenizing is the request's work
    assert all(row["trusted"] for row in summary.rows("replay"))


@needs_all_threads
def test_a_server_that_ends_keeps_what_its_threads_did(record):
    run = record(SERVER + "ask(4)", "--active", "50", "--stacks")
    assert one(run, "select count(*) from events where name = 'aten::addmm' and step is not null") == 2


@pytest.mark.skipif(not can_relay(), reason="needs /proc")
def test_a_launcher_passes_the_signal_to_python_and_spares_the_rest(tmp_path):
    worker = "import signal, sys; signal.signal(signal.SIGUSR1, lambda *_: sys.exit(5)); print(flush=True); input()"
    launcher = f"""if True:
        import os, signal, subprocess, sys
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        worker = subprocess.Popen(["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", {worker!r}], **pipes)
        other = subprocess.Popen(["cat"], **pipes)
        worker.stdout.readline()
        os.kill(os.getpid(), signal.SIGUSR1)
        print(worker.wait(20), other.communicate(b"alive")[0])"""
    command = [sys.executable, "-m", "stepscope", "record", "--on-signal", "--", "-c", launcher]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout == "5 b'alive'\n"


def test_the_signal_kills_no_launcher_that_is_not_python(tmp_path):
    command = [sys.executable, "-m", "stepscope", "record", "--on-signal", "--", "sh", "-c", "kill -USR1 $$; exit 3"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 3


@needs_all_threads
def test_a_web_servers_own_time_is_not_blamed_but_its_handlers_is(record, tmp_path):
    (tmp_path / "uvicorn").mkdir()
    (tmp_path / "uvicorn/__init__.py").write_text(
        "import time\ndef run(handle):\n    for _ in range(7):\n        time.sleep(0.06)\n        handle()"
    )
    program = "import time, torch, uvicorn\nmodel = torch.nn.Linear(4, 4)\n"
    program += "def handle():\n    time.sleep(0.04)\n    model(torch.ones(4)); time.sleep(0.015)\n"
    program += "    torch.ones(4); model.weight.sum()\nuvicorn.run(handle)"
    [finding] = [each for each in record(program).summary().findings if each["code"] == "host-bound"]
    assert (finding["source"]["line"], finding["saving_ns"] < 85e6) == (4, True)


@needs_all_threads
def test_whole_requests_after_the_recording_are_timed(record, tmp_path):
    program = GENERATOR + "import glob\nwhile not glob.glob('traces/*.gz'): model.generate(prompt, 3)\n"
    [step] = record(program + "for _ in range(12): model.generate(prompt, 3)").summary().rows("step_time")
    assert step["unprofiled_min_ns"] < 10e6 < step["unprofiled_max_ns"]  # decodes and prefills
    assert "median unprofiled" in cli("summary", tmp_path / "traces").out


@needs_gloo_recorder
def test_a_served_models_collectives_are_labelled(record, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    program = "import torch.distributed as dist\n"
    program += "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
    program += "model.register_forward_hook(lambda *_: dist.all_reduce(torch.ones(5)))\nmodel.generate(prompt, 3)"
    run = record(GENERATOR + program)
    labels = "select args->>'In msg nelems', args->>'Work id' from events where name = 'gloo:all_reduce' order by 2"
    assert rows(run, labels) == [("5", "0"), ("5", "1"), ("5", "2")]
