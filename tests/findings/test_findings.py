"""Findings: planted faults are named first, healthy jobs get none, and the corpus gets what it is known to need."""

import csv
from statistics import mean, median
from types import SimpleNamespace

import pytest
import synthetic_gaudi
from support import CORPUS, annotation, cli, frame, kernel, launch, load, marker, op, write
from synthetic_jobs import healthy, planted, save, true_steps_ns

import stepscope

FIXES = {
    "input-pipeline": {"load_us": 0},
    "host-bound": {"host_work_us": 0},
    "host-sync": {"sync_every": 0},
    "launch-bound": None,
    "blocking-copy": {"upload_us": 0},
    "low-precision": None,
    "exposed-communication": {"reduce_us": 0},
    "straggler": {"slow_rank": None},
}


def findings_of(source):
    run = load(source) if isinstance(source, list) else stepscope.load(source, cache=False)
    return [SimpleNamespace(**each) for each in run.summary().findings]


@pytest.mark.parametrize("seed", range(1, 6))
@pytest.mark.parametrize("code", FIXES)
def test_a_planted_fault_is_named_first_with_its_true_saving(tmp_path, code, seed):
    program = planted(code, seed)
    found = findings_of(save(program, tmp_path))
    assert found[0].code == code
    assert all((found[0].evidence, found[0].advice, found[0].event_ids))
    assert [each.saving_ns for each in found] == sorted((each.saving_ns for each in found), reverse=True)
    if FIXES[code]:
        [step_time, *_] = stepscope.load(tmp_path).summary().rows("step_time")
        first = program.steps + 1 - step_time["steps"]
        before, after = (mean(true_steps_ns(each, first)) for each in (program, program.but(**FIXES[code])))
        assert found[0].saving_ns == pytest.approx(before - after, abs=0.06 * before)
    assert found[0].rank == program.slow_rank or program.ranks == 1


@pytest.mark.parametrize("seed", range(10))
def test_a_healthy_job_has_no_finding(tmp_path, seed):
    assert findings_of(save(healthy(seed), tmp_path)) == []


@pytest.mark.parametrize("hidden", [{"load_us": 3000}, {"host_work_us": 3000}, {"sync_every": 1000}])
def test_what_the_device_hides_is_no_finding(tmp_path, hidden):
    assert findings_of(save(healthy(1).but(**hidden), tmp_path)) == []


def test_findings_lead_the_summary_and_their_events_can_be_queried(tmp_path):
    folder = save(planted("host-sync", 1).but(ranks=1), tmp_path)
    assert "[host-sync]" in cli("summary", folder).out.splitlines()[0]
    [first, *_] = findings_of(folder)
    names = stepscope.load(folder).sql(f"select distinct name from events where id in {tuple(first.event_ids)}")
    assert names.rows() == [{"name": "cudaMemcpyAsync"}]


@pytest.mark.parametrize("call", ["cudaIpcOpenMemHandle", "cudaFuncGetAttributes"])
def test_one_slow_runtime_call_is_not_launch_overhead(call):
    events = []
    for step in range(4):
        at = step * 21_000
        events += [marker(step, at, 21_000), op("aten::mm", at, 20_100), launch(step * 2 + 1, at + 5, 20_000, call)]
        events += [launch(step * 2 + 2, at + 20_050), kernel("k", at + 20_060, 900, step * 2 + 2)]
    [found] = findings_of(events)
    assert (found.code, call in found.title) == ("host-bound", True)


def test_a_saving_from_a_trace_without_steps_says_so():
    [found] = findings_of([op("aten::mm", 0, 100), op("aten::add", 50_000, 100)])
    assert "no steps" in found.evidence


def test_a_name_in_a_finding_stays_text(tmp_path):
    name = "\x1b[2J[red]x\x07\nFix: y"
    steps = [
        (marker(n, n * 9000, 9000), op("aten::mm", n * 9000, 900), annotation(name, n * 9000 + 950, 8000))
        for n in range(4)
    ]
    lines = cli("summary", write(tmp_path / "t.json", [each for step in steps for each in step])).out.splitlines()
    assert ("[red]x" in lines[0], "[host-bound]" in lines[0]) == (True, True)
    assert all(line.isprintable() for line in lines)


def test_a_built_in_is_named_without_its_address():
    name = "<built-in method sort of numpy.ndarray object at 0x7fc1>"
    steps = [
        (marker(step, step * 9000, 9000), op("aten::mm", step * 9000, 900), frame(name, step * 9000 + 950, 8000))
        for step in range(4)
    ]
    assert findings_of([each for step in steps for each in step])[0].title.endswith(": sort")


@pytest.mark.parametrize(
    ("name", "code", "advice"),
    [("cpu_fallback", "cpu-fallback", "PT_HPU_PLACE_ON_CPU"), ("compileGraph", "recompilation", "PT_HPU_METRICS_FILE")],
)
def test_gaudi_gets_its_own_advice(name, code, advice):
    trace = synthetic_gaudi.torch_trace("kineto", steps=4)
    for each in [each for each in trace["traceEvents"] if each["name"].startswith("ProfilerStep")]:
        # Room is made after each step for the fault.
        fault = each | {"name": name, "cat": "hpu_op", "ts": each["ts"] + each["dur"], "dur": 10_000}
        for later in trace["traceEvents"]:
            if later.get("ts", 0) >= fault["ts"]:
                later["ts"] += 10_000
        each["dur"] += 10_000
        trace["traceEvents"].append(fault)
    [first, *_] = load(synthetic_gaudi.as_json(trace)).summary().findings
    assert (first["code"], advice in first["advice"]) == (code, True)
    assert first["saving_ns"] == pytest.approx(10_000_000, rel=0.05)


def in_corpus(pattern):
    [path] = CORPUS.glob(pattern)
    return findings_of(path)


@pytest.mark.corpus
def test_the_corpus_gets_its_known_findings():
    assert in_corpus("kineto-tb-2021-06/*num_workers_0/*3089861*")[0].code == "input-pipeline"
    assert "input-pipeline" not in [each.code for each in in_corpus("kineto-tb-2021-06/*num_workers_4/*2756351*")]
    assert in_corpus("tracelens/h100/*bert-small*.json.gz")[0].code == "launch-bound"
    first = in_corpus("tracelens/h100/*timesformer*.json.gz")[0]
    assert (first.code, ": preprocess" in first.evidence) == ("host-bound", True)


@pytest.mark.corpus
def test_unrecorded_collectives_are_not_taken_for_host_work():
    summary = stepscope.load(CORPUS / "paddle/v331_gloo2").summary()
    assert summary.findings == []
    assert any("collectives" in note for note in summary.notes)
    assert "communication" not in {row["part"] for row in summary.rows("breakdown")}


@pytest.mark.corpus
def test_unrecorded_collectives_are_said_to_be_unknown():
    run = stepscope.load(CORPUS / "paddle/v331_gloo2")
    assert run.comms().rows("overlap") == []
    for result in (run.steps(), run.comms()):
        assert any(note.startswith("Communication is unknown") for note in result.notes)


@pytest.mark.corpus
def test_the_corpus_replays_closely_or_says_why_not():
    with (CORPUS / "kineto-answers.tsv").open() as table:
        paths = [row["path"] for row in csv.DictReader(table, delimiter="\t") if row["kernels"] != "0"]
    errors = {}
    for path in paths:
        result = stepscope.load(CORPUS / path, cache=False).whatif()
        [replay] = result.rows("replay")
        errors[path] = replay["error"]
        if replay["error"] > 0.05:
            assert any(note.startswith("Warning") and replay["cause"] in note for note in result.notes)
        if "sglang_decode" in path:
            assert replay["trusted"]  # its 463 ms behind earlier work are no part of the step
    assert median(errors.values()) <= 0.03
