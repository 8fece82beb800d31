"""`overview`, `steps`, `ops`, `kernels` and `idle`, on traces whose answers are known."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import annotation, cli, event, frame, kernel, launch, load, marker, op, picked, training, write
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

import stepscope
from stepscope.knowledge.tensor_cores import uses_tensor_cores
from stepscope.render.screen import Screen

H100 = [{"id": 0, "name": "NVIDIA H100 80GB HBM3", "computeMajor": 9, "computeMinor": 0}]
WORK = {"compute": ("gemm", "kernel"), "communication": ("ncclDevKernel", "kernel"), "copy": ("Memcpy", "gpu_memcpy")}


@given(st.lists(st.tuples(st.sampled_from(list(WORK)), st.integers(0, 59), st.integers(1, 30)), min_size=1, max_size=8))
def test_steps_split_every_instant_by_precedence(work):
    events = [marker(number, number * 30, 30) for number in range(3)]
    events += [
        kernel(WORK[part][0], start, length, 0, stream, category=WORK[part][1])
        for stream, (part, start, length) in enumerate(work)
    ]
    run = load(events)
    for row in run.steps().rows():
        instants = range(row["step"] * 30, row["step"] * 30 + 30)
        running = [{part for part, start, length in work if start <= at < start + length} for at in instants]
        winners = [next((part for part in WORK if part in parts), "idle") for parts in running]
        assert [row[f"{part}_ns"] for part in (*WORK, "idle")] == [
            1000 * winners.count(part) for part in (*WORK, "idle")
        ]
    assert sum(row["idle_ns"] for row in run.idle().rows()) == sum(row["idle_ns"] for row in run.steps().rows())


def test_steps_of_a_cpu_only_trace_are_the_hosts():
    run = load([marker(1, 0, 100), op("aten::mm", 10, 30), annotation("gloo:all_reduce", 30, 25, tid=2)])
    assert picked(run.steps(), "steps", "device_id", "compute_ns", "communication_ns", "copy_ns", "idle_ns") == [
        (None, 30_000, 15_000, 0, 55_000)
    ]


@pytest.mark.parametrize(
    "names",
    [
        (
            "execute_context_2(90)_generation_0(0)",
            "execute_context_1(9)_generation_2(2)",
            "execute_context_0(0)_generation_3(3)",
        ),
        ("step[EXTEND bs=2 toks=90]", "step[MIXED bs=3]", "step[DECODE bs=3]"),
    ],
)
def test_serving_steps_by_mode(names):
    lengths = [(names[0], 500), (names[1], 200), *((names[2], 100 + index) for index in range(20))]
    starts = [sum(length for _, length in lengths[:index]) for index in range(len(lengths))]
    run = load(
        [
            each
            for (name, length), at in zip(lengths, starts, strict=True)
            for each in (annotation(name, at, length), op("aten::mm", at, 9))
        ]
    )
    assert picked(run.steps(), "steps", "mode", "requests")[:3] == [("prefill", 2), ("mixed", 3), ("decode", 3)]
    assert picked(run.steps(), "statistics", "mode", "steps", "median_ns", "p90_ns")[1:] == [
        ("prefill", 1, 500_000, None),
        ("mixed", 1, 200_000, None),
        ("decode", 20, 109_500, 117_000),
    ]


def test_overview():
    shapes = (
        {"blocks per SM": 0.5, "est. achieved occupancy %": 20},
        {"blocks per SM": 4, "est. achieved occupancy %": 80},
    )
    work = [kernel("nvjet_tst_128x256", 0, 30, 1, **shapes[0]), kernel("relu", 20, 10, 2, stream=8, **shapes[1])]
    [row] = load([marker(1, 0, 100), launch(1, 0), launch(2, 3), *work], deviceProperties=H100).overview().rows()
    assert [row[key] for key in ("utilisation", "sm_efficiency", "occupancy", "tensor_core_share")] == pytest.approx(
        [0.3, 0.2, 0.35, 0.75]
    )
    assert row["capability"] == "9.0"


@pytest.mark.parametrize(
    ("name", "major", "is_mentioned"),
    [("Tesla T4", 7, True), ("Tesla P100", 6, False), ("GeForce GTX 1660", 7, False), ("TPU v6 Lite", None, False)],
)
def test_tensor_cores_are_mentioned_only_on_devices_that_have_them(name, major, is_mentioned):
    device = {"id": 0, "name": name} | ({"computeMajor": major, "computeMinor": 5} if major else {})
    events = [marker(1, 0, 100), launch(1, 0), kernel("my_matmul", 5, 30, 1), launch(2, 3), kernel("sgemm", 40, 9, 2)]
    result = load(events, deviceProperties=[device]).overview()
    assert (result.rows()[0]["tensor_core_share"] is not None, "tensor" in str(result.notes)) == (is_mentioned,) * 2


def test_what_launches_and_names_do_not_tell_is_unknown():
    [row] = load([marker(1, 0, 100), launch(1, 0), kernel("my_matmul", 5, 30, 1)]).overview().rows()
    assert [row[key] for key in ("sm_efficiency", "occupancy", "tensor_core_share")] == [None] * 3


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("void flash::flash_fwd_kernel<Traits>(Params)", True),
        ("triton_tem_fused_mm_0", True),
        ("ampere_bf16_s16816gemm_bf16_128x128", True),
        ("Cijk_Alik_Bljk_BBS_BH_MT256x192x64_MI16x16x1", True),
        ("sm80_xmma_gemm_f32f32_f32f32_f32_nn_n_tilesize32x32x8_ffma_aligna4", False),
        ("volta_sgemm_128x64_nn", False),
        ("my_kernel", None),
    ],
)
def test_tensor_core_names(name, verdict):
    assert uses_tensor_cores(name) is verdict


def test_ops_and_flops_agree_with_torch(tmp_path):
    nn = torch.nn
    model = nn.Sequential(
        nn.Conv2d(4, 6, 3, stride=2, padding=1, dilation=2, groups=2, bias=False),
        nn.ConvTranspose2d(6, 4, 3, stride=2, output_padding=1, bias=False),
        nn.ReLU(),
        nn.Flatten(2),
        nn.Conv1d(4, 4, 5, bias=False),
        nn.LazyLinear(7, bias=False),
    )

    model[0].weight.requires_grad = False  # torch's counter forgets the groups in this one gradient

    def step():
        hidden = model(torch.randn(3, 4, 12, 12))
        torch.bmm(hidden, hidden.mT).sum().backward()

    step()
    with FlopCounterMode(display=False) as counter:
        step()
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        step()
    profiler.export_chrome_trace(str(path := tmp_path / "t.json"))
    result = stepscope.load(path).ops()
    theirs = {each.key: (each.count, each.self_cpu_time_total, each.cpu_time_total) for each in profiler.key_averages()}
    ours = {
        row["name"]: (row["calls"], row["host_self_ns"] / 1000, row["host_total_ns"] / 1000) for row in result.rows()
    }
    assert ours == {name: pytest.approx(figures, abs=0.05) for name, figures in theirs.items()}
    for name, flops in counter.get_flop_counts()["Global"].items():
        assert (
            sum(
                row["flops"] * row["calls"]
                for row in result.rows("roofline")
                if row["name"] == str(name).replace(".", "::")
            )
            == flops
        )


def product(start, size, correlation):
    return [
        op("aten::mm", start, 8, **{"Input Dims": [[size, size]] * 2, "Input type": ["c10::BFloat16"] * 2}),
        launch(correlation, start + 1),
        kernel("nvjet", start + 5, 10, correlation, grid=[size, 1, 1]),
    ]


def test_rates_against_known_and_given_peaks():
    run = load(product(0, 1000, 1) + product(20, 1000, 2), deviceProperties=H100)
    assert picked(run.ops(), "roofline", "calls", "tflops", "gbps", "compute_share") == [(2, 200, 600, 200 / 989)]
    assert picked(run.ops(peak_tflops=400, peak_gbps=1200), "roofline", "compute_share", "bandwidth_share") == [
        (0.5, 0.5)
    ]
    assert picked(load(product(0, 1000, 1)).ops(), "roofline", "tflops", "compute_share") == [(200, None)]


def test_ops_by_shapes_and_by_stack():
    frames = [frame("a.py(1): main", 0, 90), frame("a.py(5): f", 0, 9), frame("a.py(5): f", 20, 9)]
    run = load(product(0, 8, 1) + product(20, 9, 2) + product(40, 9, 3) + frames)
    assert picked(run.ops(by="shapes"), "ops", "shapes", "calls") == [("[[9, 9], [9, 9]]", 2), ("[[8, 8], [8, 8]]", 1)]
    assert picked(run.ops(by="stack"), "ops", "stack", "calls") == [
        ("a.py(5): f; a.py(1): main", 2),
        ("a.py(1): main", 1),
    ]
    assert "with_stack" in " ".join(load(training()).ops(by="stack").notes)


def captured(at, size, named=False):
    calls = [
        launch(0, at + offset, **({"kernel": name} if named else {})) for offset, name in ((11, "gemm"), (21, "relu"))
    ]
    operators = [op("aten::mm", at + 10, 5, **{"Input Dims": [[size, 4], [4, 4]]}), op("aten::relu", at + 20, 5)]
    return [
        launch(0, at, name="cudaStreamBeginCapture"),
        *operators,
        *calls,
        launch(0, at + 30, name="cudaStreamEndCapture"),
    ]


REPLAYS = [
    each
    for n in (1, 2)
    for each in (
        launch(n, n * 100, name="cudaGraphLaunch"),
        kernel("gemm", n * 100 + 9, 30, n),
        kernel("relu", n * 100 + 40, 5, n),
    )
]


@pytest.mark.parametrize(
    ("capture", "expected"),
    [
        (captured(0, 8), ("aten::mm", 2, 60_000, "[[8, 4], [4, 4]]")),
        (captured(0, 8, named=True), ("aten::mm", 2, 60_000, "[[8, 4], [4, 4]]")),
        (captured(0, 8) + captured(50, 16), ("aten::mm", 2, 60_000, None)),
        ([*captured(0, 8), launch(0, 26)], ("(unattributed)", 4, 70_000, None)),
        ([each | {"args": {"kernel": "other"}} for each in captured(0, 8)], ("(unattributed)", 4, 70_000, None)),
    ],
    ids=["by position", "by name", "two fit", "another length", "other names"],
)
def test_replayed_kernels_take_operators_from_a_capture(tmp_path, capture, expected):
    write(tmp_path / "capture_traces/t.json", capture)
    write(tmp_path / "serving.json", REPLAYS)
    result = stepscope.load(tmp_path, worker="serving").ops(by="shapes")
    assert picked(result, "ops", "name", "calls", "device_self_ns", "shapes")[0] == expected
    assert sum(row["device_self_ns"] for row in result.rows()) == 70_000


def test_kernels_by_each_key():
    run = load(product(0, 8, 1) + product(20, 9, 2) + [kernel("relu", 50, 4, 7)])
    assert picked(run.kernels(), "kernels", "name", "calls", "total_ns", "mean_ns") == [
        ("nvjet", 2, 20_000, 10_000),
        ("relu", 1, 4000, 4000),
    ]
    assert picked(run.kernels(by="family"), "kernels", "name", "share") == [("matmul", 5 / 6), ("elementwise", 1 / 6)]
    assert picked(run.kernels(by="operator"), "kernels", "operator", "calls") == [
        ("aten::mm", 2),
        ("(unattributed)", 1),
    ]
    assert picked(run.kernels(by="launch"), "kernels", "grid") == [("[8, 1, 1]",), ("[9, 1, 1]",), (None,)]
    with pytest.raises(stepscope.StepscopeError, match="one of name"):
        run.kernels(by="colour")


def test_queue_sequences_and_copies():
    names = ["gemm", "add", "relu", "gemm", "add", "relu", "gemm", "relu", "add"]
    events = [
        each for n, name in enumerate(names) for each in (launch(n + 1, n * 2), kernel(name, 20 + n * 10, 9, n + 1))
    ]
    result = load(
        [marker(1, 0, 200), *events, kernel("Memcpy HtoD", 150, 2, 0, category="gpu_memcpy", bytes=8000)]
    ).kernels()
    assert picked(result, "launches", "launched", "median_delay_ns", "max_depth", "mean_depth") == [
        (9, 50_000, 9, 4.68)
    ]
    assert picked(result, "sequences", "kernels", "occurrences", "total_ns", "gaps_ns") == [
        ("add > relu", 2, 36_000, 2000)
    ]
    assert picked(result, "copies", "size_bytes", "gbps") == [(8000, 4.0)]


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        ([annotation("enumerate(DataLoader)#_Iter.__next__", 20, 970), op("aten::stack", 30, 900)], "data-loading"),
        ([frame("a.py(1): f", 0, 1000), event("python_function", "Python GC", 20, 970, tid=5)], "garbage-collection"),
        ([annotation("_compile.compile_inner (dynamo_timed)", 20, 970)], "compilation"),
        ([op("aten::empty", 20, 970), launch(0, 21, 960, name="cudaMalloc")], "allocation"),
        ([launch(0, 5, 985, name="cudaStreamSynchronize")], "blocking-sync"),
        ([op("aten::sort", 20, 970)], "host-operators"),
        ([op("aten::view", at, 9) for at in range(20, 990, 10)], "launch-overhead"),
        ([frame("a.py(1): f", 0, 1000)], "python"),
        ([], "unexplained"),
    ],
)
def test_idle_names_what_the_host_was_doing(host, cause):
    result = load(
        [marker(1, 0, 1010), launch(1, 0), kernel("k", 4, 16, 1), *host, launch(2, 995), kernel("k", 1000, 10, 2)]
    ).idle()
    assert result.rows()[0]["cause"] == result.rows("gaps")[0]["cause"] == cause
    assert sum(row["idle_ns"] for row in result.rows()) == 984_000
    assert result.rows("gaps")[0]["after_sync"] == (cause == "blocking-sync")


def test_launched_work_that_does_not_start_is_not_blamed_on_the_host():
    result = load([marker(1, 0, 1010), launch(1, 0), frame("a.py(1): f", 0, 1000), kernel("k", 1000, 10, 1)]).idle()
    assert picked(result, "idle", "cause", "idle_ns")[0] == ("unexplained", 998_000)


@pytest.mark.parametrize("view", ["overview", "kernels", "idle"])
def test_a_device_view_of_a_cpu_trace_names_the_option(tmp_path, view):
    outcome = cli(view, write(tmp_path / "t.json", [op("aten::mm", 0, 5)]), "--format", "json")
    assert "ProfilerActivity.CUDA" in " ".join(outcome.json["notes"])


def test_stacks_that_differ_only_by_an_address_are_one_row(tmp_path):
    for rank in range(2):
        call = frame(f"<built-in method mm of type object at 0x7f{rank}0>", 0, 9)
        write(tmp_path / f"rank{rank}.json", [call, op("aten::mm", 1, 5)])
    result = stepscope.load(tmp_path).ops(by="stack")
    assert picked(result, "ops", "stack", "calls") == [("<built-in method mm of type object>", 2)]


def test_a_view_with_nothing_to_show_draws_no_headings():
    assert str(load([op("aten::mm", 0, 5)]).kernels()).startswith("Nothing to show.\n\nNote: No device work")


def test_headings_take_two_lines_where_a_table_would_not_fit():
    screen = Screen()
    screen.grid([["device per step"] * 8, ["1 ms"] * 8], [True] * 8)
    assert screen.file.getvalue().splitlines() == [
        "  ".join([text] * 8) for text in ("device per", "      step", "      1 ms")
    ]


def test_launch_shapes_leave_room_for_names():
    shape = {"grid": [1024, 16, 1], "block": [256, 1, 1], "blocks_per_SM": 1.5, "est._achieved_occupancy_%": 50}
    events = [op("aten::_convolution", 0, 9), launch(1, 1), kernel("implicit_convolve_sgemm_128", 5, 9, 1, **shape)]
    assert "implicit_convolve_sgemm_128" in str(load(events).kernels(by="launch"))


def test_summary_claims_operators_and_no_device_only_if_the_producer_could_tell():
    known = repr(load([op("aten::mm", 0, 10)]).summary())
    assert "CPU only" in known
    assert "Top operators" in known
    unknown = repr(load(b'[{"ph": "X", "name": "work", "pid": 1, "tid": 1, "ts": 0, "dur": 10}]').summary())
    assert "CPU only" not in unknown
    assert "Top slices" in unknown
