"""The printed link and the report, in Chromium, inside the MLflow UI."""

from tests.support.bench import TOY
from tests.support.browser import browser_page, open_report
from tests.support.server import Server

NAMES = ["<script>alert(1)</script>", "=1+1", "_[red]$x^$*b*"]


def test_the_ui_shows_the_variants_and_the_report_with_names_as_text(bench):
    with browser_page() as page:
        variants = ", ".join(f"'{name}': {{hold_mib: {20 * n}}}" for n, name in enumerate(NAMES))
        suite = bench.write("s.yaml", f"workload: {TOY}\nvariants: {{{variants}}}\nmatrix: {{sleep_ms: [1, 2]}}")
        outcome = bench.run(suite, track=True)
        assert all(f"Against {NAMES[0]}, {name} is" in outcome.text for name in NAMES[1:])
        alerts = []
        page.on("dialog", lambda dialog: alerts.append(dialog.message))
        server = Server(bench.folder).start()
        try:
            link = next(word for word in outcome.text.split() if "compare-runs" in word)
            page.goto(link.replace("http://127.0.0.1:5000", server.uri))
            page.get_by_text("Comparing 3 Runs").first.wait_for()
            for text in (*(f"{name} (sleep_ms=1.0)" for name in NAMES), "step_ms", "step/loss"):
                page.get_by_text(text, exact=True).first.wait_for(state="attached")

            page.goto(
                next(word for word in outcome.text.split() if "workflowType" in word).replace(
                    "http://127.0.0.1:5000", server.uri
                )
            )
            page.get_by_text(f"Against {NAMES[0]}, {NAMES[2]} is").first.wait_for()

            report = open_report(page, server, outcome.result)
            assert f"Against {NAMES[0]}, {NAMES[1]} is" in report.locator("p").first.inner_text()
            assert report.locator("script").count() == 0
            assert {
                "Scaling over the matrix",
                "Ratios",
                "Stage breakdown",
                "Step times by round",
                "Loss curves",
                "Memory over time",
            } <= set(report.locator("figcaption").all_inner_texts())
            assert (
                report.locator("img").evaluate_all(
                    "all => Promise.all(all.map(i => i.decode().then(() => i.naturalWidth > 0)))"
                )
                == [True] * 11
            )
            assert report.locator("pre").inner_text().startswith("mlflow-bench run ")
        finally:
            server.kill()
        assert alerts == []
    assert "scaling.png" in {each.path for each in bench.client().list_artifacts(outcome.result["run_id"])}
