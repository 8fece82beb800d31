"""Runs, workers and spans; `ls`, `find` and the catalog."""

import gzip
import os
import shutil
import threading

import pytest
from generate_paddle import write_twins
from support import CORPUS, cli, kineto, op, rows, training, write

import stepscope
from stepscope.engine import loading, reading
from stepscope.engine.file_names import is_companion

PLACES = "select run, span, worker, rank from traces"
STAMP = 1_700_000_000_000


@pytest.fixture
def logs(tmp_path):
    root = tmp_path / "logs"
    for rank in (0, 1):
        for span in (0, 1):
            write(
                root / "a" / f"host_{9 - rank}.{STAMP + span * 9000 + rank}.pt.trace.json",
                training(span + 2),
                distributedInfo={"rank": rank},
            )
    write(root / "deep/b" / "anything", gzip.compress(kineto([op("Überraschung", 0, 5)])))
    write(root / "a/config.json", b'{"lr": 1}')
    write(root / "a/train.log", "x\nfalling back for ÜBERRASCHUNG here\n".encode())
    return root


def test_runs_spans_and_ranks(logs):
    run = stepscope.load(logs)
    assert rows(run, PLACES) == [
        ("a", 0, "host_9", 0),
        ("a", 0, "host_8", 1),
        ("a", 1, "host_9", 0),
        ("a", 1, "host_8", 1),
        ("deep/b", 0, "anything", None),
    ]
    assert run.errors == {}


def test_recordings_are_never_pooled_and_workers_not_silently(logs):
    summary = stepscope.load(logs).summary(search="sgemm")
    assert [(row["run"], row["span"], row["calls"]) for row in summary.rows("kernels")] == [("a", 0, 4), ("a", 1, 6)]
    assert "3 recordings" in summary.notes[0]
    assert "pool all 2 workers" in cli("summary", logs, "--run", "a", "--span", "1").out


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--run", "deep/*"], [("anything", 0, 0)]),
        (["--rank", "1"], [("host_8", 0, 2), ("host_8", 1, 3)]),
        (["--worker", "host_9", "--span", "1-"], [("host_9", 1, 3)]),
        (["--rank", "0", "--rank", "5", "--steps", "1,3"], [("host_9", 0, 1), ("host_9", 1, 2)]),
    ],
)
def test_selection(logs, flags, expected):
    query = "select worker, span, count(*) filter (name = 'aten::mm')"
    query += " from traces join events using (trace_id) group by all order by all"
    assert [tuple(row.values()) for row in cli("sql", logs, *flags, query, "--format", "json").json] == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--run", "c"], "choose from a, deep/b"),
        (["--rank", "7"], "rank"),
        (["--steps", "9"], "choose from 1, 2"),
        (["--span", "3-1"], "ranges"),
    ],
)
def test_a_selection_of_nothing_says_what_there_is(logs, flags, message):
    outcome = cli("summary", logs, *flags)
    assert outcome.status == 2
    assert message in outcome.err


def test_roots_globs_and_display_names(logs, tmp_path, monkeypatch):
    def runs(*paths):
        return [
            row["run"]
            for row in cli("sql", *paths, "select distinct run from traces order by 1", "--format", "json").json
        ]

    shutil.copytree(logs, tmp_path / "other/logs")
    shutil.copytree(logs / "a", tmp_path / "lr=0.1")
    monkeypatch.chdir(tmp_path)
    assert runs("logs/a", "other/logs/a") == ["other/logs/a", f"{tmp_path.name}/logs/a"]
    assert runs("before=logs/a", "after=other/logs") == ["after/a", "after/deep/b", "before"]
    assert runs("lr=0.1") == runs("lr=*") == ["lr=0.1"]
    assert runs("logs/**/any*") == ["deep/b"]
    assert rows(stepscope.load({"mine": "logs/deep/b"}), "select run from traces") == [("mine",)]
    assert len(rows(stepscope.load("logs", "logs/a", "logs/a/*.json"), PLACES)) == 5


def test_links_neither_loop_nor_double(logs):
    before = rows(stepscope.load(logs), PLACES)
    for link, target in (
        ("a/loop", logs),
        ("0-latest", logs / "deep"),
        ("dangling", logs / "none"),
        ("self", logs / "self"),
    ):
        (logs / link).symlink_to(target)
    os.mkfifo(logs / "pipe")
    assert rows(stepscope.load(logs), PLACES) == rows(stepscope.load(f"{logs}/**"), PLACES) == before


@pytest.mark.parametrize(
    ("name", "worker", "rank"),
    [
        ("node1.example.com_77.1700000000000.pt.trace.json.gz", "node1.example.com_77", None),
        ("host_77.1700000000000.pt.trace.json.tmp", "host_77", None),
        ("rank-34.Jul_15_10_52_41.1074.pt.trace.json.gz", "rank-34", 34),
        ("dp0_pp0_tp3_dcp0_ep3_rank3.1776116491109655086.pt.trace.json.gz", "dp0_pp0_tp3_dcp0_ep3_rank3", 3),
        ("1760000000-rank-2.1776116491109655086.pt.trace.json.gz", "rank-2", 2),
        ("1760000000.25-TP-5-DECODE.trace.json.gz", "TP-5", 5),
        ("1760000000.25-TP-1-DP-1.trace.json.gz", "TP-1-DP-1", None),
        ("host_apid_7_time_2026_01_01_00_00_00_000000.paddle_trace.json", "host_apid_7", None),
        ("frank2.json", "frank2", None),
    ],
)
def test_file_names(tmp_path, name, worker, rank):
    run = stepscope.load(write(tmp_path / name, training()).parent)
    assert rows(run, "select worker, rank, rank_source from traces") == [
        (worker, rank, None if rank is None else "file name")
    ]


def test_the_content_outranks_the_name_even_at_the_end_of_a_compressed_file(tmp_path):
    text = kineto(training(400)).replace(b'"traceName"', b'"distributedInfo": {"rank": 6}, "traceName"')
    assert rows(
        stepscope.load(write(tmp_path / "rank1.json.gz", gzip.compress(text))), "select rank, rank_source from traces"
    ) == [(6, "header")]


@pytest.mark.parametrize(
    ("files", "spans"),
    [
        ({"rank0": [0, 100], "rank1": [99.9]}, [("rank0", 0), ("rank0", 1), ("rank1", 1)]),
        ({"a_1": [0], "a_2": [1]}, [("a_1", 0), ("a_2", 0)]),
        ({"a_1": [0], "a_2": [4000]}, [("a_1", 0), ("a_2", 1)]),
        ({"x_rank0": [0], "y_rank0": [20]}, [("x_rank0", 0), ("y_rank0", 1)]),
    ],
    ids=["a missing file", "one launch", "two launches", "one rank twice"],
)
def test_spans(tmp_path, files, spans):
    for worker, times in files.items():
        for seconds in times:
            write(tmp_path / f"{worker}.{STAMP + int(seconds * 1000)}.pt.trace.json", training(1))
    assert [(row["worker"], row["span"]) for row in stepscope.ls(tmp_path).rows()] == spans


def test_twins_count_once_and_a_whole_one_replaces_a_cut_one(tmp_path):
    text, binary = write_twins(tmp_path, 2, 2)
    text = text.rename(text.with_name(text.name.replace("20_000000", "20_345678")))
    assert rows(stepscope.load(tmp_path), "select path from traces") == [(str(binary),)]
    assert [row["status"] for row in stepscope.ls(tmp_path).rows()] == ["trace", "twin"]
    binary.write_bytes(binary.read_bytes()[:500])
    assert rows(stepscope.load(tmp_path), "select path from traces") == [(str(text),)]


def test_a_compressed_copy_is_a_twin_but_another_trace_of_that_name_is_not(tmp_path):
    write(tmp_path / "t.json", training())
    for steps, count in ((3, 1), (4, 2)):
        write(tmp_path / "t.json.gz", gzip.compress(kineto(training(steps))))
        assert len(rows(stepscope.load(tmp_path), PLACES)) == count


def test_one_bad_file_is_reported_and_the_rest_load(logs):
    bad = [
        write(logs / "a/w.1.pt.trace.json", b""),
        write(logs / "a/x.pt.trace.json", b'{"traceEvents": [' + b'{"ph":' * 5000),
    ]
    assert set(stepscope.load(logs).errors) == set(map(str, bad))
    outcome = cli("summary", logs, "--format", "json")
    assert len(outcome.json["tables"]["traces"]) == 5
    assert all(str(path) in outcome.err and any(str(path) in note for note in outcome.json["notes"]) for path in bad)
    assert cli("health", logs, "--strict").status == 1


def test_a_directory_with_no_trace(tmp_path):
    write(tmp_path / "et.json", b'{"schema": "1", "nodes": []}')
    outcome = cli("summary", tmp_path)
    assert outcome.status == 2
    assert "no trace was found" in outcome.err
    assert "execution trace" in outcome.err


def test_more_files_than_are_held_open(logs, monkeypatch):
    held = stepscope.load(logs).summary().to_dict()
    monkeypatch.setattr(loading, "MOST_FILES_HELD", 1)
    assert stepscope.load(logs).summary().to_dict() == held


def test_ls_reads_no_file_whole(logs, monkeypatch):
    monkeypatch.setattr(reading, "read", None)
    files = cli("ls", logs, "--format", "json").json["tables"]["files"]
    assert [(row["status"], row["format"]) for row in files if row["span"] != 1] == [("trace", "pytorch")] * 2 + [
        ("skipped", None),
        ("trace", "pytorch"),
    ]
    assert all(row["size_bytes"] == os.path.getsize(row["path"]) for row in files)
    assert "host_9" in cli("ls", logs).out


def test_find(logs):
    def found(**options):
        return [(os.path.basename(row["path"])[:6], row["matches"]) for row in stepscope.find(logs, **options).rows()]

    write_twins(logs / "deep", 1, 3)
    assert found(contains="überRASCHUNG") == [("anythi", 1)]
    assert found(contains="überRASCHUNG", all_files=True) == [("train.", 1), ("anythi", 1)]
    assert found(contains="SGEMM", name="HOST_8") == [("host_8", 2), ("host_8", 3)]
    assert found(contains="layernorm") == found(contains="layernorm", name=".json") == [("worker", 3)]
    assert found(contains="correlation") == []
    assert str(logs / "deep/b/anything") in cli("find", logs, "--name", "anyTHING").out


def states(catalog):
    assert catalog.wait(60)
    return {os.path.basename(row["path"]): (row["state"], row["partial"]) for row in catalog.files()}


def test_the_catalog_follows_a_directory(tmp_path):
    root, text, threads = tmp_path / "later", kineto(training()), threading.active_count()
    with stepscope.Catalog(root) as catalog:
        assert states(catalog) == {"later": ("failed", False)}
        write(root / "a.pt.trace.json", b"")
        write(root / "b.pt.trace.json", text[:900])
        catalog.refresh()
        assert states(catalog) == {"a.pt.trace.json": ("failed", False), "b.pt.trace.json": ("ready", True)}
        earlier = catalog.load()
        assert list(earlier.errors.values()) == ["it is empty"]
        write(root / "a.pt.trace.json", text)
        write(root / "b.pt.trace.json", text)
        catalog.refresh()
        assert set(states(catalog).values()) == {("ready", False)}
        assert catalog.load().summary().to_dict() == stepscope.load(root).summary().to_dict()
        (root / "a.pt.trace.json").unlink()
        catalog.refresh()
        assert list(states(catalog)) == ["b.pt.trace.json"]
    assert threading.active_count() <= threads
    with pytest.raises(stepscope.StepscopeError, match="closed"):
        catalog.refresh()


def test_a_slow_file_blocks_nothing_and_unchanged_files_are_not_read_again(tmp_path, monkeypatch):
    release, fast_is_read, read, paths = threading.Event(), threading.Event(), reading.read, []

    def gated(content, scratch):
        paths.append(content.path)
        release.wait(60) if "slow" in os.path.basename(content.path) else fast_is_read.set()
        return read(content, scratch)

    monkeypatch.setattr(reading, "read", gated)
    for name in ("1slow.json", "2fast.json"):
        write(tmp_path / name, training())
    with stepscope.Catalog(tmp_path, cache=False) as catalog:
        assert fast_is_read.wait(60)
        assert not catalog.wait(0.01)
        assert catalog.files()[0]["state"] == "loading"
        catalog.refresh()
        release.set()
        assert set(states(catalog).values()) == {("ready", False)}
    assert len(paths) == 2


@pytest.mark.corpus
def test_ls_accounts_for_the_whole_corpus():
    files = {row["path"]: row for row in stepscope.ls(CORPUS).rows()}
    data = {str(path) for end in ("json", "gz", "pb", "sqlite") for path in CORPUS.rglob(f"*.{end}")}
    assert {path for path in data if not is_companion(path)} <= files.keys()
    assert [path for path, row in files.items() if row["status"] == "error"] == []
    for line in (CORPUS / "kineto-answers.tsv").read_text().splitlines()[1:]:
        assert files[str(CORPUS / line.split("\t")[0])]["format"] == "pytorch"


def test_a_run_from_the_catalog_outlasts_changes_to_its_files(tmp_path):
    path = write(tmp_path / "logs/a.json", training(3))
    with stepscope.Catalog(path.parent) as catalog:
        catalog.wait()
        run = catalog.load()
        write(path, training(5))
        catalog.refresh()
        catalog.wait()
        assert [len(each.steps().rows("steps")) for each in (run, catalog.load())] == [3, 5]
        path.unlink()
        assert len(run.steps().rows("steps")) == 3


def test_traces_of_several_runs_are_named(tmp_path):
    for run in ("before", "after"):
        write(tmp_path / run / "w.json", training())
    assert "Trace 0 is after, w, span 0; 1 is before, w, span 0." in stepscope.load(tmp_path).steps().notes
