import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests import samples

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_report_needs_no_network_and_runs_no_name(shapes, tmp_path, lockstep):
    for steps in (4, 8):
        lockstep(
            "train", **samples.tiny_run("classify_small.gin", shapes, tmp_path, TRAIN_STEPS=steps)
        )
    url, errors, requests = (tmp_path / "report.html").as_uri(), [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER, args=QUIET).new_page(
            offline=True
        )
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        assert "<b>x" in page.locator("td").all_inner_texts()
        assert page.locator("b").count() == 0
        assert page.locator("svg").first.locator(".restart").count() == 1
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert (errors, [other for other in requests if not other.startswith("data:")]) == ([], [url])
