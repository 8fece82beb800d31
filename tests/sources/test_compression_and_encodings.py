"""Compression, encodings, limits, and input that is no trace."""

import gzip
import json
import os
import random
import sys
import threading
import zlib

import pytest
from support import checks, cli, damage, kineto, load, op, rows, training, write

import stepscope
from stepscope.sources import content

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

EVERYTHING = "select * from events order by id"
TEXT = kineto([*training(), op("中文 😀", 400, 1)]).replace(b"\\u4e2d\\u6587 \\ud83d\\ude00", "中文 😀".encode())


def noisy_trace(count):
    chance = random.Random(0)
    return kineto([op(f"op{chance.getrandbits(60):x}", index * 10, chance.randint(1, 9)) for index in range(count)])


@pytest.mark.parametrize(
    ("saved", "kinds"),
    [
        (gzip.compress(TEXT), set()),
        (gzip.compress(TEXT[:333]) + gzip.compress(b"") + gzip.compress(TEXT[333:]), set()),
        (gzip.compress(TEXT[:1]) + gzip.compress(TEXT[1:]) + bytes(512), set()),
        (gzip.compress(gzip.compress(TEXT)), set()),
        (zstd.compress(TEXT), set()),
        (b"\x50\x2a\x4d\x18\x01\0\0\0x" + zstd.compress(TEXT[:500]) + zstd.compress(TEXT[500:]), set()),
        (TEXT.replace(b"\n", b"\r\n"), set()),
        (b"\xef\xbb\xbf" + TEXT.replace(b"\n", b"\r\n"), {"encoding"}),
        *(
            (TEXT.decode().encode(name), {"encoding"})
            for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be")
        ),
        (gzip.compress(("\ufeff" + TEXT.decode()).encode("utf-16-be")), {"encoding"}),
        (gzip.compress(TEXT) + b"garbage", {"trailing-data"}),
        (gzip.compress(TEXT)[:-5], {"cut-compression"}),
        (gzip.compress(TEXT)[:-8] + bytes(8), {"corrupt-compression"}),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else "-".join(value) or "clean",
)
def test_however_it_was_saved_it_reads_the_same(saved, kinds):
    run = load(saved)
    assert rows(run, EVERYTHING) == rows(load(TEXT), EVERYTHING)
    assert set(damage(run)) == kinds


def test_members_that_end_at_any_distance_from_a_read(monkeypatch):
    saved = b"".join(gzip.compress(TEXT[start : start + 700]) for start in range(0, len(TEXT), 700))
    whole = load(TEXT).summary().rows("devices")
    for size in range(4, 40):
        monkeypatch.setattr(content, "CHUNK_BYTES", size)
        run = load(saved)
        assert (run.summary().rows("devices"), damage(run)) == (whole, {})


def test_cut_gzip_keeps_all_that_can_be_inflated():
    saved = gzip.compress(noisy_trace(60))
    for cut in range(150, len(saved) - 60, 23):
        text = zlib.decompressobj(31).decompress(saved[:cut])
        run = load(saved[:cut])
        assert run.summary().rows("traces")[0]["events"] == text.count(b"\n  }")
        assert set(damage(run)) == {"truncated", "cut-compression"}


@pytest.mark.parametrize("zeros", [17, 8192, 3_000_000])
def test_zeros_after_a_cut_invent_no_events(zeros):
    saved = gzip.compress(noisy_trace(3000))[:20_000].rstrip(b"\0")
    assert rows(load(saved + bytes(zeros)), EVERYTHING) == rows(load(saved), EVERYTHING)


def test_a_flipped_bit_never_costs_what_came_before_it():
    saved, chance = gzip.compress(kineto(training(400))), random.Random(0)
    for at in chance.sample(range(2000, len(saved) - 8), 25):
        run = load(saved[:at] + bytes([saved[at] ^ 1 << chance.randrange(8)]) + saved[at + 1 :])
        assert run.summary().rows("traces")[0]["events"] >= zlib.decompressobj(31).decompress(saved[:at]).count(
            b"\n  }"
        )


def test_cut_zstd_keeps_its_whole_blocks():
    saved = zstd.compress(noisy_trace(5000))
    run = load(saved[: len(saved) // 2])
    assert 1000 < run.summary().rows("traces")[0]["events"] < 2500
    assert checks(run)["cut-file"]["level"] == "warning"


@pytest.mark.parametrize("seed", range(8))
def test_gzip_overwritten_part_way_keeps_its_prefix_and_names_the_cause(seed):
    text = noisy_trace(3000)
    saved = gzip.compress(text)
    at = random.Random(seed).randrange(len(saved) // 4, len(saved) - 4000)
    run = load(saved[:at] + gzip.compress(text[::-1])[at : at + 3000] + saved[at + 3000 :])
    intact = zlib.decompressobj(31).decompress(saved[:at]).count(b"\n  }")
    found, true = (
        rows(each, "select name, start_ns, duration_ns from events order by id") for each in (run, load(text))
    )
    assert found[:intact] == true[:intact]
    assert len(found) <= intact + 1
    assert "several ranks" in checks(run)["corrupt-compression"]["advice"]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (b"", "empty"),
        (b" \n", "empty"),
        (gzip.compress(b""), "empty"),
        (b"\x1f\x8b\x08", "cut or corrupt"),
        (b"\x1f\x8b" + bytes(range(200)), "cut or corrupt"),
        (random.Random(1).randbytes(5000), "binary"),
        (b"{" + random.Random(1).randbytes(5000), "not a trace"),
        (b"[" + random.Random(1).randbytes(5000), "not a trace"),
        (b"loss 0.3\n", "not a trace"),
        (b"[INFO] starting\n", "not a trace"),
        (b'{"lr": 0.1}', "traceEvents"),
        (b'{"traceEvents": 3}', "traceEvents"),
        (b'[{"lr": 0.1}, 2]', "no trace events"),
        (b'{"schemaVersion": 1, "devicePro', "cut off"),
        (b'{"schema": "1.0.1", "nodes": [{"id": 1}]}', "execution trace"),
        (gzip.compress(b"[[-1, 1, 512, 7], [3, 1, 8, 7]]"), "memory timeline"),
        (b"[[1, 2, 3, 4, 5], [[0, 1], [2, 3]]]", "memory timeline"),
        (b"[[1, 2], [[0, 1], [2, 3]]]", "memory timeline"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b'[{"ph": "X", "args": {"a": ' + b"[" * 100_000, "1,000 levels"),
        (b'[{"ph": "X", "name": "a"b", "args": {"a": ' + b"[" * 100_000, "1,000 levels"),
        (b'{"a": ' * 100_000, "1,000 levels"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
@pytest.mark.parametrize("command", ["summary", "repair"])
def test_what_is_no_trace_gets_one_line(tmp_path, saved, cause, command):
    path = write(tmp_path / "input.json", saved)
    outcome = cli(command, path, *(["-o", tmp_path / "out.json"] if command == "repair" else []))
    assert (outcome.status, outcome.out) == (2, "")
    [line] = outcome.err.splitlines()
    assert str(path) in line
    assert cause in line
    assert os.listdir(tmp_path) == ["input.json"]


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(stepscope.StepscopeError, match=r"absent\.json: no such file"):
        stepscope.load(tmp_path / "absent.json")


def test_a_string_past_the_limit_is_refused():
    with pytest.raises(stepscope.StepscopeError, match="128 MiB"):
        load(b'[{"ph": "X", "name": "' + b"a" * (129 << 20) + b'"}]')


def test_values_just_within_the_limits_are_read():
    deep = "[" * 990 + "]" * 990
    event = f'{{"ph": "X", "name": "{"a" * 5_000_000}", "args": {{"a": {deep}}}}}'
    run = load(f'{{"x": {deep}, "traceEvents": [{event}]}}'.encode())
    assert rows(run, "select length(name), length(args) from events") == [(5_000_000, 1986)]


def test_a_decompression_bomb_is_refused():
    with pytest.raises(stepscope.StepscopeError, match="expands more than 500 times"):
        load(zstd.compress(b"[") + zstd.compress(b" " * (1 << 26)) * 999)


def test_the_size_limit_can_be_set(monkeypatch):
    monkeypatch.setenv("STEPSCOPE_MAX_BYTES", "1K")
    with pytest.raises(stepscope.StepscopeError, match="exceeds 1,024 bytes"):
        load(TEXT)
    monkeypatch.setenv("STEPSCOPE_MAX_BYTES", "lots")
    with pytest.raises(stepscope.StepscopeError, match="must be a size"):
        load(TEXT)


@pytest.mark.parametrize("saved", [b"[]", b'{"traceEvents": []}', json.dumps({"traceEvents": [{}]}).encode()])
def test_a_trace_with_no_events_says_so(saved):
    assert checks(load(saved))["empty"]["level"] == "warning"


def test_a_pipe_is_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(gzip.compress(TEXT),), daemon=True).start()
    assert rows(stepscope.load(pipe), EVERYTHING) == rows(load(TEXT), EVERYTHING)
