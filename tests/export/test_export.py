"""`export`, judged by reading its files with other code than wrote them."""

import gzip
import json
from collections import Counter, defaultdict
from decimal import Decimal

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    CORPUS,
    T0,
    annotation,
    cli,
    event,
    frame,
    kernel,
    kineto,
    launch,
    load,
    marker,
    one,
    op,
    rows,
    strict_json,
    training,
    write,
)

import stepscope
from stepscope.export import parquet, text
from stepscope.sql.tables import TABLES

BASE = 1_700_000_000_000_000_000


def chrome(run, path, **options):
    """The events of an export, with times as integer nanoseconds."""
    run.export(path, **options)
    strict_json(path.read_bytes())
    events = json.loads(path.read_bytes(), parse_float=Decimal)["traceEvents"]
    return [each | {key: int(each[key] * 1000) for key in ("ts", "dur") if key in each} for each in events]


def of_phase(events, phases):
    return [each for each in events if each["ph"] in phases]


def named(events, what):
    return {each["tid"]: each["args"]["name"] for each in events if each["name"] == f"{what}_name"}


def dropped(events):
    """What a viewer loses that sorts by start alone, and keeps a stack of limited depth for each thread."""
    stacks, lost = defaultdict(list), []
    for each in sorted(of_phase(events, "X"), key=lambda each: each["ts"]):
        stack, end = stacks[each["tid"]], each["ts"] + each["dur"]
        while stack and stack[-1] <= each["ts"]:
            stack.pop()
        if (stack and end > stack[-1]) or len(stack) >= 255 or each["ts"] < 0:
            lost.append(each)
        else:
            stack.append(end)
    return lost


def arrows(events):
    """Each arrow as the names of the innermost slices under its points."""
    points = defaultdict(list)
    for point in of_phase(events, "sf"):
        under = [
            each
            for each in of_phase(events, "X")
            if each["tid"] == point["tid"] and each["ts"] <= point["ts"] < each["ts"] + each["dur"]
        ]
        points[point["id"]].append(min(under, key=lambda each: each["dur"])["name"])
    return Counter(map(tuple, points.values()))


def folded(run, path, **options):
    run.export(path, **options)
    lines = [line.rpartition(" ") for line in path.read_text(encoding="utf-8").splitlines()]
    stacks = {stack: int(value) for stack, _, value in lines}
    assert len(stacks) == len(lines)
    return stacks


def mark(phase, name, time, tid=1, pid=100, **more):
    return {"ph": phase, "name": name, "pid": pid, "tid": tid, "ts": T0 + time, **more}


def allocation(time, size, total):
    sizes = {"Bytes": size, "Total Allocated": total, "Total Reserved": 4096}
    return mark("i", "[memory]", time, args={"Device Type": 1, "Device Id": 0, "Addr": 64, **sizes})


def ranks(folder, *bases):
    for rank, base in enumerate(bases):
        header = {"distributedInfo": {"rank": rank}} | ({"baseTimeNanoseconds": base} if base else {})
        write(folder / f"rank{rank}.json", training(), **header)
    return stepscope.load(folder)


SLICES = st.lists(st.tuples(st.sampled_from("oafkke"), st.integers(0, 30), st.integers(0, 14)), min_size=1, max_size=40)


def scattered(slices):
    makers = {
        "o": op,
        "a": annotation,
        "f": frame,
        "k": lambda *times: kernel(*times, 0),
        "e": lambda *times: kernel(*times, 0, category="gpu_user_annotation"),
    }
    return [makers[kind](f"{kind}{index}", start, length) for index, (kind, start, length) in enumerate(slices)]


@settings(max_examples=150, deadline=None)
@given(SLICES)
def test_any_slices_are_all_written_and_nest(tmp_path_factory, slices):
    source = scattered(slices)
    events = chrome(load(source), tmp_path_factory.getbasetemp() / "any.json")
    first = min(each["ts"] for each in source)
    expected = [(each["name"], (each["ts"] - first) * 1000, each["dur"] * 1000) for each in source]
    assert sorted((each["name"], each["ts"], each["dur"]) for each in of_phase(events, "X")) == sorted(expected)
    assert not dropped(events)


@settings(max_examples=100, deadline=None)
@given(SLICES)
def test_stacks_of_a_thread_with_frames_count_each_instant_once(tmp_path_factory, slices):
    slices = [("f", 3, 5), *slices]
    stacks = folded(load(scattered(slices)), tmp_path_factory.getbasetemp() / "any.folded")
    instants = {time for kind, start, length in slices if kind in "oaf" for time in range(start, start + length)}
    assert sum(stacks.values()) == 1000 * len(instants)
    assert min(stacks.values()) > 0


def test_the_checker_sees_a_crossing():
    assert len(dropped([{"ph": "X", "tid": 1, "ts": start, "dur": 10} for start in (0, 8)])) == 1


def test_only_what_crosses_moves(tmp_path):
    host = [frame("main", 0, 100), frame("enter", 5, 10), annotation("range", 10, 50), op("mm", 20, 10)]
    host += [frame("exit", 55, 10), launch(2, 22)]
    chain = [kernel(f"k{index}", 30 + 10 * index, 12, index + 1) for index in range(4)] + [kernel("k4", 90, 5, 9)]
    events = chrome(load(host + chain), tmp_path / "out.json")
    threads, lanes = named(events, "thread"), defaultdict(list)
    for each in of_phase(events, "X"):
        lanes[threads[each["tid"]]].append(each["name"])
    assert lanes == {
        "thread 1": ["main", "range", "mm", "cudaLaunchKernel"],
        "thread 1 (lane 2)": ["enter", "exit"],
        "stream 7": ["k0", "k2", "k4"],
        "stream 7 (lane 2)": ["k1", "k3"],
    }
    assert arrows(events) == {("cudaLaunchKernel", "k1"): 1}


def test_deep_recursion_continues_on_another_lane(tmp_path):
    events = chrome(load([frame("f", depth, 2000 - 2 * depth) for depth in range(600)]), tmp_path / "out.json")
    assert not dropped(events)
    assert (len(of_phase(events, "X")), len(named(events, "thread"))) == (600, 3)


def test_digits_names_arguments_and_unknown_fields_survive(tmp_path):
    source = b"""[{"ph":"X","name":"first","pid":"p","tid":"t","ts":1715000000000000.001,"dur":0.001,"args":7},
    {"ph":"X","name":"a \\"b\\"\\n\xc3\xa9","pid":"p","tid":"t","ts":1724007199254740.994,"dur":900719925474.993,
    "cname":"good","extra":{"k":[1]},"args":{"big":123456789012345678901234567890,"nested":{"x":null}}}]"""
    first, second = of_phase(chrome(load(source), tmp_path / "out.json"), "X")
    assert (first["ts"], first["dur"], second["ts"], second["dur"]) == (0, 1, 2**53 + 1, 900719925474993)
    assert (second["name"], second["cname"], second["extra"]) == ('a "b"\né', "good", {"k": [1]})
    assert second["args"] == {"big": 123456789012345678901234567890, "nested": {"x": None}}


def test_unknown_times_are_counted(tmp_path):
    run = load([op("fine", 0, 5), op("endless", 1, -7), op("nowhere", -T0, 0), mark("E", "stray", 2)])
    assert "unknown start or end: 3 events" in run.export(tmp_path / "out.json").notes[0]
    assert [each["name"] for each in of_phase(chrome(run, tmp_path / "out.json"), "XE")] == ["fine"]


def test_a_cut_by_steps_keeps_its_arrows_counters_instants_and_memory(tmp_path):
    extras = []
    for step, at in enumerate((0, 100, 200), 1):
        extras += [mark("C", "load", at + 5, args={"v": step}), mark("i", f"tick{step}", at + 6)]
        extras += [
            allocation(at + 7, 8, 8 * step),
            kernel(f"echo{step}", at + 9, 40, 0, category="gpu_user_annotation"),
        ]
        extras += [mark("s", "own", at + 2, id=step, cat="c"), mark("f", "own", at + 19, id=step, cat="c")]
        extras += [mark("s", "ac2g", at + 4, id=step, cat="g"), mark("f", "ac2g", at + 10, 7, 0, id=step, cat="g")]
    extras += [mark("s", "leaves", 102, id=9, cat="c"), mark("f", "leaves", 202, id=9, cat="c")]
    events = chrome(load(training() + extras), tmp_path / "out.json", steps=2)
    names = [each["name"] for each in of_phase(events, "X")]
    assert len(names) == 9
    assert {"ProfilerStep#2", "echo2"} < set(names)
    assert [each["name"] for each in of_phase(events, "i")] == ["tick2", "[memory]"]
    assert [each["args"] for each in of_phase(events, "C")] == [{"v": 2}, {"allocated": 16, "reserved": 4096}]
    assert arrows(events) == {
        ("cudaLaunchKernel", "ampere_sgemm_64x64_nn"): 1,
        ("cudaLaunchKernel", "ncclDevKernel_AllReduce"): 1,
        ("aten::mm", "c10d::allreduce_"): 1,
    }


def test_a_cut_by_kind_leaves_no_loose_arrow(tmp_path):
    path, out = write(tmp_path / "in.json", training()), tmp_path / "out.json.gz"
    report = cli("export", path, "-o", out, "--kind", "kernel,step", "--kind", "op", "--format", "json").json
    assert report["tables"]["files"] == [
        {"path": str(out), "form": "chrome", "rows": 15, "size_bytes": out.stat().st_size}
    ]
    events = strict_json(gzip.decompress(out.read_bytes()))["traceEvents"]
    assert Counter(each["cat"] for each in of_phase(events, "Xsf")) == {"kernel": 6, "cpu_op": 6, "user_annotation": 3}


def test_ranks_share_one_clock_and_no_id(tmp_path):
    events = chrome(ranks(tmp_path / "logs", BASE + 777, BASE), tmp_path / "out.json")
    processes = named(events, "process")
    assert [processes[pid] for pid in sorted(processes)] == [
        f"rank {rank}: {name}" for rank in (0, 1) for name in ("host (process 100)", "device 0")
    ]
    assert [each["ts"] for each in events if each["name"] == "ProfilerStep#1"] == [777, 0]
    assert len({each["tid"] for each in of_phase(events, "X")}) == 6
    assert len(arrows(events)) == 2
    assert sum(arrows(events).values()) == 12
    back = stepscope.load(tmp_path / "out.json")
    assert rows(back, "select rank, origin_ns from traces") == [(0, BASE + T0 * 1000 + 777), (1, BASE + T0 * 1000)]


@pytest.mark.parametrize(("bases", "words"), [((None, None), "No trace says"), ((BASE, None), "wall clock: rank 1.")])
def test_an_unknown_clock_is_said(tmp_path, bases, words):
    assert words in ranks(tmp_path / "logs", *bases).export(tmp_path / "out.json").notes[0]


SAME_AFTER_A_ROUND_TRIP = (
    """select e.kind, e.name, e.category, e.role, e.family, e.device_id, e.duration_ns, e.step, e.args, e.fields,
    l.name, l.start_ns - e.start_ns, o.name, f.name from events e left join events l on l.id = e.launch_id
    left join events o on o.id = e.op_id left join events f on f.id = e.forward_id
    where e.start_ns is not null and e.duration_ns is not null order by e.id""",
    "select step, duration_ns, host_duration_ns, inferred, partial from steps",
    "select device_id, address, size_bytes, allocated_bytes, reserved_bytes, is_reservation from memory",
    "select origin_ns, rank from traces",
    "select * from devices",
)


def assert_round_trip(run, path):
    run.export(path)
    back = stepscope.load(path, cache=False)
    for query in SAME_AFTER_A_ROUND_TRIP:
        assert rows(back, query) == rows(run, query)
    return back


def test_an_export_loads_back_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BATCH_BYTES", 900)
    more = [kernel("overlapping", 20, 30, 1), kernel("earlier", -5, 12, 0), frame("f", 1, 4), allocation(3, 8, 8)]
    run = load(training() + more, baseTimeNanoseconds=BASE, deviceProperties=[{"id": 0, "name": "A100"}], mine=[1])
    back = assert_round_trip(assert_round_trip(run, tmp_path / "once.json"), tmp_path / "twice.json")
    assert one(back, "select value from metadata where key = 'mine'") == "[1]"
    for table in ("step_time", "kernels", "ops"):
        assert [list(row.values())[:4] for row in back.summary().rows(table)] == [
            list(row.values())[:4] for row in run.summary().rows(table)
        ]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"tids": [', '"tids": ["x", '),
        ('"KERNEL"', '"X"'),
        ('"ss_class":0', '"ss_class":99'),
        ('"device": 0', '"device": []'),
    ],
)
def test_an_edited_export_is_read_as_its_producers(tmp_path, old, new):
    load(training()).export(out := tmp_path / "out.json")
    assert old in out.read_text()
    back = load(out.read_text().replace(old, new).encode())
    assert one(back, "select format, (select count(*) from events where kind = 'kernel') from traces") == ("pytorch", 6)


def test_frames_and_operators_interleave_and_work_goes_under_its_launch(tmp_path):
    host = [marker(1, 0, 100), frame("a.py(1): f", 10, 80), op("Custom", 20, 60), frame("b.py(2): g", 30, 40)]
    host += [op("mm", 40, 20), launch(1, 45, 5), marker(2, 100, 7)]
    run = load([*host, kernel("gemm", 50, 11, 1), kernel("lost", 70, 3, 99)])
    path = ["ProfilerStep", "a.py(1): f", "Custom", "b.py(2): g", "mm", "cudaLaunchKernel"]
    assert folded(run, tmp_path / "host.folded") == {
        ";".join(path[:depth]): 1000 * value for depth, value in enumerate((27, 20, 20, 20, 15, 5), 1)
    }
    assert folded(run, tmp_path / "device.txt", time="device") == {
        ";".join([*path, "gemm"]): 11_000,
        "(no launch);lost": 3000,
    }
    assert folded(run, tmp_path / "step.txt", steps=2) == {"ProfilerStep": 7000}
    assert folded(run, tmp_path / "kind.txt", kind="runtime") == {";".join(path): 5000}


def test_names_cannot_forge_a_frame_a_line_or_a_value(tmp_path):
    run = load([op("a;b\nc\r\u2028d 12", 0, 9), op("", 1, 2), event("cpu_op", "a,b c  d_12", 20, 1)])
    assert folded(run, tmp_path / "out.folded") == {"a,b c  d_12": 8000, "a,b c  d_12;(unnamed)": 2000}


def test_stacks_of_ranks_stay_apart_and_missing_device_time_is_explained(tmp_path):
    stacks = folded(ranks(tmp_path / "logs", BASE, BASE), tmp_path / "out.folded", time="device")
    assert Counter(stack.split(";")[0] for stack in stacks) == {"rank_0": 2, "rank_1": 2}
    result = load([op("mm", 0, 5)]).export(tmp_path / "none.folded", time="device")
    assert "ProfilerActivity.CUDA" in result.notes[0]


def test_parquet_holds_the_sql_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_ROWS", 7)
    write(tmp_path / "logs/a/t.json", [*training(), allocation(3, 8, 8), allocation(103, 8, 16)])
    write(tmp_path / "logs/b/t.json", [op("mm", 0, 5), mark("C", "load", 1, args={"v": 1.5}), mark("s", "s", 1, id=1)])
    run = stepscope.load(tmp_path / "logs")
    assert len(run.export(tmp_path / "all.parquet").rows()) == len(TABLES)
    for table in TABLES:
        written = duckdb.read_parquet(str(tmp_path / f"all.parquet/{table.name}.parquet"))
        assert written.columns == [column.name for column in table.columns]
        assert written.fetchall() == rows(run, f"select * from {table.name}")
    counts = {row["path"].rpartition("/")[2]: row["rows"] for row in run.export(tmp_path, steps=2, kind="op").rows()}
    assert [counts[f"{name}.parquet"] for name in ("events", "steps", "memory")] == [2, 1, 1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-o logs/rank0.json", "is an input"),
        ("-o logs/rank1.json --rank 0", "is an input"),
        ("-o link.json", "is an input"),
        ("-o out", "--as chrome"),
        ("-o out.json.zst", "gzip"),
        ("-o out.parquet.gz", "leave out .gz"),
        ("-o - --as folded", "local file"),
        ("-o out.json --kind kernels", "choose from python, step"),
        ("-o out.json --time host", "for folded stacks"),
        ("-o out.json --steps 9", "step"),
        ("-o absent/out.json", "no such file or directory"),
        ("-o logs --as chrome", "not a regular file"),
        ("-o new/ --as folded", "name a file"),
        ("-o other/t.json --as parquet", "needs a directory"),
        ("other -o out.json", "2 recordings"),
        ("other -o out.folded", "2 recordings"),
    ],
)
def test_refusals_change_nothing(tmp_path, monkeypatch, arguments, words):
    ranks(tmp_path / "logs", BASE, BASE)
    write(tmp_path / "other/t.json", training())
    (tmp_path / "link.json").symlink_to("logs/rank0.json")
    monkeypatch.chdir(tmp_path)

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before, outcome = files(), cli("export", "logs", *arguments.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert words in outcome.err
    assert files() == before


def test_a_failure_leaves_the_older_tables(tmp_path, monkeypatch):
    load(training()).export(tmp_path)
    before, real = {path: path.read_bytes() for path in tmp_path.iterdir()}, parquet.write

    def fill_up(cuts, table, file):
        if table.name == "memory":
            raise OSError(28, "No space left on device")
        return real(cuts, table, file)

    monkeypatch.setattr(parquet, "write", fill_up)
    for output in (tmp_path, tmp_path / "new.parquet"):
        with pytest.raises(stepscope.StepscopeError, match="no space left"):
            load(training(5)).export(output)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.corpus
@pytest.mark.parametrize(
    "pattern",
    [
        "tracelens/**/sglang_Qwen3-8B_decode.json.gz",
        "gaudi/debug_hw_prof_accel0_001.csv",
        "paddle/**/*02_39_30_615530.paddle_trace.pb",
        "paddle/**/*02_42_15_429191.paddle_trace.json",
        "other-formats/ibm-aiu/allreduce_tp4.json",
    ],
)
def test_real_traces_nest_add_up_and_load_back(tmp_path, pattern):
    run = stepscope.load(next(CORPUS.glob(pattern)))
    events = chrome(run, tmp_path / "out.json")
    assert not dropped(events)
    assert len(of_phase(events, "X")) == one(run, "select count(*) from events")
    assert_round_trip(run, tmp_path / "out.json")
    total = "select coalesce(sum({}), 0) from events where {}"
    work = one(run, total.format("duration_ns", "kind in ('kernel', 'copy', 'memset')"))
    assert sum(folded(run, tmp_path / "out.folded", time="device").values()) == work
    if not one(run, "select count(*) from events where kind = 'python'"):
        own = one(run, total.format("self_ns", "device_id is null and role is distinct from 'profiler'"))
        assert sum(folded(run, tmp_path / "out.folded").values()) == own


def test_work_under_a_launch_of_unknown_length_keeps_its_stack(tmp_path):
    host = [frame("a.py(1): f", 0, 90), frame("a.py(2): g", 5, 80), op("mm", 10, 60), launch(1, 20, -1)]
    stacks = folded(load([*host, kernel("gemm", 50, 11, 1)]), tmp_path / "out.txt", time="device")
    assert stacks == {"a.py(1): f;a.py(2): g;mm;cudaLaunchKernel;gemm": 11_000}


def test_an_export_that_keeps_nothing_of_a_cut_file_opens(tmp_path):
    load(kineto(training())[:2000]).export(tmp_path / "out.json", kind="memset")
    assert cli("summary", tmp_path / "out.json").status == 0
