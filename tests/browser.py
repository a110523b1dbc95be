"""Headless Chromium, for tests of the dashboard page."""

import shutil
from contextlib import contextmanager

import pytest

OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def open_browser_page(width=1280, height=720):
    """Yield a Playwright page of `width` by `height` pixels. Skips the test without Chromium."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("no browser: chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)
        try:
            yield browser.new_page(viewport={"width": width, "height": height})
        finally:
            browser.close()
