"""The printed links and the reports, in Chromium, inside the MLflow UI."""

import pytest

from mlflow_bench.commands.importing import import_paths
from mlflow_bench.commands.sources import load_path
from tests.report.test_sweeps import sweep
from tests.support.bench import TOY
from tests.support.browser import browser_page, open_report
from tests.support.results import STORED, render_report
from tests.support.server import Server

NAMES = ["<script>alert(1)</script>", "=1+1", "_[red]$x^$*b*"]
ALWAYS = {"Step times by round", "Memory over time"}
FIGURES = {
    "mlx_cce": {"Ratios", "Loss curves"},
    "pretrain": {"Ratios", "Stage breakdown", "Loss curves"},
    "generate": {"Ratios", "Stage breakdown"},
    "speculator": {"Stage breakdown", "Loss curves"},
    "moe_optimizer": {"Ratios", "Stage breakdown", "Scaling over the matrix", "Speed against memory"},
}


@pytest.fixture(scope="module")
def page():
    with browser_page(height=2000) as page:
        yield page


@pytest.fixture(scope="module")
def server(page, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server")).start()
    yield server
    server.kill()


def drawn(report):
    """The captions of the figures, once each has been decoded."""
    report.locator("details").evaluate_all("folds => folds.forEach(fold => fold.open = true)")
    report.locator("img").evaluate_all("images => Promise.all(images.map(image => image.decode()))")
    return set(report.locator("figcaption").all_inner_texts())


def test_the_printed_links_show_the_variants_with_their_names_as_text(bench, page, server):
    variants = ", ".join(f"'{name}': {{hold_mib: {20 * n}}}" for n, name in enumerate(NAMES))
    suite = bench.write("s.yaml", f"workload: {TOY}\nvariants: {{{variants}}}")
    outcome = bench.run(suite, track=True, env={"MLFLOW_TRACKING_URI": server.uri})
    sentences = [f"{name} against {NAMES[0]}:" for name in NAMES[1:]]
    assert all(name in outcome.text for name in NAMES) and not any(each in outcome.text for each in sentences)
    alerts = []
    page.on("dialog", lambda dialog: alerts.append(dialog.message))
    expected = {
        "workflowType": [f"Best: {outcome.result['ranking'][0]['name']} ("],
        "compare-runs": ["Comparing 3 Runs", "peak_memory_mib", *NAMES],
        "/metric?": [f"{name} (step/time_ms)" for name in NAMES],
    }
    for part, texts in expected.items():
        page.goto(next(word for word in outcome.text.split() if part in word))
        for text in texts:
            page.get_by_text(text).first.wait_for(state="attached")
    page.goto(next(word for word in outcome.text.split() if "compare-runs" in word))
    assert "round/step_ms_running_mean" in page.locator(".parcoords").first.text_content()
    page.goto(next(word for word in outcome.text.split() if "viewStateShareKey" in word))
    page.get_by_role("columnheader", name="peak_memory_mib").first.wait_for()
    first_row = page.locator(".ag-row[row-index='0']")
    first_row.get_by_text("best").wait_for()
    assert outcome.result["ranking"][0]["name"] in "".join(first_row.all_inner_texts())
    # A colleague has no link, and starts from the home page.
    page.goto("about:blank")
    page.goto(server.uri)
    page.get_by_role("link", name="Default").first.click()
    with page.expect_popup() as opened:
        page.get_by_role("link", name="See their verdicts").click()
    best = opened.value.locator(".ag-cell[col-id*='bench.best']")
    best.get_by_text(outcome.result["ranking"][0]["name"]).wait_for(timeout=60_000)
    opened.value.close()
    report = open_report(page, server, outcome.result)
    assert report.locator("p").first.inner_text().startswith(f"Best: {outcome.result['ranking'][0]['name']} (")
    assert drawn(report) >= ALWAYS
    assert all(each in report.locator("body").inner_text() for each in sentences)
    assert (report.locator("script").count(), alerts) == (0, [])


@pytest.mark.parametrize("workload", FIGURES)
def test_each_workload_s_report_shows_in_the_artifact_viewer(page, server, monkeypatch, workload):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    [(_, delivery)] = import_paths([STORED / f"{workload}.json"])
    report = open_report(page, server, dict(delivery.result))
    assert report.locator("h1").inner_text() == f"{workload}: finished"
    assert drawn(report) == ALWAYS | FIGURES[workload]
    assert report.locator("pre").inner_text().startswith(f"mlflow-bench run {workload}")
    attached = {each.path for each in delivery.store.client.list_artifacts(delivery.result.run_id)}
    assert ("scaling.png" in attached) == (workload == "moe_optimizer")


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("workload", ["mlx_cce", "generate", "moe_optimizer", "a sweep of 20"])
def test_the_answer_and_its_whole_table_are_on_the_first_screen_of_a_narrow_viewer(page, workload, scheme):
    narrow = page.context.browser.new_page(viewport={"width": 600, "height": 668}, color_scheme=scheme)
    shown = sweep([1, 2, 4, 8, 16]) if workload == "a sweep of 20" else load_path(STORED / f"{workload}.json")
    narrow.set_content(render_report(shown))
    for part in (narrow.locator("p").first, narrow.get_by_text("Machine:"), narrow.locator("table").first):
        box = part.bounding_box()
        assert box["y"] + box["height"] <= 668 and box["x"] + box["width"] <= 600
    assert narrow.evaluate("document.documentElement.scrollWidth") <= 600
    red = narrow.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
    assert (red < 50) == (scheme == "dark")
    narrow.close()
