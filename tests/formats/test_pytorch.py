"""Phases, dialects and impossible times, through SQL."""

import json

import pytest
from support import T0, annotation, checks, damage, event, kernel, kineto, launch, load, marker, one, op, rows, training


def generic(*events):
    return load(json.dumps([{"pid": 1, "tid": 1, **each} for each in events]).encode())


def test_begin_and_end_pair_as_a_stack_and_keep_the_arguments_of_both():
    run = generic(
        {"ph": "E", "ts": 9, "args": {"b": 3, "c": [4]}},
        {"ph": "B", "name": "outer", "ts": 1, "args": {"a": 1, "b": 2}},
        {"ph": "B", "name": "inner", "ts": 2},
        {"ph": "B", "name": "elsewhere", "ts": 3, "tid": 2},
        {"ph": "E", "ts": 4},
        {"ph": "E", "ts": 20, "tid": 3},
    )
    assert rows(run, "select name, start_ns, duration_ns, depth, args from events order by start_ns") == [
        ("outer", 1000, 8000, 0, '{"a":1,"b":3,"c":[4]}'),
        ("inner", 2000, 2000, 1, "{}"),
        ("elsewhere", 3000, None, 0, "{}"),
    ]
    assert damage(run) == {"unpaired": 2}
    assert one(run, "select format, origin_ns from traces") == ("chrome", None)


def test_async_slices_pair_by_id_across_threads():
    marks = [("b", "0x1", 1, 1), ("b", "0x2", 2, 1), ("e", "0x1", 5, 2), ("e", "0x2", 9, 2)]
    run = generic(
        *({"ph": ph, "id": id_, "ts": ts, "tid": tid, "name": "request", "cat": "c"} for ph, id_, ts, tid in marks)
    )
    assert rows(run, "select duration_ns, parent_id from events order by start_ns") == [(4000, None), (7000, None)]


def test_every_other_phase_has_a_table():
    run = generic(
        {"ph": "M", "name": "thread_name", "args": {"name": "old"}},
        {"ph": "M", "name": "thread_name", "args": {"name": "main"}},
        {"ph": "M", "name": "process_name", "tid": 0, "args": {"name": "job"}},
        {"ph": "C", "name": "load", "ts": 1, "args": {"a": 1, "b": 0.25, "c": "7", "d": "high"}},
        {"ph": "i", "name": "tick", "ts": 2, "s": "g"},
        {"ph": "I", "name": "tock", "ts": 3},
        *({"ph": phase, "id": flow, "ts": 4} for phase, flow in (("s", 2**63 + 1), ("t", "x"), ("f", 5))),
    )
    assert rows(run, "select name, process_name from tracks where thread = '1'") == [("main", "job")]
    assert rows(run, "select series, value from counters") == [("a", 1), ("b", 0.25), ("c", 7), ("d", None)]
    assert rows(run, "select name, time_ns, fields from instants") == [
        ("tick", 2000, '{"s":"g"}'),
        ("tock", 3000, "{}"),
    ]
    assert rows(run, "select phase, flow_id from flows") == [("s", str(2**63 + 1)), ("t", "x"), ("f", "5")]


def test_the_origin_is_exact_whether_the_base_comes_first_last_or_not_at_all():
    base, wall = 1_727_743_122_000_000_000, "select origin_ns + start_ns from events, traces"
    text = kineto([op("a", 0.125, 1)])
    field = b'"baseTimeNanoseconds": %d' % base
    for where in (b'"schemaVersion": 1', b'"traceName": "t[0].json"'):
        assert one(load(text.replace(where, field)), wall) == base + T0 * 1000 + 125
    assert one(load(text.replace(b"5000000000.125", b'"1715000000000000.123"')), wall) == 1_715_000_000_000_000_123
    assert one(load(text), "select origin_ns, start_ns from events, traces") == (None, T0 * 1000 + 125)


@pytest.mark.parametrize(
    ("operator", "call", "name", "work", "stream"),
    [
        ("Operator", "Runtime", "cudaLaunchKernel", "Kernel", "stream 7"),
        ("cpu_op", "cuda_runtime", "hipExtModuleLaunchKernel", "kernel", 0),
        ("cpu_op", "cuda_driver", "cuLaunchKernelEx", "kernel", 7),
        ("cpu_op", "xpu_runtime", "urEnqueueKernelLaunch", "kernel", 1),
        ("cpu_op", "mtia_runtime", "runFunction - job_prep_and_submit_for_execution", "mtia_ccp_events", 4),
    ],
)
def test_every_dialect_gives_the_same_tables(operator, call, name, work, stream):
    run = load(
        [
            event(operator, "ProfilerStep#4", 0, 50, tid="1"),
            event(operator, "Optimizer.step#SGD.step", 1, 20, tid="1"),
            event(operator, "aten::mm", 2, 9, tid="1"),
            event(call, name, 3, 2, tid=1, correlation=8),
            event(work, "gemm", 40, 30, tid=stream, pid=3, correlation=8),
            event("gpu_user_annotation", "ProfilerStep#4", 39, 32, tid=stream, pid=3),
            event("user_annotation", "ProfilerStep#4", 39, 32, tid=stream, pid=3),
        ]
    )
    assert rows(run, "select kind, parent_id, launch_id, op_id, device_id, step, role from events order by id") == [
        ("step", None, None, None, None, 4, None),
        ("annotation", 0, None, None, None, 4, "optimizer"),
        ("op", 1, None, None, None, 4, None),
        ("runtime", 2, None, 2, None, 4, "launch"),
        ("kernel", None, 3, 2, 3, 4, None),
        *[("other", None, None, None, 3, None, None)] * 2,
    ]
    assert rows(run, "select step, duration_ns, host_duration_ns, inferred from steps") == [(4, 70_000, 50_000, False)]


def test_a_host_thread_and_a_stream_with_the_same_ids_stay_apart():
    run = load([op("aten::mm", 0, 90, pid=1, tid=7), launch(1, 1, pid=1, tid=7), kernel("k", 5, 10, 1, device=1)])
    assert rows(run, "select kind, device_id, depth from events order by id") == [
        ("op", None, 0),
        ("runtime", None, 1),
        ("kernel", 1, 0),
    ]


def test_waits_on_a_stream_are_not_work():
    run = load([*training(1), kernel("Stream Sync", 50, 40, 99, category="cuda_sync")])
    assert run.summary().rows("devices")[0]["busy_ns"] == 40_000


@pytest.mark.parametrize("phase", ["i", "X"])
def test_memory_events_of_both_exporters(phase):
    record = event(
        "cpu_instant_event", "[memory]", 1, 0, Bytes=-64, Addr=4096, Device_Type=1, Device_Id=2, Total_Allocated=9
    )
    run = load([op("aten::empty", 0, 5), record | {"ph": phase}])
    assert one(run, "select device_id, address, size_bytes, allocated_bytes, reserved_bytes from memory") == (
        2,
        4096,
        -64,
        9,
        None,
    )
    assert one(run, "select count(*) from events") == 1


def test_the_legacy_exporter():
    events = [
        {"name": "mul", "ph": "X", "ts": 5, "dur": 2, "tid": 1, "pid": pid}
        for pid in ("CPU functions", "CUDA functions")
    ]
    run = load(json.dumps(events).encode())
    assert rows(run, "select kind from events order by id") == [("op",), ("other",)]
    assert run.summary().rows("devices")[0]["busy_ns"] is None


@pytest.mark.parametrize(
    ("times", "kind", "start_known", "duration_ns"),
    [
        ({"ts": 0, "dur": 0}, "impossible-start", False, None),
        ({"ts": 0, "dur": 7}, "impossible-start", False, 7000),
        ({"ts": 0, "dur": T0 + 60}, "impossible-start", False, None),
        ({"ts": -3, "dur": 7}, "impossible-start", False, 7000),
        ({"ts": None}, "impossible-start", False, 5000),
        ({"dur": -T0}, "impossible-duration", True, None),
        ({"dur": 2**64 - T0}, "impossible-duration", True, None),
    ],
)
def test_impossible_times_are_counted_but_move_no_span(times, kind, start_known, duration_ns):
    run, clean = load([*training(), kernel("bad", 60, 5, 1) | times]), load(training())
    assert one(run, "select start_ns is not null, duration_ns from events where name = 'bad'") == (
        start_known,
        duration_ns,
    )
    assert damage(run) == {kind: 1}
    for table in ("devices", "step_time", "breakdown"):
        assert run.summary().rows(table) == clean.summary().rows(table)


def test_a_time_near_zero_among_dates_is_impossible():
    dated = [each | {"ts": each["ts"] + 1_700_000_000_000_000} for each in training()]
    assert damage(load([*dated, kernel("bad", 0, 5, 1) | {"ts": 1}])) == {"impossible-start": 1}


@pytest.mark.parametrize("spoiled", [("kernel",), ("kernel", "cuda_runtime")])
@pytest.mark.parametrize("times", [{"ts": 0, "dur": 0}, {"dur": -1}])
def test_work_with_no_time_never_reads_as_an_idle_device(spoiled, times):
    run = load(
        [each | times if each["cat"] in spoiled and each["args"]["correlation"] > 1 else each for each in training()]
    )
    assert rows(run, "select distinct partial from steps") == [(True,)]
    assert "device is idle" not in repr(run.summary())


@pytest.mark.parametrize("late", [[3], [0, 1, 2, 3]], ids=["the last but one", "several with one end"])
def test_overlong_kernels_are_found_anywhere_and_give_no_verdict(late):
    run = load(
        [kernel("k", index * 100, 1_600_000 - index * 100 if index in late else 50, index + 1) for index in range(5)]
    )
    assert damage(run) == {"overlong-kernel": len(late)}
    assert " us clipped" in checks(run)["overlong-kernels"]["message"]
    assert run.summary().rows("breakdown") == []


def test_a_cut_file_whose_records_are_out_of_order_has_no_whole_step():
    events = sorted(training(4), key=lambda each: (each["cat"] == "kernel", each["tid"]))
    text = kineto(events)
    assert rows(load(text[: text.index(b"ncclDev")]), "select distinct partial from steps") == [(True,)]


def test_a_cut_that_takes_a_late_buffer_spoils_the_early_step_in_it():
    events = sorted(training(30), key=lambda each: each["args"].get("correlation") == 1)
    text = kineto(events)
    assert one(load(text[: text.rindex(b"ampere")]), "select partial from steps where step = 1")


def test_a_trace_that_really_starts_at_zero_is_not_damaged():
    assert damage(load([each | {"ts": each["ts"] - T0} for each in training()])) == {}


def test_an_overlong_kernel_is_flagged_with_both_totals_and_a_dependent_launch_is_not():
    queue = [kernel("k", index * 100, 102, index + 1) for index in range(5)]
    assert damage(load(queue)) == {}
    queue[1]["dur"] = 1_600_000
    run = load(queue)
    assert damage(run) == {"overlong-kernel": 1}
    assert "1.60 s as recorded" in checks(run)["overlong-kernels"]["message"]
    assert "508 us clipped" in checks(run)["overlong-kernels"]["message"]


def test_a_file_cut_before_its_device_records_has_no_idle_device():
    text = kineto(training(), deviceProperties=[{"id": 0, "name": "GPU"}])
    run = load(text[: text.index(b"ampere")])
    [device] = run.summary().rows("devices")
    assert (device["name"], device["busy_ns"], device["idle_ns"]) == ("GPU", None, None)
    assert rows(run, "select partial from steps") == [(True,)] * 3
    assert "cut before its device records" in checks(run)["no-device-time"]["message"]


def test_a_file_cut_among_its_device_records_marks_the_steps_that_lost_some():
    text = kineto(training(4))
    run = load(text[: text.index(b'"correlation": 22')])
    assert rows(run, "select step, partial from steps") == [(1, False), (2, False), (3, True), (4, True)]
    assert run.summary().rows("step_time")[0]["steps"] == 2


def test_a_cut_after_the_events_spoils_no_step():
    run = load(kineto(training())[:-9])
    assert rows(run, "select distinct partial from steps") == [(False,)]
    assert checks(run)["cut-file"]["level"] == "note"


@pytest.mark.parametrize(
    ("extra", "check", "level"),
    [
        ([launch(90, 60)], "launches-without-kernels", "warning"),
        ([kernel("k", 60, 5, 90)], "kernels-without-launches", "note"),
        ([launch(90, 70), kernel("k", 60, 5, 90)], "work-before-launch", "warning"),
        ([annotation("unknown", 60, 1)], "lost-names", "note"),
        ([event("python_function", "a.py(1): f", 1, 9)], "stack-overhead", "note"),
        ([annotation("late", 90, 20)], "crossing-slices", "note"),
        ([launch(90, 60, name="cudaGraphLaunch"), kernel("k", 64, 30, 90)], "unattributed-work", "note"),
    ],
)
def test_each_trust_check_fires_only_on_its_cause(extra, check, level):
    assert {row["level"] for row in checks(load(training())).values()} == {"missing"}
    assert checks(load([*training(), *extra]))[check]["level"] == level


def test_launches_captured_into_a_graph_have_not_lost_their_kernels():
    capture = [
        launch(90, 60, name="cudaStreamBeginCapture"),
        launch(91, 63),
        launch(92, 66, name="cudaStreamEndCapture"),
    ]
    assert "launches-without-kernels" not in checks(load([*training(), *capture]))


def test_what_is_missing_names_its_capture_option():
    found = checks(load([op("aten::mm", 0, 5)]))
    options = {"steps": "schedule", "shapes": "record_shapes", "stacks": "with_stack", "memory": "profile_memory"}
    assert all(option in found[f"no-{name}"]["advice"] for name, option in options.items())


def test_rank_comes_from_the_header_then_from_the_default_group():
    def collective(rank, group):
        return op("record_param_comms", rank, 1, Rank=rank, Process_Group_Description=group)

    events = [marker(1, 0, 50), collective(1, "mesh_tp"), collective(5, "default_pg")]
    assert one(load(events), "select rank, rank_source from traces") == (5, "collectives")
    assert one(load(events, distributedInfo={"rank": 3}), "select rank, rank_source from traces") == (3, "header")
    assert one(load(events[:2]), "select rank, rank_source from traces") == (None, None)


@pytest.mark.parametrize(
    "value", [None, "x", -1, 1.5, 10**30, [], [None, {"id": "a", "name": 3}], {"rank": [], "world_size": "x"}]
)
def test_fields_of_any_type_cannot_stop_a_read(value):
    keys = ("distributedInfo", "deviceProperties", "baseTimeNanoseconds", "host_name", "cuda_runtime_version")
    odd = dict.fromkeys(
        ("correlation", "device", "External id", "Sequence number", "name", "Bytes", "Device Id"), value
    )
    marks = [
        {"ph": phase, "name": name, "args": odd, "id": value}
        for phase, name in (("M", "thread_name"), ("i", "[memory]"), ("C", "c"), ("s", "f"))
    ]
    run = load([each | {"args": odd} for each in training()] + marks, **dict.fromkeys(keys, value))
    assert sum(row["calls"] for row in run.summary().rows("kernels")) == 6
    for table in ("traces", "devices", "tracks", "memory", "counters", "flows", "metadata"):
        assert rows(run, f"select * from {table}")
