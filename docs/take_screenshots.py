"""Retakes the README's pictures, of our own example. Run it from the repository's root."""

import sys

from playwright.sync_api import sync_playwright

sys.path.insert(0, "tests")
from web_support import launch, serving

with sync_playwright() as playwright, serving("examples/demo.pt.trace.json.gz", cache=False) as served:
    browser = launch(playwright)
    for name, scheme in (("verdict", "light"), ("timeline", "dark")):
        page = browser.new_page(viewport={"width": 1280, "height": 760}, color_scheme=scheme)
        page.goto(served.url)
        page.wait_for_selector("#view[data-shown]")
        if name == "timeline":
            page.locator(".finding a").first.click()
            page.wait_for_selector("#view[data-drawn]")
        page.wait_for_timeout(1000)
        page.screenshot(path=f"docs/images/{name}.png")
