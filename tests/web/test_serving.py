"""The server: who may ask, what can be reached, and how it starts and stops."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import support
from support import cli, write
from web_support import serving

from stepscope.api import catalog
from stepscope.engine.registry import ANALYSES
from stepscope.render.page import charts
from stepscope.web import server as listening


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    write(folder / "logs/t.json", [*support.training(), support.op("=1+1 卷积", 60, 5)])
    write(folder / "secret.json", [support.op("private-name", 0, 5)])
    with serving(folder / "logs", cache=False, allowed_hosts=["https://Proxy.example:8443/"]) as served:
        yield served


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1234"}, 200),  # the near end of a tunnel
        ({"Host": "[::1]:1234"}, 200),
        ({"Host": "proxy.example"}, 200),
        ({"Origin": "https://proxy.example"}, 200),
        ({"Host": "localhost:1234", "Origin": "http://localhost:1234"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "localhost.rebound.example"}, 403),
        ({"Host": "rebound.example@localhost"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Host": "[broken"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:1234", "Origin": "http://localhost:9999"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "navigate"}, 403),
    ],
)
def test_hosts_and_origins(served, headers, status):
    response = served.get("api/state", headers=headers)
    assert response.status_code == status
    assert "default-src 'none'" in response.headers["content-security-policy"]
    assert "unsafe" not in response.headers["content-security-policy"]


def test_another_site_may_link_to_a_page(served):
    assert served.get("steps", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}).is_success


def test_an_address_beyond_loopback_needs_its_generated_token(tmp_path, monkeypatch):
    monkeypatch.setattr(listening, "is_loopback", lambda _: False)
    with serving(write(tmp_path / "t.json", support.training())) as served:
        token = re.search(r"token=(.{24,})", served.server.url)[1]
        for path in ("", "api/state", "static/app.js", "api/report"):
            assert served.get(path).status_code == served.get(path, token=token[:-1] + "é").status_code == 401
        assert served.get("api/state", headers={"Authorization": f"Bearer {token}"}).is_success
        assert served.get("api/state", headers={"Host": "192.0.2.1"}, token=token).is_success
        assert served.get("api/state", headers={"Host": "rebound.example"}, token=token).status_code == 403
        admitted = served.get("steps", headers={"Accept": "text/html"}, token=token, run="x")
        assert admitted.headers["location"] == "?run=x"
        assert "HttpOnly" in admitted.headers["set-cookie"]
        assert served.get("api/state").is_success


def test_nothing_outside_the_roots_can_be_reached(served):
    for name in ("run", "worker", "path", "trace"):
        assert "private-name" not in served.get("api/view", page="ops", **{name: "../secret.json"}).text
    for path in ("static/%2e%2e/app.py", "assets/..%2fsetting.py", "static//etc/hostname"):
        assert served.get(path).status_code == 404
    assert "not a directory" not in served.get("api/view", page="summary", source_root="/absent").text


def test_links_are_followed_only_within_the_roots(tmp_path):
    outside = write(tmp_path / "logs-private/hidden-name.json", support.training())
    write(tmp_path / "logs/real/t.json", support.training())
    write(tmp_path / "also/t.json", support.training())
    for name, target in {"file.json": outside, "folder": outside.parent, "latest": "real", "near": "../also"}.items():
        (tmp_path / "logs" / name).symlink_to(target)
    with serving(tmp_path / "logs", tmp_path / "also") as served:
        files = served.server.workspace.catalog.files()
        states = {os.path.relpath(file["path"], tmp_path / "logs"): file["state"] for file in files}
        assert states == {"real/t.json": "ready", "near/t.json": "ready", "file.json": "failed", "folder": "failed"}
        assert "hidden-name" not in served.get("api/view", page="runs").text


def test_slow_files_block_nothing(tmp_path, monkeypatch):
    release, real = threading.Event(), catalog.load_handles

    def load(found, *rest):
        assert "large" not in found.source.path or release.wait(60)
        return real(found, *rest)

    monkeypatch.setattr(catalog, "load_handles", load)
    monkeypatch.setattr(catalog, "_QUICK_BYTES", 10_000)
    for number in range(9):
        write(tmp_path / f"large{number}.json", support.training(20))
    write(tmp_path / "small.json", support.training(1))
    with serving(tmp_path, wait=False) as served:
        try:
            deadline = time.monotonic() + 30
            while not served.get("api/state").json()["selection"] and time.monotonic() < deadline:
                time.sleep(0.02)
            assert "not yet in this answer: 9" in served.get("api/view", page="steps").text
            assert "<progress" in served.get("api/view", page="runs").text
        finally:
            release.set()


@pytest.mark.parametrize(
    "params",
    [
        {"page": "nope"},
        {"page": "ops", "span": "x"},
        {"page": "ops", "span": "9" * 5000},
        {"page": "ops", "steps": "99"},
        {"page": "ops", "part": "nope"},
        {"page": "ops", "by": "nope"},
        {"page": "ops", "peak_tflops": "nan"},
        {"page": "ops", "ops.sort": "nope:up", "ops.page": "-1", "ops.search": "\x00"},
        {"page": "ops", "ops.page": "²"},
        {"page": "modules", "depth": "1.5"},
        {"page": "whatif", "scale": "*=-1", "bandwidth": "0"},
        {"page": "sql", "query": "select [1] as a, {'b': 2} as c union all select null, null", "result.sort": "c:asc"},
        {
            "page": "sql",
            "query": "select 'x' as trace_id, 1 as id, 2 as track_id, 3 as path, 'y' as depth, 4 as short_name",
        },
    ],
)
def test_odd_requests_are_no_failure_of_the_server(served, params):
    assert served.get("api/view", **params).status_code in (200, 400)
    assert served.get("api/csv", **params).status_code in (200, 400)


def test_csv_opens_in_a_spreadsheet_as_text(served):
    response = served.get("api/csv", page="ops", part="ops")
    assert "\n'=1+1 卷积," in response.content.decode("utf-8-sig")
    assert response.headers["content-disposition"] == 'attachment; filename="ops-ops.csv"'


def test_twenty_clients_at_once_get_the_same_pages(served):
    def browse(_):
        return [served.get("api/view", page=page, steps="1-2").raise_for_status().text for page in ANALYSES]

    with ThreadPoolExecutor(20) as pool:
        first, *others = pool.map(browse, range(20))
    assert all(other == first for other in others)


def test_a_port_in_use_gets_a_clear_message(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = cli("serve", tmp_path, "--port", port := taken.getsockname()[1])
    assert outcome.status == 2
    assert f"port {port} is in use" in outcome.err


@pytest.mark.parametrize("flags", [("--port", "70000"), ("--prefix", "/a/../b"), ("--allow-host", "*")])
def test_bad_flags_are_refused(tmp_path, flags):
    assert cli("serve", tmp_path, *flags).status == 2


def test_the_command_serves_until_interrupted(tmp_path):
    write(tmp_path / "t.json", support.training())
    # A suite that a shell started with & hands down an ignored SIGINT.
    program = "import signal; signal.signal(2, signal.default_int_handler); from stepscope.cli.main import run; run()"
    command = [sys.executable, "-c", program, "serve", tmp_path, "--port", "0", "--lang", "zh"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/", process.stdout.readline())[0]
            assert '<html lang="zh"' in httpx.get(url, trust_env=False, timeout=30).text
            process.send_signal(signal.SIGINT)
            assert process.wait(30) in (0, 130)
        finally:
            process.kill()
        assert "Traceback" not in process.stderr.read()


def test_charts_that_merge_neighbours_keep_the_outlier():
    rows = [(f"r{rank}", {step: 9 if (rank, step) == (501, 77) else 1 for step in range(200)}) for rank in range(600)]
    boxes = charts.heat_map("", rows, "wait", lambda *_: None).boxes
    assert len(boxes) <= 48 * 120
    assert [box.tip for box in boxes if box.strength == 1] == ["r501, #77\n9 ns"]
    levels = [1024 if at == 54_321 else -512 for at in range(100_000)]
    line = charts.curve("", range(100_000), {"memory": ("", levels)}, (0, 100_000)).lines["memory"]
    heights = {float(point.split(",")[1]) for point in line.split()}
    assert len(line) < 20_000
    assert len(heights) == 2
    assert 0 <= min(heights) < max(heights) <= 1000


@pytest.mark.parametrize("name", ["summary", "ops"])
def test_operators_are_not_painted_as_compute_since_some_communicate(served, name):
    charts = served.get("api/view", page=name).text.split('<section class="card chart')
    [chart] = (each.partition("</section>")[0] for each in charts if "Operators by device self time" in each)
    assert "c10d::allreduce_" in chart
    assert set(re.findall(r'fill="var\(--c-(\w+)', chart)) == {"operators"}
