import json
from dataclasses import replace
from statistics import fmean

import pytest
from support import CORPUS, cli, finding_codes, load, training
from synthetic_pipelines import Job, save

import stepscope
from stepscope.analyses.parallelism.schedule_chart import schedule_chart
from stepscope.analyses.parallelism.stages import SCHEDULE
from stepscope.model.errors import UsageError
from stepscope.render.page.context import PageContext

JOBS = {"gpipe": Job("gpipe"), "1f1b": Job(), "interleaved-1f1b": Job("interleaved", "torch", chunks=2)}


def _load(job, folder):
    return stepscope.load(save(job, folder), cache=False)


@pytest.mark.parametrize("kind", JOBS)
def test_a_balanced_pipeline_has_the_formulas_bubble_and_that_finding_alone(kind, tmp_path):
    job = JOBS[kind]
    run = _load(job, tmp_path)
    stages = run.parallelism().rows("stages")
    assert sorted(row["stage"] for row in stages) == list(range(3 * job.chunks))
    for row in stages:
        assert (row["schedule"], row["microbatches"], row["chunks"]) == (kind, 6, job.chunks)
        assert row["formula_share"] == pytest.approx(2 / (6 * job.chunks + 2))
        assert row["bubble_share"] == pytest.approx(row["formula_share"], abs=0.01)
        assert row["busy_ns"] == pytest.approx(180e6 / job.chunks, rel=0.01)
    assert finding_codes(run) == ["pipeline-bubble"]


@pytest.mark.parametrize(("ranks", "microbatches", "is_whole"), [(4, 4, True), (32, 256, False)])
def test_the_picture_keeps_the_long_stage_and_says_what_it_leaves_out(ranks, microbatches, is_whole):
    passes = [
        {"trace_id": rank, "rank": rank, "step": 0, "stage": rank, "microbatch": each, "direction": "forward"}
        | {"offset_ns": 100 * (rank + each), "duration_ns": 90 if rank == 1 else 50}
        for rank in range(ranks)
        for each in range(microbatches)
    ]
    chart = schedule_chart(SCHEDULE.table(passes), PageContext("en"))
    lanes = [name for _, name in chart.y_ticks]
    assert {"stage 1", f"stage {ranks - 1}"} <= set(lanes)
    assert len(chart.boxes) <= 4_500
    assert (len(lanes) == ranks, "are drawn" not in chart.remark) == (is_whole, is_whole)
    assert {bool(box.label) for box in chart.boxes} == {is_whole}


def test_the_schedule_aligns_ranks_whose_clocks_differ(tmp_path):
    passes = _load(Job(), tmp_path).parallelism().rows("schedule")
    firsts = [row["offset_ns"] for row in passes if (row["direction"], row["microbatch"]) == ("forward", 0)]
    assert firsts == pytest.approx([0, 10e6, 20e6], abs=0.3e6)


@pytest.mark.parametrize(("keep", "forward_us"), [("batch", 5_000), ("microbatch", 10_000)])
@pytest.mark.parametrize("job", [*JOBS.values(), Job(last_stage=2)])
def test_twice_the_microbatches_is_predicted_as_a_rerun_gives_it(job, keep, forward_us, tmp_path):
    [verdict] = _load(job, tmp_path / "a").whatif(microbatches=12, keep=keep).rows("verdict")
    rerun = _load(replace(job, microbatches=12, forward_us=forward_us), tmp_path / "b").steps().rows("steps")
    true = fmean(row["duration_ns"] for row in rerun)
    assert verdict["predicted_ns"] == pytest.approx(true, rel=0.025)
    assert verdict["predicted_low_ns"] < true < verdict["predicted_high_ns"]


def test_many_microbatches_leave_no_finding(tmp_path):
    assert finding_codes(_load(Job(size=2, microbatches=12), tmp_path)) == []


def test_with_a_stage_absent_the_bubble_has_no_saving_and_nothing_is_predicted(tmp_path):
    run = stepscope.load(save(Job(), tmp_path) / "rank1.json", cache=False)
    assert [(each["code"], each["saving_ns"]) for each in run.summary().findings] == [("pipeline-bubble", None)]
    [verdict] = run.whatif(microbatches=12).rows("verdict")
    assert (verdict["trusted"], verdict["speedup"]) == (False, None)


@pytest.mark.parametrize(
    "options", [{"microbatches": 0}, {"microbatches": 7}, {"microbatches": 12, "bandwidth": 2}, {"keep": "x"}]
)
def test_what_cannot_be_simulated_is_refused(options, tmp_path):
    with pytest.raises(UsageError):
        _load(JOBS["interleaved-1f1b"], tmp_path).whatif(**options)


def test_a_job_without_a_pipeline_has_no_microbatches():
    assert "no pipeline" in load(training()).whatif(microbatches=8).notes[0]


def test_the_report_draws_each_pass(tmp_path):
    assert cli("report", save(Job(), tmp_path / "job"), "-o", tmp_path / "report.html").status == 0
    assert (tmp_path / "report.html").read_text().count("rank 2, stage 2, microbatch") == 12


@pytest.mark.corpus
def test_the_studys_last_stage_idles_least():
    stages = stepscope.load(CORPUS / "other-formats" / "straggler-timeline").parallelism().rows("stages")
    assert {(row["stage"], round(row["bubble_share"], 1)) for row in stages} == {(0, 0.6), (1, 0.6), (2, 0.6), (3, 0.3)}


def test_a_long_stage_comes_before_the_bubble(tmp_path):
    assert finding_codes(_load(Job(size=4, microbatches=4, last_stage=1.6), tmp_path)) == [
        "stage-imbalance",
        "pipeline-bubble",
    ]


UNNAMED = Job("gpipe", description="undefined", replicas=2, microbatches=4, last_stage=2)


@pytest.mark.parametrize("has_groups", [True, False])
def test_ranks_that_fit_several_unnamed_groups_are_placed_by_each_other(tmp_path, has_groups):
    run = _load(replace(UNNAMED, has_groups=has_groups), tmp_path)
    answer = run.parallelism()
    assert (
        [row["stage"] for row in answer.rows("stages")] == [row["pp"] for row in answer.rows("ranks")] == [0, 1, 2] * 2
    )
    first, bubble = run.summary().findings
    assert (first["title"], bubble["code"]) == ("The pipeline waits for its last stage (stage 2)", "pipeline-bubble")
    assert bubble["saving_ns"]


def test_stages_in_an_order_that_no_group_has_are_unknown(tmp_path):
    for path in save(replace(UNNAMED, replicas=1), tmp_path).iterdir():
        trace = json.loads(path.read_text())
        trace["distributedInfo"]["rank"] = (trace["distributedInfo"]["rank"] + 1) % 3
        path.write_text(json.dumps(trace))
    run = stepscope.load(tmp_path, cache=False)
    answer = run.parallelism()
    assert {row["stage"] for row in answer.rows("stages")} == {row["pp"] for row in answer.rows("ranks")} == {None}
    assert "pipeline-bubble" not in finding_codes(run)


def test_a_balanced_pipelines_waits_are_put_down_to_its_bubble(tmp_path):
    [note] = _load(Job(), tmp_path).stragglers().notes
    assert "gives that bubble" in note
    assert "take turns" not in note


def test_a_later_table_that_is_cut_says_how_to_get_it_whole(tmp_path):
    save(replace(UNNAMED, replicas=3, microbatches=1), tmp_path)
    assert "1 more row: use --table stages" in cli("parallelism", tmp_path, "--top", "30").out
