"""Telling waiting from working, and that every view tells it alike."""

import random

import pytest
from support import CORPUS, annotation, finding_codes, kernel, launch, load, marker, op
from synthetic_waits import WAITS, Loop, gloo_job

import stepscope

HALVED = {"scale": {"family:matmul": 0.5}}
WORK = ("work", "work-in-operator", "work-asleep", "work-beside-a-waiting-thread")


def verdict(loop, **change):
    return load(loop.build()[0]).whatif(**change).rows("verdict")[0]


def host_part(run, part, trace_id=0):
    rows = run.summary().rows("breakdown")
    return next(r["mean_ns"] for r in rows if (r["trace_id"], r["device_id"], r["part"]) == (trace_id, None, part))


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("factor", [0.5, 2])
@pytest.mark.parametrize("how", WAITS)
def test_a_wait_follows_the_kernels_that_it_waits_for(how, factor, seed):
    loop = Loop(how, seed)
    row, truth = verdict(loop, scale={"family:matmul": factor}), loop.but(factor=factor).build()[1]
    assert row["trusted"]
    assert row["predicted_ns"] == pytest.approx(truth, rel=0.03)
    assert 0.75 * truth < row["predicted_low_ns"] <= truth <= row["predicted_high_ns"] < 1.25 * truth


@pytest.mark.parametrize("how", WAITS)
def test_the_breakdown_the_path_and_the_findings_see_the_same_wait(how):
    events, _, waited = Loop(how).build()
    run = load(events)
    assert host_part(run, "waiting for the device") == pytest.approx(waited, rel=0.03)
    assert run.path().rows("causes")[0]["cause"] == "compute"
    assert all("prepare" in each["title"] for each in run.summary().findings if each["code"] == "host-bound")
    if how != "mid-queue-spin":  # which keeps the device fed
        assert "host-sync" in finding_codes(run)
        assert run.whatif(without="syncs").rows("verdict")[0]["predicted_ns"] == pytest.approx(16e6, rel=0.05)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("how", WORK)
def test_work_as_long_as_the_kernels_beside_it_stays_work(how, seed):
    loop = Loop(how, seed)
    row, truth = verdict(loop, **HALVED), loop.but(factor=0.5).build()[1]
    assert row["predicted_ns"] == pytest.approx(truth, rel=0.02)


@pytest.mark.parametrize(("how", "steps"), [("spin", 8), ("spin", 1), ("thread", 8), ("work", 8), ("work", 1)])
def test_where_nothing_varies_the_range_covers_waiting_and_working(how, steps):
    loop = Loop(how, steps=steps, jitter=0, work_us=15_950)
    result = load(loop.build()[0]).whatif(**HALVED)
    [row] = result.rows("verdict")
    assert row["predicted_ns"] == pytest.approx(loop.but(factor=0.5).build()[1], rel=0.03)
    assert row["predicted_low_ns"] < 10.3e6 < 18e6 < row["predicted_high_ns"]
    assert any("waiting or working" in note for note in result.notes)


def test_work_well_past_the_kernels_is_not_in_doubt():
    row = verdict(Loop("work", jitter=0, work_us=30_000), **HALVED)
    assert row["predicted_low_ns"] > 0.95 * row["predicted_ns"] > 30e6


def test_queries_that_decide_nothing_are_no_wait():
    events = []
    for step in range(6):
        at = step * 10_000
        events += [
            marker(step, at, 10_000),
            launch(step + 1, at + 5),
            kernel("k", at + 12, 2000 + 100 * step, step + 1),
        ]
        events += [launch(900 + each, each, 2, "cudaEventQuery") for each in range(at + 100, at + 9900, 500)]
        events.append(launch(800 + step, at + 3000, 2, "cudaEventQuery", tid=9))
    assert host_part(load(events), "waiting for the device") == 0


def test_an_event_that_was_already_complete_may_be_an_older_one():
    """The host is the limit, so nothing shows whether it waits for this step's kernel or for the last one's."""
    events = []
    for step in range(6):
        at = step * 10_000
        events += [marker(step, at, 10_000), launch(step + 1, at + 5), kernel("k", at + 12, 2000, step + 1)]
        events += [annotation("log", at + 20, 4970), launch(90 + step, at + 5000, 3, "cudaEventSynchronize")]
        events.append(annotation("prepare", at + 5010, 4980))
    [row] = load(events).whatif(scale={"k": 5}).rows("verdict")
    assert row["predicted_low_ns"] < 10.1e6 < 14.9e6 < row["predicted_high_ns"]


@pytest.mark.parametrize("collective", ["all_reduce", "broadcast"])
@pytest.mark.parametrize("busy", [{}, {"stamped_late_us": 1500}, {"resumes_late_us": 6000}])
def test_a_wait_for_gloo_is_seen_on_a_busy_host_too(tmp_path, busy, collective):
    gloo_job(tmp_path / "job", 40_000, collective=collective, **busy)
    run, truth = stepscope.load(tmp_path / "job"), gloo_job(tmp_path / "fixed", 0, **busy)
    [first, *_] = run.summary().findings
    assert (first["code"], first["rank"], "augment" in first["evidence"]) == ("straggler", 1, True)
    assert host_part(run, "communication") == pytest.approx(41.5e6, rel=0.05)
    steps = [row["predicted_ns"] for row in run.whatif(without="stragglers").rows("prediction")]
    assert steps == pytest.approx([truth] * 10, rel=0.08)


@pytest.mark.corpus
def test_vllm_waits_for_its_output_thread():
    [path] = CORPUS.glob("vllm-gb10/rank0*")
    [row] = stepscope.load(path).whatif(**HALVED).rows("verdict")
    assert (row["trusted"], row["next_limit"]) == (True, "compute")
    assert 38e6 < row["predicted_low_ns"] < row["predicted_ns"] < row["predicted_high_ns"] < 45e6


@pytest.mark.corpus
def test_real_gloo_stragglers_are_named_with_their_cause():
    cases = CORPUS.parent / "cases"
    run = stepscope.load(cases / "gloo-sleeping-rank")
    first, [row] = run.summary().findings[0], run.whatif(without="stragglers").rows("verdict")
    assert (first["rank"], first["source"]["function"]) == (1, "augment")
    assert row["predicted_low_ns"] < 53e6 < row["predicted_high_ns"] < 90e6
    [row] = stepscope.load(cases / "few-steps-straggler").stragglers().rows("stragglers")
    assert (row["rank"], row["reason"]) == (1, "data-loading")


def test_host_work_beside_a_collective_is_not_communication():
    events = []
    for step in range(5):
        at = step * 30_000
        events += [marker(step, at, 30_000), op("c10d::allreduce_", at + 10, 40), op("aten::mm", at + 25_100, 4800)]
        events += [
            annotation("gloo:all_reduce", at + 60, 15_000 + 900 * step, tid=2),
            annotation("log", at + 70, 25_000),
        ]
    run = load(events)
    assert host_part(run, "communication") < 100_000
    assert run.summary().findings[0]["code"] == "host-bound"


@pytest.mark.parametrize("jitter", [0, 0.02])
def test_many_short_spins_are_never_a_sure_no_gain(jitter):
    """As DeepEP's dispatch makes in each layer."""
    events, chance, at = [], random.Random(1), 0
    for step in range(6):
        began = at
        for number in range(step * 20 + 1, step * 20 + 21):
            length = 100 * chance.uniform(1 - jitter, 1 + jitter)
            events += [op("deep_ep::dispatch", at + 1, length + 22), launch(number, at + 5, 5)]
            events.append(kernel("k", at + 15, length, number))
            at += length + 30
        events.append(marker(step, began, at - began - 1))
    [row] = load(events).whatif(scale={"k": 0.5}).rows("verdict")
    assert row["predicted_low_ns"] <= 20 * 80_000 <= row["predicted_high_ns"]
    assert row["predicted_ns"] == pytest.approx(20 * 80_000, rel=0.02) or not jitter


@pytest.mark.parametrize("how", ["spin", "thread"])
def test_a_wait_may_hide_before_unmarked_work(how):
    loop = Loop(how, jitter=0, afterwards_us=7000)
    row = verdict(loop, **HALVED)
    assert row["predicted_low_ns"] <= loop.but(factor=0.5).build()[1] <= row["predicted_high_ns"]


def test_work_before_a_sync_is_trusted_even_if_the_device_is_as_busy():
    events = []
    for step in range(6):
        at = step * 10_000
        events += [marker(step, at, 10_000), launch(step + 1, at + 5), kernel("k", at + 12, 9700 + 40 * step, step + 1)]
        events += [
            annotation("log", at + 20, 9600),
            launch(90 + step, at + 9630, 87 + 40 * step, "cudaStreamSynchronize"),
        ]
    [row] = load(events).whatif(scale={"k": 0.5}).rows("verdict")
    assert (row["trusted"], row["predicted_ns"]) == (True, pytest.approx(9.8e6, rel=0.02))
