"""XLA's profiles as files: the protobuf's details, log directories, and damage."""

import json
import random

import pytest
import synthetic_xla as xla
from support import CORPUS, checks, cli, finding_codes, load, one, rows, write
from synthetic_xla import Event, Plane

import stepscope
from stepscope.formats.xla import chrome, xplane


def test_times_stats_and_the_wall_clock():
    stats = {
        "odd": "by reference",
        "even": "in place",
        "ratio": 0.5,
        "big": 2**64 - 1,
        "low": -3,
        "zero": 0,
        "raw": b"x",
    }
    events = [Event("outer", 7.0004, 2.0004, stats, "shown", {"low": 1, "shared": 2}), Event("inner", 8.0006, 1.0002)]
    run = load(xla.xplane([Plane("/host:CPU", {"main": events}, start_ns=5000)]))
    assert rows(run, "select name, start_ns, duration_ns, depth from events order by 2") == [
        ("shown", 0, 2001, 0),
        ("inner", 1001, 1000, 1),
    ]
    del stats["raw"]
    assert json.loads(one(run, "select args from events where depth = 0")) == stats | {
        "long_name": "outer",
        "shared": 2,
    }
    assert one(run, "select origin_ns from traces") == xla.BEGAN_NS + 7000


def test_only_the_protobuf_has_devices_memory_and_warnings():
    run = load(xla.xplane(xla.gpu_job(), ["Too many events"]))
    assert run.summary().rows("devices")[0]["name"] == "NVIDIA H100 80GB HBM3"
    assert run.memory().rows("peaks")[0]["allocated_bytes"] == 1256
    assert "Too many events" in checks(run)["profiler-message"]["message"]
    assert load(xla.xplane(xla.tpu_job())).ops().rows("roofline")[0]["compute_share"] == 0.25


def test_batches_do_not_change_what_is_read(monkeypatch):
    query, content = "select name, start_ns, duration_ns, args from events order by id", xla.xplane(xla.tpu_job())
    whole = rows(load(content), query)
    monkeypatch.setattr(xplane, "_EVENTS_AT_ONCE", 7)
    assert rows(load(content), query) == whole


@pytest.mark.parametrize("inner", ["", "train/"])
def test_a_log_directory_is_one_run_of_spans_and_hosts(tmp_path, inner):
    job = xla.gpu_job()
    for minute, hosts in enumerate((["a.b"], ["a.b", "c"], ["c"])):
        folder = tmp_path / f"logs/first/{inner}plugins/profile/2026_01_01_00_0{minute}_00"
        for host in hosts:
            write(folder / f"{host}.xplane.pb", xla.xplane(job))
            write(folder / f"{host}.trace.json.gz", xla.trace_json(job))
            write(folder / f"{host}.overview_page.pb", b"\x0a\x01\x00")
            write(folder / f"{host}.memory_profile.json.gz", b'{"memoryProfilePerAllocator": {}}')
        write(folder / "perfetto_trace.json.gz", xla.trace_json(job))
    run = stepscope.load(tmp_path / "logs")
    assert run.errors == {}
    assert rows(run, "select run, span, worker, path like '%.pb' from traces order by all") == [
        ("first", span, host, True) for span, host in ((0, "a.b"), (1, "a.b"), (1, "c"), (2, "c"))
    ]


def test_hosts_with_several_devices_in_step_blame_nobody(tmp_path):
    for host, began in (("a", 1000), ("b", 1010)):
        write(tmp_path / f"plugins/profile/now/{host}.xplane.pb", xla.xplane(xla.tpu_job(began=began)))
    run = stepscope.load(tmp_path)
    assert {row["worker"]: row["exposed_ns"] for row in run.comms().rows("workers")} == {"a": 16e6, "b": 16e6}
    assert "straggler" not in finding_codes(run)


@pytest.mark.parametrize("lost", [None, 1])
def test_a_hosts_devices_are_matched_with_each_other(lost):
    planes = xla.tpu_job()
    early, late = ([event for event in plane.lines["XLA Ops"] if "psum" in event.name] for plane in planes[:2])
    for event in late:
        event.start, event.duration = event.start + 600, event.duration - 600
    if lost is not None:
        planes[0].lines["XLA Ops"].remove(early[lost])
    found = [row for row in load(xla.xplane(planes)).comms().rows("collectives") if row["operation"] == "all-reduce"]
    expected = {"transfer_ns": 900_000, "wait_ns": 600_000, "last_device": 1, "ranks": 2, "missing_ranks": 2}
    assert [{key: row[key] for key in expected} for row in found] == [expected] * (4 - (lost is not None))


def test_the_json_stands_in_for_a_cut_protobuf(tmp_path):
    write(tmp_path / "host.xplane.pb", xla.xplane(xla.gpu_job())[:500])
    write(tmp_path / "host.trace.json.gz", xla.trace_json(xla.gpu_job()))
    assert one(stepscope.load(tmp_path), "select path from traces").endswith(".json.gz")


def test_a_cut_file_gives_its_whole_planes():
    content = xla.xplane(xla.tpu_job())
    run = load(content[: content.index(b"/device:TPU:1") + 500])
    assert [row["busy_ns"] for row in run.summary().rows("devices")] == [36_000_000]
    assert checks(run)["cut-file"]["level"] == "warning"
    assert checks(load(content[:-12]))["cut-file"]["level"] == "note"
    with pytest.raises(stepscope.StepscopeError, match="cut or corrupt before the names"):
        load(content[:500])


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_a_file_that_was_taken_for_text_says_so(encoding):
    with pytest.raises(stepscope.StepscopeError, match="re-encoded as UTF-8"):
        load(xla.xplane(xla.tpu_job()).decode(encoding, "replace").encode())


@pytest.mark.corpus
def test_the_real_file_that_was_taken_for_text():
    outcome = cli("summary", CORPUS / "xprof/damaged-utf8")
    assert (outcome.status, "re-encoded as UTF-8" in outcome.err) == (2, True)


@pytest.mark.parametrize("job", [xla.tpu_job, xla.gpu_job])
def test_changed_bytes_give_an_answer_or_a_clear_error(job, tmp_path):
    content, chance, answered = xla.xplane(job(2)), random.Random(1), 0
    for _ in range(40):
        changed = bytearray(content)
        for _ in range(chance.choice((1, 3, 20))):
            changed[chance.randrange(len(changed))] = chance.randrange(256)
        outcome = cli("summary", "--no-cache", write(tmp_path / "host.xplane.pb", bytes(changed)))
        assert outcome.status == 0 or "host.xplane.pb: it is" in outcome.err, outcome.err
        answered += outcome.status == 0
    assert answered > 20


def test_the_jsons_cap_is_flagged_and_makes_the_last_steps_partial(monkeypatch):
    planes = xla.tpu_job(6)
    for plane in planes:
        plane.lines = {name: [each for each in events if each.start < 35_000] for name, events in plane.lines.items()}
    count = sum(len(events) for plane in planes for name, events in plane.lines.items() if "Async" not in name)
    assert "event-cap" not in checks(load(xla.trace_json(planes)))
    monkeypatch.setattr(chrome, "_EVENT_CAPS", (count,))
    run = load(xla.trace_json(planes))
    assert checks(run)["event-cap"]["level"] == "warning"
    assert [row["partial"] for row in run.steps().rows("steps")][:6] == [False] * 3 + [True] * 3
