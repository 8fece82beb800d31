"""The fixture and the plugin, through real runs of pytest."""

import gc
import os
import re
import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

import stepscope
from stepscope.testing import FileCheck, block


def outcomes(folder, source, *flags, **variables):
    """Each test's failure, or None."""
    (folder / "test_it.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "--junitxml=out.xml", "--basetemp=tmp", *flags]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    cases = ElementTree.parse(folder / "out.xml").iter("testcase")
    return {case.get("name"): next((each.get("message") for each in case), None) for case in cases}


USER_TESTS = """
import sys
from stepscope.testing import FileCheck

def test_nothing_heavy_is_imported_until_it_is_used():
    FileCheck().check("a").run("a\\n")
    assert not {"torch", "numpy", "pyarrow"} & set(sys.modules)

def test_passes(stepscope_profile):
    import torch
    model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.ReLU())
    x = torch.ones(8, 4)
    with stepscope_profile(shapes=True) as block:
        model(x)
    x.cos()
    checks = FileCheck().check("aten::linear").check_same("[[8, 4], [2, 4], [2]]").check_next("aten::relu")
    checks.check_not("aten::").run(block.run, kind="op", outermost=True)
    assert {row["name"]: row["calls"] for row in block.run.ops().rows("ops")}["aten::addmm"] == 1

def test_fails(stepscope_profile):
    import torch
    with stepscope_profile() as block:
        torch.ones(2).sum().item()
    FileCheck().check("aten::sum").check_not("aten::item").run(block.run)

def test_never_run():
    FileCheck().check("a")

def test_its_own_failure_comes_first():
    FileCheck().check("a")
    raise KeyError("mine")
"""


def test_a_users_tests_with_nothing_but_the_installed_plugin(tmp_path):
    found = outcomes(tmp_path, USER_TESTS)
    assert "check_not('aten::item') failed" in found.pop("test_fails")
    assert "test_it.py:27 was never run" in found.pop("test_never_run")
    assert "mine" in found.pop("test_its_own_failure_comes_first")
    assert found == {"test_nothing_heavy_is_imported_until_it_is_used": None, "test_passes": None}


@pytest.mark.parametrize(
    ("conftest", "flags"), [("from stepscope.testing import stepscope_profile", []), ("", ["-p", "stepscope"])]
)
def test_where_plugins_are_not_loaded_automatically(tmp_path, conftest, flags):
    (tmp_path / "conftest.py").write_text(conftest)
    source = "def test_it(stepscope_profile):\n    assert callable(stepscope_profile)\n"
    assert outcomes(tmp_path, source, *flags, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1") == {"test_it": None}


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_the_plugin_imports_only_itself():
    code = "import sys, pytest; old = set(sys.modules); import stepscope.testing.plugin; print(*set(sys.modules) - old)"
    assert set(python(code).stdout.split()) == {
        "stepscope",
        *(f"stepscope.testing{end}" for end in ("", ".plugin", ".unrun")),
    }


def test_pytest_starts_quietly_after_stepscope_was_imported(tmp_path):
    (tmp_path / "test_it.py").write_text("def test_it():\n    pass\n")
    out = python(f"import stepscope, pytest; pytest.main([{str(tmp_path)!r}])").stdout
    assert "1 passed" in out
    assert not re.search(r"cannot be rewritten\W+stepscope", out)


def test_without_pytest_an_unrun_check_warns():
    code = "from stepscope.testing import FileCheck\nFileCheck().check('a')\nkept = FileCheck().check('a')\n"
    warned = python(code + "FileCheck().check('a').run('a')\nimport sys; assert 'pytest' not in sys.modules").stderr
    assert [f"<string>:{line} was never run" in warned for line in (2, 3, 4)] == [True, True, False]


def test_blocks_are_separate_and_take_a_schedule(stepscope_profile):
    with stepscope_profile() as first:
        torch.eye(2)
    with stepscope_profile(wait=1, warmup=1, active=2) as second:
        for _ in range(5):
            torch.ones(2).cos()
            second.step()
    FileCheck().check("aten::eye").check_not("aten::cos").run(first.run)
    FileCheck().check_not("aten::eye").check_count("aten::cos", 2, exactly=True).run(second.run)


def test_a_block_that_has_no_run_says_why(stepscope_profile):
    with pytest.raises(stepscope.StepscopeError, match="use it in a `with` block"):
        _ = stepscope_profile().run
    with stepscope_profile() as outer:
        with pytest.raises(stepscope.StepscopeError, match="once the `with` block has ended"):
            _ = outer.run
        with pytest.raises(stepscope.StepscopeError, match="already running"), stepscope_profile():
            pass
    with pytest.warns(UserWarning, match="nothing was recorded"), stepscope_profile(wait=3) as skipped:
        skipped.step()
    with pytest.raises(stepscope.StepscopeError, match="the loop ended after 1 step"):
        _ = skipped.run


def test_a_body_that_raises_leaves_things_as_they_were(stepscope_profile):
    profiled = stepscope_profile()

    @profiled
    def body():
        torch.eye(2)
        raise KeyError(gc.isenabled())

    with pytest.raises(KeyError, match="False"):
        body()
    assert (gc.isenabled(), torch.autograd._profiler_enabled()) == (True, False)
    FileCheck().check("aten::eye").run(profiled.run)


def test_a_device_is_drained_before_the_recording_starts_and_before_it_stops(stepscope_profile, monkeypatch):
    """With a stand-in for the device."""
    calls = []

    def noting(name):
        return lambda: calls.append((name, torch.autograd._profiler_enabled()))

    monkeypatch.setattr(torch, "stand_in", SimpleNamespace(synchronize=noting("synchronize")), raising=False)
    monkeypatch.setattr(block, "available_kind", lambda: "stand_in")
    monkeypatch.setattr(block, "lazy_submitter", lambda: noting("submit"))
    with stepscope_profile():
        calls.append("body")
    assert calls == [("submit", False), ("synchronize", False), "body", ("submit", True), ("synchronize", True)]
