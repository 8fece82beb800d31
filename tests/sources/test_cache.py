"""The cache may save time, and may do nothing else."""

import os
import random
import subprocess
import sys

import pytest
from generate import write_trace
from support import cli, kineto, rows, strict_json, training, write

import stepscope
from stepscope.engine import reading
from stepscope.sources import cache, scratch
from stepscope.sql.tables import TABLES


@pytest.fixture
def trace(tmp_path):
    return write(
        tmp_path / "logs" / "trace.json", kineto(training(), distributedInfo={"rank": 2}).replace(b"_nn", b"\xff")
    )


@pytest.fixture
def reads(monkeypatch):
    paths, read = [], reading.read
    monkeypatch.setattr(reading, "read", lambda content, *rest: paths.append(content.path) or read(content, *rest))
    return paths


def everything(path, **options):
    run = stepscope.load(path, **options)
    return run.summary().to_dict(), run.health().to_dict(), [rows(run, f"from {schema.name}") for schema in TABLES]


def summary(path, **options):
    return stepscope.load(path, **options).summary().to_dict()


def test_the_second_load_reads_no_text_and_answers_the_same(trace, reads):
    assert everything(trace) == everything(trace)
    assert len(reads) == 1
    assert os.listdir(trace.parent) == [trace.name]


def test_no_cache_neither_reads_nor_writes(trace, reads, cache_folder):
    stepscope.load(trace, cache=False)
    assert os.listdir(cache_folder) == []
    stepscope.load(trace)
    stepscope.load(trace, cache=False)
    assert len(reads) == 3


def test_a_rewrite_with_the_same_size_and_date_is_noticed(trace):
    before, status = summary(trace), trace.stat()
    trace.write_bytes(trace.read_bytes().replace(b'"dur": 30', b'"dur": 31'))
    os.utime(trace, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert summary(trace) == summary(trace, cache=False) != before


def test_another_version_rebuilds(trace, reads, monkeypatch):
    stepscope.load(trace)
    monkeypatch.setattr(cache, "_VERSION", -1)
    stepscope.load(trace)
    assert len(reads) == 2


def test_any_corruption_rebuilds(trace, cache_folder, reads):
    right = summary(trace)
    [entry] = cache_folder.iterdir()
    whole, chance = entry.read_bytes(), random.Random(0)
    flips = [*chance.sample(range(len(whole)), 60), *range(len(whole) - 12, len(whole))]
    spoiled = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in flips]
    spoiled += [b"", whole[:5], whole[:-1], whole[: len(whole) // 2], whole + b"\0", bytes(len(whole))]
    for content in spoiled:
        entry.unlink()
        entry.write_bytes(content)
        assert summary(trace) == right
    assert len(reads) == len(spoiled) + 1


def test_an_unusable_cache_is_no_error(trace, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_CACHE_DIR", str(trace / "under a file"))
    assert everything(trace) == everything(trace, cache=False)


def test_the_cache_keeps_to_its_size_dropping_the_least_recently_used(tmp_path, cache_folder, monkeypatch, reads):
    a, b, c = (write(tmp_path / name, training()) for name in "abc")
    stepscope.load(a)
    [entry] = cache_folder.iterdir()
    monkeypatch.setenv("STEPSCOPE_CACHE_BYTES", str(entry.stat().st_size * 5 // 2))
    bystander = write(cache_folder / "not ours", bytes(100_000))
    stepscope.load(b)
    for entry in cache_folder.iterdir():
        os.utime(entry, (1, 1))
    for path in (a, c, a, b):
        stepscope.load(path)
    assert reads == [str(path) for path in (a, b, c, b)]
    assert len(list(cache_folder.iterdir())) == 3
    assert bystander.exists()


def test_processes_that_fill_it_at_once_all_answer_rightly(trace, cache_folder):
    command = [sys.executable, "-m", "stepscope", "summary", trace, "--format", "json"]
    running = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(5)]
    assert [strict_json(process.communicate()[0]) for process in running] == [summary(trace, cache=False)] * 5
    assert len(os.listdir(cache_folder)) == 2  # the tables and the answer


@pytest.mark.parametrize("ending", [b"", b'{"ph":' * 2000], ids=["whole", "past a limit"])
def test_a_scan_begun_during_start_up_gives_the_same_answer(tmp_path, ending):
    write_trace(path := tmp_path / "t.json", events=14_000)
    text = path.read_bytes().replace(b"aten::gelu", b"\xff")
    path.write_bytes(text[: text.rindex(b"  {")] + ending if ending else text)
    early, ordinary = (cli("summary", each, "--format", "json", "--no-cache") for each in (path, tmp_path))
    assert (early.status, early.out, early.err) == (2 * bool(ending), ordinary.out, ordinary.err)


@pytest.mark.parametrize("has_disk", [True, False])
def test_columns_spilled_to_disk_give_the_same_answer(tmp_path, monkeypatch, has_disk):
    write_trace(path := tmp_path / "t.json", events=14_000)
    in_memory = everything(path, cache=False)
    monkeypatch.setattr(scratch, "SPILL_BYTES", 20_000)
    if not has_disk:
        monkeypatch.setattr(scratch.Scratch, "file", lambda _: None)
    assert everything(path) == in_memory
