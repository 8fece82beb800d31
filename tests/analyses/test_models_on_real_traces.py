"""`phases`, `modules` and `memory` on real traces, and against VisualDL's answers."""

from collections import Counter

import pytest
from support import CORPUS, one, rows
from visualdl import profiles

import stepscope

pytestmark = pytest.mark.corpus

PHASES = {
    "Dataloader": "data-loading",
    "Forward": "forward",
    "Backward": "backward",
    "Optimization": "optimizer",
    "Other": "other",
}
EXACT = ["synthetic_gpu2", "synthetic_gpu_dashes", "v262_conv", "v262_spans", "v262_transformer"]
ROUNDED = ["v331_accum", "v331_conv", "v331_gloo2", "v331_plain", "v331_spans", "v331_nostep"]


def near(microseconds, folder, calls=1):
    """VisualDL read the newer traces from JSON, which rounds every duration."""
    return pytest.approx(microseconds * 1000, abs=11 if folder in EXACT else 11 * max(calls, 1) + 2000)


@pytest.mark.parametrize("folder", EXACT + ROUNDED)
def test_phases_and_annotations(folder):
    for run, theirs in profiles(folder):
        result = run.phases()
        ours = {row["phase"]: row for row in result.rows("phases")}
        model = theirs["overview/model_perspective"]
        for row in model["cpu"][1:]:
            assert ours[PHASES[row["name"]]]["host_ns"] == near(row["total_time"], folder, 40)
            assert ours[PHASES[row["name"]]]["calls"] == (None if row["name"] == "Other" else row["calls"])
        own = {row["name"]: row for row in result.rows("annotations")}
        listed = theirs["overview/userdefined_perspective"]["events"]
        assert set(own) == {row["name"] for row in listed}
        for row in listed:
            assert own[row["name"]]["calls"] == row["calls"]
            for our, their in (("total", "total"), ("mean", "avg"), ("min", "min"), ("max", "max")):
                assert own[row["name"]][f"host_{our}_ns"] == near(row[f"cpu_{their}_time"], folder, row["calls"])
            if "gpu" in folder:
                assert own[row["name"]]["device_total_ns"] == near(row["gpu_total_time"], folder)


@pytest.mark.parametrize("folder", EXACT + ROUNDED)
def test_event_types(folder):
    for run, theirs in profiles(folder):
        ours = {(row["category"], row["phase"]): row for row in run.phases().rows("event_phases")}
        for side in ("cpu", "gpu") if "gpu" in folder else ("cpu",):
            types = theirs[f"overview/event_type_perspective?device_type={side}"]
            for name in types["order"]:
                calls, times = types[name]["calling_times"], types[name]["durations"]
                for phase, count, time in zip(calls["key"], calls["value"], times["value"], strict=True):
                    cell = ours["PythonUserDefined" if name == "UserDefined" else name, PHASES[phase]]
                    assert (name, phase, cell["calls"]) == (name, phase, count)
                    assert (name, phase, cell["total_ns"]) == (name, phase, near(time, folder, count))


def test_steps_on_host_and_device():
    for run, theirs in profiles("synthetic_gpu2"):
        result = run.phases()
        host, device = (theirs[f"overview/model_perspective_perstep?device_type={side}"] for side in ("cpu", "gpu"))
        for name, on_host, on_device in zip(host["order"], host["data"], device["data"], strict=True):
            key = PHASES[name].replace("-", "_") + "_ns"
            assert [row[key] / 1000 for row in result.rows("host_steps")] == on_host
            # VisualDL leaves out the copies of data loading and the memsets of the forward pass.
            kind = {"Dataloader": "copy", "Forward": "memset"}.get(name)
            more = dict(rows(run, f"select step, sum(duration_ns) from events where kind = '{kind}' group by step"))
            assert [(row[key] - more.get(row["step"], 0)) / 1000 for row in result.rows("device_steps")] == on_device


@pytest.mark.parametrize("folder", ["v331_accum", "v331_wrapped"])
def test_repeated_and_wrapped_phases_count_in_full(folder):
    """VisualDL shows only a phase's last occurrence in a step, and none inside an annotation."""
    run = stepscope.load(CORPUS / "paddle" / folder / "*.pb")
    expected = rows(run, "select step, sum(duration_ns) from events where category = 'Backward' group by 1 order by 1")
    assert [(row["step"], row["backward_ns"]) for row in run.phases().rows("host_steps")] == expected


def test_a_static_graph_gets_phases_from_its_operators():
    run = stepscope.load(CORPUS / "paddle/v331_static/*.pb")
    cells = {row["phase"]: row["calls"] for row in run.phases().rows("event_phases") if row["kind"] == "op"}
    assert cells["optimizer"] == one(run, "select count(*) from events where kind = 'op' and name like '%sgd%'") > 0
    assert cells["backward"] >= one(run, "select count(*) from events where kind = 'op' and name like '%grad'") > 0


@pytest.mark.parametrize("folder", ["synthetic_gpu2", "v262_conv", "v262_transformer"])
def test_memory(folder):
    for run, theirs in profiles(folder):
        result = run.memory()
        [device] = theirs["memory/devices"]
        curve, blocks, names = (
            theirs[f"memory/{route}?device_type={device['device']}"]
            for route in ("curve", "memory_events", "op_memory_events")
        )
        points = {(round(r["allocated_bytes"] / 1024, 2)) for r in result.rows("curve")}
        assert {value for _, value, _ in curve["Allocated"]} <= points
        assert max(value for _, value, _ in curve["Allocated"]) == max(points)

        ours = Counter(
            (row["address"], round(row["size_bytes"] / 1024, 2), round(row["lifetime_ns"] / 1000, 2))
            for row in result.rows("lifetimes")
            if row["lifetime_ns"]
        )
        paired = [(row["MemoryAddr"], row["Size"], row["Duration"]) for row in blocks["data"] if row["Duration"]]
        assert len(paired) > 2
        assert not Counter(paired) - ours

        # VisualDL drops some records and counts others twice, so totals come from the records themselves.
        operators = {row["name"]: row for row in result.rows("operators")}
        taken = one(run, "select count(*), sum(size_bytes) from memory where size_bytes > 0 and not is_reservation")
        assert tuple(sum(row[key] for row in operators.values()) for key in ("allocations", "allocated_bytes")) == taken
        shared = [row for row in names["data"] if row["MemoryType"] == "Allocated" and row["EventName"] in operators]
        assert len(shared) > 1
        for row in shared:
            own = operators[row["EventName"]]
            assert (own["name"], own["allocations"], own["frees"]) == (
                row["EventName"],
                row["AllocationCount"],
                row["FreeCount"],
            )
            assert round(own["net_bytes"] / 1024, 2) == row["IncreasedSize"]


@pytest.mark.parametrize(
    "path",
    [
        "tracelens/h100/gaunernst_bert-small-uncased__1016001.json.gz",
        "tracelens/mi300/resnet_act_checkpoint.json.gz",
        "paddle/synthetic_gpu2/rank0*.pb",
    ],
)
def test_modules_account_for_all_device_time(path):
    run = stepscope.load(CORPUS / path, cache=False)
    result = run.modules()
    roots = [row for row in result.rows() if row["depth"] == 0]
    inside = sum(row["device_total_ns"] + (row["backward_device_total_ns"] or 0) for row in roots)
    everything = one(run, "select sum(duration_ns) from events where kind in ('kernel', 'copy', 'memset')")
    assert inside > 0
    assert inside + sum(row["device_ns"] for row in result.rows("outside")) == everything


def test_memory_without_addresses_or_totals():
    run = stepscope.load(CORPUS / "kineto-tb-2021-06/resnet50_num_workers_4")
    result = run.memory()
    running = (
        "select sum(size_bytes) over (order by time_ns rows unbounded preceding) s from memory where device_id = 0"
    )
    peak = result.rows("peaks")[0]
    assert (peak["allocated_bytes"], peak["change_bytes"]) == (None, one(run, f"select max(s) from ({running})"))
    assert result.rows("at_peak") == result.rows("lifetimes") == []
