"""Real Ascend recordings, against the tables that torch_npu wrote beside them."""

import csv
import gzip
import json
from collections import defaultdict

import pytest
from support import CORPUS, one, rows, write

import stepscope

pytestmark = pytest.mark.corpus
RUNS = CORPUS / "ascend-msinsight"
OUTPUTS = [f"level{level}/rank{rank}_ascend_pt/ASCEND_PROFILER_OUTPUT" for level in (0, 1) for rank in (0, 1)]


def table(output, name):
    with open(RUNS / output / f"{name}.csv", newline="") as file:
        return list(csv.DictReader(file))


def without(process, output, folder):
    events = json.loads(gzip.decompress((RUNS / output / "trace_view.json.gz").read_bytes()))
    [pid] = {each["pid"] for each in events if each["name"] == "process_name" and each["args"]["name"] == process}
    kept = [each for each in events if each["pid"] != pid or each["ph"] == "s"]
    return stepscope.load(write(folder / "trace_view.json", json.dumps(kept).encode()), cache=False)


@pytest.mark.parametrize("output", OUTPUTS)
def test_step_times_are_ascends_own(output, tmp_path):
    [stated] = table(output, "step_trace_time")
    run = without("Overlap Analysis", output, tmp_path)
    [step] = run.comms().rows("overlap")
    assert run.steps().rows("steps") == [
        row | {"rank": None} for row in stepscope.load(RUNS / output).steps().rows("steps")
    ]
    # Ascend's "Free" runs from the first kernel to the last, and a copy does not fill it.
    span = one(run, "select max(start_ns + duration_ns) - min(start_ns) from events where kind = 'kernel'")
    ours = {
        "Computing": step["compute_ns"],
        "Communication(Not Overlapped)": step["exposed_ns"],
        "Overlapped": step["overlap_ns"],
        "Free": span - step["compute_ns"] - step["exposed_ns"],
    }
    assert ours == pytest.approx({key: float(stated[key]) * 1000 for key in ours}, rel=0.01)


@pytest.mark.parametrize("output", OUTPUTS)
def test_kernels_are_those_of_kernel_details(output):
    stated = defaultdict(list)
    for row in table(output, "kernel_details"):
        stated["hcom_allReduce_" if row["Accelerator Core"] == "HCCL" else row["Name"]].append(row["Duration(us)"])
    kernels = stepscope.load(RUNS / output).kernels().rows("kernels")
    assert {row["name"]: row["calls"] for row in kernels} == {name: len(times) for name, times in stated.items()}
    for row in kernels:
        assert row["total_ns"] == pytest.approx(sum(map(float, stated[row["name"]])) * 1000, abs=2 * row["calls"])


@pytest.mark.parametrize("output", OUTPUTS[2:])
def test_kernels_by_type_are_those_of_op_statistic(output):
    counts, times = defaultdict(int), defaultdict(float)
    for row in table(output, "op_statistic"):
        counts[row["OP Type"]] += int(row["Count"])
        times[row["OP Type"]] += float(row["Total Time(us)"]) * 1000
    query = """select args->>'OP Type', count(*), sum(duration_ns) from events
        where kind = 'kernel' and family != 'communication' group by 1"""
    found = rows(stepscope.load(RUNS / output), query)
    assert {name: count for name, count, _ in found} == counts
    assert {name: time for name, _, time in found} == pytest.approx(times, rel=0.001)


@pytest.mark.parametrize("path", [*(RUNS / each for each in OUTPUTS), CORPUS / "ascend-msprof-analyze"], ids=range(5))
def test_every_kernel_has_a_launch_an_operator_and_a_family(path):
    run = stepscope.load(path)
    lacking = "launch_id is null or op_id is null or step is null or family = 'other'"
    total, bad = one(run, f"select count(*), count(*) filter ({lacking}) from events where kind = 'kernel'")
    assert (total > 150, bad) == (True, 0)
    assert run.path().rows("replay")[0]["error"] < 0.05


@pytest.mark.parametrize("output", OUTPUTS[2:])
def test_inferred_waits_are_the_recorded_ones(output, tmp_path):
    query = "select sum(duration_ns) from events where role = 'wait'"
    assert one(without("CANN", output, tmp_path), query) == pytest.approx(
        one(stepscope.load(RUNS / output), query), rel=0.02
    )


def test_a_job_that_its_task_queue_holds_back_is_launch_bound():
    assert stepscope.load(CORPUS / "ascend-msprof-analyze").summary().findings[0]["code"] == "launch-bound"


def test_two_ranks_of_eight_are_matched_and_said_to_be_too_few():
    run = stepscope.load(RUNS / "level1")
    comms = run.comms()
    assert [(row["ranks"], row["matched_by"]) for row in comms.rows("collectives")] == [(2, "sequence")] * 4
    assert any("lack ranks (up to 6)" in note for note in comms.notes)
    assert any("has 8 ranks" in note for note in run.stragglers().notes)
