"""From an event to the user's own line."""

import os
import subprocess
import sys

import pytest
from support import DEMO, ROOT, annotation, frame, launch, load, op, rows

import stepscope
from stepscope.findings.source import locate
from stepscope.model.source_line import SourceLine
from stepscope.render.findings_screen import _draw_source
from stepscope.render.screen import Screen
from stepscope.testing import assert_highlighted

PROGRAM = """\
import sys, time
import numpy as np
import torch
import stepscope
from torch.profiler import record_function

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        größe = "é"; time.sleep(0.001)
        return np.median(np.ones((3, 4), np.float32), axis=0)

@torch.no_grad()
def twice(x):
    return x.cos() + x.cos()

def report(loss):
    exact = float(loss.detach())
    return exact, (
        loss.double()
        .item()
    )

def train(profile, loader, model, optimizer):
    for epoch in range(1):
        for number, batch in enumerate(loader):
            with record_function("forward"):
                loss = model(batch).sum()
            loss.backward()
            optimizer.step()
            twice(batch)
            report(loss)
            profile.step()

model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with stepscope.profile(sys.argv[1], stacks=True) as profile:
    train(profile, torch.utils.data.DataLoader(Samples(), batch_size=4), model, optimizer)
    batches = iter(torch.utils.data.DataLoader(torch.ones(2)))
    next(batches)
    torch.eye(2)
    torch.ones(2).tan().tan()

def already_running():
    with stepscope.profile(sys.argv[2], stacks=True):
        torch.eye(2)
        torch.ones(2).tan().tan()

already_running()
"""


def located(run, name, root, nth=0):
    event = rows(run, f"select id from events where name like '{name}' and kind != 'other' order by start_ns")[nth][0]
    return locate(run._traces.subjects()[0].trace, event, root and str(root))


def marked(source):
    assert source.text is not None, source
    return source.text[source.column : source.end_column]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    (root / "scripts").mkdir()
    (root / "scripts/job.py").write_text(PROGRAM, encoding="utf-8")
    subprocess.run([sys.executable, "scripts/job.py", "first", "second"], cwd=root, check=True, capture_output=True)
    return root


@pytest.fixture(scope="module")
def recorded(project):
    return stepscope.load(project / "first", cache=False)


@pytest.mark.parametrize(
    ("name", "nth", "function", "span"),
    [
        ("<built-in function sleep>", 0, "__getitem__", "time.sleep(0.001)"),
        ("numpy/%: _median", 0, "__getitem__", "np.median(np.ones((3, 4), np.float32), axis=0)"),
        ("job.py(%): __getitem__", 0, "__getitem__", "__getitem__"),
        ("enumerate(DataLoader)%", 0, "train", "enumerate(loader)"),
        ("enumerate(DataLoader)%", -1, "<module>", "next(batches)"),
        ("forward", 0, "train", 'record_function("forward")'),
        ("aten::addmm", 0, "train", "train"),  # nothing says which call is the module's
        ("aten::sum", 0, "train", "model(batch).sum()"),
        ("AddmmBackward0", 0, "train", "loss.backward()"),
        ("Optimizer.step%", 0, "train", "train"),  # there are two calls of a `step`
        ("aten::cos", 0, "twice", "twice"),
        ("aten::_local_scalar_dense", -3, "report", "float(loss.detach())"),
        ("aten::_local_scalar_dense", -2, "report", "item()"),
        ("aten::eye", 0, "<module>", "torch.eye(2)"),
    ],
)
def test_real_frames(project, recorded, name, nth, function, span):
    source = located(recorded, name, project, nth)
    assert (source.file, source.function, marked(source)) == ("scripts/job.py", function, span)
    assert PROGRAM.splitlines()[source.line - 1] == source.text
    _draw_source(screen := Screen(), source)
    assert_highlighted(screen.file.getvalue(), span)


def test_a_function_entered_before_the_profiler(project, monkeypatch):
    monkeypatch.chdir(project / "scripts")
    run = stepscope.load(project / "second")
    assert marked(located(run, "aten::eye", None)) == "torch.eye(2)"
    assert located(run, "aten::tan", None).text == "def already_running():"


def test_the_line_that_ran_when_the_profiler_started_is_never_shown(project, recorded):
    assert located(recorded, "aten::tan", project) is None


@pytest.mark.parametrize("content", [None, "\n" * 9 + PROGRAM, PROGRAM.replace("__getitem__", "get")])
def test_a_missing_or_changed_file_gives_no_text(recorded, tmp_path, content):
    if content:
        (tmp_path / "job.py").write_text(content, encoding="utf-8")
    assert located(recorded, "<built-in function sleep>", tmp_path) == SourceLine("job.py", 11, "__getitem__")


STEP = "def step(x):\n    y = x.to('cuda')\n    return y.item()\n"


def in_frames(*names):
    frames = [frame(name, depth, 100 - 2 * depth) for depth, name in enumerate(names)]
    return load([*frames, op("aten::to", 20, 30), op("aten::copy_", 21, 20), launch(1, 22, name="cudaMemcpyAsync")])


@pytest.mark.parametrize("path", ["pkg/a.py", "a.py", "/home/else/pkg/a.py", r"C:\Users\me\pkg\a.py", "{}/pkg/a.py"])
def test_paths_of_this_and_other_machines(tmp_path, path):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/a.py").write_bytes(f"# coding: latin-1\n{STEP}# é".replace("\n", "\r\n").encode("latin-1"))
    source = located(in_frames(f"{path.format(tmp_path)}(2): step"), "cudaMemcpyAsync", tmp_path)
    assert (source.file, source.line, marked(source)) == ("pkg/a.py", 3, "x.to('cuda')")


def test_two_files_that_fit_settle_nothing(tmp_path):
    for folder in ("one", "two"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.py").write_text(STEP)
    assert located(in_frames("a.py(1): step"), "aten::to", tmp_path) == SourceLine("a.py", 1, "step")


@pytest.mark.parametrize(
    "path",
    [
        "../outside.py",
        "{}/outside.py",
        "link.py",
        "linked/outside.py",
        "notes.txt",
        "renamed.py",
        "pipe.py",
        "folder.py",
        "huge.py",
        "bytes.py",
        "broken.py",
        "deep.py",
        "nul\x00.py",
    ],
)
def test_only_sound_python_files_under_the_root_are_read(tmp_path, path):
    (root := tmp_path / "out").mkdir()  # a prefix of "outside.py"
    (tmp_path / "outside.py").write_text(STEP)
    (root / "link.py").symlink_to(tmp_path / "outside.py")
    (root / "linked").symlink_to(tmp_path)
    (root / "notes.txt").write_text(STEP)
    (root / "renamed.py").symlink_to(root / "notes.txt")
    os.mkfifo(root / "pipe.py")
    (root / "folder.py").mkdir()
    (root / "huge.py").write_text(STEP + "#" * 2**21)
    (root / "bytes.py").write_bytes(STEP.encode() + b"# \xff\n")
    (root / "broken.py").write_text(STEP + "(")
    (root / "deep.py").write_text(STEP + "x" + "+x" * 100_000)
    source = located(in_frames(f"{path.format(tmp_path)}(1): step"), "aten::to", root)
    assert (source.line, source.function, source.text) == (1, "step", None)


@pytest.mark.parametrize(
    "library", ["torch/a.py", "contextlib.py", "/opt/lib/python3.9/a.py", r"C:\env\Lib\site-packages\a.py", "<string>"]
)
def test_libraries_are_passed_over(tmp_path, library):
    (tmp_path / "a.py").write_text(STEP)
    assert located(in_frames(f"{library}(1): step"), "aten::to", tmp_path) is None
    assert located(in_frames("gone.py(7): main", f"{library}(1): step"), "aten::to", tmp_path).file == "gone.py"


def test_what_is_under_the_root_is_the_users(tmp_path):
    (tmp_path / "datasets").mkdir()
    (tmp_path / "datasets/a.py").write_text(STEP)
    run = in_frames("datasets/a.py(1): step", "obscure/library.py(5): to")
    assert marked(located(run, "aten::to", tmp_path)) == "x.to('cuda')"


def test_call_stack_arguments_hold_call_sites(tmp_path):
    (tmp_path / "a.py").write_text("def step(x):\n    x.item()\n    print(x.item())\n    y = x * 2\n")
    run = load(
        [
            op("aten::item", 0, 10, Call_stack="a.py(3): step;main.py(9): <module>"),
            launch(1, 2, name="cudaStreamSynchronize"),
            op("aten::mul", 20, 10, Call_stack="torch/tensor.py(5): wrapped;a.py(4): step"),
            annotation("bare", 40, 10),
        ]
    )
    assert located(run, "cudaStreamSynchronize", tmp_path) == SourceLine(
        "a.py", 3, "step", "    print(x.item())", 10, 18
    )
    assert marked(located(run, "aten::mul", tmp_path)) == "y = x * 2"
    assert located(run, "bare", tmp_path) is None


def test_the_demo_still_matches_its_script():
    source = located(stepscope.load(DEMO), "numpy/%: median", ROOT)
    assert (source.file, marked(source)) == ("examples/train.py", "np.median(self.bursts[index], axis=0)")
