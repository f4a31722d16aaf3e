"""The manual builds as a site, which can be searched without a network."""

import functools
import http.server
import subprocess
import threading

import pytest

import fedloom
from support import ROOT
from support.browser import open_page

pytestmark = pytest.mark.slow


@pytest.fixture
def site():
    """Build the site as the README says, and return the address at which it is served."""
    subprocess.run(["make", "--old-file=.venv/installed-dev", "site"], cwd=ROOT, check=True)
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=ROOT / "build/site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), files) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_site_has_search_the_api_and_the_linked_files(site):
    with open_page() as (page, expect):
        page.goto(site)
        page.get_by_role("textbox", name="Search").press_sequentially("Kaplan")
        expect(page.locator(".md-search-result")).to_contain_text("Kaplan-Meier")

        page.goto(f"{site}/reference/python/")
        for name in set(fedloom.__all__) - {"__version__"}:
            expect(page.locator(f'[id="fedloom.{name}"]')).to_be_visible()
        summary = fedloom.simulate.__doc__.splitlines()[0].replace("`", "")
        expect(page.locator("article")).to_contain_text(summary)

        page.goto(f"{site}/architecture/")
        page.locator("article").get_by_role("link", name="federation.proto").click()
        expect(page.locator("article")).to_contain_text('syntax = "proto3";')
