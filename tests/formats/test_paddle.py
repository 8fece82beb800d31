"""Paddle's two formats: a real CPU recording, a synthetic GPU one, and the corpus."""

import gzip
import json
import random
import re

import pytest
from generate_paddle import as_protobuf, steps, write_twins
from support import CORPUS, ROOT, damage, load, one, rows

import stepscope

RECORDED = {
    path.suffixes[-2][1:]: gzip.decompress(path.read_bytes()) for path in (ROOT / "tests/fixtures/paddle").iterdir()
}
AWKWARD_NAMES = ['say "hi"', r"C:\temp\new", "ends\\", "two\nlines", 'a", "pid": 1, "x": "b', "数据[1.000 us]", ""]
TWINS = sorted((CORPUS / "paddle").glob("*/*.pb")) or [None]
TREE = """
    select e.name, e.kind, e.category, e.step, e.depth, p.name, o.name, e.family, origin_ns + e.start_ns, e.duration_ns
    from traces, events e left join events p on p.id = e.parent_id left join events o on o.id = e.op_id
    order by e.category, e.name, e.start_ns, e.depth"""
MEMORY = "select size_bytes, allocated_bytes, m.device_id, address, is_reservation, e.name"
MEMORY += " from memory m left join events e on id = event_id order by all"


def assert_twins_agree(text, binary):
    from_text, from_binary = rows(text, TREE), rows(binary, TREE)
    assert [row[:-2] for row in from_text] == [row[:-2] for row in from_binary] != []
    for (*_, start, duration), (*_, true_start, true_duration) in zip(from_text, from_binary, strict=True):
        assert abs(start - true_start) < 1000
        assert abs(duration - true_duration) <= 1 + true_duration / 2**23
    assert rows(text, MEMORY) == rows(binary, MEMORY)


def test_recorded_twins_agree():
    assert_twins_agree(load(RECORDED["json"]), load(RECORDED["pb"]))


def test_synthetic_gpu_twins_agree(tmp_path):
    text, binary = map(stepscope.load, write_twins(tmp_path, 3, 20))
    assert_twins_agree(text, binary)
    assert one(binary, "select count(op_id), count(distinct step) from events where kind = 'kernel'") == (180, 3)
    assert one(
        binary,
        "select distinct args->>'grid', args->>'theoretical achieved occupancy %' from events where kind = 'kernel'",
    ) == ("[64,2,1]", "25.0")
    assert [run.summary().rows("devices")[0]["name"] for run in (text, binary)] == ["Synthetic GPU"] * 2


@pytest.mark.corpus
@pytest.mark.parametrize("path", TWINS, ids=lambda path: path and path.parent.name)
def test_corpus_twins_agree(path):
    assert_twins_agree(stepscope.load(path.with_suffix(".json")), stepscope.load(path))


@pytest.mark.corpus
@pytest.mark.parametrize("folder", ["v262_shapes", "v331_shapes"])
def test_shapes_and_stacks_move_up_to_their_operator(folder):
    run = stepscope.load(CORPUS / "paddle" / folder)
    found = rows(
        run, "select distinct kind from events where (args->>'input_shapes') like '%[[%' and (args->>'callstack') <> ''"
    )
    assert found == [("op",)]


@pytest.mark.parametrize("form", ["json", "pb"])
def test_names_phases_and_threads(form):
    run = load(RECORDED[form])
    assert [
        name
        for (name,) in rows(run, "select name from events where kind = 'annotation' and step = 3 order by start_ns")
    ] == AWKWARD_NAMES
    phases = rows(run, "select role, name from events where kind = 'phase' and step = 3 order by start_ns")
    assert [role for role, _ in phases] == ["data-loading", "module", "backward", "optimizer"]
    assert phases[1][1] == "Sequential"
    assert rows(run, "select step, partial from steps") == [(2, False), (3, False), (4, False)]
    assert (
        one(run, "select t.name from events e join tracks t using (track_id) where kind = 'step' limit 1")
        == "MainThread"
    )


@pytest.mark.parametrize("key", [b"span_index", b"span_indx"])
def test_both_spellings_of_the_span(key):
    assert one(load(RECORDED["json"].replace(b'"span_index": "0"', b'"%s": "4"' % key)), "select span from traces") == 4


def test_a_repaired_or_saved_again_file_keeps_its_names(tmp_path):
    original = load(RECORDED["json"])
    original.repair(repaired := tmp_path / "repaired.json")
    for text in (repaired.read_bytes(), json.dumps(json.loads(repaired.read_bytes()), indent=4).encode()):
        assert rows(load(text), TREE) == rows(original, TREE)
        assert damage(load(text)) == {}


@pytest.mark.parametrize("form", ["json", "pb"])
def test_a_cut_keeps_what_came_before_it(form):
    names, counts = "select name from events order by id", []
    whole = rows(load(RECORDED[form]), names)
    for cut in range(400, len(RECORDED[form]) * 3 // 4, len(RECORDED[form]) // 23):
        run = load(RECORDED[form][:cut])
        kept = rows(run, names)
        assert kept == whole[: len(kept)]
        assert "truncated" in damage(run)
        assert rows(run, "from steps where not partial") == []
        counts.append(len(kept))
    assert counts == sorted(counts)
    assert counts[-1] > len(whole) / 2


def test_a_protobuf_cut_at_any_byte_keeps_exactly_the_whole_nodes():
    data = as_protobuf(steps(1, 1))
    runs = [load(data[:cut]) for cut in range(10, len(data), 3)]
    counts = [len(run._traces.subjects()[0].trace.events) for run in runs]
    assert counts == sorted(counts)
    for count, run in dict(zip(counts, runs, strict=True)).items():
        assert run.summary().rows("traces")[0]["events"] == count
    assert sorted(set(counts)) == [*range(9), 9, 12, 13, 14, 17, 18, 19, 22, 23]


def test_a_corrupt_protobuf_is_read():
    chance, data = random.Random(0), as_protobuf(steps(2, 2))
    for _ in range(80):
        at = chance.randrange(12, len(data))
        assert repr(load(data[:at] + chance.randbytes(2) + data[at + 2 :]).summary())


def test_an_event_that_lacks_a_field_costs_only_its_node():
    data = as_protobuf(steps(2, 2))
    call = re.search(rb"\x0a\x10cudaLaunchKernel\x10", data)
    run = load(data[: call.end() - 1] + b"\x78" + data[call.end() :])  # its start becomes field 15
    count = "select count(*) from events"
    assert 0 < one(load(data), count) - one(run, count) <= 3
    assert damage(run) == {"unreadable-text": 1}
