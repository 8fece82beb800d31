"""What fuzzing has found, each as its whole kind."""

import dataclasses
import gc
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import mutations
import numpy as np
import pytest
import seeds
from exercise import exercise, write_case
from hypothesis import given
from hypothesis import strategies as st
from support import damage, event, kernel, kineto, launch, load, marker, op, training, write

import stepscope
from stepscope import _native
from stepscope.findings.thresholds import are_slow
from stepscope.flame import stack_tree
from stepscope.formats.builder import Builder
from stepscope.knowledge.generated_names import stable_name
from stepscope.knowledge.kernel_names import short_name
from stepscope.knowledge.tensor_cores import has_matrix_units
from stepscope.model.answer import Schema
from stepscope.model.answer_arrow import to_arrow
from stepscope.model.arguments import parse_json
from stepscope.model.kinds import Kind
from stepscope.model.trace import Capture, Device, Track
from stepscope.render.page.charts import Bar, bars
from stepscope.replay import predictions
from stepscope.sources import code
from stepscope.sources.scratch import Scratch


def allocation(at, size, **totals):
    fields = {"Bytes": size, "Addr": 8 * at, "Device_Type": 1, "Device_Id": 0} | totals
    return event("cpu_instant_event", "[memory]", at, 0, **fields) | {"ph": "i"}


@pytest.mark.parametrize("damage", [b'"a\xff": 1,', b'"a": nan,', b'"a": 1,,'])
def test_events_under_a_damaged_key_are_found_whether_or_not_faults_spill(damage):
    text = b"{" + damage + b' "b": 1, "tra}eEvents": [{"ph": "i", "ts": 1}], "c": 1}'
    for spills in (False, True):
        scanner = _native.Scanner(False)
        for at in range(len(text)):
            scanner.feed(text[at : at + 1])
            if spills and scanner.batch_bytes:
                scanner.take_batch()
        scanner.finish()
        assert scanner.seams == [text.index(b'"tra}')]


@pytest.mark.parametrize("false_end", [b'], "k": nan, "j": ', b"]\n} x ", b'],, "k": 1, '])
def test_faults_after_a_false_end_of_the_list_do_not_depend_on_spills(false_end):
    text = kineto([op("a\1", 0, 1), op("NEXT", 1, 1), op("c", 2, 1)]).replace(b"\\u0001", b"\1")
    text = text.replace(b"\n  },", b"}" + false_end, 1)

    def faults(spills):
        scanner, offsets = _native.Scanner(False), []
        for at in range(len(text)):
            scanner.feed(text[at : at + 1])
            if spills and scanner.batch_bytes:
                offsets += scanner.take_batch()["fault.offset"].tolist()
        scanner.finish()
        return offsets + scanner.take_batch()["fault.offset"].tolist(), scanner.event_count

    assert faults(spills=True) == faults(spills=False)


def test_a_bar_of_unknown_length_is_left_out():
    chart = bars("title", [Bar("known", {"a": 1}), Bar("unknown", {"a": None}), Bar("part", {"a": 1, "b": None})], str)
    assert [bar.label for bar, *_ in chart.rows] == ["known"]


@pytest.mark.parametrize(
    "stem", ["fusedTPCNode", "fused_kernel", "nvfuser_", "CudaCodeGen::kernel", "triton__", "cpp__"]
)
def test_a_long_run_of_digits_in_a_generated_name_is_no_hang(stem):
    name = f"{stem}{'1' * 200}Z"
    assert stable_name(name) == name


@pytest.mark.parametrize(("days", "is_known"), [(11, True), (12, False), (45_000, False)])
def test_a_duration_longer_than_any_trace_is_unknown(days, is_known):
    length = days * 86_400 * 10**6
    run = load([marker(1, 0, 100), *(op("a", tid, length, tid=tid) for tid in range(1, 6))])
    assert run.ops().rows()[0]["host_total_ns"] == (5000 * length if is_known else None)
    assert damage(run) == ({} if is_known else {"impossible-duration": 5})


@pytest.mark.parametrize("absurd", [2**51, 2**62 + 5, -(2**62)])
def test_a_size_larger_than_any_memory_is_unknown(absurd):
    events = [allocation(1, 512, Total_Allocated=512)]
    events += [allocation(at, absurd, Total_Allocated=absurd, Total_Reserved=absurd) for at in range(2, 7)]
    [peak] = load([marker(1, 0, 100), *events]).memory().rows()
    assert (peak["allocated_bytes"], peak["max_reserved_bytes"]) == (512, None)


def test_an_integer_past_64_bits_is_unknown_in_arrow():
    table = Schema.of("t", "", n=("ns", "")).filled({"n": [2**63 - 1, 2**63, -(2**64), None]})
    assert to_arrow(table)["n"].to_pylist() == [2**63 - 1, None, None, None]


@pytest.mark.parametrize(
    "name", ["_ZN18elementwise_kernelILi0EE", "_ZN18elementwise_kernelI0a0b", "_ZN7cutlass6KernelI0_"]
)
def test_a_mangled_name_may_hold_a_part_of_no_length(name):
    assert short_name(name) in ("elementwise_kernel", "Kernel")


@pytest.mark.parametrize("shape", [f"[[{10**400}, 2]]", '{"a":' * 900 + "1" + "}" * 900], ids=["huge", "deep"])
def test_absurd_shapes_do_not_fail_the_comparison_of_ranks(shape, tmp_path):
    for name, data in seeds.json_runs()["pytorch ranks"].items():
        text = json.dumps(json.loads(data))
        assert "[[8, 16], [16, 4]]" in text
        write(tmp_path / name, text.replace("[[8, 16], [16, 4]]", shape).encode())
    assert exercise(tmp_path, ["summary", "stragglers"])


@pytest.mark.parametrize(("opener", "closer"), [("[", "]"), ('{"a":', "}")])
def test_a_value_too_deep_to_walk_is_not_parsed(opener, closer, tmp_path):
    assert parse_json(opener * 100 + "1" + closer * 100) is not None
    assert parse_json(opener * 101 + "1" + closer * 101) is None
    assert parse_json(json.dumps([[opener]] * 500)) == [[opener]] * 500
    text = kineto(training(), deviceProperties=[{"id": 0, "more": "DEEP"}])
    path = write(tmp_path / "t.json", text.replace(b'"DEEP"', (opener * 900 + "1" + closer * 900).encode()))
    assert exercise(path, ["overview", "export chrome", "cache"])


@pytest.mark.parametrize(
    ("stated", "occupancy", "blocks"), [(100, 1, 100), (101, None, 101), (-1e24, None, None), (1e308, None, None)]
)
def test_a_figure_that_no_launch_could_have_is_unknown(stated, occupancy, blocks, tmp_path):
    figures = {"blocks_per_SM": stated, "est._achieved_occupancy_%": stated}
    run = load([marker(1, 0, 100), launch(1, 5), kernel("k", 10, 50, 1, **figures)])
    [row] = run.kernels().rows()
    assert (row["occupancy"], row["blocks_per_sm"]) == (occupancy, blocks)
    assert run.overview().rows("utilisation")[0]["occupancy"] == occupancy
    run.report(tmp_path / "report.html")


def test_threads_can_read_source_at_once(tmp_path):
    path = write(tmp_path / "train.py", b"x = [[f(a, [b])] for a in c]\n" * 500)

    def let_others_run(*_):
        time.sleep(0.0001)

    gc.callbacks.append(let_others_run)
    try:
        with ThreadPoolExecutor(4) as pool:
            read = list(pool.map(lambda _: code._parsed(str(path), path.name), range(8)))
    finally:
        gc.callbacks.remove(let_others_run)
    assert [len(each.tree.body) for each in read] == [500] * 8


@given(st.lists(st.integers(-1, 11), min_size=12, max_size=12))
def test_stacks_get_true_depths_from_any_parents(parents):
    parent = np.array(parents)
    depth = stack_tree._depths(parent)
    assert depth.tolist() == [0 if above < 0 else depth[above] + 1 for above in parent]


def test_a_depth_that_a_move_left_wrong_does_not_reach_folded_stacks(tmp_path):
    run = load([op("a", 0, 9), op("b", 1, 5), op("c", 2, 1)])
    run._traces.members[0].trace.events.depth[2] = 5
    run.export(tmp_path / "t.folded")
    assert sorted((tmp_path / "t.folded").read_text().splitlines()) == ["a 4000", "a;b 4000", "a;b;c 1000"]


@pytest.mark.parametrize("has_markers", [True, False])
def test_events_at_both_ends_of_time_overflow_nothing(has_markers, tmp_path):
    events = [each for each in training(4) if has_markers or not each["name"].startswith("ProfilerStep")]
    work = [each for each in events if each["cat"] == "kernel"]
    path = write(tmp_path / "t.json", mutations.far_apart(events, work[3:], events))
    assert exercise(path, ["summary", "whatif scale"])


def test_a_prediction_s_range_stays_within_64_bits(monkeypatch):
    monkeypatch.setattr(predictions, "_bounds", lambda *_: (-1e20, 1e20))
    rows = load(training(4)).whatif(scale={"*gemm*": 0.5}).rows("prediction")
    assert {(row["predicted_low_ns"], row["predicted_high_ns"]) for row in rows} == {(0, 2**63 - 1)}


def test_steps_of_any_length_are_compared_without_overflow():
    assert are_slow(np.array([2**62 + 1, 2**62 + 2, 2**63 - 1])).tolist() == [False] * 3


@pytest.mark.parametrize(("stated", "has_units"), [("10.3", True), ("7.0", True), ("6.1", False), ("x.0", False)])
def test_an_edited_export_may_state_any_capability(stated, has_units, tmp_path):
    [data] = seeds.json_runs()["our export"].values()
    run = stepscope.load(write(tmp_path / "t.json", data.replace(b'"8.0"', f'"{stated}"'.encode())), cache=False)
    assert has_matrix_units(run._traces.members[0].trace) is has_units


@pytest.mark.parametrize("flag", [each.name for each in dataclasses.fields(Capture) if each.type is bool])
def test_no_fact_about_a_capture_rules_out_device_work(flag, tmp_path):
    document = json.loads(seeds.json_runs()["our export"]["t.json"])
    document["stepscope_traces"][0]["capture"][flag] ^= True
    run = stepscope.load(write(tmp_path / "t.json", json.dumps(document).encode()), cache=False)
    assert "sgemm" in repr(run.summary())


@pytest.mark.parametrize("absurd", [0.0, -1.0, 1e-320, 1e308, float("nan")])
def test_an_absurd_peak_is_refused_as_an_option_and_unknown_in_a_file(absurd):
    run = load(training())
    for analysis, option in itertools.product([run.ops, run.efficiency], ["peak_tflops", "peak_gbps"]):
        with pytest.raises(stepscope.StepscopeError, match="must be above 0"):
            analysis(**{option: absurd})
    device = Device(0, peak_tflops=absurd, peak_gbps=900.0)
    assert (device.peak_tflops, device.peak_gbps) == (None, 900)


def test_a_kernel_of_no_family_is_shown(tmp_path):
    document = json.loads(seeds.json_runs()["our export"]["t.json"])
    for meaning in document["stepscope_traces"][0]["classes"]:
        meaning[2] = "NONE"
    path = write(tmp_path / "t.json", json.dumps(document).encode())
    assert exercise(path, ["summary", "kernels", "kernels family", "efficiency peaks", "diff sound"])


def test_no_rank_is_a_straggler_in_steps_of_no_length(tmp_path):
    write_case("export", 19104585, tmp_path)  # a pipeline whose steps have all been moved to one instant
    summary = stepscope.load(tmp_path, cache=False).summary()
    assert {row["median_ns"] for row in summary.rows("step_time")} == {0}
    assert not summary.findings
    assert exercise(tmp_path, ["stragglers", "parallelism"])


@pytest.mark.parametrize("kind", [Kind.KERNEL, Kind.COPY, Kind.MEMSET])
def test_what_a_reader_leaves_on_a_host_thread_is_no_device_work(kind):
    builder = Builder(Scratch())
    for track in (Track("1", "1"), Track("0", "7", device=0)):
        builder.add_events(np.array([5]), duration=1, track=builder.add_track(track), name=0, kind=kind)
    draft = builder.draft()
    assert len(draft.events.work) == 2
    trace = draft.finish(Capture("acme", "Acme"), [])
    assert (trace.events.kind.tolist(), [*trace.work_by_device]) == ([Kind.OTHER, kind], [0])
