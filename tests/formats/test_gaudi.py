"""Gaudi's Chrome traces and archives, and `engines`. Every Gaudi file here is synthetic: see synthetic_gaudi.py."""

import io
import random
import zipfile

import pytest
import synthetic_gaudi as synthetic
from support import checks, cli, damage, load, one, op, rows, training, write
from synthetic_gaudi import archive, as_json, hltv, timeline, torch_trace

import stepscope
from stepscope.engine.reading import probe
from stepscope.model.errors import FileError, NotATraceError
from stepscope.sources.content import Content
from stepscope.sources.limits import STREAMED
from stepscope.sources.listing import open_source

PER_STEP_US = {"MME": (200, 50, 150), "TPC": (170, 70, 100), "DMA": (70, 20, 50), "NIC": (100, 0, 100)}
CAPTURES = {
    "merged": lambda: as_json(torch_trace("merged")),
    "kineto": lambda: as_json(torch_trace("kineto")),
    "by hardware name": lambda: as_json(torch_trace("kineto", thread_names=False)),
    "by thread name": lambda: as_json(torch_trace("merged", hardware_names=False)),
    "by thread number": lambda: as_json(torch_trace("merged", hardware_names=False, thread_names=False)),
    "timeline": lambda: as_json(timeline()),
    "zip": lambda: hltv("zip"),
    "stored": lambda: hltv("stored"),
    "tar": lambda: hltv("tar"),
    "csv": lambda: synthetic.as_csv(synthetic.event_rows()),
}
CONTAINERS = ("zip", "stored", "tar")


def checks_of_the_file(run):
    """The synthetic device starts its work at fixed times, which no replay can explain."""
    return {name: check for name, check in checks(run).items() if name != "untrusted-replay"}


def engines(run, **flags):
    found = run.engines(**flags).rows("engines")
    return {row["engine"]: (row["busy_ns"], row["overlapped_ns"], row["exposed_ns"]) for row in found}


def expected(steps):
    return {family: tuple(1000 * steps * time for time in times) for family, times in PER_STEP_US.items()}


def host(run, **flags):
    return {row["activity"]: row["calls"] for row in run.engines(**flags).rows("host")}


@pytest.mark.parametrize("capture", CAPTURES)
def test_every_format_gives_the_same_figures_and_no_false_alarm(capture):
    run = load(CAPTURES[capture]())
    assert engines(run) == expected(3)
    [device] = run.summary().rows("devices")
    assert (device["compute_ns"], device["communication_ns"], device["copy_ns"]) == (960_000, 300_000, 150_000)
    assert damage(run) == {}
    assert [name for name, check in checks_of_the_file(run).items() if check["level"] != "missing"] == [
        "summed-engines"
    ]
    query = "select distinct engine, kind, family from events join tracks using (track_id) where kind in "
    assert set(rows(run, query + "('kernel', 'copy')")) == {
        ("MME", "kernel", "matmul"),
        ("TPC", "kernel", "elementwise"),
        ("TPC", "kernel", "softmax"),
        ("DMA", "copy", None),
        ("NIC", "kernel", "communication"),
    }
    nodes = {row["name"]: (row["operation"], row["busy_ns"], row["exposed_ns"]) for row in run.engines().rows("nodes")}
    assert nodes["allreduce/add"] == ("add_fwd_bf16", 450_000, 240_000)


@pytest.mark.parametrize("capture", ["timeline", "csv"])
def test_begins_and_ends_pair_first_in_first_out(capture):
    query = "select distinct duration_ns from events where name = 'layer_norm/fc1' order by 1"
    assert rows(load(CAPTURES[capture]()), query) == [(100_000,), (150_000,), (180_000,)]  # a stack: 50, 180, 200


def test_pairs_keep_to_their_context_and_a_lone_end_counts_once():
    trace = timeline(steps=0)
    marks = [("B", 1, 10), ("B", 2, 20), ("E", 2, 25), ("E", 1, 50), ("E", 3, 60)]
    trace["traceEvents"] += [{"ph": ph, "id": id, "name": "n", "pid": 1, "tid": 0, "ts": ts} for ph, id, ts in marks]
    run = load(as_json(trace))
    assert rows(run, "select duration_ns from events order by start_ns") == [(40_000,), (5_000,)]
    assert damage(run) == {"unpaired": 1}


@pytest.mark.parametrize("dialect", ["merged", "kineto"])
def test_work_joins_the_launch_of_its_recipe_and_no_operator(dialect):
    run = load(as_json(torch_trace(dialect)))
    query = """select distinct w.step, l.step, l.role, l.args->>'recipeId', w.op_id from events w
        left join events l on l.id = w.launch_id where w.device_id is not null order by 1"""
    assert rows(run, query) == [(step, step, "launch", "61055", None) for step in (1, 2, 3)]
    device_times = {row["name"]: row["device_self_ns"] for row in run.summary().rows("ops")}
    assert device_times == {"aten::item": None, "aten::linear": None, "(unattributed)": 3_192_000}
    assert rows(run, "select partial from steps") == [(False,)] * 3
    assert engines(run, steps="2") == expected(1)
    [graph] = run.engines().rows("graphs")
    assert (graph["graph"], graph["name"], graph["launches"], graph["busy_ns"]) == (61055, "graph_7", 3, 1_410_000)
    assert one(run, "select format from traces") == "pytorch"
    assert one(run, "select device_id, name, properties->>'card' from devices") == (0, "GAUDI2 (synthetic)", "5")
    assert dict(rows(run, "select name, role from events where kind = 'runtime'")) == {
        "enqueueWithExternalEventsExt": "launch",
        "compileGraph": "compilation",
        "synchronizeEvent": "wait",
        "hcclAllReduce": "communication",
        "memcpyAsync": "copy-call",
    }


def test_work_from_before_the_recording_and_long_overlaps_are_no_alarm():
    trace = torch_trace("kineto")
    first = next(event for event in trace["traceEvents"] if event["name"] == "GEMM")
    trace["traceEvents"] += [first | {"ts": synthetic.T0 - 50, "dur": 90_000}, first | {"args": None}]
    run = load(as_json(trace))
    assert one(run, "select count(*) from events where kind = 'kernel' and launch_id is null") == 2
    assert [name for name, check in checks_of_the_file(run).items() if check["level"] == "warning"] == []


def test_a_host_thread_with_an_engines_number_stays_on_the_host():
    trace = torch_trace("kineto")
    for event in trace["traceEvents"]:
        if event["name"] == "synchronizeEvent":
            event.update(pid=0, tid=7021)
    run = load(as_json(trace))
    assert engines(run) == expected(3)
    assert rows(run, "select distinct device_id, role from events where name = 'synchronizeEvent'") == [(None, "wait")]


@pytest.mark.parametrize("dialect", ["merged", "kineto"])
def test_opt_in_counts_are_unknown_until_the_trace_shows_the_option(dialect):
    run = load(as_json(torch_trace(dialect)))
    assert host(run) == {"compilation": 1, "graph-cut": None, "cpu-fallback": None}
    assert "BRIDGE_FUNCTION_CALLS" in run.engines().notes[-1]
    trace = torch_trace(dialect, bridge_calls=True)
    assert host(load(as_json(trace))) == {"compilation": 1, "graph-cut": 3, "cpu-fallback": 0}
    trace["traceEvents"].append(op("cpu_fallback", 0, 5) | {"ts": synthetic.T0 + 1500})
    assert host(load(as_json(trace)), steps="2") == {"compilation": 0, "graph-cut": 1, "cpu-fallback": 1}


def test_a_trace_with_no_engine_events_says_how_to_get_them():
    run = load(as_json(torch_trace("kineto", device=False)))
    assert "HABANA_PLUGINS_LIB_PATH" in checks(run)["no-device-time"]["advice"]
    assert [row["busy_ns"] for row in run.summary().rows("devices")] == [None]
    assert engines(run) == {}


def test_engines_splits_another_producers_work_by_class():
    run = load(training())
    assert engines(run) == {"compute": (90_000, 30_000, 60_000), "communication": (60_000, 30_000, 30_000)}
    assert "does not say which engine" in run.engines().notes[0]
    assert "no device work" in load([op("aten::mm", 0, 5)]).engines().notes[0]


@pytest.mark.parametrize("name", synthetic.FILES)
def test_commands_work_and_the_cache_changes_nothing(tmp_path, name):
    path = write(tmp_path / name, synthetic.FILES[name]())
    first = cli("engines", path, "--format", "json").json
    assert first["tables"]["engines"][0]["engine"] == "MME"
    assert cli("engines", path, "--format", "json").json == first
    assert [cli(command, path).status for command in ("summary", "health", "engines")] == [0, 0, 0]
    assert [each.name for each in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_raw_capture_names_the_parser(container):
    with pytest.raises(FileError, match=r"--skipParse.*synprof_parser"):
        load(hltv(container, b""))


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_cut_archive_gives_what_came_before_the_cut(container):
    whole = hltv(container, as_json(timeline(steps=200)))
    run = load(whole[: len(whole) * 2 // 3])
    assert 50 * 200_000 < engines(run)["MME"][0] < 190 * 200_000
    assert "truncated" in damage(run)
    assert checks(run)["cut-file"]["level"] == "warning"
    assert run.health().rows("repairs") == []  # offsets in a member are not the archive's


def test_a_cut_zip_whose_sizes_follow_its_members():
    class Pipe(io.BytesIO):
        def tell(self):
            raise OSError

    with zipfile.ZipFile(out := Pipe(), "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("prof-data/bin/raw", bytes(999))
        packed.writestr("t.json", as_json(timeline()))
    run = load(out.getvalue()[:-30])
    assert engines(run) == expected(3)
    assert damage(run) == {"cut-compression": 1}


def test_a_member_that_fails_its_checksum_is_not_trusted():
    assert "corrupt-compression" in checks(load(hltv("stored").replace(b"554804100", b"554804101", 1)))


@pytest.mark.parametrize("container", ["zip", "tar"])
def test_members_keep_to_the_size_limit(container, monkeypatch):
    content = hltv(container, as_json(timeline(steps=300)))
    monkeypatch.setenv("STEPSCOPE_MAX_BYTES", "1M")
    with pytest.raises(FileError, match="exceeds 1,048,576 bytes"):
        load(content)


def test_a_member_that_expands_like_a_bomb_is_refused(monkeypatch):
    monkeypatch.setattr("stepscope.sources.limits.STREAMED", STREAMED._replace(applies_from=1 << 20))
    with pytest.raises(FileError, match="expands more than 500 times"):
        load(hltv("zip", b'{"traceEvents": [' + b" " * (8 << 20)))


@pytest.mark.parametrize(
    "content",
    [
        archive("zip", {"config.json": b'{"a": 1}', "weights/0": bytes(99)}),
        archive("tar", {"notes.csv": synthetic.as_csv(synthetic.event_rows())}),
        b"PK\x03\x04" + bytes(range(256)),
        synthetic.as_workbook(Costs=[["Unit", "Price"], ["a", "1"]]),
        b"Name,Engine,Power\nvan,diesel,90\n",
    ],
    ids=["zip", "tar", "broken zip", "xlsx", "csv"],
)
def test_unrelated_files_are_passed_over(tmp_path, content):
    with pytest.raises(NotATraceError):
        probe(Content(open_source(str(write(tmp_path / "file", content)))))


@pytest.mark.parametrize("name", synthetic.FILES)
def test_damage_anywhere_gives_an_answer_or_a_message(tmp_path, name):
    whole, chance, answered = synthetic.FILES[name](), random.Random(name), 0
    for attempt in range(80 if name.endswith(".xlsx") else 24):  # a damaged workbook seldom opens
        content = bytearray(whole[: chance.randrange(len(whole))] if attempt % 2 else whole)
        for _ in range(0 if attempt % 2 else 2):
            content[chance.randrange(len(content))] = chance.choice(b'",\n\0\xff9-')
        try:
            run = stepscope.load(write(tmp_path / name, bytes(content)), cache=False)
        except FileError:
            continue
        answered += all([run.summary().rows("traces"), run.health().rows("traces"), run.engines().rows("engines")])
    assert answered
