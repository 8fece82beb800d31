"""`stepscope watch` and `stepscope.watch()` on real jobs. A job runs until what is tested has happened."""

import json
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support import cli

import stepscope
from stepscope.capture.watch_settings import DEFAULTS
from stepscope.cli.arguments import parse
from stepscope.knowledge import watch_log
from stepscope.knowledge.watch_log import Flag
from stepscope.model.errors import UsageError

pytest.importorskip("torch")

PRELUDE = """
import gc, glob, os, signal, sys, time, torch, stepscope
torch.set_num_threads(1)
model, x = torch.nn.Sequential(torch.nn.Linear(4, 4)), torch.ones(2, 4)
def train(steps, optimizer=[]):
    optimizer[:] = optimizer or [torch.optim.SGD(model.parameters(), 0.0)]
    for _ in range(steps):
        model(x).sum().backward()
        optimizer[0].step()
def logged():
    return sum((os.path.getsize(path) - 1024) // 112 for path in glob.glob("watched/logs/*.steps"))
def wait_for(condition):
    while not condition():
        time.sleep(0.01)
"""


class Log:
    def __init__(self, folder, rank=0, attempt=0):
        stem = str(Path(folder, "logs", watch_log.LogName(rank, attempt, 0).stem))
        data = Path(stem + ".steps").read_bytes()
        self.header = json.loads(data[len(watch_log.MAGIC) : watch_log.HEADER_BYTES])
        self.steps = np.frombuffer(data, watch_log.STEP_DTYPE, offset=watch_log.HEADER_BYTES)
        self.samples = np.fromfile(stem + ".samples", watch_log.SAMPLE_DTYPE)
        self.notes = [json.loads(line) for line in Path(stem + ".notes").read_text().splitlines()]

    def flagged(self, flag):
        return self.steps["step"][self.steps["flags"] & flag != 0].tolist()

    def of_kind(self, kind):
        return [note for note in self.notes if note["kind"] == kind]

    def functions(self, samples):
        names = {note["id"]: note["frame"][2] for note in self.of_kind("frame")}
        stacks, totals = {note["id"]: note["frames"] for note in self.of_kind("stack")}, Counter()
        for sample in samples:
            totals.update({names[frame]: int(sample["duration_us"]) for frame in stacks[sample["stack"]]})
        return totals


@pytest.fixture
def watch(warm, tmp_path):
    def run(program, *flags, command="watch", status=0):
        (tmp_path / "job.py").write_text(PRELUDE + program)
        done = warm([*map(str, flags), "job.py"], tmp_path, command=command)
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "watched"


def test_each_kind_of_time_lands_in_its_step(watch, folder):
    done = watch(
        """
class Data(torch.utils.data.Dataset):
    def __len__(self): return 40
    def __getitem__(self, index):
        time.sleep(0.3 * (index == 8))
        return x
def validate(): time.sleep(0.4)
def stuck(): time.sleep(0.5)
def test():  # its name is that of an evaluation, but the loop is in it
    for step, batch in enumerate(torch.utils.data.DataLoader(Data(), num_workers=1)):
        if step == 12:
            model.eval()
            list(torch.utils.data.DataLoader(Data()))
            torch.save(x, "x.pt")
            model.train()
        if step == 15: validate()
        if step == 17:
            with torch.no_grad():
                list(torch.utils.data.DataLoader(x))
        if step == 18: torch.save(x, "x.pt")
        if step == 20: gc.collect()
        if step == 25: stuck()
        if step > 30:
            model.train()
            model[0].eval()  # frozen
        train(1)
test()
""",
        "--max-captures=0",
    )
    log = Log(folder)
    steps = log.steps
    assert steps["step"].tolist() == list(range(40))
    assert "watched 40 steps" in done.stderr
    assert (np.diff(steps["end_ns"]) == steps["duration_ns"][1:]).all()
    assert steps["data_wait_ns"][4:9].sum() > 2e7
    assert (log.flagged(Flag.FIRST), log.flagged(Flag.EVALUATED), log.flagged(Flag.SAVED)) == (
        [0],
        [12, 15, 17],
        [12, 18],
    )
    assert steps["data_wait_ns"][12] < 3e8 < steps["evaluation_ns"][12] < steps["duration_ns"][12]
    assert 0 < steps["evaluation_ns"][15] <= steps["duration_ns"][15]
    assert steps["gc_ns"][20] > 0
    assert (steps["backward_ns"] > 0).all()
    assert (steps["host_bytes"] > 1e7).all()
    assert 0 < steps["cpu_ns"][25] < 4e8
    assert (steps["device_ns"] == -1).all()
    assert 25 in log.flagged(Flag.STALLED)
    assert 25 in [note["stalled_step"] for note in log.of_kind("stall")]
    own = log.samples[log.samples["source"] == watch_log.STEPPING_THREAD]
    assert log.functions(own[np.searchsorted(steps["end_ns"], own["end_ns"]) == 25])["stuck"] > 0
    assert log.functions(log.samples[log.samples["source"] == 0])["__getitem__"] > 0
    assert log.notes[-1]["kind"] == "end"
    assert not (folder / "captures").exists()


def test_a_slowdown_on_one_rank_is_captured_on_all_that_are_watched(watch, folder):
    watch(
        """
import multiprocessing
from stepscope.capture.watcher import trigger
trigger._SHORTEST_NS, trigger._STEPS = 1, 4
barrier, last = multiprocessing.Barrier(3), multiprocessing.Value("i", 10**9)
def rank_main(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="3")
    step = 0
    while step < last.value:
        time.sleep(0.15 if rank == 1 and step >= 36 else 0.02)
        if not rank and len(glob.glob("watched/captures/*slowdown/*.gz")) == 2:
            last.value = min(last.value, step + 2)
        barrier.wait()
        train(1)
        step += 1
ranks = [multiprocessing.get_context("fork").Process(target=rank_main, args=(rank,)) for rank in range(3)]
for each in ranks: each.start()
for each in ranks: each.join()
""",
        "--ranks=0-1",
        "--max-captures=2",
    )
    assert {path.name[:5] for path in (folder / "logs").iterdir()} == {"rank0", "rank1"}
    logs = [Log(folder, rank) for rank in range(2)]
    captures = [log.of_kind("capture") for log in logs]
    assert len(list((folder / "captures").iterdir())) == 2
    for rank, (log, (healthy, slow)) in enumerate(zip(logs, captures, strict=True)):
        assert (log.header["rank"], log.header["world_size"]) == (rank, 3)
        assert (healthy["reason"], slow["reason"], slow["steps"]) == ("healthy", "slowdown", 3)
        first = slow["first_step"]
        assert first > 34
        assert log.flagged(Flag.CAPTURED) == [30, 31, 32, first, first + 1, first + 2]
        assert log.flagged(Flag.PROFILED)[:5] == [29, 30, 31, 32, 33]
    run = stepscope.load([folder / slow["path"] for _, slow in captures])
    assert Counter(row["rank"] for row in run.steps().rows("steps")) == {0: 3, 1: 3}


def test_the_log_outlives_a_kill_and_a_restart_is_the_next_attempt(watch, folder):
    killed = "train(20); wait_for(lambda: logged() == 20); os.kill(os.getpid(), signal.SIGKILL)"
    watch(killed, status=-signal.SIGKILL)
    watch("train(7); 1 / 0", status=1)
    watch("train(3); os._exit(4)", status=4)
    logs = [Log(folder, attempt=attempt) for attempt in range(3)]
    assert [len(log.steps) for log in logs] == [20, 7, 3]
    assert [len(log.of_kind("end")) for log in logs] == [0, 1, 1]
    assert [(note["type"], note["step"]) for note in logs[1].of_kind("exception")] == [("ZeroDivisionError", 7)]


def test_a_job_goes_on_past_a_full_disk_and_so_does_its_log(watch, folder):
    done = watch(
        """
import resource
from stepscope.capture import watching
train(5); wait_for(lambda: logged() == 5)
resource.setrlimit(resource.RLIMIT_FSIZE, (1024 + 112 * 5 + 50, resource.RLIM_INFINITY))
train(5); wait_for(lambda: not watching._hooks.job._records and os.fstat(2).st_size)
time.sleep(0.3)
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
train(5)
"""
    )
    assert done.stderr.count("cannot write the log") == 1
    assert Log(folder).steps["step"].tolist() == [0, 1, 2, 3, 4, 10, 11, 12, 13, 14]


def test_a_folder_that_cannot_be_made_stops_nothing(watch):
    done = watch("train(40); print('done')", "-o", "job.py/watched")
    assert done.stdout == "done\n"
    assert "cannot write the log" in done.stderr
    assert "no healthy capture" in done.stderr


@pytest.mark.parametrize(
    "part", ["gauges.HostGauges.since_last", "step_log.StepLog.add_steps", "captures.Captures._begin"]
)
def test_a_fault_in_the_watcher_stops_nothing(watch, part):
    done = watch(f"train(2); stepscope.capture.watcher.{part} = None; train(40); time.sleep(0.3); print('done')")
    assert done.stdout == "done\n"
    assert done.stderr.count("the watcher has failed") == 1
    assert "Traceback" not in done.stderr


def test_watching_from_code_finds_an_optimizer_and_a_scheduler_that_came_first(watch, folder):
    watch(
        """
import warnings
warnings.simplefilter("error", UserWarning)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
interval = sys.getswitchinterval()
with stepscope.watch():
    stepscope.watch("elsewhere").stop()
    for step in range(12):
        model(x).sum().backward()
        if step % 2:
            optimizer.step()
            scheduler.step()
train(2)
assert sys.getswitchinterval() == interval
watch = stepscope.watch()
for _ in range(3):
    train(2)
    watch.step()
""",
        command=None,
    )
    assert [Log(folder, attempt=each).steps["step"].tolist() for each in range(2)] == [[0, 1, 2, 3, 4, 5], [0, 1, 2]]
    assert len(list((folder / "logs").glob("*.steps"))) == 2
    assert not (folder.parent / "elsewhere").exists()


def test_watching_from_code_finds_an_optimizer_of_a_class_that_was_used_before(watch, folder):
    watch(
        """
torch.optim.SGD(model.parameters()); gc.collect()
stepscope.watch()
for _ in range(3):
    model(x).sum().backward()
    train(1)
""",
        command=None,
    )
    assert Log(folder).steps["step"].tolist() == [0, 1, 2]


def test_calls_before_there_is_an_optimizer_are_no_steps_of_training(watch, folder):
    watch("[model(x) for _ in range(9)]; wait_for(lambda: logged() == 9); train(4)")
    assert Log(folder).steps["step"].tolist() == [0, 1, 2, 3]
    assert len(list((folder / "logs").glob("*.steps"))) == 1


def test_a_child_that_only_calls_a_model_is_no_restart(watch, folder):
    watch(
        """
[model(x) for _ in range(4)]; wait_for(lambda: logged() == 4)
if not (child := os.fork()):
    [model(x) for _ in range(3)]
    os._exit(0)
os.waitpid(child, 0)
model(x)
"""
    )
    assert (len(Log(folder).steps), len(list((folder / "logs").glob("*.steps")))) == (5, 1)


def test_captures_make_way_for_the_programs_profiler_and_can_be_asked_for(watch, folder):
    watch(
        """
from stepscope.capture import watch_requests
train(27)
with torch.profiler.profile() as own:
    train(5)
assert sum(event.name == "aten::addmm" for event in own.events()) == 5
train(8)
watch_requests.ask(watch_requests.folder_of(os.getpid()))
while not glob.glob("watched/captures/*requested/*.gz"):
    train(1); time.sleep(0.01)
""",
        "--max-captures=1",
    )
    log = Log(folder)
    assert log.flagged(Flag.PROFILED)[:6] == [27, 28, 29, 30, 31, 32]
    assert [(note["reason"], note["steps"]) for note in log.of_kind("capture")] == [("healthy", 3), ("requested", 3)]
    assert log.of_kind("capture")[0]["first_step"] > 32


@pytest.mark.parametrize(("before", "after"), [(29, 8), (30, 8), (29, 0)])
def test_a_capture_that_the_programs_profiler_cuts_short_is_taken_again_or_reported(watch, folder, before, after):
    done = watch(f"train({before})\nwith torch.profiler.profile():\n    train(5)\ntrain({after})", "--max-captures=1")
    taken = [note["steps"] for note in Log(folder).of_kind("capture")]
    assert taken == ([3] if after else [])
    assert len(list(folder.glob("captures/*/*"))) == len(taken)
    assert ("the program's own profiler ran" in done.stderr) == (not after)


def test_captures_keep_within_their_space_across_attempts(watch, folder):
    earlier = folder / "captures/attempt0-step30-healthy/rank0.1.pt.trace.json.gz"
    earlier.parent.mkdir(parents=True)
    earlier.write_bytes(bytes(10**6 - 100))
    done = watch("train(40)", "--max-capture-mb=1")
    assert list(folder.glob("captures/*/*")) == [earlier]
    assert "past this rank's 1 MB" in done.stderr


def test_a_capture_ends_in_a_step_that_goes_on_and_on(watch):
    watch(
        """
stepscope.capture.watcher.captures._LEAST_OVERRUN_NS = stepscope.capture.watcher.captures._OVERRUN = 0
train(31)
assert torch.autograd._profiler_enabled()
list(torch.utils.data.DataLoader(x))
assert not torch.autograd._profiler_enabled() and glob.glob("watched/captures/*/*.gz")
train(3)
"""
    )


@pytest.mark.parametrize("wrong", [{"max_log_mb": 0}, {"max_captures": -1}, {"slowdown_percent": 0.2}, {"ranks": "0"}])
def test_wrong_arguments_raise_at_once(wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        stepscope.watch(**wrong)


def test_the_command_and_the_function_have_the_same_options():
    flags = vars(parse(["watch", "job.py"]))
    keywords = stepscope.watch.__kwdefaults__ | {"dir": flags["output"]}
    assert keywords == DEFAULTS == {name: flags.get(name, flags["output"]) for name in DEFAULTS}
    assert "stepscope watch [options]" in cli("watch").err


def test_no_sampled_frame_keeps_its_tensors(watch):
    """With the collector off, as Megatron has it, anything in a cycle would stay for good."""
    program = """
import weakref
gc.disable()
refs = []
def step():
    activations = torch.ones(8)
    refs.append(weakref.ref(activations))
    time.sleep(0.02)
    train(1)
while not any(os.path.getsize(path) > 240 for path in glob.glob("watched/logs/*.samples")):
    step()
time.sleep(0.05)
print(sum(ref() is not None for ref in refs))
"""
    assert watch(program, "--max-captures", 0).stdout == "0\n"
