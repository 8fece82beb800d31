"""The timelines of ByteDance's straggler study: generated ones, and the real one with its published answers."""

import gzip
import json
from dataclasses import replace
from itertools import cycle

import pytest
from generate_timeline import Job, Simulation, write
from support import CORPUS, cli, finding_codes, rows

import stepscope

SMALL = Job(stages=2, steps=3)


@pytest.mark.parametrize(
    "job",
    [
        Job(stages=3, steps=3, last_stage=1.6),
        Job(stages=2, chunks=2, shards=2, steps=3, lengths=0.4, overlaps=True, skew=0.001),
        Job(stages=3, chunks=2, microbatches=6, steps=2, slow=((1, 1),)),
        Job(replicas=3, stages=1, steps=3, lengths=0.7, collects=0.3),
    ],
    ids=["plain", "interleaved-with-skewed-clocks", "interleaved", "one-stage-with-collections"],
)
def test_the_ideal_is_the_studys_whatever_the_layout(tmp_path, job):
    slowdown = write(job, path := tmp_path / "timeline.json.gz")
    result = stepscope.load(path, cache=False).whatif(without="imbalance")
    [verdict] = result.rows("verdict")
    assert slowdown > 1.1
    assert (verdict["speedup"], verdict["replay_error"] < 0.02) == (pytest.approx(slowdown, rel=0.015), True)
    assert [row["rank"] for row in result.rows("replay")] == [
        *range(0, job.replicas * job.stages * job.shards, job.shards)
    ]


def test_skewed_clocks_turn_no_waiting_into_transfer(tmp_path):
    job = Job(stages=4, chunks=2, microbatches=8, steps=2, slow=((0, 0),), slowdown=3, skew=0.002)
    write(job, path := tmp_path / "timeline.json.gz")
    before, after = (each.mean_step(each.durations) for each in map(Simulation, (job, replace(job, slow=()))))
    run = stepscope.load(path, cache=False)
    [finding] = run.summary().findings
    assert (finding["code"], finding["saving_ns"] / 1e9) == ("straggler", pytest.approx(before - after, rel=0.02))
    assert {row["kept_starts"] for row in run.stragglers().rows("replay")} == {0}


def test_microbatches_that_are_numbered_through_the_chunks(tmp_path):
    events = Simulation(Job(stages=2, chunks=2, steps=4, lengths=0.6)).events()
    for arguments in (event["args"] for event in events if event["name"].endswith("compute")):
        arguments["mb_id"] = arguments["seq_id"]
    (path := tmp_path / "timeline.json").write_text(json.dumps(events))
    assert "sequence-imbalance" in finding_codes(stepscope.load(path, cache=False))


def test_waiting_is_restored_and_an_export_replays_alike(tmp_path):
    write(Job(stages=2, steps=3, slow=((1, 0),)), path := tmp_path / "timeline.json.gz")
    run = stepscope.load(path, cache=False)
    reductions = [row for row in run.comms().rows("collectives") if row["operation"] == "reduce-scatter"]
    assert {row["last_rank"] for row in reductions if row["max_wait_ns"] > 10**8} == {1, 3}
    assert "[0, 2]" in run.parallelism().tables["groups"]["ranks"].to_pylist()
    assert [row["step"] for row in run.steps().rows("steps")][:3] == [20, 23, 26]
    exported = tmp_path / "exported.json"
    assert cli("export", path, "-o", exported).status == 0
    before, after = (each.whatif(without="imbalance").rows("verdict")[0] for each in (run, stepscope.load(exported)))
    assert after["speedup"] == pytest.approx(before["speedup"], rel=1e-3)


@pytest.mark.parametrize("junk", [None, -7, 10**17, "x"])
def test_absurd_fields_still_get_answers(tmp_path, junk):
    events = Simulation(Job(stages=2, microbatches=2, steps=2)).events()
    for event, key in zip(events[::5], cycle(["step", "model_chunk", "mb_id", "ts", "dur", "tid", "name"])):
        (event if key in event else event["args"])[key] = junk
    (path := tmp_path / "timeline.json").write_text(json.dumps(events))
    assert stepscope.load(path, cache=False).summary().rows("step_time")


def test_a_file_that_is_cut_is_not_trusted(tmp_path):
    events = Simulation(SMALL).events()
    text = json.dumps(sorted(events, key=lambda event: event["ph"]))
    (path := tmp_path / "timeline.json").write_text(text[: len(text) * 3 // 4])
    [verdict] = stepscope.load(path, cache=False).whatif(without="imbalance").rows("verdict")
    assert (verdict["trusted"], verdict["speedup"]) == (False, None)


@pytest.mark.corpus
def test_the_published_answers_of_the_long_stage():
    folder = CORPUS / "other-formats/straggler-timeline"
    run, published = stepscope.load(folder / "timeline-ST.json.gz"), json.loads((folder / "result-ST.json").read_text())
    [verdict] = run.whatif(without="imbalance").rows("verdict")
    for ours, theirs in (("measured", "base"), ("replayed", "nodelay"), ("predicted", "noblk")):
        times = published[f"step_t_{theirs}"].values()
        assert verdict[f"{ours}_ns"] / 1e9 == pytest.approx(sum(times) / len(times), rel=0.002)
    first = run.summary().findings[0]
    assert (first["code"], "last stage" in first["title"]) == ("stage-imbalance", True)
    recorded = json.loads(gzip.decompress((folder / "timeline-ST.json.gz").read_bytes()))
    assert rows(run, "select count(*) from events where kind = 'kernel'") == [(sum(e["ph"] == "X" for e in recorded),)]
    unknown = [row["evidence"] for row in run.parallelism().rows("groups") if row["dimension"] == "unknown"]
    assert unknown == ["it spans several dimensions: pp, dp"]
