"""The manual's examples run. docs/development/development.md says how they are written."""

import ast
import glob
import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
import types
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import synthetic_ascend
import synthetic_gaudi
import synthetic_nsight
import synthetic_snapshots as snapshots
from support import DEMO, ROOT, cli, kernel, launch, marker, training, write
from synthetic_jobs import Program, save
from synthetic_logs import write_log
from test_docs import PAGES

import stepscope
from stepscope.cli.arguments import parse
from stepscope.engine.registry import plugged_in
from stepscope.findings.registry import rules
from stepscope.sources.content import Content
from stepscope.sources.scratch import Scratch
from stepscope.sources.source import LocalSource

_BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
_GATES = {"check", "--fail-above", "--strict"}  # recorded times decide these, so 1 is no fault of the example


@dataclass
class Block:
    is_skipped: bool
    language: str
    text: str

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines()
        return [line[2:] for line in lines if line.startswith("$ ")] if self.language == "console" else lines


def blocks_of(page):
    return [Block(bool(mark), *rest) for mark, *rest in _BLOCK.findall(page.read_text(encoding="utf-8"))]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Every file that an example takes for granted."""
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(ROOT / "examples", folder / "examples")
    save(Program(0, ranks=4, steps=12, layers=3, load_us=2000), folder / "logs/baseline")
    for seed, name in enumerate(("main/run1", "main/run2", "branch/run1", "branch/run2")):
        save(Program(seed, layers=3), folder / name)
    shutil.copytree(ROOT / "tests/fixtures/hangs/skip", folder / "hung")
    shutil.copy(ROOT / "tests/fixtures/hangs/job.py", folder / "hung")
    write(folder / "trace.json", training())
    write_log(folder / "long-run", extra=np.repeat([0, 4], 1000))
    shutil.copy(DEMO, folder / "trace.json.gz")
    synthetic_nsight.training().write(folder / "job.sqlite")
    for name, content in synthetic_ascend.files(synthetic_ascend.training()).items():
        write(folder / "result" / name, content)
    name = "synthetic_kineto.pt.trace.json"
    write(folder / name, synthetic_gaudi.FILES[name]())
    for name, device in (
        ("oom", snapshots.fragmented()),
        ("before", snapshots.training()),
        ("after", snapshots.training(90)),
    ):
        write(folder / f"{name}.pickle", pickle.dumps(device.dumped()))
    return folder


def arguments_of(words):
    words = words[1 : words.index(">")] if ">" in words else words[1:]
    return [each for word in words for each in (sorted(glob.glob(word)) if "*" in word else None) or [word]]


def run_command(line, monkeypatch):
    """Returns what it printed. stepscope runs in this process where it can, as starting it takes longest."""
    words = shlex.split(line, comments=True)
    if words[:1] == ["export"]:
        monkeypatch.setenv(*words[1].split("=", 1))
    elif words[:2] in (["stepscope", "serve"], ["stepscope", "mcp"]):
        assert all(map(os.path.exists, parse(words[1:]).paths))
    elif words[:1] == ["stepscope"] and words[1] not in ("record", "watch"):
        outcome = cli(*arguments_of(words))
        assert outcome.status in ((0, 1) if _GATES & set(words) else (0,)), f"{line}\n{outcome.err}"
        assert outcome.out, line
        return outcome.out
    elif words:
        assert words[0] in ("stepscope", "cp", "sed", "tar"), f"mark the block as not run: {line}"
        if words[0] == "stepscope":
            pytest.importorskip("torch")
            words = [sys.executable, "-m", *words]
        done = subprocess.run(words, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        assert done.returncode == 0, f"{line}\n{done.stderr}"
    return ""


def run_page(page, request, monkeypatch):
    """Returns the module that its Python blocks make."""
    module = types.ModuleType(page.stem)
    for block in (each for each in blocks_of(page) if not each.is_skipped):
        if block.language == "toml":
            Path("budget.toml").write_text(block.text, encoding="utf-8")
        elif block.language == "sql":
            assert cli("sql", "trace.json.gz", block.text, "--format", "json").json
        elif block.language == "python":
            if "import torch" in block.text:
                pytest.importorskip("torch")
            if "stepscope.watch(" in block.text:  # its hooks stay for good, and would reach later tests
                subprocess.run([sys.executable, "-c", block.text], check=True)
                continue
            exec(compile(block.text, page.name, "exec"), vars(module))
            for name in re.findall(r"(?m)^def (test_\w+)\(stepscope_profile\)", block.text):
                getattr(module, name)(request.getfixturevalue("stepscope_profile"))
        elif block.language in ("sh", "console"):
            printed = "".join(run_command(line, monkeypatch) for line in block.commands)
            shown = [line for line in block.text.splitlines() if line != "..." and not line.startswith("$ ")]
            rest = map(str.rstrip, printed.splitlines())
            assert block.language == "sh" or [line for line in shown if line not in rest] == [], printed
        else:
            assert block.language in ("text", "json"), f"a block in {page.name} has no known language"
    return module


def sorting_job():
    """Each step waits for a sort of 10 ms."""
    events = []
    for step, at in enumerate(range(0, 40_400, 10_100)):
        events += [marker(step, at, 10_100), launch(2 * step + 1, at + 10)]
        events += [kernel("radixSortKVInPlace", at + 20, 10_000, 2 * step + 1)]
        events += [launch(2 * step + 2, at + 30, 10_000, "cudaDeviceSynchronize")]
    return events


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name)
def test_examples_run(page, inputs, tmp_path, request, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "clone"))
    module = run_page(page, request, monkeypatch)
    if page.stem == "architecture":
        monkeypatch.setitem(plugged_in(), "longest", module.ANALYSIS)
        [row] = cli("longest", "trace.json", "--count", "1", "--format", "json").json["tables"]["longest"]
        assert row["duration_ns"] == 8000
        stepscope.load("trace.json").report("longest.html")
        assert "<h3>Longest</h3>" in Path("longest.html").read_text(encoding="utf-8")
        content = Content(LocalSource(str(write(Path("w.acme"), b"ACME\nmm 0 5\nadd 7 2\n"))))
        [(trace, _)] = module.read(content, Scratch())
        assert (module.probe(content).format, trace.events.duration.tolist()) == ("acme", [5, 2])
        monkeypatch.setitem(rules(), "slow-sort", module.RULE)
        first = stepscope.load(write(Path("sorting.json"), sorting_job())).summary().findings[0]
        assert (first["code"], first["saving_ns"]) == ("slow-sort", pytest.approx(9e6, rel=0.02))
    if page.stem == "tutorial":
        medians = "select count(*) from events where role = 'sample' and name like '%): median'"
        counts = [stepscope.load(side).sql(medians).rows()[0].popitem()[1] for side in ("before", "after")]
        assert counts[0] > counts[1] == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_that_cannot_run_use_real_flags_and_names(page):
    assert not re.search(r"\n\n    (stepscope|import) ", _BLOCK.sub("", page.read_text(encoding="utf-8"))), "fence it"
    for block in (each for each in blocks_of(page) if each.is_skipped):
        if block.language == "python":
            ast.parse(block.text)
            assert set(re.findall(r"\bstepscope\.(\w+)", block.text)) <= {*stepscope.__all__, "testing"}
            continue
        for words in (shlex.split(line, comments=True) for line in block.commands):
            if words[:1] == ["stepscope"]:
                parse(arguments_of(words))
            elif words[:1] == ["make"]:
                assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text(encoding="utf-8")
