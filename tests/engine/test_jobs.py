"""Which files make one job, and what is said about it."""

import gzip
import json

import pytest
from support import annotation, cli, frame, kineto, op, rows, training, write

import stepscope

PLACES = "select run, span, rank from traces"
BASE_NS = 7_889_238 * 225 * 10**9
DAY = 86400


def save(path, rank=None, world=2, at=None, events=None, pid=None, **header):
    """`at` is the time of the recording in seconds; without it the file has no date."""
    pid = pid or 100 + (rank or 0)
    events = [each | {"pid": pid if each["pid"] == 100 else each["pid"]} for each in events or training()]
    if rank is not None:
        header["distributedInfo"] = {"rank": rank, "world_size": world}
    if at is not None:
        header["baseTimeNanoseconds"] = BASE_NS + int(at * 10**9)
    return write(path, events, **header)


def places(root):
    found = rows(stepscope.load(root), PLACES)
    assert found == [(row["run"], row["span"], row["rank"]) for row in stepscope.ls(root).rows() if not row["reason"]]
    return found


def merged(ranks=2):
    return [each | {"pid": f"[TP{rank:02}] {each['pid']}"} for rank in range(ranks) for each in training()]


@pytest.mark.parametrize(
    ("files", "runs"),
    [
        ({"rank_0": (0, None), "rank_1": (1, None)}, ["logs", "logs"]),
        ({"node0/rank0": (0, None), "node1/rank1": (1, None)}, ["logs", "logs"]),
        ({"rank0/iteration_5": (0, None), "rank1/iteration_5": (1, None)}, ["iteration_5", "iteration_5"]),
        ({"a_rank0": (0, 0), "a_rank1": (1, 0), "b_rank0": (0, 9), "b_rank1": (1, 9)}, ["a", "a", "b", "b"]),
        ({"x/ash": (0, 0), "x/birch": (1, 3)}, ["x", "x"]),
        ({"rank_0": (None, None), "rank_1": (None, None)}, ["logs", "logs"]),
        ({"after": (0, 0), "before": (0, 0)}, ["after", "before"]),
        ({"after": (None, 0), "before": (None, 0)}, ["after", "before"]),
        ({"after": (1, 200), "before": (0, 0)}, ["after", "before"]),
        ({"run_1": (0, None), "run_2": (1, None)}, ["run_1", "run_2"]),
        ({"rank_16": (None, None), "rank_8": (None, None)}, ["rank_16", "rank_8"]),
        ({"rank_0": (0, 0), "rank_1": (0, 0)}, ["rank_0", "rank_1"]),
    ],
)
def test_folders_are_joined_only_if_they_hold_different_ranks_of_one_job(tmp_path, files, runs):
    for folder, (rank, at) in files.items():
        save(tmp_path / "logs" / folder / "t.json", rank, at=at)
    assert [place[:2] for place in places(tmp_path / "logs")] == [(run, 0) for run in runs]


def test_joined_folders_are_noted_and_still_selected_by_their_names(tmp_path):
    folders = [save(tmp_path / f"logs/rank_{rank}/t.json", rank).parent for rank in (0, 1)]
    run = stepscope.load(*folders)
    assert "The folders rank_0, rank_1 hold different ranks of one job, so they are one run, logs." in run.steps().notes
    for choice, ranks in (({"run": "rank_1"}, [1]), ({"worker": "t"}, [0, 1]), ({"worker": "rank_0/t"}, [0])):
        for summary in (run.summary(**choice), stepscope.load(tmp_path / "logs", **choice).summary()):
            assert [row["rank"] for row in summary.rows("traces")] == ranks
    assert rows(stepscope.load(dict(zip("ab", folders, strict=True))), PLACES) == [("a", 0, 0), ("b", 0, 1)]


def gpu(name):
    return {"deviceProperties": [{"id": 0, "name": name}]}


@pytest.mark.parametrize(
    ("first", "second", "span", "note"),
    [
        ({"rank": 0, "at": 0}, {"rank": 1, "at": 3 * DAY}, 1, "recorded up to 3 days apart"),
        ({"rank": 0, "at": 0}, {"rank": 1, "at": 8 * 3600}, 0, "are 8 hours apart"),
        ({"rank": 0, "at": 0, "host_name": "h"}, {"rank": 1, "at": 3600, "host_name": "h"}, 1, "60 minutes"),
        ({"rank": 0}, {"rank": 1, "world": 4}, 1, "world sizes differ (2, 4)"),
        ({"at": 0}, {"at": 100, "pid": 101}, 1, "100 s apart"),
        ({"at": 0}, {"at": 1}, 1, "1.00 s apart"),
        ({"at": 0}, {"at": 1, "pid": 101}, 0, "pool all 2 workers"),
        ({}, {}, 0, "no ranks and no dates"),
        (gpu("A100"), gpu("H100"), 1, "devices differ"),
        ({"rank": 0, "world": 1}, {}, 1, "some have ranks and others none"),
        ({"rank": 0}, {}, 0, "pool all 2 workers"),
    ],
)
def test_files_of_one_folder_are_parted_by_their_content(tmp_path, first, second, span, note):
    save(tmp_path / "a.json", **first)
    save(tmp_path / "b.json", **second)
    assert [place[1] for place in places(tmp_path)] == [0, span]
    assert note in " ".join(stepscope.load(tmp_path).kernels().notes)


def test_days_are_told_apart_where_compression_hides_the_base_time(tmp_path):
    for rank in (0, 1):
        events = [each | {"ts": each["ts"] + rank * 3 * DAY * 10**6 + 0.125} for each in training(400)]
        text = kineto(events, distributedInfo={"rank": rank})
        text = text.replace(b'"traceName"', b'"baseTimeNanoseconds": %d, "traceName"' % BASE_NS)
        write(tmp_path / f"{rank}.json.gz", gzip.compress(text, 1))
    assert [row["span"] for row in stepscope.ls(tmp_path).rows()] == [0, 1]


@pytest.mark.parametrize(
    ("name", "events", "at", "what"),
    [
        ("coordinator.json", [frame("loop.py(1): poll", 0, 9000)], 9 * DAY, "front end"),
        ("h_7.async_llm.1775083550000.pt.trace.json", [op("aten::stack", 0, 9000)], None, "front end"),
        ("driver.json", [op("aten::stack", 0, 9000)], 1, "no rank"),
        ("capture_traces/bs_32.json", training(), 0, "capture of graphs"),
        ("warm.json", [annotation("capture_32_FULL", 0, 50), *training()], 0, "capture of graphs"),
        ("all.json", merged(), 0, "merged copy"),
    ],
)
def test_what_is_no_rank_is_set_aside_until_it_is_asked_for(tmp_path, name, events, at, what):
    logs = tmp_path / "logs"
    for rank in (0, 1):
        save(logs / f"r{rank}.json", rank, at=0)
    path = save(logs / name, events=events, at=at)
    assert places(logs) == [("logs", 0, 0), ("logs", 0, 1)]
    [listed] = (row for row in stepscope.ls(logs).rows() if row["status"] == "aside")
    with stepscope.Catalog(logs) as catalog:
        catalog.wait()
        for run in (stepscope.load(logs), catalog.load()):
            summary = run.summary()
            assert len(summary.rows("traces")) == 2
            assert [note for note in summary.notes if what in note and path.name in note]
            assert {row["path"] for row in run.summary(worker=listed["worker"]).rows("traces")} == {str(path)}
    assert path.name in cli("summary", logs, "--worker", listed["worker"], "--format", "json").out
    assert "choose from 0, 1" in cli("summary", logs, "--rank", "7").err
    assert "Set aside" not in cli("summary", path).out
    assert "Set aside" in cli("diff", logs, logs).out
    assert cli("export", logs, "-o", tmp_path / "out.json").status == 0


def test_a_merged_file_is_kept_where_ranks_are_missing_beside_it(tmp_path):
    save(tmp_path / "r0.json", 0)
    save(tmp_path / "all.json", 0, events=merged())
    assert rows(stepscope.load(tmp_path), "select span, rank from traces") == [(0, 0), (1, 0), (1, 1)]


def test_a_worker_with_no_steps_does_not_set_the_step_and_notes_name_it(tmp_path):
    save(tmp_path / "r0.json", 0)
    save(tmp_path / "r1.json", 1, events=[frame("loop.py(1): poll", 0, 9000)])
    assert "For rank 1: No device work was recorded" in " ".join(stepscope.load(tmp_path).kernels().notes)
    text = " ".join(cli("summary", tmp_path).out.split())
    assert "Step 100 us" in text
    assert "idle time on the device. (rank 1)" in text


def _tagged():
    return [
        each | {"pid": each["pid"] + 1000 * rank, "args": each["args"] | {"rank": rank}}
        for rank in (0, 1)
        for each in training(2 + rank)
    ]


def _joined():
    closing = {"ph": "X", "cat": "Trace", "name": "PyTorch Profiler (0)", "pid": "Spans", "tid": "P", "dur": 1}
    lists = ([*training(2 + rank), closing | {"ts": training()[0]["ts"]}] for rank in (0, 1))
    return [
        each | {"pid": each["pid"] + rank} if each["pid"] == 100 else each
        for rank, own in enumerate(lists)
        for each in own
    ]


def _labelled(*labels):
    return [each | {"pid": f"{label}{each['pid']}"} for rank, label in enumerate(labels) for each in training(2 + rank)]


@pytest.mark.parametrize(
    ("events", "ranks"),
    [
        (_labelled("[TP00] ", "[TP01] "), [0, 1]),
        (_labelled("[TP00-PP00] ", "[TP00-PP01] "), [0, 1]),
        (_labelled("[TP00-DP00] ", "[TP00-DP01] "), [None, None]),
        (_labelled("rank2_", "rank10_"), [2, 10]),
        (_tagged(), [0, 1]),
        (_joined(), [None, None]),
    ],
)
def test_a_merged_file_is_split_into_its_ranks(tmp_path, events, ranks):
    path = write(tmp_path / "t.json", json.dumps({"distributedInfo": {"rank": 0}, "traceEvents": events}).encode())
    summary = stepscope.load(path).summary()
    assert [row["rank"] for row in summary.rows("traces")] == ranks
    assert [row["steps"] for row in summary.rows("step_time")] == [2, 3]
    assert [row["busy_ns"] for row in summary.rows("devices")] == [80_000, 120_000]
    assert "t.json merges several traces, and is read as 2 workers." in summary.notes
    if ranks[1]:
        assert rows(stepscope.load(path, rank=ranks[1]), "select rank from traces") == [(ranks[1],)]


def test_a_programs_own_rank_argument_splits_nothing(tmp_path):
    path = save(tmp_path / "t.json", 1, events=[op("send", 0, 1, rank=0), op("send", 1, 1, rank=3), *training()])
    assert rows(stepscope.load(path), "select rank from traces") == [(1,)]


@pytest.mark.parametrize(
    ("hosts", "spans"), [("aaaa", [1, 1, 1, 0]), ("aabb", [1, 1, 1, 0]), ("aaab", [0, 0, 0, 0])], ids=str
)
def test_ranks_on_one_host_that_do_not_overlap_are_not_one_recording(tmp_path, hosts, spans):
    for rank, host in enumerate(hosts):
        save(tmp_path / f"rank{rank}.json", rank, 4, at=0 if rank == 3 else 300, host_name=host)
    assert [span for _, span, _ in sorted(places(tmp_path), key=lambda place: place[2])] == spans


@pytest.mark.parametrize(("apart", "warned"), [(0, []), (20, [2])])
def test_summary_warns_of_a_rank_that_proves_to_be_recorded_apart(tmp_path, apart, warned):
    for rank in range(3):
        save(tmp_path / f"rank{rank}.json", rank, 3, at=apart * (rank == 2), host_name="a")
    checks = stepscope.load(tmp_path).summary().rows("checks")
    assert [row["trace_id"] for row in checks if row["check"] == "recorded-apart"] == warned


def test_summary_warns_of_a_rank_that_matches_no_collective(tmp_path):
    other = json.loads(json.dumps(training()).replace("AllReduce", "Broadcast").replace("all_reduce", "broadcast"))
    other = [each | {"name": each["name"].replace("allreduce", "broadcast")} for each in other]
    for rank in range(3):
        save(tmp_path / f"rank{rank}.json", rank, 3, events=other if rank == 2 else None)
    checks = stepscope.load(tmp_path).summary().rows("checks")
    assert [row["trace_id"] for row in checks if row["check"] == "unmatched-rank"] == [2]


def test_a_note_says_which_span_is_which_stage(tmp_path):
    for stage in ("EXTEND", "DECODE"):
        save(tmp_path / f"1790000001.5-TP-0-{stage}.trace.json", 0)
    assert any("span 0 is DECODE, span 1 is EXTEND" in note for note in stepscope.load(tmp_path).steps().notes)
