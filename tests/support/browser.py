"""A page in real Chromium, which can reach nothing beyond loopback."""

import contextlib
import os
import shutil

import pytest

from . import lacking

LAN_HOST = "lan.test"  # It leads to loopback, but its pages are not a secure context.
OFFLINE = [
    "--disable-background-networking",
    f"--host-resolver-rules=MAP {LAN_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.*",
]


@contextlib.contextmanager
def open_page():
    """Gives the page and playwright's `expect`. A script's error fails the test."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := os.environ.get("FEDLOOM_TESTS_CHROMIUM") or shutil.which("chromium")):
        lacking("chromium is not installed")
    playwright.expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium, args=OFFLINE).new_page()
        faults, asked = [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: asked.append(request.url))
        yield page, playwright.expect
    assert faults == []
    assert all(url.startswith(("http://127.0.0.1:", "file:", "data:")) for url in asked)
