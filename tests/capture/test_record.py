"""`stepscope record`, on programs that know nothing of it."""

import os
import signal
import socket
import subprocess
import sys

import pytest
from support import cli, one, rows

import stepscope

PROGRAM = """
import os, signal, sys, torch
mode = sys.argv[1]
model, loss = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()), torch.nn.MSELoss()
if mode == "ranks":
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizers = [] if mode == "infer" else [torch.optim.SGD([each]) for each in model.parameters()]
for step in range(20):
    value = loss(model(torch.ones(2, 4)), torch.zeros(2, 4))
    if mode.startswith("SIG") and step in (3, 12):
        os.kill(os.getpid(), getattr(signal, mode))
    if optimizers:
        value.backward()
    for optimizer in optimizers:
        optimizer.step()
if mode == "ranks":
    del model
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
print("arguments", sys.argv[2:], os.environ.get("OPENBLAS_NUM_THREADS"))
sys.exit(7 if mode == "train" else 0)
"""
SMALL = """
import os, signal, threading, torch
model, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
def train(steps, optimizer=[]):
    optimizer[:] = optimizer or [torch.optim.SGD(model.parameters())]
    for _ in range(steps):
        model(x).sum().backward()
        optimizer[0].step()
"""
COUNTS = "select count(*) filter (name = 'aten::addmm'), count(*) filter (role = 'optimizer')"
COUNTS += " from events group by step order by step"


@pytest.fixture
def record(warm, tmp_path):
    """With torch already imported. `record_cold` starts a real process, which takes ten times as long."""
    (tmp_path / "job.py").write_text(PROGRAM)
    return lambda *arguments, **settings: warm(list(map(str, arguments)), tmp_path, **settings)


@pytest.fixture
def record_cold(tmp_path):
    (tmp_path / "job.py").write_text(PROGRAM)

    def run(*arguments, **environment):
        command = [sys.executable, "-m", "stepscope", "record", *map(str, arguments)]
        variables = {name: value for name, value in os.environ.items() if name != "OPENBLAS_NUM_THREADS"} | environment
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.run(command, cwd=tmp_path, timeout=200, env=variables, start_new_session=True, **streams)

    return run


def test_training_with_two_optimizers(record_cold, tmp_path):
    pytest.importorskip("torch")
    done = record_cold("--", "job.py", "train", "--wait", "a b")
    assert done.returncode == 7
    assert "arguments ['--wait', 'a b'] None" in done.stdout
    assert "Top operators" in done.stdout
    assert rows(stepscope.load(tmp_path / "traces"), COUNTS)[:3] == [(1, 2)] * 3


def test_inference_as_a_module(record, tmp_path):
    assert record("-o", "out", "--active", "4", "--no-summary", "-m", "job", "infer").returncode == 0
    assert rows(stepscope.load(tmp_path / "out"), COUNTS)[:4] == [(1, 0)] * 4


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_program_keeps_its_capture(record, tmp_path, number):
    done = record("--active", "50", "job.py", number.name)
    assert done.returncode == -number
    assert rows(stepscope.load(tmp_path / "traces"), "select step from steps") == [(2,), (3,)]
    assert "Step" in done.stdout


def test_each_signal_records_a_few_steps(record, tmp_path):
    assert "kill -USR1" in record("--on-signal", "--no-summary", "job.py", "SIGUSR1").stderr
    assert rows(stepscope.load(tmp_path / "traces"), "select count(*) from steps group by trace_id") == [(3,), (3,)]
    # The second signal comes while the first recording is still timing unprofiled steps.
    steps = stepscope.load(tmp_path / "traces").steps().rows("steps")
    assert [(row["step"], row["job_step"]) for row in steps[::3]] == [(2, 6), (2, 15)]


def test_two_gloo_ranks_under_torchrun_are_matched(record_cold, tmp_path):
    pytest.importorskip("torch")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    done = record_cold(
        "--", *launcher, "job.py", "ranks", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("2 workers of 2") == 1
    collectives = stepscope.load(tmp_path / "traces").comms().rows("collectives")
    assert [row["ranks"] for row in collectives] == [2] * 3


def test_a_killed_export_leaves_nothing_under_a_final_name(tmp_path):
    program = """if True:
        import os, sys, stepscope, types
        os.fsync = lambda _: os.kill(os.getpid(), 9)
        export = lambda path: open(path, "w").write('{"traceEvents": [{"ph": "X", "ts": 1, "dur": 1}]}')
        stepscope.trace_handler(sys.argv[1])(types.SimpleNamespace(export_chrome_trace=export))"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == -9
    assert [path.suffix for path in tmp_path.iterdir() if not path.name.startswith(".")] == [".tmp"]


def test_gaudi_is_set_up_before_the_program_and_apart_from_the_users_configuration(record_cold, tmp_path):
    tool = tmp_path / "bin/hl-prof-config"
    tool.parent.mkdir()
    tool.write_text('#!/bin/sh\nmkdir -p "$HOME/.habana"\necho "$@" > "$HOME/.habana/prof_config.json"\n')
    tool.chmod(0o755)
    show = "import os; e = os.environ; print(open(e['HABANA_PROF_CONFIG']).read(),"
    show += " e['HOME'], e['PT_HPU_LAZY_MODE'], e['PT_HPU_PLACE_ON_CPU'])"
    flags = ["--gaudi", "gaudi3", "--gaudi-mode", "lazy", "--forbid-fallback"]
    done = record_cold(*flags, "--", "-c", show, PATH=f"{tool.parent}:{os.environ['PATH']}", HOME=str(tmp_path))
    for part in (
        "--use-template profile_api --gaudi3 --fuser on",
        "--trace-analyzer-xlsx on",
        f"-o {tmp_path}/traces",
        f"{tmp_path} 1 none",
    ):
        assert part in done.stdout
    assert not (tmp_path / ".habana").exists()
    assert "no trace was saved" in done.stderr


def test_a_dry_run_changes_nothing(tmp_path):
    outcome = cli(
        "record",
        "-o",
        tmp_path / "out",
        "--gaudi",
        "gaudi2",
        "--dump-graphs",
        "--bridge-logs",
        "--dry-run",
        "-m",
        "job",
        "-x",
    )
    for part in (
        "export HABANA_PROFILE=1",
        "GRAPH_VISUALIZATION=1",
        "HABANA_LOGS=",
        "hl-prof-config -e off",
        "-m job -x",
    ):
        assert part in outcome.out
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name what to run"),
        (["absent.py"], "absent.py: no such"),
        (["--dump-graphs", "-m", "x"], "needs --gaudi"),
        (["--gaudi", "gaudi2", "-m", "x"], "not on PATH"),
    ],
)
def test_bad_usage(arguments, message, monkeypatch):
    monkeypatch.setenv("PATH", "")
    outcome = cli("record", *arguments)
    assert outcome.status == 2
    assert message in outcome.err


def test_a_signal_to_the_loaders_workers_too_keeps_the_capture(record, tmp_path):
    program = "batches = iter(torch.utils.data.DataLoader(x, num_workers=1)); next(batches); train(200)\n"
    program += "os.killpg(os.getpid(), signal.SIGTERM)"
    done = record("--active", "500", "--no-summary", "--", "-c", SMALL + program)
    assert done.returncode == -signal.SIGTERM
    assert one(stepscope.load(tmp_path / "traces"), "select count(*) from steps") >= 197


def test_a_thread_that_ends_while_it_is_recorded_saves_its_steps(record, tmp_path):
    program = SMALL + "threading.Thread(target=train, args=[8]).start()"
    assert record("--active", "50", "--no-summary", "--", "-c", program).returncode == 0
    assert rows(stepscope.load(tmp_path / "traces"), COUNTS)[:6] == [(1, 1)] * 6


def test_calls_that_build_a_graph_are_not_steps(record, tmp_path):
    program = SMALL + "for _ in range(3): torch.jit.trace(model, x, check_trace=False)\nfor _ in range(9): model(x)"
    done = record("--no-summary", "--", "-c", program)
    assert (done.returncode, "failed" in done.stderr) == (0, False), done.stderr
    assert rows(stepscope.load(tmp_path / "traces"), COUNTS)[:3] == [(1, 0)] * 3


def test_the_programs_own_profiler_keeps_its_events(record, tmp_path):
    program = SMALL + "train(4)\nwith torch.profiler.profile() as own: train(5)\n"
    program += "print(sum(event.name == 'aten::addmm' for event in own.events()))"
    assert record("--no-summary", "--", "-c", program).stdout == "5\n"
    assert rows(stepscope.load(tmp_path / "traces"), COUNTS)[:2] == [(1, 1)] * 2


def test_a_log_that_cannot_be_written_does_not_stop_the_job(record):
    done = record("--no-summary", "job.py", "train", can_log=False)
    assert (done.returncode, "arguments" in done.stdout) == (7, True)


def test_a_full_disk_is_not_blamed_on_the_program(record, tmp_path):
    program = SMALL + "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)); train(9)"
    done = record("--", "-c", program)
    [kept] = (tmp_path / "traces").iterdir()
    assert (done.returncode, f"stepscope summary {kept}" in done.stderr) == (0, True), done.stderr
    assert one(stepscope.load(kept), "select count(*) from events") > 10


def test_an_encoder_that_runs_once_is_not_taken_for_the_model(record, tmp_path):
    program = SMALL + "encoder = torch.nn.LayerNorm(4); encoder(x)\nfor _ in range(12): model(x)"
    record("--no-summary", "--", "-c", program)
    assert rows(stepscope.load(tmp_path / "traces"), COUNTS)[:3] == [(1, 0)] * 3


def test_the_first_iteration_is_one_step_however_many_optimizers_it_has(record, tmp_path):
    program = SMALL + "optimizers = [torch.optim.SGD(model.parameters()) for _ in range(8)]\n"
    program += "for _ in range(6): model(x).sum().backward(); [each.step() for each in optimizers]"
    record("--no-summary", "--", "-c", program)
    assert rows(stepscope.load(tmp_path / "traces"), COUNTS)[:3] == [(1, 8)] * 3


def test_a_forked_child_exits_and_a_chained_sigterm_handler_keeps_the_job_alive(record, tmp_path):
    job = """
import sys
for _ in range(4):
    train(2)
    if not (child := os.fork()):
        signal.alarm(20)
        raise SystemExit(7)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
earlier = signal.signal(signal.SIGTERM, lambda *arguments: callable(earlier) and earlier(*arguments))
os.kill(os.getpid(), signal.SIGTERM)
train(1)
"""
    (tmp_path / "job.py").write_text(SMALL + job)
    done = record("--no-summary", "job.py")
    assert (done.returncode, done.stdout.split()) == (0, ["7"] * 4)


def test_training_is_recorded_though_the_model_ran_before_there_was_an_optimizer(record, tmp_path):
    (tmp_path / "job.py").write_text(SMALL + "for _ in range(10):\n    model(x)\ntrain(12)")
    assert record("--no-summary", "job.py").returncode == 0
    latest = stepscope.load(max((tmp_path / "traces").iterdir()))
    assert one(latest, "select count(*) from events where role = 'optimizer'") == 3
