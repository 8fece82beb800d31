"""What the recorder's hooks add, and that the analyses use it."""

import gzip
import json
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from support import annotation, cli, load, marker, op, rows
from torch_features import needs_dynamos_records, needs_gloo_recorder

import stepscope
from stepscope.capture import accelerators
from stepscope.capture.hooks import new_hooks
from stepscope.capture.hooks.loops import TrainingLoop
from stepscope.derive.waits.account import waits_of
from stepscope.derive.waits.table import Certainty
from stepscope.findings import graph_break

JOB = Path(__file__).parents[1] / "hooked_job.py"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The job itself asserts that the hooks are removed, and that they make nothing compile again."""
    folder = tmp_path_factory.mktemp("hooked")
    done = subprocess.run([sys.executable, JOB, folder], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return folder


def finding(run, code):
    return next(row for row in run.summary().findings if row["code"] == code)


@needs_gloo_recorder
def test_collectives_of_two_groups_match_by_sequence(recorded):
    matched = stepscope.load(recorded / "groups").comms().rows("collectives")
    found = sorted((row["group"], row["size_bytes"], row["matched_by"]) for row in matched)
    assert found == [("1 [0,1]", 40, "sequence")] * 2 + [("2 [0,1]", 80, "sequence")] * 2


@needs_gloo_recorder
def test_gloos_reduce_scatter_is_no_all_reduce(recorded):
    found = [
        (row["operation"], row["size_bytes"])
        for row in stepscope.load(recorded / "scatter").comms().rows("collectives")
        if row["operation"] != "all-to-all"
    ]
    assert sorted(found) == [("all-reduce", 12)] * 2 + [("reduce-scatter", 32)] * 2


@needs_gloo_recorder
def test_an_all_to_all_has_its_rows(recorded):
    query = "select distinct args->>'In rows', args->>'Out rows' from events where name = 'gloo:all_to_all' order by 2"
    assert rows(stepscope.load(recorded / "scatter"), query) == [("4", "2"), ("4", "6")]


@needs_gloo_recorder
def test_a_marked_wait_is_certain_and_leaves_out_the_work_before_it(recorded):
    for subject in stepscope.load(recorded / "groups")._traces.subjects():
        trace, waits = subject.trace, waits_of(subject.trace).rows
        marked = waits.take(trace.events.name[waits.event] == trace.names.find("Work.wait"))
        marked = marked.take(trace.arguments.integers(trace.events, marked.work, "In msg nelems") == 10)
        assert marked.certainty.tolist() == [Certainty.CERTAIN] * 2
        assert (marked.begin == trace.events.start[marked.event]).all()


@pytest.mark.parametrize("form", ["recorded", "chrome"])
def test_a_pipeline_has_stages_microbatches_and_matched_messages(recorded, tmp_path, form):
    run = stepscope.load(recorded / "pipeline")
    if form == "chrome":
        for rank in (0, 1):
            assert cli("export", recorded / "pipeline", "--rank", rank, "-o", tmp_path / f"{rank}.json").status == 0
        run = stepscope.load(tmp_path)
    query = "select name, args->>'stage', args->>'microbatch', count(*) from events where name like 'PipelineStage.%'"
    assert rows(run, f"{query} group by all order by all") == [
        (f"PipelineStage.{action}", stage, microbatch, 2)
        for action in ("backward", "forward")
        for stage in "01"
        for microbatch in "012"
    ]
    matched = run.comms().rows("collectives")
    assert [(row["group"], row["size_bytes"]) for row in matched] == [("3 [0,1]", 32)] * 12


def line_of(text):
    return next(number for number, line in enumerate(JOB.read_text().splitlines(), 1) if text in line)


@needs_dynamos_records
def test_a_graph_break_from_before_the_profile_has_its_line_and_reason(recorded, monkeypatch):
    monkeypatch.setattr(graph_break, "_LEAST_COST", 0)
    found = finding(stepscope.load(recorded / "break"), "graph-break")
    assert (found["source"]["line"], "Data-dependent branching" in found["evidence"]) == (line_of("# the break"), True)


@needs_dynamos_records
def test_a_recompilation_has_its_function_and_guard(recorded):
    found = finding(stepscope.load(recorded / "shapes"), "recompilation")
    assert found["source"]["file"].endswith("hooked_job.py")
    assert "size mismatch at index 0. expected 2, actual 3" in found["evidence"]
    assert "Net.forward has been compiled 3 times" in found["evidence"]
    assert "TORCH_LOGS" not in found["advice"]


@pytest.mark.parametrize("wrong", [7, [7, {"frame": 0, "file": 1, "line": "x", "stack": [3, ["a"]], "reason": {}}]])
def test_wrong_notes_of_compilation_are_ignored(recorded, tmp_path, wrong):
    trace = json.loads(gzip.decompress(next((recorded / "shapes").iterdir()).read_bytes()))
    trace["stepscope"] |= {"compiled_functions": wrong, "graph_breaks": wrong}
    (tmp_path / "trace.json").write_text(json.dumps(trace))
    assert "guard" not in finding(stepscope.load(tmp_path), "recompilation")["evidence"]


def label(name, time, **arguments):
    return annotation(name, time, 0, **arguments) | {"ph": "i", "cat": "stepscope_label"}


@pytest.mark.parametrize(("forgotten", "unrun"), [(0, 0), (2, 0), (0, 1)])
def test_a_collective_that_overtakes_another_groups_keeps_its_own(forgotten, unrun):
    events, labels, expected = [marker(1, 0, 100_000), op("aten::add", 1, 1)], [], []
    for index in range(12):
        group, at = index % 2, 5000 * index
        labels.append(label("gloo:all_reduce", at, Process_Group_Name=str(group), Seq=index // 2))
        if index < 12 - unrun:
            events.append(annotation("gloo:all_reduce", at + (7000 if index == 4 else 100), 50, tid=2 + group))
            expected.append((str(group), str(index // 2)) if index >= forgotten else (None, None))
    query = "select args->>'Process Group Name', args->>'Seq' from events where name like 'gloo%' order by id"
    assert rows(load(events + labels[forgotten:]), query) == expected


def test_each_batch_has_its_loaders_settings(tmp_path):
    iterator_type = torch.utils.data.dataloader._BaseDataLoaderIter
    before, started = dict(vars(iterator_type)), iter(torch.utils.data.DataLoader(range(9), batch_size=3))
    next(started)
    with stepscope.profile(tmp_path) as profile:
        next(started)
        made_inside = iter(torch.utils.data.DataLoader(range(9), batch_size=2))
        next(made_inside)
        profile.step()
    assert (dict(vars(iterator_type)), next(made_inside).tolist()) == (before, [2, 3])
    query = "select args->>'batch_size', args->>'num_workers', args->>'first_batch' from events"
    found = rows(profile.load(), f"{query} where role = 'data-loading' order by start_ns")
    assert found == [("3", "0", "false"), ("2", "0", "true")]


@pytest.mark.parametrize(
    ("module", "loop"),
    [("transformers.trainer", "trainer"), ("lightning.pytorch.loops.fit_loop", "lightning"), ("mine", "accelerate")],
)
def test_the_loop_that_takes_the_steps_is_named(monkeypatch, module, loop):
    state = types.SimpleNamespace(AcceleratorState=types.SimpleNamespace(_shared_state={"device": "cpu"}))
    monkeypatch.setitem(sys.modules, "accelerate.state", state)
    exec("collector.step(True, True)", {"__name__": module, "collector": (collector := TrainingLoop())})
    assert collector.fields() == {"loop": loop}


def test_missing_private_names_are_skipped(monkeypatch):
    world = types.SimpleNamespace(pg_backend_config={"group": "cpu:gloo"})
    monkeypatch.setitem(sys.modules, "torch.distributed.distributed_c10d", types.SimpleNamespace(_world=world))
    bare = types.SimpleNamespace(Work=type("Work", (), {}), _PipelineStageBase=type("Stage", (), {}))
    for module in ("_C._distributed_c10d", "distributed.pipelining.stage", "utils.data.dataloader", "_dynamo.utils"):
        monkeypatch.setitem(sys.modules, f"torch.{module}", bare)
    monkeypatch.delitem(sys.modules, "torch._dynamo.convert_frame", raising=False)
    for hooks in new_hooks():
        hooks.start()
        assert (hooks.fields(), hooks.events(0)) == ({}, [])
        hooks.stop()


@pytest.mark.parametrize(
    ("kind", "hip", "is_asked"), [("cuda", None, True), ("cuda", "6.2", False), (None, None, False)]
)
def test_only_cuda_is_asked_for_its_synchronisations(monkeypatch, kind, hip, is_asked):
    monkeypatch.setattr(accelerators, "available_kind", lambda: kind)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch._C._profiler, "_ExperimentalConfig", lambda **settings: settings)
    expected = {"experimental_config": {"enable_cuda_sync_events": True}}
    assert accelerators.profiler_options() == (expected if is_asked else {})
