"""Pages say what they hold and what they lack, through their own controls, in a window of any width."""

import re
import shutil
from urllib.parse import quote

import numpy as np
import openpyxl
import pytest
import support
import synthetic_jobs
import synthetic_layers
from playwright.sync_api import expect
from support import ROOT, annotation, frame, kernel, kineto, launch, marker, op, training, write
from web_support import serving, watched_page

import stepscope
from stepscope.engine.registry import ANALYSES

expect.set_options(timeout=30_000)

CHINESE_RUN = "训练一"
LONG_NAMES = [f"AVeryLongNameOfAModule_{depth}" for depth in range(6)]


def deep_model():
    events = [marker(1, 0, 200)]
    events += [frame(f"nn.Module: {name}", 1 + depth, 100 - 2 * depth) for depth, name in enumerate(LONG_NAMES)]
    events += [op("aten::addmm", 10, 10), launch(1, 12), kernel("gemm", 15, 30, 1)]
    return [*events, op("aten::mm", 120, 10), launch(2, 122), kernel("gemm", 125, 10, 2), annotation("x", 150, 1)]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    synthetic_jobs.save(synthetic_jobs.planted("straggler", 1).but(ranks=2, layers=4), folder / "job")
    write(folder / "job/rank2.pt.trace.json", b"not a trace")
    write(folder / CHINESE_RUN / "alone.json", training(6))
    write(folder / "host/t.json", [each for each in training() if each["cat"] in ("cpu_op", "user_annotation")])
    write(folder / "churn/t.json", churn())
    write(folder / "deep/t.json", deep_model())
    write(folder / "model/t.json", synthetic_layers.events_of([synthetic_layers.train(4)] * 2))
    shutil.copytree(ROOT / "tests/fixtures/paddle", folder / "paddle")
    whole = kineto(training(40))
    write(folder / "odd/trace.json", b"<html>Sign in</html>")
    write(folder / "odd/corrupt.json.gz", b"\x1f\x8b\x08\x00" + bytes(range(200)))
    write(folder / "odd/report.nsys-rep", bytes(range(200)))
    write(folder / "odd/cut.json", whole[: len(whole) // 2])
    write(folder / "odd/hole.json", whole[:5000] + bytes(2000) + whole[7000:])
    write(
        folder / "odd/dropped.json",
        [each for each in training(40) if each["cat"] != "kernel" or "nccl" in each["name"]],
    )
    return folder


@pytest.fixture(scope="module")
def served(logs):
    with serving(logs, cache=False) as served:
        yield served


@pytest.fixture(scope="module")
def page(browser):
    with watched_page(browser) as page:
        yield page


def visit(page, address):
    page.goto(address)
    page.wait_for_selector("#view[data-shown], #view[data-drawn]")


def choose(page, control, value):
    with page.expect_navigation():
        control.select_option(value)
    page.wait_for_selector("#view[data-shown]")


def test_runs_lists_every_file_that_ls_does_and_calls_no_damaged_one_ready(logs, served):
    rows = re.findall(r"<tr data-state.*?</tr>", served.get("api/view", page="runs").text, re.DOTALL)
    listed = stepscope.ls(logs).rows()
    assert {"skipped", "error"} <= {file["status"] for file in listed}
    for file in listed:
        [row] = (row for row in rows if f'data-tip="{file["path"]}"' in row)
        assert (file["reason"] or "")[:25] in row
        assert ("badge good" in row) == (file["status"] == "trace" and file["run"] != "odd"), row
    assert any("Events are missing" in row for row in rows)
    assert any("No kernel for" in row for row in rows)


def test_each_side_of_a_comparison_shows_its_own_choice(page, served):
    visit(page, f"{served.url}diff?run=job&span=0&worker=rank1&steps=2-3")
    expect(page.locator("#report")).to_be_hidden()
    expect(page.locator("#selectors")).to_be_hidden()
    choose(page, page.locator("[name=before]"), f"{CHINESE_RUN}, span 0")
    notes = page.locator(".notes")
    expect(notes).to_contain_text(f"Before: {CHINESE_RUN}, span 0; 1 worker (alone); all steps (1-6).")
    expect(notes).to_contain_text("After: job, span 0; 1 worker (rank1); only steps 2-3.")
    expect(page.locator("[name='after.worker']")).to_have_value("rank1")

    # Another run takes the place of the first, and of the choices within it.
    choose(page, page.locator("[name=after]").first, "deep, span 0")
    assert re.findall(r"After: (\w+)", notes.inner_text()) == ["deep"]
    choose(page, page.locator("[name=after]").last, "model, span 0")
    expect(page.locator("[name=after] :checked")).to_have_text(["deep, span 0", "model, span 0", re.compile("Add")])
    with page.expect_download() as download:
        page.click("#report")
    assert download.value.suggested_filename in (f"{CHINESE_RUN}-vs-deep.html", "download")  # where C is the locale
    assert re.findall(r"After: (\w+)", download.value.path().read_text()) == ["deep", "model"]


def test_a_side_that_cannot_be_had_is_named_and_never_left_out(served):
    def drawn(**params):
        return served.get("api/view", page="diff", before="0:job", **params).text

    assert "rank2.pt.trace.json: it is not a trace" in drawn(after="0:deep")
    assert "After: choose a recording" in drawn(after=["0:deep", "0:gone"])
    assert "Before: no step matches" in drawn(after="0:deep", **{"before.steps": "99"})
    # An address from before each side had its own choice.
    assert drawn(after=f"0:{CHINESE_RUN}", steps="2-3").count("only steps 2-3") == 2


def test_a_report_says_what_it_holds_and_what_was_not_read(served):
    text = served.get("api/report", run="job", worker="rank0", steps="1,3-4").text
    assert "Holds job, span 0; 1 worker (rank0); only steps 1, 3-4." in text
    assert "Not read" not in text
    assert re.findall(r"Not read: \S+/(\S+):", served.get("api/report", run="job").text) == ["rank2.pt.trace.json"]
    header = served.get("api/report", run=CHINESE_RUN).headers["content-disposition"]
    assert header == f"attachment; filename*=UTF-8''{quote(CHINESE_RUN)}.html"


def test_whatever_is_shared_names_the_files_that_its_runs_skipped(logs, served, tmp_path):
    odd, deep = (stepscope.load(logs, run=name, worker=worker) for name, worker in (("odd", "cut*"), ("deep", None)))
    odd.report(tmp_path / "odd.xlsx")
    deep.diff(odd, output=tmp_path / "diff.html")
    for text in (
        str([*openpyxl.load_workbook(tmp_path / "odd.xlsx")["Contents"].values]),
        (tmp_path / "diff.html").read_text(encoding="utf-8"),
        served.get("api/view", page="diff", before="0:deep", after="0:odd").text,
    ):
        assert "all steps (1-40); skipped report.nsys-rep, trace.json." in text
        assert text.count("; skipped ") == 1


def test_the_notes_of_a_workbook_name_their_run(logs, tmp_path):
    stepscope.load(logs, run=["deep", CHINESE_RUN]).report(tmp_path / "book.xlsx")
    notes = [row[3] or "" for row in openpyxl.load_workbook(tmp_path / "book.xlsx")["Contents"].values]
    assert "Holds deep, span 0; 1 worker (t); all steps (1)." in notes
    # One comes from a single trace, and the other from merging a recording's.
    for words, run in (("No call of a module", CHINESE_RUN), ("No collective was recorded", "deep")):
        [note] = (note for note in notes if words in note)
        assert f" of {run}, span 0: " in note


def test_a_range_of_steps_is_chosen_and_a_query_outlives_it(page, served):
    visit(page, f"{served.url}sql?run={CHINESE_RUN}")
    editor = page.locator("textarea")
    editor.fill(query := "select count(*) as n from events where kind = 'kernel'")
    expect(page.locator("[name=last_step]")).to_have_count(0)  # all steps are no range, so its end would be blank
    choose(page, page.locator("[name=steps]"), "2")
    choose(page, page.locator("[name=last_step]"), "2-5")
    choose(page, page.locator("[name=steps]"), "3-5")
    expect(page.locator("[name=last_step] option:checked")).to_have_text("5")
    page.get_by_role("link", name="Steps", exact=True).click()
    expect(page.locator("[data-part=steps] tbody tr")).to_have_count(3)
    page.get_by_role("link", name="SQL").click()
    expect(editor).to_have_value(query)

    # Too long for an address.
    editor.fill(f"-- {'很长' * 20_000}\nselect 1000 + range as n, 1 / (range - 3) as ratio from range(12)")
    page.keyboard.press("Control+Enter")
    expect(page.locator("tbody tr")).to_have_count(12)
    page.get_by_role("searchbox").fill("1003")
    expect(page.locator("tbody td")).to_have_text(["1003", "inf"])
    assert len(page.url) < 300
    assert "no longer has it" in served.get("api/view", page="sql", **{"query.kept": "0"}).json()["error"]


def test_a_search_covers_numbers_as_they_are_shown(served):
    def rows(search):
        return served.get("api/csv", page="ops", part="ops", run="deep", **{"ops.search": search}).text.splitlines()[1:]

    assert [row.partition(",")[0] for row in rows("30.0 us")] == ["aten::addmm"]
    assert rows("us") == []


def test_kernels_name_the_operator_and_module_that_launched_most_of_them(logs):
    [row] = stepscope.load(logs / "deep").kernels().rows()
    assert (row["main_operator"], row["operator_share"]) == ("aten::addmm", 0.75)
    assert (row["main_module"], row["module_share"]) == ("/".join(["AVeryLongNameOfAModule"] * 6), 0.75)


def test_the_main_operator_is_that_of_all_ranks_together(tmp_path):
    for rank, own in enumerate(("aten::bmm", "aten::addmm")):
        events = [op(own, 0, 5), launch(1, 1), kernel("gemm", 9, 30, 1), op("aten::mm", 50, 5), launch(2, 51)]
        write(tmp_path / f"rank{rank}.json", [*events, kernel("gemm", 59, 20, 2)])
    [row] = stepscope.load(tmp_path).kernels().rows()
    assert (row["main_operator"], row["operator_share"], row["main_module"]) == ("aten::mm", 0.4, None)


def churn():
    """From 50 ms on, one operator makes 1 MiB eight times, and another frees each after the next is made."""
    events, held = [op("start", 0, 1)], 0
    for turn in range(8):
        at = 50_000 + 1000 * turn
        events += [op("make", at, 10), op("drop", at + 500, 10)]
        for delay, sign, block in [(5, 1, turn)] + [(505, -1, turn - 1)] * bool(turn):
            held += sign << 20
            record = {"Device Type": 1, "Device Id": 0, "Addr": 8 + block, "Bytes": sign << 20, "Total Allocated": held}
            events.append(op("[memory]", at + delay, 0) | {"ph": "i", "cat": "cpu_instant_event", "args": record})
    return events


def test_the_memory_chart_marks_the_peak_on_the_clock_of_the_table(logs, served):
    [peak] = stepscope.load(logs / "churn").memory().rows("peaks")
    text = served.get("api/view", page="memory", run="churn").text
    ticks = re.findall(r'<text x="([\d.]+)%" y="100%" dy="16"[^>]*>([\d.]+) s<', text.replace(",", ""))
    [dot] = re.findall(r'<circle cx="([\d.]+)%"', text)
    slope, start = np.polyfit(*np.array(ticks, float).T, 1)
    assert (start + slope * float(dot)) * 1e9 == pytest.approx(peak["time_ns"], abs=1000)
    assert "<form" not in text


def test_no_operator_is_shown_holding_more_than_the_peak(logs, served):
    rows = {row["name"]: row for row in stepscope.load(logs / "churn").memory().rows("operators")}
    assert [rows["make"]["net_bytes"], rows["make"]["max_held_bytes"], rows["drop"]["max_held_bytes"]] == [
        8 << 20,
        2 << 20,
        0,
    ]
    for text in (served.get("api/view", page="memory", run="churn").text, served.get("api/report", run="churn").text):
        assert ">max held<" in text
        assert ">net<" not in text


@pytest.mark.parametrize("run", ["job", "host", "deep", "model", "paddle"])
def test_the_menu_folds_exactly_the_pages_with_nothing_to_show(logs, served, run):
    folded = re.findall(r'data-page="(\w+)"', served.get("api/menu", run=run).text.partition("<details")[2])
    assert {"hang", "history"} <= set(folded)
    traces = stepscope.load(logs / run, span=0)
    # The other two fall back on streams and on kernels' names, which other pages show better.
    for name in {name for name, analysis in ANALYSES.items() if analysis.needs} - {"engines", "layers"}:
        has_rows = any(map(len, traces.analyse(name)._answer.tables))
        assert (name in folded) != has_rows, name


def test_a_narrow_window_holds_every_page(page, served):
    clashes = """() => {
      const boxes = [...document.querySelectorAll(".top :is(label, button, a)")].map(e => e.getBoundingClientRect());
      const meet = (a, b) => a !== b && a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
      const fields = [...document.querySelectorAll(".top label > *")];
      const spills = fields.some(e => e.getBoundingClientRect().right > e.parentNode.getBoundingClientRect().right + 1);
      const scrolls = document.documentElement.scrollWidth > innerWidth;
      return spills || scrolls || boxes.some(a => boxes.some(b => meet(a, b)));
    }"""
    visit(page, f"{served.url}kernels?run=deep")
    folded = page.locator("nav details")
    expect(folded).to_contain_text("No collective was recorded")
    expect(folded.get_by_role("link", name="Communication")).to_be_hidden()
    assert page.locator("td.path").evaluate(
        "cell => cell.firstChild.getBoundingClientRect().right <= cell.getBoundingClientRect().right"
    )
    for width in (940, 700, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert not page.evaluate(clashes), width
    page.click("#open-menu")
    page.get_by_role("link", name="Runs").click()
    expect(page.locator("h2")).to_have_text("Runs")
    # One page takes each body in turn, which costs far less than loading them.
    for run, name in [("job", name) for name in [*ANALYSES, "runs", "sql", "diff"]] + [("paddle", "memory")]:
        body = served.get("api/view", page=name, run=run, before="0:deep").raise_for_status().text
        page.locator("#view").evaluate("(view, body) => { view.innerHTML = body; }", body)
        assert not page.evaluate(clashes), name
    page.set_viewport_size({"width": 1280, "height": 800})


def test_a_report_without_scripts_has_no_dead_control_and_follows_the_system(browser, served, tmp_path):
    path = write(tmp_path / "report.html", served.get("api/report", run="model").content)
    context = browser.new_context(java_script_enabled=False, viewport={"width": 390, "height": 800})
    page = context.new_page()
    page.goto(path.as_uri())
    assert page.locator("input").count()
    assert page.locator("input:visible, button:visible:enabled").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    for scheme, colour in (("light", "rgb(245, 246, 248)"), ("dark", "rgb(16, 19, 26)")):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == colour
    context.close()


@pytest.mark.parametrize("language", ["en", "zh"])
def test_no_page_speaks_of_a_flag(served, language):
    for name in ANALYSES:
        text = served.get("api/view", page=name, run="job", lang=language, sequence_length=5 * (name == "ops") or "")
        assert re.findall(r".*(?<![\w(-])--[a-z].*", re.sub(r"stepscope record[ \w-]*", "", text.text)) == [], name
    assert "--worker" in support.cli("kernels", *served.server.workspace.catalog.paths, "--run", "job").out
