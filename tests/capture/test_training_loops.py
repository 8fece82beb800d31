"""The steps that `stepscope record` finds in loops of each kind."""

import sys

import pytest
from support import rows

import stepscope

START = """
import torch
model, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
SGD = torch.optim.SGD
def backward(model=model):
    (loss := model(x).sum()).backward()
    return loss
"""
COUNTS = "select count(*) filter (name = 'aten::addmm'), count(*) filter (name like 'Optimizer.step%')"
COUNTS += " from events where step is not null group by step order by step"
LOOPS = {
    "an overflow": (
        """
optimizer, scaler = SGD(model.parameters()), torch.amp.GradScaler("cpu")
for step in range(6):
    scaler.scale(model(x).sum() * (torch.inf if step == 3 else 1)).backward()
    scaler.step(optimizer); scaler.update(); model.zero_grad()
""",
        [(1, 1), (1, 0), (1, 1)],
    ),
    "a critic with closures, and a call for each group": (
        """
other = torch.nn.Linear(4, 4)
critic, generator = torch.optim.LBFGS(model.parameters(), max_iter=1), SGD(other.parameters())
for _ in range(6):
    critic.step(backward); critic.step(backward)
    backward(other); backward(other); generator.step(); generator.step()
""",
        [(4, 4)] * 3,
    ),
    "in hooks": (
        """
for each in model.parameters():
    each.register_post_accumulate_grad_hook(lambda _, optimizer=SGD([each]): optimizer.step())
for _ in range(6): backward()
""",
        [(1, 2)] * 3,
    ),
    "no optimizer": ("for _ in range(6): (model(x) + model(x)).sum().backward()", [(2, 0)] * 3),
    "a pipeline": (
        """
import torch.distributed.pipelining as pipelining
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
example = {"input_args": x.chunk(2)[0]} if torch.__version__ < "2.6" else {}
stage = pipelining.PipelineStage(model, 0, 1, torch.device("cpu"), **example)
schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=torch.nn.MSELoss())
for _ in range(8): schedule.step(x, target=x)
""",
        [(2, 0)] * 3,
    ),
}
COMPILED = """
import warnings; warnings.filterwarnings("error", ".*global hooks")
graphs = []
def compile(function):
    return torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)
"""


def recorded(warm, folder, program):
    done = warm(["--no-summary", "--", "-c", START + program], folder)
    assert (done.returncode, done.stderr.count("stepscope:")) == (0, 1), done.stderr
    return rows(stepscope.load(folder / "traces"), COUNTS), done.stdout


@pytest.mark.parametrize("name", LOOPS)
def test_a_step_is_an_iteration(warm, tmp_path, name, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    program, expected = LOOPS[name]
    assert recorded(warm, tmp_path, program)[0] == expected


@pytest.mark.parametrize(
    ("loop", "graphs"),
    [
        ("run = compile(lambda: model(x))", 1),
        ("step = compile(SGD(model.parameters()).step); m = compile(model); run = lambda: (backward(m), step())", 2),
    ],
)
def test_compiled_code_has_steps_and_is_compiled_once(warm, tmp_path, loop, graphs):
    report = "print(len(graphs), max(torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER.values()))"
    counts, printed = recorded(warm, tmp_path, f"{COMPILED}{loop}\nfor _ in range(250): run()\n{report}")
    assert ([forwards for forwards, _ in counts], printed) == ([1] * 3, f"{graphs} 1\n")


@pytest.mark.parametrize(
    ("calls", "rounds", "expected"), [(1, 7, [2] * 3), (5, 7, [6] * 3), (12, 7, [13] * 3), (12, 2, [1] * 3)]
)
def test_a_step_is_a_round_of_several_models(warm, tmp_path, calls, rounds, expected):
    program = "(setup := torch.nn.Linear(4, 4))(x)\n" * (calls > 1)
    program += (
        f"second = torch.nn.Linear(4, 4)\nfor _ in range({rounds}): model(x), [second(x) for _ in range({calls})]"
    )
    assert warm(["--no-summary", "--", "-c", START + program], tmp_path).returncode == 0
    assert [forwards for forwards, _ in rows(stepscope.load(tmp_path / "traces"), COUNTS)] == expected
