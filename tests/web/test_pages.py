"""The web app and reports, in a real browser."""

import csv
import io
import re
import shutil

import openpyxl
import pytest
import support
import synthetic_gaudi
import synthetic_jobs
from playwright.sync_api import expect
from support import CORPUS, DEMO, ROOT, cli, write
from web_support import serving

import stepscope
from stepscope.engine.registry import ANALYSES

HOSTILE = [
    "<img src=x onerror=alert(1)>",
    "</script><script>alert(2)</script>",
    "\"'><svg onload=alert(3)>{{7*7}}`<b>`",
    "=cmd|'/c calc'!A1",
    "javascript:alert(4)",
    "\u202egnp.exe\x1b[2J",
]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    synthetic_jobs.save(synthetic_jobs.planted("straggler", 1).but(ranks=2, layers=8), folder / "job")
    shutil.copytree(ROOT / "tests/fixtures/paddle", folder / "paddle")
    write(folder / "gaudi/hpu.pt.trace.json", synthetic_gaudi.as_json(synthetic_gaudi.torch_trace("kineto")))
    shutil.copy(DEMO, write(folder / "demo" / DEMO.name, b""))
    write(folder / "many/ops.json", [support.op(f"op{number:02}", number * 100, number + 1) for number in range(45)])
    events = support.training()
    for number, name in enumerate(HOSTILE):
        at = 50 + 5 * number
        events += [support.op(name, at, 4), support.launch(100 + number, at + 1), support.annotation(name, at + 100, 4)]
        events += [support.kernel(name, at + 3, 2, 100 + number)]
    write(
        folder / "<i>run&\"'/<img src=x onerror=alert(5)>.json",
        events,
        deviceProperties=[{"id": 0, "name": HOSTILE[0]}],
    )
    return folder


@pytest.fixture(scope="module")
def served(logs):
    with serving(logs, cache=False, source_root=str(ROOT)) as served:
        yield served


def visit(page, address):
    page.goto(address)
    page.wait_for_selector("#view[data-shown], #view[data-drawn]")
    assert page.locator(".error:visible").all_inner_texts() == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280


def every_page(page, served, run):
    visit(page, f"{served.url}?run={run}")
    links = page.locator("nav a").evaluate_all("links => links.map(link => link.href)")
    assert len(links) == len(ANALYSES) + 5
    for link in links:
        visit(page, link)
        yield link.removeprefix(served.url).partition("?")[0]


@pytest.mark.parametrize(
    ("run", "charted"),
    [
        ("job", {"summary", "steps", "phases", "ops", "kernels", "idle", "path", "comms", "stragglers", "whatif"}),
        ("paddle", {"summary", "steps", "phases", "ops", "memory"}),
        ("gaudi", {"summary", "steps", "kernels", "engines", "overview"}),
    ],
)
def test_every_page_draws(page, served, run, charted):
    assert {name for name in every_page(page, served, run) if page.locator(".chart").count()} >= charted


def test_hostile_names_stay_text_on_every_page(page, served):
    showing = set()
    for name in every_page(page, served, "%3Ci%3Erun%26%22'"):
        italic = "i:not(.swatch, .flame-crumbs > i)"  # those are our own
        assert page.locator(f"img, body script, {italic}, [onload], [onerror], a[href^='javascript']").count() == 0
        text = page.locator("body").text_content()
        assert not {"\u202e", "\x1b"} & set(text)
        showing |= {name} if HOSTILE[0] in text else set()
    assert showing >= {"summary", "ops", "kernels", "phases", "overview"}


def test_the_verdict_comes_first_and_leads_to_its_events(page, served):
    visit(page, f"{served.url}?run=demo")
    expect(page.locator(".finding h3").first).to_contain_text("The step waits for its data")
    expect(page.locator(".finding mark")).to_contain_text("np.median(")
    page.locator(".finding a").first.click()
    page.wait_for_selector("#view[data-drawn]")
    expect(page.locator(".tl-panel li[aria-current]")).to_contain_text("__getitem__  train.py")


def test_selectors_are_kept_in_the_address(page, served):
    visit(page, f"{served.url}steps?run=demo")
    for name, value in (("run", "job"), ("worker", "rank1"), ("steps", "3")):
        with page.expect_navigation():
            page.select_option(f"select[name={name}]", value)
    expect(page.locator("[data-part=steps] tbody tr")).to_have_count(1)
    page.get_by_role("link", name="Kernels").click()
    page.reload()
    assert dict(re.findall(r"(\w+)=(\w+)", page.url)) == {"run": "job", "span": "0", "worker": "rank1", "steps": "3"}
    expect(page.locator("select[name=steps]")).to_have_value("3")


def test_a_table_sorts_searches_pages_and_downloads(page, served):
    visit(page, f"{served.url}ops?run=many")
    table = page.locator("[data-part=ops]")
    first = table.locator("tbody td").first
    expect(first).to_have_text("op44")
    table.get_by_role("button", name="Next").click()
    expect(first).to_have_text("op24")
    table.get_by_role("button", name="name").click()
    expect(first).to_have_text("op00")
    table.get_by_role("searchbox").fill("OP3")
    expect(table.locator("tbody tr")).to_have_count(10)
    page.reload()
    expect(first).to_have_text("op30")
    with page.expect_download() as download:
        table.get_by_role("link", name="CSV").click()
    rows = list(csv.DictReader(io.StringIO(download.value.path().read_text())))
    assert [(row["name"], row["host_self_ns"]) for row in rows] == [(f"op{n}", f"{n + 1}000") for n in range(30, 40)]


def test_the_what_if_form_predicts_and_survives_a_mistake(page, served):
    visit(page, f"{served.url}whatif?run=demo")
    page.get_by_label("data loading").check()
    page.get_by_role("button", name="Predict", exact=True).click()
    speedup = stepscope.load(DEMO).whatif(without="data-loading").rows("verdict")[0]["speedup"]
    expect(page.locator(".chart header")).to_contain_text(f"{speedup:.2f} times as fast")
    page.get_by_label("Multiply durations").fill("no factor")
    page.keyboard.press("Enter")
    expect(page.locator(".error")).to_be_visible()
    expect(page.get_by_label("data loading")).to_be_checked()


def test_the_sql_console(page, served):
    visit(page, f"{served.url}sql?run=many")
    page.locator("textarea").fill("select count(*) as n from events")
    page.keyboard.press("Control+Enter")
    expect(page.locator("tbody td")).to_have_text("45")
    page.locator("textarea").fill("select nothing from events")
    page.get_by_role("button", name="Run the query").click()
    expect(page.locator(".error")).to_contain_text("nothing")


def test_a_memory_curve_zooms(page, served):
    visit(page, f"{served.url}memory?run=paddle")
    plot = page.locator(".zoomable").first
    whole, box = int(plot.get_attribute("data-length")), plot.locator("svg").first.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50)
    page.mouse.up()
    expect(page.get_by_role("button", name="Zoom out")).to_be_visible()
    assert int(plot.get_attribute("data-length")) == pytest.approx(whole / 4, rel=0.02)
    page.get_by_role("button", name="Zoom out").click()
    expect(plot).to_have_attribute("data-length", str(whole))


def test_the_switches_of_language_and_theme_last(page, served):
    visit(page, f"{served.url}?run=demo")
    english, light = (
        page.locator(".finding h3").first.inner_text(),
        page.evaluate("getComputedStyle(document.body).color"),
    )
    page.click("#theme")
    page.click("#language")
    expect(page.locator("h2")).to_have_text("诊断结论")
    assert page.locator(".finding h3").first.inner_text() != english
    visit(page, f"{served.url}steps?run=demo")
    assert re.search("[\u4e00-\u9fff]", page.locator("th").nth(1).get_attribute("data-tip"))
    assert page.evaluate("getComputedStyle(document.body).color") != light
    page.click("#language")
    expect(page.locator("h2")).to_have_text("Steps")


def test_traces_appear_while_serving(page, tmp_path):
    with serving(tmp_path / "logs") as served:
        visit(page, served.url)
        expect(page.locator("h2")).to_have_text("Waiting for a trace")
        write(tmp_path / "logs/b/first.json", support.training())
        expect(page.locator("h2")).to_have_text("Verdict")
        write(tmp_path / "logs/a/second.json", support.training())
        expect(page.locator("select[name=run] option")).to_have_text(["a", "b"])
        expect(page.locator("select[name=run]")).to_have_value("b")
        page.get_by_role("link", name="Runs").click()
        write(tmp_path / "logs/a/bad.pt.trace.json", b"not a trace")
        expect(page.locator("tr[data-state=failed]")).to_contain_text("bad.pt.trace.json")
        write(tmp_path / "logs/a/bad.pt.trace.json", support.training())
        expect(page.locator("tr[data-state=ready]")).to_have_count(3)


def test_it_works_behind_a_prefix_and_with_a_token(page, logs):
    with serving(logs / "job", prefix="/tools/prof", token="a-token-for-this-test") as served:
        visit(page, served.url.rstrip("/") + "?token=a-token-for-this-test")
        assert "token" not in page.url
        page.get_by_role("link", name="Timeline", exact=True).click()
        page.wait_for_selector("#view[data-drawn]")
        assert page.url.startswith(f"{served.url}timeline?")


def test_a_report_opens_from_a_file(page, logs, tmp_path):
    assert cli("report", logs, "-o", tmp_path / "all.html", "--source-root", ROOT).status == 0
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "all.html").as_uri())
    assert requests == [page.url]
    assert page.locator("h1").count() == 6
    assert page.locator("img, body script, i, [onload], [onerror], a:not([href^='#'])").count() == 0
    expect(page.locator(".finding mark").first).to_contain_text("np.median(")
    assert page.locator(".chart").count() > 40
    assert HOSTILE[1] in page.locator("main").text_content()
    table = page.locator("[data-part=ops]", has_text="op44")
    table.get_by_role("button", name="host self").click()
    table.get_by_role("button", name="host self").click()
    expect(table.locator("td").first).to_have_text("op00")
    table.get_by_role("searchbox").fill("op4")
    expect(table.locator("tbody tr:visible")).to_have_count(5)


def test_a_workbook_has_numbers_and_no_formulas(logs, tmp_path):
    run = stepscope.load(logs, run="<i>*")
    run.report(tmp_path / "book.xlsx")
    book = openpyxl.load_workbook(tmp_path / "book.xlsx")
    cells = [cell for sheet in book for row in sheet.iter_rows() for cell in row]
    assert {cell.data_type for cell in cells if cell.value == HOSTILE[3]} == {"s"}
    assert run.kernels().rows()[0]["total_ns"] in {cell.value for cell in cells}


@pytest.mark.parametrize("output", ["report.pdf", "absent/report.html", "s3://bucket/report.html"])
def test_a_report_that_cannot_be_written_is_refused(output, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = cli("report", DEMO, "-o", output)
    assert (outcome.status, list(tmp_path.iterdir())) == (2, [])
    assert output in outcome.err


@pytest.mark.parametrize(
    "events",
    [
        [support.op("instant", 0, 0)],
        [support.marker(1, 0, 0), support.kernel("k", 0, 0, 1)],
        [support.op("endless", 0, 0) | {"dur": None}],
        [each for step in range(700) for each in (support.marker(step, step * 10, 10), support.op("a", step * 10, 3))],
    ],
)
def test_odd_traces_still_make_a_report(events, tmp_path):
    assert cli("report", write(tmp_path / "t.json", events), "-o", tmp_path / "r.html", "--lang", "zh").status == 0
    assert "诊断结论" in (tmp_path / "r.html").read_text()


@pytest.mark.corpus
@pytest.mark.parametrize("folder", ["gaudi", "param/dlrm_kineto", "paddle/synthetic_gpu2", "hta/mtia_inference_trace"])
def test_real_traces_make_a_report(folder, tmp_path):
    stepscope.load(CORPUS / folder).report(tmp_path / "r.html")
    assert 'class="card chart' in (tmp_path / "r.html").read_text()
