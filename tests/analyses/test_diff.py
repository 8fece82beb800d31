"""`diff`, on jobs whose true change is known."""

import random

import openpyxl
import pytest
import synthetic_jobs
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect
from support import CORPUS, DEMO, ROOT, annotation, cli, event, kernel, launch, load, marker, op, write
from web_support import serving

import stepscope
from stepscope.analyses.diff import noise
from stepscope.knowledge.generated_names import stable_name

MM = ("aten::mm", [[8, 8]], "gemm", 10, 300)
ADD = ("aten::add", [[8]], "add_kernel", 310, 100)
REDUCE = ("c10d::allreduce_", [[8]], "ncclDevKernel_AllReduce", 100, 200)


def job(*work, steps=4, jitter=(0,), pause=0):
    """Each piece of work is an operator, its shapes, its kernel, and that one's start and length within the step."""
    events, at, calls = [], 0, 0
    for step in range(steps):
        extra = jitter[step % len(jitter)]
        length = pause + max(start + duration for *_, start, duration in work) + 10 + extra
        events.append(marker(step, at, length))
        events += [annotation("enumerate(DataLoader)#_Iter.__next__", at, pause)] if pause else []
        for index, (operator, shapes, name, start, duration) in enumerate(work):
            calls, called = calls + 1, at + pause + index * 2
            events += [op(operator, called, 2, Input_Dims=shapes), launch(calls, called, 1)]
            events.append(kernel(name, at + pause + start, duration, calls, stream=7 + index))
        at += length
    return events


def parts(before, after):
    result = load(before, record_shapes=1).diff(load(after, record_shapes=1))
    return {row["part"]: row["change_ns"] / 1000 for row in result.rows("parts") if row["change_ns"]}


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([MM], [MM], {}),
        ([MM], [MM, ADD], {"added-work": 100}),
        ([MM, ADD], [MM], {"removed-work": -100}),
        ([MM], [MM, (*MM[:3], 310, 300)], {"added-work": 300}),
        ([MM], [(*MM[:4], 450)], {"slower-kernels": 150}),
        ([MM], [(*MM[:2], "other_gemm", 10, 450)], {"slower-kernels": 150}),
        ([MM], [("aten::mm", [[16, 8]], "big_gemm", 10, 450)], {"changed-shapes": 150}),
        ([MM, REDUCE], [MM, (*REDUCE[:3], 310, 200)], {"lost-overlap": 200}),
        ([MM, REDUCE], [MM, (*REDUCE[:4], 400)], {"slower-communication": 190}),
        ([MM, REDUCE], [MM], {}),  # it was hidden, so its going buys nothing
        ([MM, ADD], [MM, (*ADD[:3], 380, 100)], {"idle": 70}),
        ([MM, ADD], [MM, ("aten::mul", [[8]], "mul_kernel", 310, 100)], {"added-work": 100, "removed-work": -100}),
        (
            [("triton_poi_fused_add_3", [], "triton_poi_fused_add_3", 10, 300)],
            [("triton_poi_fused_add_17", [], "triton_poi_fused_add_17", 10, 350)],
            {"slower-kernels": 50},
        ),
    ],
)
def test_each_kind_of_change_gets_its_own_part(before, after, expected):
    assert parts(job(*before), job(*after)) == expected


WORK = st.tuples(
    st.sampled_from(["aten::mm", "aten::add"]),
    st.sampled_from([[[1]], [[2]]]),
    st.sampled_from(["gemm", "add", "ncclDevKernel_AllReduce"]),
    st.integers(10, 300),
    st.integers(0, 300),
)


@settings(max_examples=40)
@given(st.lists(WORK, min_size=1, max_size=4), st.lists(WORK, min_size=1, max_size=4))
def test_parts_add_up_and_reverse(old, new):
    before, after = load(job(*old, jitter=(0, 1, 7)), record_shapes=1), load(job(*new, steps=3), record_shapes=1)
    forth, back = before.diff(after), after.diff(before)
    change = forth.rows("change")[0]
    assert change["before_ns"] == before.steps().rows("statistics")[0]["mean_ns"]
    assert sum(row["change_ns"] for row in forth.rows("parts")) == change["change_ns"]
    one, other = ({row["part"]: row["change_ns"] for row in each.rows("parts")} for each in (forth, back))
    other["added-work"], other["removed-work"] = other["removed-work"], other["added-work"]
    assert one == pytest.approx({part: -time for part, time in other.items()}, abs=5)


def test_a_slower_loader_is_blamed_and_listed():
    result = load(job(MM, pause=50)).diff(load(job(MM, pause=250)))
    assert result.rows("change")[0]["main_cause"] == "data-loading"
    assert "DataLoader" in result.rows("moved_ops")[0]["name"]
    assert result.rows("moved_kernels")[0]["change_ns"] == 0


def test_on_the_host_alone_operators_are_the_work():
    def steps(length):
        return [
            each
            for n in range(3)
            for each in (marker(n, n * (length + 9), length + 9), op("mm", n * (length + 9), length))
        ]

    result = load(steps(100)).diff(load(steps(130)))
    found = {row["part"]: row["change_ns"] for row in result.rows("parts") if row["change_ns"] != 0}
    assert found == {"slower-operators": 30_000}
    assert "changed-shapes" not in {row["part"] for row in result.rows("parts")}
    assert result.rows("moved_ops")[0].items() >= {"name": "mm", "calls_after": 1, "change_ns": 30_000}.items()


def test_a_straggler_among_ranks(tmp_path):
    healthy = synthetic_jobs.Program(1, ranks=2)
    runs = [
        stepscope.load(synthetic_jobs.save(program, tmp_path / name))
        for name, program in (("a", healthy), ("b", healthy.but(slow_rank=1, slow_kernels=1.5)))
    ]
    result = runs[0].diff(runs[1])
    assert {row["part"] for row in result.rows("parts")[:2]} == {"slower-kernels", "slower-communication"}
    assert result.rows("change")[0].items() >= {"outcome": "slower", "runs_before": 1}.items()


SLOW = (*MM[:4], 400)


@pytest.mark.parametrize(
    ("after", "flags", "status", "outcome"),
    [
        (job(SLOW), ["--fail-above", "5%"], 1, "slower"),
        (job(SLOW), ["--fail-above", " 50.0 % "], 0, "slower"),
        (job(SLOW), [], 0, "slower"),
        (job((*MM[:4], 200)), ["--fail-above", "0%"], 0, "faster"),
        (job(MM, jitter=(0, 0, 0, 140)), ["--fail-above", "5%"], 0, "within-noise"),
        (job(MM, steps=2), ["--fail-above", "5%"], 1, "inconclusive"),
        (job(SLOW, steps=2), ["--fail-above", "5%", "--allow-inconclusive"], 0, "inconclusive"),
        (job(SLOW, steps=2), [], 0, "inconclusive"),
        ([op("aten::mm", 0, 9)], ["--fail-above", "5%"], 1, "inconclusive"),
    ],
)
def test_the_gate(tmp_path, after, flags, status, outcome):
    paths = write(tmp_path / "a.json", job(MM)), write(tmp_path / "b.json", after)
    for form in ("table", "markdown", "csv", "json"):
        assert (result := cli("diff", *paths, *flags, "--format", form)).status == status
    assert f'"outcome": "{outcome}"' in result.out
    assert "run-to-run" in result.out


@pytest.mark.parametrize("flags", [["--fail-above", "5"], ["--fail-above=-1%"], ["third"], ["-o", "x.pdf"]])
def test_bad_usage(tmp_path, flags):
    path = write(tmp_path / "a.json", job(MM))
    assert cli("diff", path, path, *flags).status == 2


@pytest.mark.parametrize("name", ["{side}/{run}/t.json", "{side}/take{run}.json"])
def test_several_runs_show_noise_that_steps_do_not(tmp_path, name):
    for side, lengths in (("a", (300, 400, 350)), ("b", (420, 330, 390))):
        for run, length in enumerate(lengths):
            write(tmp_path / name.format(side=side, run=run), job((*MM[:4], length)))
    paths = [sorted((tmp_path / side).rglob("*.json")) for side in "ab"]
    assert cli("diff", paths[0][0], paths[1][0], "--fail-above", "5%").status == 1
    for sides in ([tmp_path / "a", tmp_path / "b"], ["--before", *paths[0], "--after", *paths[1]]):
        answer = cli("diff", *sides, "--fail-above", "5%", "--format", "json").json
        assert answer["tables"]["change"][0].items() >= {"outcome": "within-noise", "runs_after": 3}.items()
        assert "run-to-run" not in " ".join(answer["notes"])


@pytest.mark.parametrize(("runs", "steps", "between_runs"), [(1, 3, 0), (1, 30, 0), (3, 5, 4), (2, 5, 0)])
def test_the_interval_holds_the_truth_nineteen_times_in_twenty(runs, steps, between_runs):
    chance, misses = random.Random(1), 0
    for _ in range(600):
        levels = [[chance.gauss(100, between_runs) for _ in range(runs)] for _ in "ab"]
        sides = [[[chance.gauss(level, 2) for _ in range(steps)] for level in side] for side in levels]
        misses += abs(sum(map(sum, sides[0])) - sum(map(sum, sides[1]))) / runs / steps > noise.margin(*sides)
    assert 3 <= misses <= 42


def test_it_says_first_what_is_not_comparable():
    before = load(job(MM), record_shapes=1, deviceProperties=[{"id": 0, "name": "A100"}])
    changed = job(("aten::mm", [[99, 8]], *MM[2:]))
    after = load(changed, record_shapes=1, with_stack=1, deviceProperties=[{"id": 0, "name": "H100"}])
    assert before.diff(before).rows("change")[0]["comparable"]
    result = before.diff(after)
    assert {row["aspect"] for row in result.rows("comparability") if row["same"] is False} >= {"device", "shapes"}
    assert repr(result).index("Not like for like") < repr(result).index("interval")


def test_peak_memory():
    def allocating(size):
        fields = {"Device_Type": 1, "Device_Id": 0, "Addr": 8, "Bytes": size, "Total_Allocated": size}
        return load([*job(MM), event("cpu_instant_event", "[memory]", 1, 0, **fields) | {"ph": "i"}])

    assert allocating(1000).diff(allocating(1500)).rows("peak_memory")[0]["change_bytes"] == 500
    assert allocating(1000).diff(load(job(MM))).rows("peak_memory")[0]["change_bytes"] is None


@pytest.mark.parametrize(
    "names",
    [
        ("triton_poi_fused_add_relu_0", "triton_poi_fused_add_relu_212"),
        ("triton__0d1d2d", "triton__0d1d2de3"),
        ("cpp_fused_gelu_1", "cpp_fused_gelu_22"),
        ("loop_add_fusion_3", "loop_add_fusion"),
        ("fusion.12", "fusion.7.clone"),
        ("all-reduce-start.1", "all-reduce-start.14"),
        ("## Call CompiledFxGraph f3k2jq7x ##", "## Call CompiledFxGraph fzz81 ##"),
        ("_GLOBAL__N__e5a1b2c3_7_Loss_cu::nll", "_GLOBAL__N__0badf00d_7_Loss_cu::nll"),
        ("k<f()::{lambda(float)#1}>", "k<f()::{lambda(float)#7}>"),
    ],
)
def test_generated_names_match_across_builds(names):
    assert stable_name(names[0]) == stable_name(names[1])


def test_real_differences_in_names_are_kept():
    names = ["sgemm_128x64_nn", "sgemm_128x32_nn", "k<4>", "k<8>", "triton_poi_fused_add_0", "triton_red_fused_add_0"]
    names += ["triton_poi_fused_mul_0", "layer_1", "layer_2", "triton_poi_fused_conv2d_1", "triton_poi_fused_conv3d_1"]
    assert len({stable_name(name) for name in names}) == len(names)


def test_markdown_keeps_names_as_text(tmp_path):
    name = "a|b`\n# @team <img src=x> [x](y) \\|"
    paths = write(tmp_path / "a.json", job(MM)), write(tmp_path / "b.json", job(MM, (name, [], name, 310, 200)))
    lines = [line for line in cli("diff", *paths, "--format", "markdown").out.splitlines() if "@team" in line]
    assert len(lines) == 2
    for line in lines:
        before, code, after = line.split("`")
        assert (before, after.count("|")) == ("| ", 5)
        assert code.count("|") == code.count("\\|") == 2


def test_the_page_and_the_reports(page, tmp_path):
    paths = write(tmp_path / "logs/a/t.json", job(MM)), write(tmp_path / "logs/b/t.json", job(MM, ADD))
    with serving(tmp_path / "logs") as served:
        page.goto(served.url + "diff?run=b")
        with page.expect_navigation():
            page.get_by_label("Before").select_option("a, span 0")
        page.get_by_label("Fail above").fill("5%")
        page.get_by_role("button", name="Compare").click()
        expect(page.locator(".checks")).to_contain_text("Failed: more than 5% slower")
        expect(page.locator(".lead")).to_contain_text("added-work (+100 us)")
        page.locator("[data-part=moved_ops]").get_by_role("button", name="name").click()
        expect(page.locator("[data-part=moved_ops] th[aria-sort]")).to_be_visible()
        page.goto("about:blank")
    for name in ("d.html", "d.xlsx"):
        assert cli("diff", *paths, "-o", tmp_path / name, "--lang", "zh").status == 0
    page.goto((tmp_path / "d.html").as_uri())
    expect(page.locator(".chart").nth(1)).to_contain_text("aten::add")
    assert len(openpyxl.load_workbook(tmp_path / "d.xlsx").sheetnames) > 4


def test_different_formats_can_be_compared():
    torch, paddle = (
        stepscope.load(DEMO),
        stepscope.load(ROOT / "tests/fixtures/paddle"),
    )
    result = torch.diff(paddle)
    assert not result.rows("change")[0]["comparable"]
    assert sum(row["change_ns"] for row in result.rows("parts")) == result.rows("change")[0]["change_ns"]


@pytest.mark.corpus
def test_losing_the_loaders_workers_is_blamed_on_data_loading():
    before, after = (stepscope.load(CORPUS / f"kineto-tb-2021-06/resnet50_num_workers_{count}") for count in (4, 0))
    result = before.diff(after, fail_above="5%")
    [change] = result.rows("change")
    assert (result.passed, change["main_cause"]) == (False, "data-loading")
    assert change["change_share"] == pytest.approx(0.34, abs=0.02)  # without the first step and its 45 ms copy
    assert all(abs(row["change_ns"]) < change["change_ns"] / 10 for row in result.rows("parts")[1:])


def timed(lengths, inside=lambda step, at: []):
    """Steps of these lengths in milliseconds, with a kernel in the first 9 of each, and what `inside` adds."""
    events, at = [], 0
    for step, length in enumerate(lengths):
        events += [marker(step + 1, at, length * 1000), op("aten::mm", at + 1, 4), launch(step + 1, at + 2)]
        events += [kernel("gemm", at + 10, 9000, step + 1), *inside(step, at)]
        at += length * 1000
    return events


def test_the_steps_set_aside_are_listed_for_each_side():
    cold = timed([90, 10, 10, 10, 10], lambda step, at: [op("aten::conv2d", 100, 89_000)] * (step == 0))
    notes = load(timed([10] * 5)).diff(load(cold)).notes
    assert [note for note in notes if "Set aside" in note] == ["Set aside after: step 1 (warm-up, 90.0 ms)."]


@pytest.mark.parametrize(
    ("label", "doing", "status"),
    [("save_checkpoint", "saving a checkpoint", 1), (None, "outside operators", 0)],
)
def test_a_stall_on_one_side_is_named_and_is_no_noise(tmp_path, label, doing, status):
    def inside(step, at):
        return [annotation(label, at + 10_000, 500_000)] if label and step in (2, 5) else []

    even = write(tmp_path / "a/t.json", timed([10] * 8))
    stalled = write(tmp_path / "b/t.json", timed([10, 10, 510, 10, 10, 510, 10, 10], inside))
    for sides, side, expected in (((even, stalled), "after", status), ((stalled, even), "before", 0)):
        outcome = cli("diff", *sides, "--fail-above", "5%")
        text = " ".join(outcome.out.split())
        assert f"stall on the {side} side only (3, 6): 510 ms each" in text
        assert f"500 ms {doing}" in text
        assert "Within noise" not in text
        assert outcome.status == expected
    assert stepscope.load(stalled).diff(stepscope.load(stalled)).rows("change")[0]["stall"] is None


def served(plan, prefill_us=5000):
    events, at = [], 0
    for number, letter in enumerate(plan, 1):
        name, length = ("step[EXTEND bs=1]", prefill_us) if letter == "P" else ("step[DECODE bs=4]", 500)
        events += [annotation(name, at, length), op("aten::mm", at + 1, length - 1), launch(number, at + 2)]
        events.append(kernel("gemm", at + 10, length - 20, number))
        at += length
    return load(events)


@pytest.mark.parametrize(("prefill_us", "mode", "passed"), [(5000, "decode", True), (7000, "prefill", False)])
def test_a_servers_modes_are_compared_one_by_one(prefill_us, mode, passed):
    result = served("DDDDP" * 3 + "D" * 20).diff(served("DDDP" * 4 + "D", prefill_us), fail_above="5%")
    assert (result.rows("change")[0]["mode"], result.passed) == (mode, passed)
    mix = {"aspect": "mix", "same": False, "before": "32 decode, 3 prefill", "after": "13 decode, 4 prefill"}
    assert mix in result.rows("comparability")


def test_servers_with_no_mode_in_common_are_not_comparable():
    assert not served("DDDD").diff(served("PPPP")).rows("change")[0]["comparable"]
