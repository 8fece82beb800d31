"""Holes, as a crashed file server leaves them: each is reported, costs only what it touches, and invents nothing."""

import gzip
import json
import random
from functools import cache
from types import SimpleNamespace

import generate_paddle
import numpy as np
import pytest
import synthetic_gaudi
import synthetic_nsight
import synthetic_xla
from support import CORPUS, checks, damage, kineto, load, op, strict_json, training, write

import stepscope
from stepscope import _native
from stepscope.cli.main import main
from stepscope.engine import reading
from stepscope.model.damage import Damage
from stepscope.model.errors import StepscopeError
from stepscope.sources.content import Content
from stepscope.sources.listing import open_source
from stepscope.sources.scratch import Scratch

EVENTS = training(12)
LAYOUTS = {
    "kineto": kineto(EVENTS, deviceProperties=[{"id": 0, "name": "A100"}], distributedInfo={"rank": 0}),
    "compact": json.dumps({"a": "b", "traceEvents": EVENTS, "z": "y"}, separators=(",", ":")).encode(),
    "indented list": json.dumps(EVENTS, indent=2).encode(),
}
# With each, the length from which every hole must be noticed. A shorter one can spell another name or number.
FILLERS = {
    "zeros": (b"\0", 4),
    "ones": (b"\xff", 4),
    "random": (None, 80),
    "spaces": (b" ", 128),
    "newlines": (b"\n", 128),
    "letters": (b"x", 64),
    "digits": (b"7", 64),
    "log": (b"INFO step 12 done, loss: 0.25\n", 160),
}


def filling(filler, length, chance):
    pattern = FILLERS[filler][0]
    return (pattern * (length // len(pattern) + 1))[:length] if pattern else chance.randbytes(length)


def overwritten(text, start, patch):
    return (text[:start] + patch + text[start + len(patch) :])[: len(text)]


def scan(text, piece=1 << 20, seams=()):
    scanner = _native.Scanner(True, known_seams=list(seams))
    for start in range(0, len(text), piece):
        scanner.feed(text[start : start + piece])
    columns = {name: np.asarray(part).tolist() for name, part in (scanner.finish() | scanner.take_batch()).items()}
    if scanner.seams and not seams:
        return scan(text, piece, scanner.seams)
    times = zip(columns["slices.start"], columns["slices.duration"], strict=True)
    return SimpleNamespace(
        times=dict(zip(columns["slices.offset"], times, strict=True)),
        faults=list(zip(*(columns[f"fault.{part}"] for part in ("kind", "offset", "length")), strict=True)),
        lost_bytes=scanner.lost_bytes,
        is_cut=not scanner.is_event_list_closed,
        rewritten=bytes(scanner.take_rewritten()),
    )


def warns(result):
    skipped = (Damage.UNREADABLE_TEXT, Damage.NOT_AN_EVENT, Damage.TRAILING_DATA)
    return result.is_cut or any(kind in skipped for kind, *_ in result.faults)


@cache
def spans(layout):
    text = LAYOUTS[layout]
    return {
        range(start, json.JSONDecoder().raw_decode(text.decode(), start)[1]): times
        for start, times in scan(text).times.items()
    }


def read(path):
    return [trace for trace, _ in reading.read(Content(open_source(str(path))), Scratch())]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("filler", FILLERS)
def test_any_hole_is_reported_and_costs_only_the_events_that_it_touches(filler, layout):
    chance, text = random.Random(filler + layout), LAYOUTS[layout]
    for trial in range(250):
        length = int(2 ** chance.uniform(2, 12))
        start = chance.choice([0, len(text) - length]) if trial % 25 == 0 else chance.randrange(len(text) - length)
        holed = overwritten(text, start, filling(filler, length, chance))
        result, end, case = scan(holed), start + length, (start, length)
        outside = {span.start: times for span, times in spans(layout).items() if span.stop <= start or span[0] >= end}
        assert result.times.items() >= outside.items(), case
        if length >= FILLERS[filler][1]:
            is_past_the_events = start >= max(span.stop for span in spans(layout))
            assert warns(result) or (is_past_the_events and len(outside) == len(EVENTS)), case
        if len(result.times) < len(EVENTS):
            assert warns(result), case
        if length >= 256:
            # What is left of an event that the hole touched may be read only if its times were spared.
            assert set(result.times.values()) <= set(spans(layout).values()), case
            assert result.lost_bytes or result.is_cut or len(result.times) == len(EVENTS), case
        if trial % 10 == 0:
            assert scan(holed, chance.choice([1, 7, 100, 4096])) == result, case
            assert list(scan(result.rewritten).times.values()) == list(result.times.values()), case


@pytest.mark.parametrize("filler", ["zeros", "random", "spaces", "letters"])
def test_a_hole_from_one_name_to_the_next_makes_no_event_of_the_two(filler):
    text = LAYOUTS["kineto"]
    start = text.index(b"aten::mm", 2000) + 4
    end = text.index(b"c10d::", start) + 4
    run = load(overwritten(text, start, filling(filler, end - start, random.Random(1))))
    assert run.sql("select count(*) as n from events").rows() == [{"n": len(EVENTS) - 2}]
    assert checks(run)["lost-bytes"]["level"] == "warning"


@pytest.mark.parametrize(
    ("first", "last"),
    [
        (b'"dur"', b'"name"'),  # keys are repeated
        (b'"name"', b'"ts"'),  # keys are lost
        (b'"pid"', b'"correlation"'),  # an event closes with the brace of another's arguments
        (b'"correlation"', b'"pid"'),
        (b"LaunchKernel", b'"name"'),  # a name takes in a key
        (b"{\n", b"}\n  }"),
    ],
)
def test_a_span_that_was_cut_out_is_noticed_by_its_seam(first, last):
    text = LAYOUTS["kineto"]
    start = text.index(first, text.index(b"cuda_runtime", len(text) // 2))
    result = scan(text[:start] + text[text.index(last, start + 1000) :])
    assert result.lost_bytes
    assert set(result.times.values()) <= set(spans("kineto").values())


@pytest.mark.parametrize(("filler", "length"), [*((each, 3 << 20) for each in FILLERS), ("spaces", 129 << 20)])
def test_a_hole_may_be_of_any_size(filler, length):
    text = LAYOUTS["kineto"]
    start = text.index(b"aten::mm", 2000) + 4
    result = scan(text[:start] + filling(filler, length, random.Random(1)) + text[text.index(b'"ts"', start) :])
    assert len(result.times) == len(EVENTS) - 1
    assert length < result.lost_bytes < length + 400


def test_events_are_found_when_a_cut_joins_their_list_to_a_field_before_it():
    text = LAYOUTS["kineto"]
    run = load(text[: text.index(b'"name"')] + text[text.index(b'"name"', text.index(b"ProfilerStep#1")) :])
    assert run.sql("select count(*) as n from events").rows() == [{"n": len(EVENTS) - 2}]
    assert checks(run)["lost-bytes"]["level"] == "warning"


def test_a_list_that_a_hole_left_open_does_not_take_the_events_after_it():
    text = kineto([op("a", 0, 1, dims=[1, 2]), *EVENTS])
    start = text.index(b"[1, 2]") + 1
    result = scan(overwritten(text, start, b" " * (text.index(b"{", start) - start)))
    assert (len(result.times), result.is_cut) == (len(EVENTS), False)


@pytest.mark.parametrize("filler", ["zeros", "random", "letters"])
@pytest.mark.parametrize(("start", "length"), [(0, 4096), (0, 300_000), (30, 300_000)])
def test_a_rank_whose_start_is_overwritten_is_still_read(tmp_path, filler, start, length):
    text = kineto(training(300))
    write(tmp_path / "a.pt.trace.json", overwritten(text, start, filling(filler, length, random.Random(1))))
    assert checks(stepscope.load(tmp_path))["lost-bytes"]["level"] == "warning"


def test_the_loss_is_told_by_summary_and_repair_and_outlives_repair_and_export(tmp_path, capsys):
    text = LAYOUTS["kineto"].replace(b"aten::mm", b"aten::\x01m", 1)
    path = write(tmp_path / "t.json", overwritten(text, 5000, bytes(2000)))
    found = checks(stepscope.load(path))
    lost_bytes = scan(path.read_bytes()).lost_bytes
    assert 2000 < lost_bytes < 2400
    assert found["lost-bytes"]["message"].startswith(f"Events are missing: {lost_bytes:,} bytes")
    assert "no loss" not in found["repaired"]["message"]
    main(["summary", str(path)])
    assert "Read with care" in capsys.readouterr().out
    main(["repair", str(path), "-o", str(tmp_path / "repaired.json")])
    assert f"Events are missing: {lost_bytes:,} bytes" in capsys.readouterr().out
    assert strict_json((tmp_path / "repaired.json").read_bytes())["stepscope_lost_bytes"] == lost_bytes
    stepscope.load(path).export(tmp_path / "exported.json")
    for name in ("t.json", "repaired.json", "exported.json"):
        assert checks(stepscope.load(tmp_path / name))["lost-bytes"]["message"] == found["lost-bytes"]["message"]


@pytest.mark.parametrize(
    "name",
    [
        b"ab\x01c\0(1): <module>",
        b"cfg.py(0): \x9d\xf8\x02\xff\xfe",
        "数据集的路径很长很长很长很长很长/训练.py(3): f".encode("gbk"),
        b'{"k": "v", "z": "w"}(3): f',
        b'if a == "b":\n\treturn "c"\n',
        b"=" * 80 + b" epoch 1 " + b"=" * 80,
        b"x" * 5000,
    ],
)
def test_what_writers_do_to_names_is_no_loss(name):
    run = load(LAYOUTS["kineto"].replace(b"aten::mm", name, 1))
    assert run.sql("select count(*) as n from events").rows() == [{"n": len(EVENTS)}]
    assert not [check for check in checks(run).values() if check["level"] == "warning"]


def test_layout_and_habits_are_no_loss():
    document = {"a": {"b": [1]}, "traceEvents": EVENTS}
    for text in (
        *(json.dumps(document, indent=indent).encode() for indent in (8, 40, "\t")),
        LAYOUTS["kineto"] + b" " * 100_000,
        LAYOUTS["kineto"].replace(b"  },\n", b"  }," + b" " * 200 + b"\n"),
        LAYOUTS["kineto"].replace(b'"ph": "X"', b'"ph": "X", "ph": "X"'),
        LAYOUTS["kineto"].replace(b"aten::mm", b"a" + b"b" * 100 + b"c"),
    ):
        result = scan(text)
        assert (len(result.times), result.faults) == (len(EVENTS), [])
    for layout in LAYOUTS.values():
        run = load(layout + bytes(5000))
        assert (damage(run), checks(run)["repaired"]["level"]) == ({"padding": 1}, "note")


OTHER_FORMATS = {
    "t.json.gz": lambda _: gzip.compress(kineto(training(3))),
    "t.paddle_trace.pb": lambda _: generate_paddle.as_protobuf(generate_paddle.steps(3, 4)),
    "t.xplane.pb": lambda _: synthetic_xla.xplane(synthetic_xla.tpu_job()),
    "t.csv": lambda _: synthetic_gaudi.as_csv(synthetic_gaudi.event_rows()),
    "t_analyzed_nodes.csv": lambda _: synthetic_gaudi.as_csv(
        synthetic_gaudi.node_rows(*(("TPC", f"n{at}", at, at + 4, 4, 4) for at in range(0, 600, 10)))
    ),
    "t.sqlite": lambda folder: synthetic_nsight.training().write(folder / "whole.sqlite").read_bytes(),
}


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_in_other_formats_lost_events_give_a_warning_or_an_error(tmp_path, name):
    chance, data = random.Random(name), OTHER_FORMATS[name](tmp_path)
    whole = sum(len(trace.events) for trace in read(write(tmp_path / name, data)))
    for filler in [*FILLERS][:6] * 8:
        start, length = chance.randrange(len(data)), int(2 ** chance.uniform(6, 12))
        try:
            traces = read(write(tmp_path / name, overwritten(data, start, filling(filler, length, chance))))
        except StepscopeError:
            continue
        if sum(len(trace.events) for trace in traces) != whole:
            skipped = any(Damage.SKIPPED_ROW in trace.faults.kind for trace in traces)
            told = any(trace.capture.lost_bytes or trace.capture.is_cut for trace in traces)
            assert told or skipped, (filler, start, length)


@pytest.mark.corpus
def test_a_real_rank_with_120_kb_of_zeros():
    text = min((CORPUS / "param/dlrm_kineto").iterdir()).read_bytes()
    holed = overwritten(text, 300_000, bytes(120_000))
    assert scan(holed).times.items() < scan(text).times.items()
    found = checks(load(holed))
    assert found["lost-bytes"]["level"] == "warning"
    assert found["lost-bytes"]["message"].startswith("Events are missing: 120,")
    assert "repaired" not in found
