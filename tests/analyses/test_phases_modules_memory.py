"""`phases`, `modules` and `memory`, on small traces whose answers can be worked out by hand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import T0, annotation, cli, frame, kernel, launch, load, marker, op, write

from stepscope import StepscopeError
from stepscope.model.intervals import covered_by

PARTS = ("data_loading_ns", "forward_ns", "backward_ns", "optimizer_ns", "other_ns")
BACKWARD = "autograd::engine::evaluate_function: "


def micro(row, *keys):
    return tuple(None if row[key] is None else row[key] / 1000 for key in keys)


def by(key, rows):
    return {row[key]: row for row in rows}


def module(name, start, duration, **more):
    return frame(f"nn.Module: {name}", start, duration, **more)


def one_step():
    """The backward pass has a thread of its own, and every kernel runs long after its launch."""
    return [
        marker(1, 0, 200),
        annotation("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 0, 10),
        annotation("train", 15, 135),
        *(module("Net_0", 20, 40), module("Linear_0", 25, 15)),
        *(op("aten::mm", 27, 10, Sequence_number=1), launch(1, 30), kernel("gemm", 300, 20, 1)),
        *(op("aten::relu", 45, 10, Sequence_number=2), launch(2, 47), kernel("relu", 320, 5, 2)),
        *(op("aten::sum", 62, 8, Sequence_number=3), launch(3, 64), kernel("sum", 325, 1, 3)),
        *(op(BACKWARD + "SumBackward0", 80, 10, tid=2, Sequence_number=3), launch(4, 82, tid=2)),
        *(op(BACKWARD + "ReluBackward0", 90, 12, tid=2, Sequence_number=2), launch(5, 92, tid=2)),
        *(op(BACKWARD + "MmBackward0", 110, 30, tid=2, Sequence_number=1), launch(6, 112, tid=2)),
        *(kernel("sum'", 326, 2, 4), kernel("relu'", 330, 7, 5), kernel("gemm'", 335, 40, 6, stream=8)),
        annotation("Optimizer.step#SGD.step", 160, 20),
        *(op("aten::add_", 162, 10), launch(7, 164), kernel("add", 380, 3, 7)),
    ]


def test_phases_split_the_host_and_follow_launches_to_the_device():
    result = load(one_step()).phases()
    assert [micro(row, *PARTS) for row in result.rows("host_steps")] == [(10, 50, 60, 20, 60)]
    assert [micro(row, *PARTS) for row in result.rows("device_steps")] == [(0, 26, 47, 3, 0)]
    types = by("category", result.rows("event_types"))
    assert micro(types["cpu_op"], *PARTS) == (0, 28, 52, 10, 0)
    assert micro(types["user_annotation"], *PARTS) == (10, 50, 60, 20, 25)
    [own] = result.rows("annotations")
    assert (own["name"], *micro(own, "host_total_ns", "device_total_ns")) == ("train", 135, 75)


def test_backward_time_goes_to_the_module_and_the_rest_is_shown():
    result = load(one_step()).modules()
    net, linear = result.rows()
    assert (net["path"], linear["path"], linear["depth"]) == ("Net_0", "Net_0/Linear_0", 1)
    times = [key for key in net if key.endswith("_ns")]
    assert micro(net, *times) == (25, 40, 5, 25, 12, 42, 7, 47)
    assert micro(linear, *times) == (15, 15, 20, 20, 30, 30, 40, 40)
    outside = {row["phase"]: row["device_ns"] for row in result.rows("outside")}
    assert outside == {"forward": 1000, "backward": 2000, "optimizer": 3000}
    assert "\n  Linear_0 " in repr(result)


def test_depth_and_search_of_modules():
    run = load(one_step())
    assert [row["host_total_ns"] for row in run.modules(depth=0).rows()] == [40_000]
    assert "\nNet_0/Linear_0 " in repr(run.modules(search="linear"))
    with pytest.raises(StepscopeError, match="depth"):
        run.modules(depth=-1)


def test_workers_are_pooled_into_one_tree(tmp_path):
    for rank, extra in enumerate(([module("Loss_0", 61, 10)], [module("ReLU_0", 44, 12)])):
        write(tmp_path / f"rank{rank}.json", one_step() + extra, distributedInfo={"rank": rank})
    tree = cli("modules", tmp_path, "--format", "json").json["tables"]["modules"]
    expected = [("Net_0", 2), ("Net_0/Linear_0", 2), ("Net_0/ReLU_0", 1), ("Loss_0", 1)]
    assert [(row["path"], row["calls"]) for row in tree] == expected
    loading = cli("phases", tmp_path, "--format", "json").json["tables"]["phases"][0]
    assert micro(loading, "host_ns", "host_per_step_ns") == (20, 10)


def test_modules_nested_without_end_are_folded():
    rows = load([op("aten::mm", 500, 1), *(module("M_0", at, 1001 - 2 * at) for at in range(300))]).modules().rows()
    assert (len(rows), rows[0]["host_total_ns"], rows[-1]["operators"]) == (100, 1_001_000, 1)


def test_lightning_marks_modules_with_annotations():
    events = [annotation("[pl][module]torch.nn.modules.linear.Linear: head", 0, 10), op("aten::mm", 2, 5)]
    assert [(row["path"], row["operators"]) for row in load(events).modules().rows()] == [("head", 1)]


def record(time, size, address, total, device=0):
    args = {"Device Type": int(device >= 0), "Device Id": device, "Addr": address, "Bytes": size}
    args |= {"Total Allocated": total, "Total Reserved": 4096 * (device >= 0)}
    return {"ph": "i", "name": "[memory]", "pid": 100, "tid": 1, "ts": T0 + time, "args": args}


def allocating():
    """1000 bytes are in use before the capture, and 300 of them are freed in it. The host shares an address."""
    events = [*one_step(), op("aten::empty", 28, 1), marker(2, 200, 50)]
    events += [record(5, -300, 9, 700), record(28.5, 100, 1, 800), record(46, 500, 2, 1300)]
    return [*events, record(48, 8, 1, 8, device=-1), record(66, -100, 1, 1200), record(210, 50, 1, 1250)]


def test_the_peak_and_what_is_alive():
    result = load(allocating()).memory()
    device, host = result.rows("peaks")
    keys = ("allocated_bytes", "captured_bytes", "before_capture_bytes", "reserved_bytes", "operator", "module")
    assert [device[key] for key in keys] == [1300, 600, 700, 4096, "aten::relu", "Net_0"]
    assert [host[key] for key in keys[:4]] == [8, 8, None, None]
    alive = {(row["by"], row["name"]): row["size_bytes"] for row in result.rows("at_peak") if row["device_id"] == 0}
    assert alive == {
        **{(split, "(before capture)"): 700 for split in ("phase", "module", "operator")},
        ("phase", "forward"): 600,
        ("module", "Net_0"): 500,
        ("module", "Net_0/Linear_0"): 100,
        ("operator", "aten::relu"): 500,
        ("operator", "aten::mm"): 100,
    }
    lives = {row["size_bytes"]: row for row in result.rows("lifetimes")}
    assert {size: row["lifetime_ns"] for size, row in lives.items() if row["end_ns"]} == {100: 37_500, 300: None}
    assert (lives[100]["freed_by"], lives[300]["start_ns"]) == ("aten::sum", None)
    assert [row["growth_bytes"] for row in result.rows("growth")] == [200, 50, 8, 0]


def test_a_chosen_step_has_its_own_peak_with_earlier_allocations_alive():
    [peak] = load(allocating()).memory(steps=2).rows("peaks")
    assert (peak["allocated_bytes"], peak["captured_bytes"], peak["step"]) == (1250, 550, 2)


def test_an_allocation_whose_free_was_lost_ends_when_its_address_is_reused():
    [peak] = load([op("aten::mm", 0, 9), record(1, 10, 1, 10), record(2, 30, 1, 30)]).memory().rows("peaks")
    assert (peak["captured_bytes"], peak["before_capture_bytes"]) == (30, 0)


def test_a_thinned_curve_keeps_its_peak():
    sizes = [999 if at == 137 else 1 + at % 7 for at in range(300)]
    pairs = ((record(2 * at, size, 1, size), record(2 * at + 1, -size, 1, 0)) for at, size in enumerate(sizes))
    run = load([op("aten::mm", 0, 600), *(each for pair in pairs for each in pair)])
    curve = [row["allocated_bytes"] for row in run._analyse("memory", {}, limit=20).rows("curve")]
    assert (len(curve), min(curve), max(curve)) == (20, 0, 999)
    assert len(run.memory().rows("curve")) == 600
    assert len(repr(run.memory()).splitlines()) < 30


@pytest.mark.parametrize(("view", "option"), [("modules", "with_stack=True"), ("memory", "profile_memory=True")])
def test_a_view_names_the_option_that_it_needs(tmp_path, view, option):
    outcome = cli(view, write(tmp_path / "t.json", [op("aten::mm", 0, 5), launch(1, 1, name="cudaMalloc")]))
    assert (outcome.status, option in outcome.out, "cudaMalloc" in outcome.out) == (0, True, view == "memory")


@pytest.mark.parametrize("view", ["phases", "modules", "memory"])
@pytest.mark.parametrize("events", [[], [kernel("k", 0, 5, 1)], [record(1, 8, 1, 8)], [module("M_0", 0, 0)]])
def test_next_to_nothing(tmp_path, view, events):
    assert cli(view, write(tmp_path / "t.json", events)).status == 0


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(-9, 20), st.integers(0, 9))))
def test_unions_by_group(spans):
    group, start, length = np.array(spans, np.int64).reshape(-1, 3).T
    expected = [len({at for g, s, n in spans if g == each for at in range(s, s + n)}) for each in range(3)]
    assert covered_by(group, start, start + length, 3).tolist() == expected


def test_shared_memory_joins_the_hosts_total():
    """Its records give 0 as the total, and their own size as what is reserved."""
    shared, own = record(10, 2048, 7, 0, device=-1), record(5, 100, 1, 100, device=-1)
    shared["args"]["Total Reserved"] = 2048
    frees = [record(30, -64, 8, 0, device=-1), record(40, -2048, 7, 0, device=-1)]
    result = load([marker(1, 0, 100), own, shared, record(20, 50, 2, 150, device=-1), *frees]).memory()
    assert [row["allocated_bytes"] for row in result.rows("curve")] == [100, 2148, 2198, 2198, 150]
    assert [(row["captured_bytes"], row["reserved_bytes"]) for row in result.rows("peaks")] == [(2198, None)]
