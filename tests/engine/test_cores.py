"""One file on several cores: the results are those of one core, wherever its pieces end."""

import gzip
import itertools
import json
import os
import random
import resource
import threading
import time

import generate
import generate_paddle
import numpy as np
import pytest
from support import CORPUS, cli, kineto, op, training, write

import stepscope
from stepscope import _native
from stepscope.engine.threads import in_parallel
from stepscope.formats.chrome import feeding
from stepscope.model import cores
from stepscope.model.errors import FileError
from stepscope.sources.content import Content, FileRange
from stepscope.sources.source import LocalSource

EVENTS = training(30)
DECOY = {"ph": "X", "name": "decoy", "pid": 1, "tid": 1, "ts": 1, "dur": 1}
LAYOUTS = {
    "kineto": kineto(EVENTS),
    "compact": json.dumps({"traceEvents": EVENTS, "z": "y"}, separators=(",", ":")).encode(),
    "deeply indented": json.dumps(EVENTS, indent=9).encode(),
    "new names and keys": kineto([op(f"op{n}", n, 1, **{f"key{n // 9}": f"v{n}"}) for n in range(600)]),
    "events in arguments": kineto([op("a", n, 1, inner=[DECOY] * 5, text=json.dumps([DECOY] * 3)) for n in range(99)]),
    "events in the header": json.dumps({"a": [DECOY] * 99, "traceEvents": EVENTS, "z": [DECOY] * 99}).encode(),
}
PATCHES = [b'"', b"\\", b"]", b"}", b",", b"\xff", b"\0" * 300, b" " * 300, b"x" * 99, b"},{", b"NaN", b"", b"[" * 30]


def scanned(text, seams=(), **settings):
    scanner = _native.Scanner(True, known_seams=list(seams), **settings)
    scanner.feed(text)
    columns = {name: bytes(part) for name, part in (scanner.finish() | scanner.take_batch()).items()}
    if scanner.seams and not seams:
        return scanned(text, scanner.seams, **settings)
    return columns | {"rest": (scanner.header, seams, scanner.lost_bytes, bytes(scanner.take_rewritten()))}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_scan_is_the_same_on_any_threads_and_pieces(layout):
    chance = random.Random(layout)
    for faults in [0, 1, 1, 1, 3, 3, 10, 100]:
        text = bytearray(LAYOUTS[layout])
        for at in (chance.randrange(len(text)) for _ in range(faults)):
            text[at : at + chance.choice([0, 1, 50, 400])] = chance.choice(PATCHES)
        expected = scanned(text := bytes(text[: chance.choice([None, len(text) * 9 // 10])]))
        for threads, piece_bytes in ((2, 333), (3, 2000), (16, 9000)):
            assert scanned(text, threads=threads, piece_bytes=piece_bytes) == expected, (faults, threads)


@pytest.fixture
def share_everything(monkeypatch):
    monkeypatch.setattr(cores, "LEAST_SHARED_ROWS", 0)
    monkeypatch.setattr(feeding, "LEAST_SHARED_BYTES", 0)


def assert_same_on_any_cores(path, monkeypatch):
    def answers(count):
        monkeypatch.setenv("STEPSCOPE_CORES", str(count))
        run = stepscope.load(path, cache=False)
        return run.summary().to_dict(), run.sql("select * from events").to_csv()

    assert answers(5) == answers(1)


@pytest.mark.usefixtures("share_everything")
@pytest.mark.parametrize("form", ["plain", "gzip", "damaged", "utf-16", "paddle"])
def test_answers_are_the_same_on_any_cores(form, tmp_path, monkeypatch):
    generate.write_trace(path := tmp_path / "trace.json", events=9000)
    text = path.read_bytes()
    if form == "paddle":
        text = generate_paddle.as_json(generate_paddle.steps(5, 50)).encode()
    elif form == "damaged":
        text = text[:500_000].replace(b'"aten::gelu"', b'"aten"gelu"') + bytes(5000) + text[600_000:-70_000]
    text = text.decode().encode(form) if form == "utf-16" else gzip.compress(text, 1) if form == "gzip" else text
    assert_same_on_any_cores(write(path, text), monkeypatch)


@pytest.mark.corpus
@pytest.mark.usefixtures("share_everything")
@pytest.mark.parametrize("pattern", ["hta/call_stack/backward_thread.json", "hta/amd_trace/*.gz"])
def test_so_are_those_of_real_traces(pattern, monkeypatch):
    assert_same_on_any_cores(min(CORPUS.glob(pattern)), monkeypatch)


@pytest.mark.usefixtures("share_everything")
@pytest.mark.parametrize("count", ["1", "4"])
def test_a_file_that_cannot_be_read_further_is_named(count, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_CORES", count)
    path, folder = write(tmp_path / "trace.json", training(900)), os.open(tmp_path, os.O_RDONLY)
    monkeypatch.setattr(Content, "_ranges", lambda _: (FileRange(folder, 0, 10**6) for _ in range(2)))
    with pytest.raises(FileError, match=r"trace\.json: .*director"):
        stepscope.load(path, cache=False)
    os.close(folder)


@pytest.mark.usefixtures("share_everything")
def test_a_file_that_is_cut_while_it_is_read_ends_there(tmp_path, monkeypatch):
    path = write(tmp_path / "trace.json", training(900))
    feeder = feeding.Feeder(Content(LocalSource(str(path))))
    part = next(feeder.remaining)
    os.truncate(path, 300_000)
    feeder.scanner.feed_file(part.descriptor, part.offset, part.size)
    feeder.remaining.close()
    feeder.finish()
    assert bytes(feeder.scanner.take_batch()["slices.offset"]) == scanned(path.read_bytes())["slices.offset"]


@pytest.mark.usefixtures("share_everything")
def test_tasks_overlap_and_give_their_cores_back(monkeypatch):
    monkeypatch.setenv("STEPSCOPE_CORES", "3")
    all_started = threading.Barrier(3, timeout=60)
    assert sorted(cores.side_by_side(all_started.wait, all_started.wait, all_started.wait, rows=1)) == [0, 1, 2]
    assert cores.spare_cores() == 2
    assert [*in_parallel(lambda _: cores.spare_cores(), range(3))] == [0, 0, 0]


@pytest.mark.usefixtures("share_everything")
def test_the_first_task_to_fail_is_the_one_raised(monkeypatch):
    monkeypatch.setenv("STEPSCOPE_CORES", "3")

    def fail(number):
        time.sleep(0.02 * (number == 0))
        raise KeyError(number)

    with pytest.raises(KeyError, match="0"):
        cores.on_spare_cores(fail, range(5), 1)
    assert cores.spare_cores() == 2


@pytest.mark.usefixtures("share_everything")
def test_work_is_done_where_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setenv("STEPSCOPE_CORES", "3")
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert cores.on_spare_cores(np.square, range(4), 1) == [0, 1, 4, 9]
    assert cores.spare_cores() == 2


@pytest.mark.parametrize("allowed", [0, 1, 2])
@pytest.mark.parametrize("name", ["0.json", "1.json.gz", "."])
def test_a_cap_on_threads_changes_no_answer(name, allowed, tmp_path, monkeypatch):
    def start_within_cap(thread):
        if next(starts) >= allowed:
            raise RuntimeError("can't start new thread")
        start(thread)

    text = kineto(EVENTS) + b" " * (1 << 20)  # large enough to be read ahead
    write(tmp_path / "logs/0.json", text)
    write(tmp_path / "logs/1.json.gz", gzip.compress(text))
    expected = cli("steps", tmp_path / "logs" / name, "--no-cache")
    start, starts = threading.Thread.start, itertools.count()
    monkeypatch.setenv("STEPSCOPE_CORES", "3")
    monkeypatch.setattr(threading.Thread, "start", start_within_cap)
    outcome = cli("steps", tmp_path / "logs" / name)
    assert (outcome.status, outcome.out, outcome.err) == (0, expected.out, expected.err)


@pytest.mark.parametrize("interrupted", [0, 1])
@pytest.mark.parametrize("files", [1, 2])
def test_ctrl_c_while_a_thread_starts_leaves_none_behind(files, interrupted, tmp_path, monkeypatch):
    def start_and_interrupt(thread):
        start(thread)
        started.append(thread)
        if threading.current_thread() is threading.main_thread() and next(starts) == interrupted:
            raise KeyboardInterrupt

    paths = [write(tmp_path / f"{number}.json", EVENTS) for number in range(files)]
    start, starts, started = threading.Thread.start, itertools.count(), []
    monkeypatch.setenv("STEPSCOPE_CORES", "3")
    monkeypatch.setattr(threading.Thread, "start", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        stepscope.load(paths, cache=False).summary()
    for thread in started:
        thread.join(10)
    assert not [thread.name for thread in started if thread.is_alive()]


@pytest.mark.parametrize(("cap", "count"), [(resource.RLIM_INFINITY, 64), (1 << 40, 64), (1 << 30, 4), (200 << 20, 1)])
def test_threads_leave_most_of_a_capped_address_space_to_the_trace(cap, count, monkeypatch):
    monkeypatch.delenv("STEPSCOPE_CORES", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (cap, resource.RLIM_INFINITY))
    assert cores.core_count() == count


@pytest.mark.parametrize("value", ["0", "-1", "two", "²", "9" * 5000])
def test_a_bad_number_of_cores_is_refused(value, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_CORES", value)
    outcome = cli("summary", write(tmp_path / "trace.json", EVENTS))
    assert outcome.status == 2
    assert "STEPSCOPE_CORES must be a number" in outcome.err
