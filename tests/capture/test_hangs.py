"""What a watched job saves when it hangs. Each job waits until its file is there, and then ends itself."""

import signal
import sys

import pytest
from support import ROOT, cli, rows
from torch_features import needs_gloo_recorder

import stepscope
from stepscope.capture import hangs

PRELUDE = """
import ctypes, glob, os, signal, sys, threading, time, torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
def train(steps):
    for _ in range(steps):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
def saved(text=b'"step": 3'):
    return [path for path in glob.glob("watched/hangs/*.hang") if text in open(path, "rb").read()]
def wait_for(condition):
    while not condition():
        time.sleep(0.02)
def once_saved(action):
    threading.Thread(target=lambda: (wait_for(saved), action()), daemon=True).start()
train(3)
"""


@pytest.fixture
def watch(warm, tmp_path):
    def run(program, *flags):
        (tmp_path / "job.py").write_text(PRELUDE + program)
        return warm([*(flags or ("--hang-after", "0.3")), "--max-captures", "0", "job.py"], tmp_path, command="watch")

    return run


def left(tmp_path):
    return sorted(path.name for path in tmp_path.glob("watched/hangs/*"))


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
        ("os.kill(os.getpid(), signal.SIGINT)", -signal.SIGINT),
        ("os.kill(os.getpid(), signal.SIGUSR2)", 0),  # whose handler exits, as one for SIGTERM often does
        ("os._exit(3)", 3),
    ],
)
def test_a_stuck_job_keeps_its_line_however_it_is_ended(watch, tmp_path, ending, status):
    program = f"signal.signal(signal.SIGUSR2, lambda *_: sys.exit(0))\nonce_saved(lambda: {ending})\ntime.sleep(100)"
    assert watch(program).returncode == status
    result = stepscope.load(tmp_path / "watched").summary(source_root=tmp_path)
    assert (result.findings[0]["code"], result.findings[0]["source"]["text"]) == ("hang", "time.sleep(100)")


@pytest.mark.parametrize(
    "then", ["", "sys.exit(0)", "train(1); wait_for(lambda: not saved()); os.kill(os.getpid(), 9)", "1 / 0"]
)
def test_a_job_that_goes_on_is_not_reported(watch, tmp_path, then):
    assert "stepscope hang" in watch(f"wait_for(saved); time.sleep(0.3)\n{then}").stderr
    assert left(tmp_path) == []
    assert cli("hang", tmp_path / "watched", "--format", "json").json["tables"]["culprits"] == []


@needs_gloo_recorder
def test_a_rank_that_holds_the_lock_saves_its_stack_and_collectives(watch, tmp_path):
    program = """
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
torch.distributed.all_reduce(torch.ones(5))
train(1)
until_saved = b"until grep -qs lock-held watched/hangs/* && grep -qs all_reduce watched/hangs/*; do sleep 0.1; done"
ctypes.PyDLL(None).system(until_saved + b"; cp -r watched copy")
train(1)
"""
    assert watch(program).returncode == 0
    run = stepscope.load(tmp_path / "copy/hangs")
    [finding] = run.hang(source_root=tmp_path).findings
    assert finding["source"]["text"].startswith("ctypes.PyDLL")
    assert "holds the interpreter lock" in finding["evidence"]
    assert rows(run, "select operation, input_sizes from flight_entries") == [("all_reduce", "[[5]]")]
    assert left(tmp_path) == []


@needs_gloo_recorder
def test_four_real_ranks(warm, tmp_path):
    """The launcher, which takes no step, saves nothing."""
    (tmp_path / "launch.py").write_text(f"""
import glob, os, signal, sys, threading, time
sys.path.insert(0, {str(ROOT / "tests/fixtures/hangs")!r})
import job
def end():
    whole = lambda data: b'"step": 5' in data and b'"flight_recorder"' in data
    while sum(whole(open(path, "rb").read()) for path in glob.glob("watched/hangs/*.hang")) < 4:
        time.sleep(0.05)
    os.killpg(0, signal.SIGKILL)
threading.Thread(target=end).start()
job.launch("skip", os.getcwd(), 4)
""")
    warm(["--hang-after", "1.5", "--max-captures", "0", "launch.py"], tmp_path, command="watch")
    result = stepscope.load(tmp_path / "watched").hang(source_root=ROOT / "tests/fixtures/hangs")
    assert [(row["rank"], row["reason"]) for row in result.rows("culprits")] == [(1, "skipped")]
    assert result.findings[0]["source"]["text"].strip() == "loss.backward()  # skip"


@pytest.mark.parametrize(
    ("killed", "terminated", "culprits"),
    [(1, (0, 2, 3), [(1, "no-dump")]), (None, range(4), []), (None, (2,), [(2, "terminated")])],
)
def test_ranks_that_a_launcher_ends(warm, tmp_path, killed, terminated, culprits):
    """Rank 1 is asleep, so it is behind the others: that alone must not blame it."""
    (tmp_path / "launch.py").write_text(f"""
import multiprocessing, os, signal, sys, threading, time
sys.path.insert(0, {str(ROOT / "tests/fixtures/hangs")!r})
import job
arrived = multiprocessing.Barrier(5)
def go_wrong(kind, calls=[]):
    calls.append(kind)
    if len(calls) == job.AT + 1:
        arrived.wait()
        if kind and {len(terminated)} > 1:
            time.sleep(100)
        if int(multiprocessing.current_process().name[-1]) - 1 in {list(terminated)} and {len(terminated)} == 1:
            os.kill(os.getpid(), signal.SIGTERM)
def end():
    arrived.wait()
    workers = sorted(multiprocessing.active_children(), key=lambda worker: worker.name)
    for rank in {list(terminated)} if {len(terminated)} > 1 else ():
        workers[rank].terminate()
    if {killed}:
        workers[{killed or 0}].kill()
job.go_wrong = go_wrong
threading.Thread(target=end).start()
job.launch("sleep", os.getcwd(), 4)
""")
    warm(["--max-captures", "0", "launch.py"], tmp_path, command="watch")
    result = stepscope.load(tmp_path / "watched").hang()
    assert [(row["rank"], row["reason"]) for row in result.rows("culprits")] == culprits
    assert len(result.findings) == len(culprits)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(("handler", "status"), [("signal.SIG_DFL", -signal.SIGTERM), ("lambda *_: os._exit(5)", 5)])
def test_sigterm_does_what_the_program_last_asked_for(watch, tmp_path, handler, status):
    program = f"""
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
def is_caught():
    return int(open("/proc/self/status").read().partition("SigCgt:")[2].split()[0], 16) >> (signal.SIGTERM - 1) & 1
wait_for(is_caught)
assert signal.signal(signal.SIGTERM, {handler}) == signal.SIG_DFL
wait_for(is_caught)
os.kill(os.getpid(), signal.SIGTERM)
"""
    assert watch(program, "--hang-after", "100").returncode == status
    assert left(tmp_path) == ["rank0.attempt0.hang"] * (status < 0)


def test_a_folder_that_cannot_be_written_does_not_stop_the_job(watch, tmp_path):
    (tmp_path / "watched").mkdir()
    (tmp_path / "watched/hangs").write_text("")
    done = watch("wait_for(lambda: 'cannot save' in open('/dev/fd/2').read()); train(1); print('done')")
    assert (done.returncode, done.stdout) == (0, "done\n")


@pytest.mark.parametrize(
    ("setting", "usual_s", "pause_s", "patience_s"),
    [(None, None, 0, 300), (None, 1, 0, 30), (None, 10, 0, 200), (None, 1, 40, 80), (None, 1, 900, 300), (2, 9, 40, 2)],
)
def test_how_long_it_waits(setting, usual_s, pause_s, patience_s):
    job = type("Job", (), {"settings": {"hang_after": setting}, "usual_ns": usual_s and usual_s * 10**9})
    assert hangs._patience_ns(job, pause_s * 10**9) == patience_s * 10**9


@pytest.mark.parametrize("seconds", ["-1", "nan", "inf"])
def test_a_wrong_time_is_refused(seconds):
    outcome = cli("watch", f"--hang-after={seconds}", "--", sys.executable)
    assert (outcome.status, "hang_after" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("work", "certainties"),
    [
        ("for batch in torch.utils.data.DataLoader(range(10**6)): time.sleep(0.01)", []),
        ("while True: model(torch.ones(4))", [False]),
        ("model.eval(); time.sleep(100)", [False]),
        ("time.sleep(100)", [True]),
    ],
)
def test_a_process_that_may_only_be_slow_is_not_surely_hung(watch, tmp_path, work, certainties):
    watch(f"once_saved(lambda: os.kill(os.getpid(), 9))\n{work}", "--hang-after", "1.6")
    culprits = stepscope.load(tmp_path / "watched").hang().rows("culprits")
    assert left(tmp_path)
    assert [row["is_certain"] for row in culprits] == certainties
