"""The replay, `whatif`, `path` and `stragglers`, on synthetic jobs whose truth is known."""

import json
import random
from statistics import mean

import pytest
from support import cli, kernel, launch, load, marker, op
from synthetic_jobs import HALF_GEMM, Program, healthy, planted, save, true_steps_ns

import stepscope

SEEDS = range(1, 4)


def run_of(program, folder):
    return stepscope.load(save(program, folder), cache=False)


def predicted_ns(result):
    rows = result.rows("prediction")
    return mean(row["predicted_ns"] for row in rows if row["trace_id"] == 0 and row["step"] > 1)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "code", ["input-pipeline", "host-sync", "launch-bound", "blocking-copy", "exposed-communication", "straggler"]
)
def test_an_unchanged_job_replays_as_it_ran(tmp_path, code, seed):
    program = planted(code, seed)
    result = run_of(program, tmp_path).whatif()
    assert predicted_ns(result) == pytest.approx(mean(true_steps_ns(program)), rel=0.01)
    for row in result.rows("replay"):
        assert (row["trusted"], row["kept_starts"], row["kept_collectives"]) == (True, 0, 0)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("code", "change", "really"),
    [
        ("input-pipeline", {"without": "data-loading"}, lambda job: {"load_us": 0}),
        ("input-pipeline", {"scale": {"family:matmul": 0.5}}, lambda job: {"kernel_us": job.kernel_us / 2}),
        (
            "input-pipeline",
            {"scale": "ampere_*=0.5", "without": ["data-loading"]},
            lambda job: {"load_us": 0, "kernel_us": job.kernel_us / 2},
        ),
        ("host-bound", {"scale": ["augment=0.25"]}, lambda job: {"host_work_us": job.host_work_us / 4}),
        ("host-sync", {"without": "syncs"}, lambda job: {"sync_every": 0}),
        ("launch-bound", {"scale": {HALF_GEMM: 0.1}}, lambda job: {"kernel_us": job.kernel_us / 10}),
        ("launch-bound", {"scale": {HALF_GEMM: 20}}, lambda job: {"kernel_us": job.kernel_us * 20}),
        ("exposed-communication", {"bandwidth": 4}, lambda job: {"reduce_us": job.reduce_us / 4}),
        ("straggler", {"without": "stragglers"}, lambda job: {"slow_rank": None}),
        ("straggler", {"bandwidth": 2}, lambda job: {"reduce_us": job.reduce_us / 2}),
    ],
)
def test_a_prediction_is_what_the_changed_job_does(tmp_path, code, change, really, seed):
    program = planted(code, seed)
    truth = mean(true_steps_ns(program.but(**really(program))))
    assert predicted_ns(run_of(program, tmp_path).whatif(**change)) == pytest.approx(truth, rel=0.04)


def test_without_launch_overhead_the_device_is_the_next_limit(tmp_path):
    program = Program(1, kernel_us=10, layers=150, load_us=0)
    result = run_of(program, tmp_path).whatif(without="launch-overhead")
    assert predicted_ns(result) == pytest.approx(150 * 11_000, rel=0.03)
    assert result.rows("verdict")[0]["next_limit"] == "compute"


def delayed(stall_us, wait_us=0):
    """Three kernels a step on one stream and a sync. Nothing explains the stall of the last, or the sync's excess."""
    events, length = [], 1000 + stall_us + wait_us
    for step in range(4):
        at = step * length
        events += [marker(step + 1, at, length), op("aten::mm", at, 40)]
        for index, start in enumerate((16, 317, 618 + stall_us)):
            events += [
                launch(step * 9 + index + 1, at + 8 + 10 * index),
                kernel("k", at + start, 300, step * 9 + index + 1),
            ]
        events.append(launch(step * 9 + 5, at + 50, 872 + stall_us + wait_us, "cudaDeviceSynchronize"))
    return load(events)


@pytest.mark.parametrize(
    ("stall_us", "wait_us", "cause"), [(5000, 0, "launched work waited 5.00 ms"), (0, 5000, "the host waited 5.00 ms")]
)
def test_recorded_starts_and_waits_are_not_replayed(stall_us, wait_us, cause):
    [plain], result = delayed(0).whatif().rows("verdict"), delayed(stall_us, wait_us).whatif()
    [verdict], [replay] = result.rows("verdict"), result.rows("replay")
    assert verdict["replayed_ns"] == pytest.approx(plain["replayed_ns"], rel=0.01)
    assert (verdict["measured_ns"], replay["trusted"]) == (6_000_000, False)
    assert any(note.startswith("Warning") and cause in note for note in result.notes)


def test_work_without_a_launch_keeps_its_start_and_hides_no_dependency():
    events = [marker(1, 0, 100), launch(1, 10), launch(2, 20), launch(3, 30)]
    events += [kernel("a", 16, 500, 1), kernel("unlaunched", 520, 10, 99), kernel("b", 531, 2000, 2)]
    events.append(kernel("ncclDevKernel_AllReduce", 2535, 500, 3, stream=20))
    [replay] = load(events).whatif().rows("replay")
    assert (replay["kept_starts"], replay["kept_collectives"]) == (1, 1)
    assert replay["error"] < 0.01


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--scale", "aten::nn=0.5"], "'aten::nn' matches no event; did you mean 'aten::mm'?"),
        (["--scale", "aten::mm=0.5", "--scale", "family:attention=2"], "'family:attention' matches no event"),
        (["--scale", "family:nothing=2"], "is no family"),
        *((["--scale", text], "PATTERN=FACTOR") for text in ("aten::mm", "=2", "k=-1", "k=nan", "k=inf", "k=1e99")),
        (["--without", "python"], "choose from"),
        *((["--bandwidth", text], "above 0") for text in ("0", "nan", "inf")),
    ],
)
def test_a_change_that_makes_no_sense_is_an_error(tmp_path, flags, message):
    outcome = cli("whatif", save(Program(1, steps=2), tmp_path), *flags)
    assert outcome.status != 0
    assert message in outcome.err


def test_the_screen_shows_the_error_and_the_next_limit_beside_the_prediction(tmp_path):
    outcome = cli("whatif", save(planted("input-pipeline", 1), tmp_path), "--without", "data-loading")
    predicted, unchanged, limit = outcome.out.splitlines()[:3]
    assert ("Predicted" in predicted, "replay error" in unchanged, "compute" in limit) == (True, True, True)
    assert "pool" not in outcome.out


@pytest.mark.parametrize(
    ("code", "leading"),
    [
        ("blocking-copy", "compute"),
        ("launch-bound", "operators"),
        ("low-precision", "compute"),
        ("straggler", "compute"),
    ],
)
@pytest.mark.parametrize("seed", SEEDS)
def test_the_path_adds_up_to_its_step(tmp_path, code, leading, seed):
    run = run_of(planted(code, seed), tmp_path)
    path = run.path(steps="3")
    lengths = [row["duration_ns"] for row in run.steps(steps="3").rows("steps")]
    totals = {sum(row["time_ns"] for row in path.rows(name)) for name in ("causes", "operators", "ranks")}
    assert totals == {sum(row["duration_ns"] for row in path.rows("segments"))}
    assert totals <= set(lengths)
    assert path.rows("causes")[0]["cause"] == leading


def test_path_and_idle_agree_that_a_long_stretch_without_frames_is_unexplained(tmp_path):
    run = run_of(Program(1, host_work_us=40_000), tmp_path)
    path = run.path()
    assert path.rows("causes")[0]["cause"] == run.idle().rows("idle")[0]["cause"] == "unexplained"
    segments = path.rows("segments")
    assert segments[0]["into_step_ns"] == 0
    assert segments[-1]["into_step_ns"] == sum(row["duration_ns"] for row in segments[:-1])


def test_the_path_runs_through_the_straggler(tmp_path):
    first = run_of(Program(1, ranks=4, slow_rank=2, slow_kernels=1.5), tmp_path).path().rows("ranks")[0]
    assert first["rank"] == 2
    assert first["share"] > 0.95


@pytest.mark.parametrize("offsets", [(0, 0, 0, 0), (0, 7_000, -9_000, 500)])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [({"slow_kernels": 1.4}, "slower"), ({"slow_rows": 1.4}, "more-work"), ({"slow_load_us": 18_000}, "data-loading")],
)
def test_a_straggler_and_its_reason_are_found_whatever_the_clocks_say(tmp_path, fault, reason, offsets):
    program = Program(1, ranks=4, slow_rank=1, clock_offsets=offsets, **fault)
    result = run_of(program, tmp_path).stragglers()
    [row] = result.rows("stragglers")
    assert (row["rank"], row["reason"], row["last_share"]) == (1, reason, 1)
    cost = mean(true_steps_ns(program)) - mean(true_steps_ns(program.but(slow_rank=None)))
    assert row["cost_ns"] == pytest.approx(cost, rel=0.25 if reason == "data-loading" else 0.05)
    clocks = result.rows("replay")
    assert [row["clock_offset_ns"] - clocks[0]["clock_offset_ns"] for row in clocks] == [
        -1000 * each for each in offsets
    ]
    assert {row["clock_error_ns"] for row in clocks} == {0}


@pytest.mark.parametrize("seed", range(6))
def test_a_healthy_job_has_no_straggler(tmp_path, seed):
    result = run_of(healthy(seed).but(ranks=2 + seed % 3), tmp_path).stragglers()
    assert result.rows("stragglers") == []
    assert "none" in result.notes[0]


def test_with_one_rank_stragglers_are_unknown_and_collectives_are_kept(tmp_path):
    folder = save(Program(1, ranks=2), tmp_path)
    alone = stepscope.load(folder / "rank0.json")
    assert "unknown" in alone.stragglers().notes[0]
    assert alone.whatif().rows("replay")[0]["kept_collectives"] == 6
    assert json.loads(cli("stragglers", folder, "--format", "json").out)


@pytest.mark.parametrize("seed", range(60))
def test_a_job_with_lost_and_misplaced_events_still_gets_answers(tmp_path, seed):
    chance = random.Random(seed)
    program = Program(
        seed, ranks=chance.choice([1, 2, 3]), steps=chance.randint(1, 4), layers=4, sync_every=3, upload_us=50
    )
    for path in save(program, tmp_path).iterdir():
        trace = json.loads(path.read_text())
        loss = chance.choice([0, 0.1, 0.5, 0.9])
        trace["traceEvents"] = [each for each in trace["traceEvents"] if chance.random() >= loss] or trace[
            "traceEvents"
        ]
        for each in chance.choices(trace["traceEvents"], k=chance.randint(0, 8)):
            key = chance.choice(["ts", "dur"])
            each[key] = chance.choice([0, -5, each[key] + 3000, each[key] - 3000, each[key] + 10**9])
        path.write_text(json.dumps(trace))
    run = stepscope.load(tmp_path, cache=False)
    path, whatif = run.path(), run.whatif(without="syncs,stragglers,launch-overhead", bandwidth=2)
    assert all(row["duration_ns"] > 0 for row in path.rows("segments"))
    assert all(row["predicted_ns"] >= 0 for row in whatif.rows("prediction"))
    assert all(each["saving_ns"] is None or each["saving_ns"] > 0 for each in run.summary().findings)
    assert all(str(each) for each in (path, whatif, run.stragglers()))
