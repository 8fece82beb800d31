"""Which steps are judged: edge steps, shutdown, single iterations, and passes that must not be split."""

import pytest
from support import annotation, cli, event, finding_codes, frame, kernel, launch, load, marker, op, write

from stepscope.knowledge.side_work import role_of_function, role_of_label

GEMM = "ampere_sgemm_64x64_nn"
DECODE, PREFILL = "execute_context_0(0)_generation_4(4)", "execute_context_1(900)_generation_0(0)"


def job(count=6, work=9000, before=None, after=None):
    """Steps of one matmul. `before` and `after` map a step to a pause and a function of its start that fills it."""
    events, at = [], 0
    for step in range(count):
        began = at
        pause, fill = (before or {}).get(step, (0, None))
        events, at = events + (fill(at, pause) if fill else []), at + pause
        length = work + step % 3 * 100
        events += [op("aten::mm", at + 10, 50), launch(step + 1, at + 20), kernel(GEMM, at + 30, length, step + 1)]
        events += [launch(100 + step, at + 70, length - 30, "cudaDeviceSynchronize")]
        at += length + 1000
        pause, fill = (after or {}).get(step, (0, None))
        events, at = events + (fill(at, pause) if fill else []), at + pause
        events.append(marker(step + 1, began, at - began))
    return events


def copy(at, length):
    work = kernel("Memcpy HtoD (Pageable -> Device)", at + 5, length - 10, 99, category="gpu_memcpy")
    return [op("aten::copy_", at, length), launch(99, at + 1, length - 2, "cudaMemcpyAsync"), work]


def in_frame(name):
    return lambda at, length: [frame(name, at + 1, length - 2)]


def in_range(name):
    return lambda at, length: [annotation(name, at + 1, length - 2)]


def set_aside(events):
    return {row["step"]: row["set_aside"] for row in load(events).steps().rows("steps") if row["set_aside"]}


@pytest.mark.parametrize("count", [3, 6])
def test_start_up_and_an_empty_tail_are_set_aside(count):
    events = job(count, before={0: (4000, copy)}, after={count - 1: (8000, None)})
    assert set_aside(events) == {1: "start-up", count: "empty-tail"}


def test_edge_steps_are_named_and_do_not_hide_a_gain(tmp_path):
    before = write(tmp_path / "before.json", job())
    after = write(tmp_path / "after.json", job(work=7000, before={0: (3500, copy)}, after={5: (8000, None)}))
    assert "Faster." in cli("diff", before, after).out
    assert "1 start-up step and 1 step with an empty tail set aside" in " ".join(cli("summary", after).out.split())
    assert "Step 6 is set aside: it goes on after" in cli("steps", after).out


def test_an_empty_tail_does_not_hide_a_warm_up():
    assert set_aside(job(before={0: (9000, None)}, after={5: (30_000, None)})) == {1: "warm-up", 6: "empty-tail"}


def test_the_profilers_own_frames_leave_a_tail_empty():
    stop = in_frame("torch/profiler/profiler.py(800): step")
    assert set_aside(job(after={5: (8000, stop)})) == {6: "empty-tail"}


@pytest.mark.parametrize(
    "edges",
    [
        {"before": {0: (3000, None)}, "work": 90_000},  # too little to matter
        {"after": {0: (3000, None)}},  # nothing says that it is start-up
        {"before": {0: (4000, None), 3: (4000, None)}},  # other steps begin late too
        {"after": {2: (8000, None), 5: (8000, None)}},  # other steps have such a tail too
        {"after": {5: (3_000_000, None)}},  # a stall, though nothing names it
        {"after": {5: (8000, in_frame("wandb/sdk/run.py(3): log"))}},
    ],
)
def test_a_slow_edge_step_stays_without_evidence(edges):
    assert set_aside(job(**edges)) == {}


@pytest.mark.parametrize("step", [0, 5])
@pytest.mark.parametrize(
    "fill",
    [in_frame("torch/serialization.py(944): save"), in_frame("train.py(9): wait_for_shard"), in_range("upload 7")],
)
def test_a_step_that_is_slow_in_the_jobs_own_code_stays(step, fill):
    assert set_aside(job(after={step: (50_000, fill)})) == {}


@pytest.mark.parametrize("name", ["train.py(9): init_logging", "<frozen importlib._bootstrap>(1165): _find_and_load"])
def test_preparation_is_warm_up(name):
    assert set_aside(job(before={0: (50_000, in_frame(name))})) == {1: "warm-up"}


@pytest.mark.parametrize(
    ("name", "expected"), [("train.py(9): wait_for_shard", {}), ("torch/profiler/profiler.py(8): stop", {5: "partial"})]
)
def test_a_last_step_that_hangs_before_its_work_is_not_partial(name, expected):
    events = [*job(4), marker(5, 50_000, 90_000), frame(name, 50_010, 89_000)]
    assert set_aside(events) == expected


def test_shutdown_is_no_step():
    def shutdown(at, length):
        return [frame("threading.py(1541): _shutdown", at, 5), frame("weakref.py(641): _exitfunc", at + 9, length - 9)]

    steps = load(job(3, after={2: (400_000, shutdown)})).steps().rows("steps")
    assert (steps[-1]["set_aside"], steps[-1]["duration_ns"]) == ("shutdown", 10_200_000)


def iteration(name, at, delay, work, number):
    calls = [annotation(name, at, 500), op("aten::mm", at + 10, 50), launch(number, at + 20)]
    return [*calls, kernel(GEMM, at + 30 + delay, work, number)]


def test_a_single_iteration_is_a_step_that_starts_with_its_own_work():
    summary = load([op("aten::empty", -9000, 5), *iteration(DECODE, 0, 400_000, 10_000, 1)]).summary()
    [row] = summary.rows("step_time")
    assert (row["method"], row["median_ns"]) == ("repetition", 10_000_000)
    assert summary.rows("replay")[0]["trusted"]
    assert not summary.findings


def test_a_first_prefill_is_not_warm_up():
    events = iteration(PREFILL, 0, 0, 49_000, 1)
    for step in range(5):
        events += iteration(DECODE, 50_000 + step * 10_000, 0, 9000, step + 2)
    assert set_aside(events) == {}


def kept(at, number):
    fields = {"Device Type": 0, "Device Id": -1, "Addr": number + 1, "Bytes": 1 << 20, "Total Allocated": number << 20}
    return event("cpu_instant_event", "[memory]", at, 0) | {"ph": "i", "args": fields}


def cells(count):
    """One module called again and again, each call keeping its activations."""
    events = []
    for call in range(count):
        at = call * 100
        events += [frame("nn.Module: Cell_0", at, 90), op("aten::mm", at + 5, 50, Sequence_number=call)]
        events.append(kept(at + 10, call))
    return events


def backward(at, number):
    name = "autograd::engine::evaluate_function: MmBackward0"
    fields = {"Sequence_number": number, "Fwd_thread_id": 1}
    return [op(name, at, 8, **fields), op("MmBackward0", at + 1, 6, **fields)]


def test_one_pass_is_not_split():
    events = cells(6) + [each for call in range(6) for each in backward(600 + call * 10, 5 - call)]
    assert load(events).summary().rows("step_time")[0]["method"] == "window"


def test_unsure_steps_give_no_leak():
    def codes(events):
        return finding_codes(load(events))

    assert len(load(cells(6)).steps().rows("steps")) == 6
    assert "memory-growth" not in codes(cells(6))
    assert "memory-growth" in codes(cells(6) + [each for call in range(6) for each in backward(call * 100 + 91, call)])


def test_optimizers_that_share_a_backward_pass_end_one_step():
    events = []
    for step in range(2):
        at = step * 1000
        events += [op("aten::mm", at, 50, Sequence_number=step), *backward(at + 100, step)]
        for start in (200, 300):
            events += [annotation("Optimizer.step#Adam.step", at + start, 50), op("aten::add_", at + start + 5, 9)]
    assert len(load(events).steps().rows("steps")) == 2


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("torch/distributed/checkpoint/state_dict_saver.py(9): save", "checkpoint"),
        ("/env/site-packages/accelerate/accelerator.py(9): save_state", "checkpoint"),
        ("megatron/training/training.py(9): save_checkpoint_and_time", "checkpoint"),
        ("util.py(9): save_best_model", "checkpoint"),
        ("torch/utils/checkpoint.py(9): checkpoint", None),
        ("train.py(9): load_checkpoint", None),
        ("train.py(9): save_image", None),
        ("train.py(9): validate", "evaluation"),
        ("transformers/trainer.py(9): evaluate", "evaluation"),
        ("transformers/trainer.py(9): _maybe_log_save_evaluate", None),
        ("torch/nn/modules/module.py(9): eval", None),
        ("## Save checkpoint 12 ##", "checkpoint"),
        ("activation_checkpoint", None),
        ("[pl][profile][Strategy]SingleDeviceStrategy.validation_step", "evaluation"),
    ],
)
def test_names_of_checkpoints_and_evaluation(name, role):
    assert (role_of_function if ".py(" in name else role_of_label)(name).label == role
