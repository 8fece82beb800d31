"""Graph breaks and recompilation, on events nested as torch.compile nests them."""

import pytest
from support import event, frame, kernel, launch, load, marker, op

SOURCE = """\
def gate(x):
    if x.sum() > 0:
        x = x * 2
    return x


def forward(x):
    x = gate(x.relu())
    return x + 1
"""


def region(number, function, start, end, work=100, version=0, shape=8):
    """A compiled frame, whose one graph begins it and lasts 200 us longer than its operator."""
    return [
        op(f"Torch-Compiled Region: {number}/{version}", start, end - start),
        frame(f"model.py({function}", start + 1, end - start - 2),
        event("cpu_op", "CompiledFunction", start + 50, work + 200, Input_Dims=[[4], [shape, 64]]),
        op("aten::mm", start + 150, work),
    ]


def broken(at):
    """`gate` breaks at line 2, so its caller does too, at line 8."""
    return [
        *region(0, "7): forward", at, at + 1_700),
        *region(1, "1): gate", at + 400, at + 1_200),
        *region(2, "2): torch_dynamo_resume_in_gate_at_2", at + 800, at + 1_190),
        *region(3, "8): torch_dynamo_resume_in_forward_at_8", at + 1_250, at + 1_690),
    ]


def apart(at):
    return [*region(0, "7): forward", at, at + 400), *region(1, "1): gate", at + 450, at + 850)]


def called_by_an_operator(at):
    return [
        *region(0, "7): forward", at, at + 1_700),
        op("mine::attention", at + 390, 500),
        *region(1, "1): gate", at + 400, at + 800),
    ]


def job(compiled, rest=500):
    length, events = 1_800 + rest, []
    for step in range(4):
        at = step * length
        events += [marker(step, at, length), *compiled(at + 10), op("aten::mm", at + 1_750, rest)]
    return events


@pytest.fixture
def findings(tmp_path):
    (tmp_path / "model.py").write_text(SOURCE)
    return lambda events: {each["code"]: each for each in load(events).summary(source_root=str(tmp_path)).findings}


def without_stacks(events):
    return [each for each in events if each["cat"] != "python_function"]


def test_a_break_is_found_at_its_own_line_and_not_its_callers(findings):
    found = findings(job(broken))["graph-break"]
    assert (found["source"]["line"], found["source"]["function"]) == (2, "gate")
    assert found["source"]["text"] == "    if x.sum() > 0:"
    assert "also breaks" not in found["evidence"]
    assert found["saving_ns"] is None


def test_a_break_is_found_without_stacks(findings):
    found = findings(without_stacks(job(broken)))["graph-break"]
    assert "3 times a step" in found["evidence"]
    assert found["source"] is None


@pytest.mark.parametrize("events", [job(apart), job(called_by_an_operator), job(broken, rest=50_000)])
def test_separate_functions_and_cheap_breaks_are_no_finding(findings, events):
    assert "graph-break" not in findings(events)


@pytest.mark.parametrize(("busy", "is_found"), [(10, True), (2_290, False)])
def test_a_break_counts_only_while_the_device_is_idle(findings, busy, is_found):
    events = job(broken)
    for step in range(4):
        events += [launch(step + 1, step * 2_300 + 1), kernel("gemm", step * 2_300 + 5, busy, step + 1)]
    assert ("graph-break" in findings(events)) == is_found


def recompiling():
    """Each step compiles `gate` quickly and `forward` slowly, and then the backward graph."""
    events = [frame("model.py(1): <module>", 0, 40_000)]
    for step in range(4):
        at = step * 10_000
        events += [marker(step, at, 10_000), op("entire_frame_compile", at + 10, 3_000)]
        events += region(0, "7): forward", at + 3_100, at + 3_500, version=step + 1, shape=16 + step)
        events += [op("entire_frame_compile", at + 3_600, 1_000)]
        events += region(1, "1): gate", at + 4_700, at + 5_100, version=step + 1)
        events += [op("compile_fx.bw_compiler (dynamo_timed)", at + 5_200, 4_700)]
    return events


def test_recompilation_names_the_compiled_function_and_the_shape_that_changed(findings):
    found = findings(recompiling())["recompilation"]
    assert (found["source"]["line"], found["source"]["function"]) == (7, "forward")
    assert "forward has been compiled 5 times" in found["evidence"]
    assert "from [18, 64] to [19, 64]" in found["evidence"]


def test_recompilation_names_the_frame_without_stacks(findings):
    assert "Frame 0 has been compiled 5 times" in findings(without_stacks(recompiling()))["recompilation"]["evidence"]
