"""The system's Chromium, driven by Playwright, and allowed to reach loopback only."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.programs import need

_QUIET = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextmanager
def browser_page(width=1400, height=1000):
    chromium = need("chromium", "the browser tests open the MLflow UI in it")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_QUIET)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(60_000)
        yield page
        browser.close()


def open_report(page, server, result):
    """The report's frame, inside MLflow's artifact viewer."""
    page.goto("about:blank")  # Or the frame of the report before might still be there.
    page.goto(f"{server.uri}/#/experiments/{result['experiment_id']}/runs/{result['run_id']}/artifacts/report.html")
    frame = page.frame_locator("iframe#html")
    frame.locator("h1").wait_for()
    return frame
