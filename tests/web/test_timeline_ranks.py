"""The timeline across ranks, its links and its keys, and the flame graph's. One browser page serves them all."""

import re
from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.sync_api import expect
from support import annotation, frame, kernel, launch, marker, op, write
from timeline_support import Timeline
from web_support import serving, watched_page

import stepscope

RANKS, LATE = 6, 4
FILL = "void at::native::fill<4, at::native::Fill<float> >(int)"


def rank_events(rank):
    """Two steps of 100 us. Each rank enters the all-reduce at +30 plus its number, but `LATE` at +60."""
    events = []
    for step in range(2):
        at, ids, enters = step * 100, step * 10, 60 if rank == LATE else 30 + rank
        events += [marker(step + 1, at, 100), op("aten::mm", at + 2, 6), launch(ids + 1, at + 4)]
        events += [annotation("all_reduce", at + 20, 6), launch(ids + 2, at + 22)]
        events += [op(f"level {depth}", at + 70 + depth, 24 - 2 * depth) for depth in range(8)]
        events += [kernel("gemm", at + 10, 15, ids + 1)]
        events += [kernel("ncclDevKernel_AllReduce", at + enters, 70 - enters, ids + 2, 84)]
    return events + [op("only here", 10, 2)] * (rank == RANKS - 1)


def host_ahead():
    """Each of three steps launches four kernels in 20 us, which the device takes 100 us to run."""
    events = []
    for step in range(3):
        events.append(marker(step + 1, step * 20, 20))
        for call in range(4):
            at, number = step * 20 + call * 4, step * 4 + call + 1
            events += [op("aten::fill_", at + 1, 3), launch(number, at + 2, 1), kernel(FILL, number * 25, 25, number)]
    return events


def two_lines():
    """Most of the waiting is in `often`, and the longest single wait in `once`."""
    events = []
    for step in range(4):
        at = step * 10_000
        events.append(marker(step + 1, at, 10_000))
        for call, (name, start, wait) in enumerate(
            [*(("often", 1400 * n, 700) for n in range(5)), ("once", 7000, 1200)]
        ):
            begin, number = at + start, step * 100 + call * 2 + 1
            events += [frame(f"train.py({len(name)}): {name}", begin + 1, wait + 90)]
            events += [
                op("aten::mm", begin + 5, 20),
                launch(number, begin + 10),
                kernel("gemm", begin + 20, wait, number),
            ]
            events += [op("aten::item" if name == "often" else "aten::nonzero", begin + 30, wait + 10)]
            events += [launch(number + 1, begin + 35, wait - 10, "cudaStreamSynchronize")]
            events += [op("aten::add", begin + wait + 100, 550)]
    return events


def slow_on_the_host():
    """The call that is longer on the host is shorter on the device."""
    first = [op("aten::mm", 0, 50), launch(1, 10), kernel("gemm", 20, 5, 1)]
    return [*first, op("aten::mm", 60, 10), launch(2, 62), kernel("gemm", 70, 40, 2), op("aten::add", 80, 5)]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("logs")
    for rank in range(RANKS):
        write(root / "job" / f"rank{rank}.json", rank_events(rank), distributedInfo={"rank": rank, "world_size": RANKS})
    for run, events in (("ahead", host_ahead()), ("lines", two_lines()), ("flame", slow_on_the_host())):
        write(root / run / "w.pt.trace.json", events)
    write(root / "growing" / "w.2000000000000.pt.trace.json", [op("the linked one", 0, 10)])
    with serving(root, cache=False) as server:
        server.root = root
        yield server


@pytest.fixture(scope="module")
def page(browser, served):
    with watched_page(browser) as page:
        yield page


def tally(page):
    return page.locator(".tl-search output")


def test_the_filter_and_the_search_cover_every_rank_and_a_failed_one_is_tried_again(page, served):
    failing = re.compile(f"timeline/layout.*trace={served.get('api/timeline/traces', run='job').json()[3]['key']}")
    page.route(failing, lambda route: route.fulfill(status=400, json={"error": "the disk is away"}))
    timeline, filter_ = Timeline(page, served, run="job"), page.get_by_placeholder("Filter tracks")
    filter_.fill("stream  84 ")
    expect(timeline.label("Rank 3")).to_contain_text("could not be read")
    expect(page.locator(".tl footer")).to_contain_text("will be tried again: Rank 3. the disk is away")
    expect(page.locator(".tl-band")).to_have_text(["Stream 84"] * (RANKS - 1))
    page.unroute(failing)
    expect(page.locator(".tl-band")).to_have_text(["Stream 84"] * RANKS, timeout=20_000)
    expect(page.locator(".tl footer")).not_to_contain_text("Rank 3")
    page.problems[:] = [each for each in page.problems if "400" not in each]

    filter_.fill("only here")
    expect(page.locator(".tl-trace")).to_have_text(["Rank 5"])
    filter_.fill("nccl")
    expect(page.locator(".tl-band")).to_have_text(["Stream 84"] * RANKS)
    expect(page.locator(".tl-nothing")).to_be_hidden()
    filter_.fill("no such")
    expect(page.locator(".tl-nothing")).to_be_visible()

    unmarked = page.locator(".tl-overview").screenshot()
    page.get_by_placeholder("Search events").fill(" only here ")
    expect(tally(page)).to_have_text("1 found")
    assert page.locator(".tl-overview").screenshot() != unmarked
    page.keyboard.press("Enter")
    expect(timeline.fact("Track")).to_contain_text("Rank 5")


def test_a_collective_leads_to_its_peers(page, served):
    timeline = Timeline(page, served, run="job")
    before = timeline.view
    page.mouse.click(*timeline.point(50, "Stream 84"))
    expect(page.locator(".tl-peers h3")).to_contain_text("Rank 4 came last; the longest wait is 30.0 us")
    rows = page.locator(".tl-peers tr")
    expect(rows.nth(1)).to_have_text("Rank 4+30.0 uscame last")
    expect(rows.nth(2)).to_have_text("Rank 5+5.00 us25.0 us")
    timeline.settle()
    page.get_by_text("Line up the ranks").click()
    lined = [f"Rank {rank}" + ("came last" if rank == LATE else f"waited {30 - rank}.0 us") for rank in range(RANKS)]
    expect(page.locator(".tl-label")).to_have_text(lined)
    assert timeline.settle().view == [24, 76]
    page.go_back()
    expect(timeline.label("Stream 7")).to_be_visible()
    assert timeline.settle().view == before

    page.goto(f"{served.url}comms?run=job&steps=2")
    page.locator("[data-part=collectives]").get_by_role("link", name="all-reduce").click()
    expect(page.locator(".tl-label")).to_have_text(lined)
    assert timeline.settle().view == [124, 176]
    for _ in ("the selection", "the line-up"):
        page.keyboard.press("Escape")
    expect(page.get_by_placeholder("Filter tracks")).to_be_visible()


def test_the_address_keeps_the_whole_view(page, served):
    def seen():
        timeline.settle()
        tops = page.locator(".tl-label").evaluate_all("all => all.map(each => [each.style.top, each.innerText])")
        texts = [page.locator(each).inner_text() for each in (".tl-search output", ".tl-panel", ".tl-base")]
        return timeline.address, sorted(tops), texts, page.locator(".tl-ruler").screenshot()

    timeline = Timeline(page, served, run="job")
    page.get_by_role("button", name="Open all").click()
    page.get_by_role("button", name="more levels").first.click()
    timeline.label("Stream 7").locator(".tl-pin").click()
    page.get_by_role("button", name="Rank 1").click()
    page.get_by_placeholder("Search events").fill("gemm")
    for key in ("Enter", "Shift+Enter", "Shift+Enter", "Escape"):
        page.keyboard.press(key)
    expect(tally(page)).to_have_text("11 of 12")
    expect(timeline.fact("Track")).to_contain_text("Rank 5")
    page.keyboard.press("Shift+M")
    page.get_by_placeholder("Filter tracks").fill("e")
    timeline.settle()
    page.locator(".tl-scroller").evaluate("scroller => scroller.scrollTo(0, 700)")
    whole = seen()
    assert {"origin", "closed", "levels", "filter", "scroll", "match", "marks"} <= whole[0].keys()
    page.reload()
    assert seen() == whole

    page.get_by_role("button", name="Zoom in").click()
    zoomed = seen()
    assert timeline.width == pytest.approx((int(whole[0]["to"]) - int(whole[0]["from"])) / 2000)
    page.get_by_role("button", name="Next match").click()
    expect(tally(page)).to_have_text("12 of 12")
    for earlier in (zoomed, whole):
        page.go_back()
        assert seen() == earlier


def test_a_link_outlasts_an_earlier_file(page, served):
    Timeline(page, served, run="growing", find="linked")
    link = page.url
    write(served.root / "growing" / "w.1000000000000.pt.trace.json", [op("an earlier one", 0, 10)])
    served.server.workspace.catalog.look(retry=False)
    assert served.server.workspace.catalog.wait(60)
    page.goto(link)
    expect(page.locator(".tl-panel h2")).to_have_text("the linked one")
    expect(page.locator("select[name=span]")).to_have_value("1")
    span = dict(parse_qsl(urlsplit(link).query))["span"]
    assert "the linked one" in served.get("api/view", page="ops", run="growing", span=span).text
    assert served.get("api/state", run="growing", span="0-" + "0" * 16).json()["selection"] is None


def test_a_step_totals_what_it_owns_and_keys_reach_everything(page, served):
    timeline = Timeline(page, served, run="ahead", steps="1-3")
    for time in (60, 270):
        page.mouse.click(*timeline.point(time, "Steps"))
        expect(timeline.panel.locator("h2")).to_contain_text(f"Step {1 + time // 125}")
        expect(timeline.panel.locator("tr", has_text="cudaLaunchKernel")).to_contain_text("Host44.00 us")
        expect(timeline.panel.locator("tr", has_text="fill<4")).to_contain_text("Device4100 us100 us")
    page.keyboard.press("Escape")
    for key, name in [
        ("ArrowRight", FILL),
        ("[", "cudaLaunchKernel"),
        ("[", "aten::fill_"),
        ("ArrowUp", "ProfilerStep#1"),
        (".", "ProfilerStep#2"),
        ("ArrowDown", "aten::fill_"),
        ("ArrowUp", "ProfilerStep#2"),
        ("ArrowUp", FILL),
    ]:
        page.keyboard.press(key)
        timeline.shows(name)
    page.get_by_placeholder("Search events").fill(
        page.locator(".tl-panel h2").inner_text()[17:].replace("at::native::", "")
    )
    expect(tally(page)).to_have_text("12 found")


def test_a_double_click_zooms_where_the_panel_opens(page, served):
    timeline = Timeline(page, served, run="job")
    page.get_by_role("button", name="Open all").click()
    timeline.settle()
    x, _ = timeline.point(15, "Stream 7")
    y = page.locator(".tl-label", has_text="Stream 7").nth(2).bounding_box()["y"] + 12
    page.mouse.move(x, y)
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        timeline.shows("gemm")
    assert timeline.panel.bounding_box()["y"] < y
    assert timeline.settle().view == pytest.approx([10, 25], abs=1)


def test_a_finding_lands_on_its_own_line(page, served):
    page.goto(f"{served.url}summary?run=lines")
    finding = page.locator(".finding", has_text="train.py:5").first
    finding.get_by_role("link", name="Show in the timeline").click()
    expect(page.locator(".tl-panel li[aria-current]")).to_contain_text("often  train.py:5")


@pytest.mark.parametrize("typed", ["  aten::fill_ ", "fill<4,  Fill<float> >(int)", " fill<4, Fill*"])
def test_what_if_takes_names_as_they_are_drawn(served, typed):
    run = stepscope.load(served.root / "ahead", cache=False)
    exact = "aten::fill_" if "aten" in typed else FILL
    assert run.whatif(scale=f"{typed} = 40").rows("verdict") == run.whatif(scale=f"{exact}=40").rows("verdict")


def test_the_flame_graph_takes_keys_and_back(page, served):
    page.goto(f"{served.url}flame?run=flame&time=device")
    current = page.locator(".flame-crumbs [aria-current]")
    expect(current).to_have_text("Everything")
    for key, name in [("ArrowDown", "aten::mm"), ("ArrowDown", "cudaLaunchKernel"), ("ArrowDown", "gemm")]:
        page.keyboard.press(key)
        expect(page.locator(".flame-tip b")).to_have_text(name)
    for key, name in [("Enter", "gemm"), ("Escape", "cudaLaunchKernel"), ("Escape", "aten::mm")]:
        page.keyboard.press(key)
        expect(current).to_have_text(name)
    page.go_back()
    expect(current).to_have_text("cudaLaunchKernel")
    page.go_forward()
    expect(current).to_have_text("aten::mm")
    page.get_by_role("link", name="Longest call").click()
    expect(page.locator(".tl-panel dt:text-is('Device time') + dd")).to_have_text("40 us")


@pytest.mark.parametrize("language", ["en", "zh"])
def test_both_pages_fit_a_phone(page, served, language):
    outside = """(parts) => [...document.querySelectorAll(parts)].filter((each) => {
        const box = each.getBoundingClientRect();
        return box.width && (box.left < 0 || box.right > innerWidth);
    }).map((each) => each.outerHTML)"""
    page.set_viewport_size({"width": 390, "height": 760})
    try:
        Timeline(page, served, run="job", find="nccl", lang=language)
        expect(page.locator(".tl-peers")).to_be_visible()
        assert page.evaluate(outside, ".tl :is(button, input, canvas, table, dl)") == []
        assert page.locator(".tl-canvas").bounding_box()["width"] > 240
        page.goto(f"{served.url}flame?run=job&search=level&lang={language}")
        expect(page.locator(".flame-crumbs [aria-current]")).to_be_attached()  # once the graph has loaded
        page.locator(".flame canvas").click(position={"x": 5, "y": 110})
        expect(page.locator(".flame-links a")).to_have_count(2)
        assert page.evaluate(outside, ".flame :is(button, input, canvas, a)") == []
    finally:
        page.set_viewport_size({"width": 1280, "height": 800})


def test_one_finger_pans_or_selects_and_two_zoom(page, served):
    device = page.context.new_cdp_session(page)

    def touch(*strokes):
        for part in range(5):
            points = [
                {"id": finger, "x": x + across * part / 4, "y": y + down * part / 4}
                for finger, ((x, y), (across, down)) in enumerate(strokes)
            ]
            device.send(
                "Input.dispatchTouchEvent", {"type": "touchMove" if part else "touchStart", "touchPoints": points}
            )
        device.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        return timeline.settle()

    timeline = Timeline(page, served, run="job")
    width, (x, y) = timeline.width, timeline.point(100, "Stream 84")
    touch(((x - 40, y), (-40, 0)), ((x + 40, y), (40, 0)))
    assert timeline.width == pytest.approx(width / 2, rel=0.02)
    touch(((x, y - 20), (0, -20)), ((x, y + 20), (0, 20)))
    assert timeline.width == pytest.approx(width / 4, rel=0.02)
    assert timeline.point(100, "Stream 84")[0] == pytest.approx(x, abs=3)
    assert "events" not in timeline.address

    touch(((x, y), (-200, 0)))
    assert timeline.point(100, "Stream 84")[0] == pytest.approx(x - 200, abs=3)
    touch((timeline.point(135, "Stream 84"), (0, 0)))
    timeline.shows("ncclDevKernel_AllReduce")
