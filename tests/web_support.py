"""A real server on loopback, and a real browser."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import dataclass

import httpx

from stepscope.engine.discovery import named_roots
from stepscope.web.server import Server

_BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_UNUSED_FEATURES = [
    # The address bar's pop-ups are pages too, and they and the spare process cost more than most of ours.
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup", "WebUIOmniboxFullPopup", "SpareRendererForSitePerProcess"),
    "RenderDocument",
    # The flag replaces Playwright's, so these are repeated from it.
    *("AimEnabled", "AvoidUnnecessaryBeforeUnloadCheckSync", "DestroyProfileOnBrowserClose", "HttpsUpgrades"),
    *("HttpsFirstBalancedModeAutoEnable", "LensOverlay", "MediaRouter", "NetworkTimeServiceQuerying"),
    *("OptimizationHints", "PaintHolding", "PreconnectToSearch"),
]


@dataclass
class Served:
    url: str
    server: Server
    client: httpx.Client

    def get(self, path, /, headers=None, **params):
        return self.client.get(self.url + path.lstrip("/"), params=params or None, headers=headers)


@contextlib.contextmanager
def serving(*paths, wait=True, **settings):
    server = Server(named_roots(*paths), **settings)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        if wait:
            assert server.workspace.has_looked.wait(60)
            assert server.workspace.catalog.wait(60)
        with httpx.Client(timeout=60, trust_env=False) as client:
            yield Served(f"http://127.0.0.1:{server.port}{settings.get('prefix', '')}/", server, client)
    finally:
        server.stop()
        thread.join()
        server.workspace.close()


def launch(playwright):
    """The browser on PATH, or else Playwright's own."""
    path = os.environ.get("STEPSCOPE_BROWSER") or next(filter(None, map(shutil.which, _BROWSERS)), None)
    return playwright.chromium.launch(
        executable_path=path, args=[*_QUIET, f"--disable-features={','.join(_UNUSED_FEATURES)}"]
    )


def install_browser():
    """Debian's where that needs no password, since Playwright's download is often firewalled."""
    if os.environ.get("STEPSCOPE_BROWSER") or any(map(shutil.which, _BROWSERS)):
        return
    if shutil.which("apt-get") and os.geteuid() == 0:
        script = "apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium"
        if subprocess.run(["sh", "-c", script], env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"}).returncode == 0:
            return
    subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)


@contextlib.contextmanager
def watched_page(browser):
    """Fails on a console error, a dialog, or a request that leaves this machine. `page.problems` may be cleared."""
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    page = context.new_page()
    page.set_default_timeout(30_000)
    problems = page.problems = []

    def is_outside(url):
        return not url.startswith(("http://127.0.0.1:", "http://localhost:", "file:", "data:", "blob:"))

    context.route(is_outside, lambda route: (problems.append(f"request to {route.request.url}"), route.abort()))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("dialog", lambda dialog: (problems.append(f"dialog: {dialog.message}"), dialog.dismiss()))
    try:
        yield page
    finally:
        context.close()
    # A page goes on asking after its test has stopped the server.
    assert [each for each in problems if "net::ERR_CONNECTION_" not in each and "ERR_EMPTY_RESPONSE" not in each] == []


if __name__ == "__main__":
    install_browser()
