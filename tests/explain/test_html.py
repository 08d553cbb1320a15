"""`satura explain --html`, in a browser."""

import numpy as np
import pytest
from browser import BROWSER, QUIET
from playwright.sync_api import sync_playwright

import satura
from satura.cli import main
from satura.search.measured import tuner

NAME = "<img src=x onerror=alert(1)> & {{7*7}} ü.satura"


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_page_shows_everything_and_fetches_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tuner.Tuner, "is_over", property(lambda self: self.outcome.report.history.timed > 0))
    x = np.ones((200, 200), np.float32)
    satura.compile(lambda x: (x @ x).cumsum(0)[::2].softmax(-1), x, budget=60).save(tmp_path / NAME)
    assert main(["explain", str(tmp_path / NAME), "--html", str(tmp_path / "page.html")]) == 0
    summary = satura.load(tmp_path / NAME).interface.summary

    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=BROWSER, args=QUIET).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        assert page.inner_text("h1") == NAME
        assert page.locator("img, script").count() == 0
        assert page.locator("#graph rect").count() == len(summary.uses) > 1
        assert page.locator("#roofline circle").count() >= len(summary.uses)
        assert page.locator("svg.progress").first.is_visible()
        page.locator("#graph a").last.click()
        region = page.locator(":target")
        assert summary.reports[-1].kernels[-1].lines[-1] in region.inner_text()
        region.get_by_text("C source").click()
        assert region.locator("details pre").inner_text().strip() == summary.sources[-1].strip()
        assert len(requests) == 1
