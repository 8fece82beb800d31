"""Retakes the README's pictures, of our own example. Run it from the repository's root."""

import sys

from playwright.sync_api import sync_playwright

sys.path.insert(0, "tests")
from web_support import launch, serving

with sync_playwright() as playwright, serving("examples/demo.pt.trace.json.gz", cache=False) as served:
    browser = launch(playwright)
    for name, address, scheme in (("verdict", "summary", "light"), ("timeline", "timeline", "dark")):
        page = browser.new_page(viewport={"width": 1280, "height": 720}, color_scheme=scheme)
        page.goto(served.url + address)
        page.wait_for_selector("#view[data-shown], #view[data-drawn]")
        page.wait_for_timeout(500)
        page.screenshot(path=f"docs/images/{name}.png")
