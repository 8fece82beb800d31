"""The ways in which a large trace is handled, forced on small ones: no answer may change."""

import gc
import mmap
import re
import sys
import time

import large
import numpy as np
import pytest
from generate_dense import write_dense_trace
from generate_long import write_long_trace
from support import TIMELINE_ANALYSES, cli

import stepscope
from stepscope.analyses.memory import compute as memory
from stepscope.cli.arguments import parse
from stepscope.engine.registry import OTHER_COMMANDS
from stepscope.formats.chrome import head_start
from stepscope.model import arrays
from stepscope.sources import content, memory_bound, scratch, trace_file
from stepscope.sources.memory_bound import within_memory

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="arrays spill only there")


@pytest.fixture(scope="module", params=[write_long_trace, write_dense_trace], ids=["cuda", "cpu"])
def trace(request, tmp_path_factory):
    request.param(path := tmp_path_factory.mktemp("large") / "trace.json", 1)
    return path


def answers(trace, out, *flags):
    queries = [["sql", trace, f"select sum(hash(t)) from {table} t"] for table in ("events", "flows", "memory")]
    commands = [
        *([name, trace] for name in TIMELINE_ANALYSES),
        *queries,
        ["diff", trace, trace],
        ["export", trace, "-o", out],
    ]
    outcomes = [cli(*command, "--format", "json", *flags) for command in commands]
    assert {outcome.status for outcome in outcomes} == {0}
    return [outcome.out for outcome in outcomes], out.read_bytes()


def test_spilling_and_pieces_change_no_answer(trace, tmp_path, monkeypatch):
    expected = answers(trace, tmp_path / "out.json")
    monkeypatch.setenv("STEPSCOPE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(scratch, "SPILL_BYTES", 100_000)
    monkeypatch.setattr(head_start, "_MOST_BATCH_BYTES", 100_000)
    monkeypatch.setattr(content, "CHUNK_BYTES", 300_000)
    monkeypatch.setattr(trace_file, "_PIECE_BYTES", 10_001)
    monkeypatch.setattr(arrays, "PIECE_ROWS", 997)
    monkeypatch.setattr(memory_bound, "memory_bytes", lambda: 1_000_000)
    spilled, spill = [], scratch.Spool.spill
    monkeypatch.setattr(scratch.Spool, "spill", lambda *given: spilled.append(spill(*given)))
    assert answers(trace, tmp_path / "out.json") == expected
    assert spilled
    assert cli("summary", trace, "--format", "json", "--no-cache").out == expected[0][0]


@pytest.mark.parametrize(("memory", "spills"), [("", False), ("0", True), ("12M", True)])
def test_less_memory_spills_sooner(trace, monkeypatch, memory, spills):
    monkeypatch.setenv("STEPSCOPE_MEMORY_BYTES", memory)
    monkeypatch.setattr(scratch, "SPILL_BYTES", 12 << 20)
    spilled, spill = [], scratch.Spool.spill
    monkeypatch.setattr(scratch.Spool, "spill", lambda *given: spilled.append(spill(*given)))
    stepscope.load(trace, cache=False)
    assert bool(spilled) == spills


def test_a_bound_that_is_no_size_is_refused(trace, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_MEMORY_BYTES", "lots")
    outcome = cli("summary", trace)
    assert outcome.status == 2
    assert "STEPSCOPE_MEMORY_BYTES" in outcome.err


def test_letting_go_of_pages_loses_nothing(tmp_path):
    space, expected = scratch.Scratch(str(tmp_path)), np.arange(3 * mmap.PAGESIZE)
    with space.file() as file:
        file.truncate(expected.nbytes)
        mapped = space.mapped(file, expected.nbytes, expected.dtype)
    mapped[:], own = expected, expected.copy()
    for part in (mapped[7:-7], mapped[-1:], mapped[:0], own):
        scratch.release_pages(part)
    space.release_pages()
    assert (mapped == expected).all()
    assert (own == expected).all()


def test_a_page_of_many_allocations_says_that_it_is_cut(tmp_path, monkeypatch):
    write_dense_trace(path := tmp_path / "trace.json", 1)
    monkeypatch.setattr(memory, "PAGE_LIMIT", 100)
    run = stepscope.load(path)
    whole, cut = run.memory(), run._analyse("memory", {}, limit=100)
    assert cut.rows("lifetimes") == whole.rows("lifetimes")[:100]
    levels = [[row["allocated_bytes"] for row in each.rows("curve")] for each in (whole, cut)]
    assert len(levels[1]) <= 100
    assert (min(levels[0]), max(levels[0])) == (min(levels[1]), max(levels[1]))
    assert [any("cut to 100 rows" in note for note in each.notes) for each in (whole, cut)] == [False, True]


def mapping_of(array):
    """Its kilobytes that are resident, if it lies in a mapped file."""
    with open("/proc/self/smaps") as file:
        found = re.search(rf"^{array.ctypes.data:x}-\w+ rw-s.*?^Rss: +(\d+)", file.read(), re.MULTILINE | re.DOTALL)
    return found and int(found[1])


@on_linux
def test_arrays_past_the_bound_are_in_files_until_room_is_made(tmp_path, monkeypatch):
    gc.collect()
    monkeypatch.setenv("STEPSCOPE_MEMORY_BYTES", "1G")
    with within_memory(str(tmp_path)):
        first = np.empty(600 << 20, np.uint8)
        monkeypatch.setenv("STEPSCOPE_MEMORY_BYTES", "600M")
        with within_memory(str(tmp_path)):
            second, small = np.zeros(1 << 20), np.zeros(100)
            del first
            third = np.zeros(1 << 20)
    assert [mapping_of(each) is not None for each in (second, small, third)] == [True, False, False]
    assert not second.any()
    assert not list(tmp_path.iterdir())


@on_linux
@pytest.mark.parametrize(("folder", "is_mapped"), [("", True), ("absent", False)])
def test_a_spilled_array_behaves_as_any_other(tmp_path, monkeypatch, folder, is_mapped):
    monkeypatch.setenv("STEPSCOPE_MEMORY_BYTES", "12M")
    with within_memory(str(tmp_path / folder), share=100):
        values = np.arange(1 << 18)
    assert (mapping_of(values) is not None) == is_mapped
    assert mapping_of(np.arange(1 << 18)) is None  # the caller's own arrays are left alone
    values.resize(1 << 19, refcheck=False)
    assert (values == np.append(np.arange(1 << 18), np.zeros(1 << 18))).all()


@on_linux
def test_mapped_pages_are_dropped_as_they_add_up(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_MEMORY_BYTES", "12M")
    monkeypatch.setattr(memory_bound._watcher, "_others", 0)
    with within_memory(str(tmp_path), share=100):
        column, array = scratch.Scratch(str(tmp_path)).full(1 << 20, 7, np.int64), np.full(1 << 20, 8)
        for _ in range(1000):
            if mapping_of(column) < 1000 and mapping_of(array) < 1000:
                break
            time.sleep(0.01)
        else:
            pytest.fail("they stayed resident")
    assert (column.min(), column.max(), array.min(), array.max()) == (7, 7, 8, 8)


def test_the_benchmark_of_large_traces_runs_every_command_that_reads_them(tmp_path):
    cases = large.commands(tmp_path / "trace.json", tmp_path).values()
    assert {parse([*map(str, case)]).command for case in cases} == {*TIMELINE_ANALYSES, *OTHER_COMMANDS}
