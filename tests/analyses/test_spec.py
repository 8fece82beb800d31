"""An `Analysis` alone gives a command, a method, a page, a section and a sheet."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import cli, training, write
from web_support import serving

import stepscope
from stepscope.engine.registry import ANALYSES, BUILT_IN, OTHER_COMMANDS, output_of, plugged_in
from stepscope.model.analysis import SOURCE_ROOT, Analysis, Lazy, Menu, Option
from stepscope.model.answer import Answer, Schema
from stepscope.model.errors import UsageError
from stepscope.render.page.figures import ranking

ECHO = Schema.of("echo", "The options.", name=("text", "An option and its value."), size=("count", "Its length."))


def per_trace(_subject, **options):
    return [f"{name}={value}" for name, value in options.items() if name != "source_root" or value == "/etc"]


def merge(results, **_):
    return Answer([ECHO.shown_as("Echoed options").table({"name": text, "size": len(text)} for text in results[0])])


ANALYSIS = Analysis(
    name="echo_back",
    help="100% of the {options}",
    tables=[ECHO],
    per_trace=per_trace,
    merge=merge,
    options=(
        Option("word", "any text, even 5%", default="a%"),
        Option("count", "a number", int, default=3),
        Option("loud", "a switch", bool, default=False),
        Option("factor", "several numbers", float, repeats=True),
        Option("mode", "several choices", choices=("x", "y"), repeats=True),
        SOURCE_ROOT,
    ),
    menu=(Menu.TIME, 15),
    charts=lambda answer, context: [ranking("Sizes of options", answer["echo"], "size", "compute", context, show=str)],
)
DEFAULTS = ["word=a%", "count=3", "loud=False", "factor=None", "mode=None"]
CHOSEN = ["word=b", "count=4", "loud=True", "factor=[1.0, 2.5]", "mode=['y']"]


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.setitem(plugged_in(), ANALYSIS.name, ANALYSIS)
    return write(tmp_path / "trace.json", training())


def names(rows):
    return [row["name"] for row in rows]


def test_it_is_a_command(trace):
    flags = ["--word", "b", "--count", "4", "--loud", "--factor", "1", "--factor", "2.5", "--mode", "y"]
    for more, expected in (([], DEFAULTS), (flags, CHOSEN), (["--search", "COUNT"], ["count=3"])):
        assert names(cli("echo_back", trace, "--format", "json", *more).json["tables"]["echo"]) == expected
    assert "word=a%" in cli("echo_back", trace, "--lang", "zh").out
    assert ANALYSIS.help in cli("--help").out
    assert all(text in cli("echo_back", "--help").out for text in ("(default: a%)", "table echo: The options."))


def test_it_is_called_by_name(trace):
    run = stepscope.load(trace)
    assert names(run.analyse("echo_back").rows()) == DEFAULTS
    assert names(run.analyse("echo_back", word="b", count=4, top=2, steps=1).rows()) == CHOSEN[:2]
    assert run.analyse("ops", by="shapes").to_dict() == run.ops(by="shapes").to_dict()
    with pytest.raises(UsageError, match="must be one of x, y; not 'z'"):
        run.analyse("echo_back", mode=["x", "z"])
    with pytest.raises(UsageError, match="no analysis 'sql'"):
        run.analyse("sql")


@pytest.mark.parametrize("lang", ["en", "zh"])
def test_it_is_in_reports_and_workbooks(trace, tmp_path, lang):
    run = stepscope.load(trace)
    run.report(tmp_path / "out.html", lang=lang)
    page = (tmp_path / "out.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("<h2>Echo back</h2>", ANALYSIS.help, "Sizes of options", "Echoed options"))
    run.report(tmp_path / "out.xlsx", lang=lang)
    with zipfile.ZipFile(tmp_path / "out.xlsx") as book:
        assert b'name="echo"' in book.read("xl/workbook.xml")


def test_it_has_a_page_with_a_form(trace):
    chosen = {"word": "b", "count": 4, "loud": "on", "factor": [1, 2.5], "mode": "y", "source_root": "/etc"}
    with serving(trace, cache=False) as served:
        menu = re.findall(r'<a href="(\w+)" data-page', served.get("echo_back").text)
        assert menu[menu.index("steps") :][:3] == ["steps", "echo_back", "phases"]
        page = served.get("api/view", page="echo_back", **chosen).raise_for_status().text
        rows = served.get("api/csv", page="echo_back", **chosen).text
    assert re.findall(r'<(?:input|select) name="(\w+)"', page) == ["word", "count", "loud", *["factor"] * 3, "mode"]
    assert "Sizes of options" in page
    assert all(text in rows for text in CHOSEN)
    assert "source_root" not in page.partition("<form")[2].partition("</form>")[0] + rows


@pytest.mark.parametrize("name", [*BUILT_IN, *OTHER_COMMANDS])
def test_what_a_spec_names_exists(name):
    spec = output_of(name)
    assert all(value.load() for value in vars(spec).values() if isinstance(value, Lazy))
    if isinstance(spec, Analysis):
        assert spec.name == name
        assert {*spec.long_tables} <= {schema.name for schema in spec.schemas}


def imported_by(code):
    script = f"{code}\nimport sys; print(*sys.modules, file=sys.stderr)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr.split()
    )


def test_specs_import_nothing_heavy():
    assert not {"numpy", "rich", "jinja2"} & imported_by("import stepscope.cli.arguments as a; a.build_parser()")


def test_summary_imports_only_the_analyses_that_it_quotes(trace):
    modules = imported_by(f"from stepscope.cli.main import main; main(['summary', {str(trace)!r}])")
    quoted = {"summary", "inference", "kernels", "ops"}
    assert {name for name in BUILT_IN if f"stepscope.analyses.{name}" in modules} == quoted
    assert not [name for name in modules if name.startswith("stepscope") and ".page" in name]
    assert not {"stepscope.capture", "stepscope.cli.serve"} & modules


def test_no_front_branches_on_the_name_of_an_analysis():
    package, named = Path(stepscope.__file__).parent, "|".join(ANALYSES)
    branch = re.compile(
        rf'(?<![.\w])(name|page|(\w+\.)?command|analysis\.name) *(==|!=|(not )?in) *[(\[{{]?"({named})"'
    )
    for folder in ("api", "cli", "render", "web"):
        for path in (path for path in (package / folder).rglob("*.*") if path.suffix in (".py", ".html")):
            assert not branch.search(path.read_text(encoding="utf-8")), path
