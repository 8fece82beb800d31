"""Plug-ins, found through real entry points by new processes."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from support import ROOT, annotation, marker, op, write

EXAMPLE = ROOT / "examples/plugin"
IMPORTS = "from stepscope.model.analysis import *\nfrom stepscope.model.finding import *\n"
IMPORTS += "from stepscope.model.format import *\nfrom stepscope.model.answer import *\n"
IMPORTS += "T = Schema.of('t', 'A table.', trace_id=TRACE_ID)\n"


@pytest.fixture
def site(tmp_path, monkeypatch):
    (folder := tmp_path / "site").mkdir()
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder), str(ROOT / "tests")]))
    return folder


def install(site, name, target, version="1.0", source=None):
    write(site / f"{name}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n".encode())
    write(site / f"{name}.dist-info/entry_points.txt", f"[stepscope.plugins]\n{name} = {target}\n".encode())
    if source is not None:
        write(site / f"{target.partition(':')[0]}.py", (IMPORTS + source).encode())


def install_example(site, version="1.0"):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    [(name, target)] = project["entry-points"]["stepscope.plugins"].items()
    shutil.copy(EXAMPLE / "stepscope_casts.py", site)
    install(site, name, target, version)


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


def command(*arguments):
    return python("-m", "stepscope", *arguments)


def casting(path, **header):
    events = []
    for step in range(4):
        at = step * 1000
        events += [marker(step, at, 1000), annotation("layer", at + 2, 990), op("aten::to", at + 5, 400)]
        events.append(op("aten::mm", at + 410, 570))
    return write(path, events, **header)


def test_the_example_gets_its_command_finding_page_report_and_budget(site, tmp_path):
    install_example(site)
    trace = casting(tmp_path / "t.json")
    assert "casts" in command("--help").stdout
    [row] = json.loads(command("casts", trace, "--format", "json").stdout)["tables"]["casts"]
    assert (row["name"], row["calls"], row["total_ns"]) == ("layer", 4, 1_600_000)
    assert "layer" not in command("casts", trace, "--least-calls", "5").stdout
    assert "[frequent-casts]  saves 400 us" in command("summary", trace).stdout

    assert command("report", trace, "-o", tmp_path / "r.html", "--lang", "zh").stderr == ""
    assert all(text in (tmp_path / "r.html").read_text() for text in ("Costliest casts", "Casts take much"))
    budget = write(tmp_path / "b.toml", b'version = 1\n[forbidden_findings]\ncodes = ["frequent-casts"]\n')
    assert command("check", trace, "--budget", budget).returncode == 1
    served = python(
        "-c",
        "import sys, stepscope, web_support\n"
        "print(stepscope.load(sys.argv[1]).analyse('casts').rows()[0]['calls'])\n"
        "with web_support.serving(sys.argv[1]) as s: print(s.get('casts').text, s.get('api/view', page='casts').text)",
        trace,
    )
    assert served.stdout.startswith("4\n")
    assert all(text in served.stdout for text in (">Casts<", "Costliest casts", 'name="least_calls"'))


def test_a_new_version_of_a_plug_in_does_not_use_the_old_cache_entry(site, tmp_path):
    source = (
        "from stepscope.formats.chrome import generic\n"
        "probe, claims = (lambda content: Probe('acme')), (lambda draft: True)\n"
        "def read(draft):\n"
        "    [(trace, links)] = generic.read(draft)\n"
        "    trace.capture.format = '{}'\n"
        "    return [(trace, links)]\n"
        "SPEC = Format('acme', json_readers=('acme',))\n"
    )
    trace, seen = casting(tmp_path / "t.json"), []
    for version, name in (("1.0", "one"), ("1.0", "edited"), ("2.0", "two")):
        install(site, "acme", "acme:SPEC", version, source.format(name))
        seen.append(json.loads(command("summary", trace, "--format", "json").stdout)["tables"]["traces"][0]["format"])
    assert seen == ["one", "one", "two"]


BROKEN = {
    "import": "import absent_module",
    "syntax": "def (",
    "exit": "raise SystemExit(3)",
    "attribute": "",
    "type": "SPEC = 3",
    "name": "SPEC = Analysis(name='summary', help='x', tables=[T], per_trace=print)",
    "option": "SPEC = Analysis(name='a', help='x', tables=[T], per_trace=print, options=(Option('top', ''),))",
    "tables": "SPEC = Analysis(name='a', help='x', per_trace=print)",
    "code": "SPEC = FindingRule(code='host-sync', title='', advice='', propose=print)",
    "reader": "SPEC = Format('acme', json_readers=('absent_module',))",
    "readers": "SPEC = Format('acme', file_readers='acme.reader')",
    "producers": "SPEC = Format('acme', producers=Producer('Acme'))",
    "glob": "SPEC = Format('acme', layout=Layout(trace_names=('*.acme',)))",
    "group": "SPEC = Format('acme', layout=Layout(worker_names=('.*',)))",
    "rule": "SPEC = FindingRule(code='acme', title='', advice='', propose=lambda case: 1 / 0)",
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_plug_in_gives_one_warning_and_spoils_nothing(site, tmp_path, fault):
    install_example(site)
    install(site, "acme", "acme:SPEC", source=BROKEN[fault])
    for rank in range(40 if fault == "import" else 2):  # so many are read by other processes
        casting(tmp_path / f"logs/rank{rank}.json", distributedInfo={"rank": rank})
    # Only help and a plug-in's own command load the analyses.
    done = command("casts" if fault == "name" else "summary", tmp_path / "logs")
    assert (done.returncode, (done.stdout + done.stderr).lower().count("warning: ")) == (0, 1)
    assert ("plug-in" in done.stdout + done.stderr, "Traceback" in done.stderr) == (True, False)
    assert ("layer" if fault == "name" else "frequent-casts") in done.stdout


@pytest.mark.parametrize(
    ("per_trace", "why"),
    [("1 / 0", "ZeroDivisionError: division by zero"), ("None", "TypeError: it returned NoneType, not an Answer")],
)
def test_an_analysis_that_fails_is_an_error_of_its_own_command_alone(site, tmp_path, per_trace, why):
    source = f"SPEC = Analysis(name='acme', help='x', tables=[T], per_trace=lambda subject: {per_trace})"
    install(site, "acme", "acme:SPEC", source=source)
    trace = casting(tmp_path / "t.json")
    done = command("acme", trace)
    assert (done.returncode, done.stderr) == (2, f"stepscope: the plug-in for acme failed: {why}\n")
    done = command("report", trace, "-o", tmp_path / "r.html")
    assert (done.returncode, done.stderr.count("warning: ")) == (0, 1)


@pytest.mark.parametrize("part", ["charts=lambda *_: (1 / 0 for _ in 'a')", "head=lambda *_: 1 / 0"])
def test_a_section_that_cannot_be_drawn_is_left_out_of_a_report(site, tmp_path, part):
    source = f"SPEC = Analysis(name='acme', help='x', tables=[T], per_trace=lambda subject: Answer([]), {part})"
    install(site, "acme", "acme:SPEC", source=source)
    done = command("report", casting(tmp_path / "t.json"), "-o", tmp_path / "r.html")
    assert (done.returncode, done.stderr.count("warning: "), "ZeroDivisionError" in done.stderr) == (0, 1, True)


@pytest.mark.parametrize("code", ["acme", "any"])
def test_a_budget_does_not_pass_on_a_rule_that_failed(site, tmp_path, code):
    install(site, "acme", "acme:SPEC", source=BROKEN["rule"])
    budget = write(tmp_path / "b.toml", f'version = 1\n[forbidden_findings]\ncodes = ["{code}"]\n'.encode())
    done = command("check", casting(tmp_path / "t.json"), "--budget", budget)
    assert done.returncode
    assert all(text in done.stdout for text in ("unmeasured", "ZeroDivisionError"))
