"""The one way into MLflow. `run`, `resume`, `track`, `sync` and `import` all send a benchmark through `Upload`."""

from dataclasses import dataclass

from mlflow_bench.report import output
from mlflow_bench.results.layout import Layout, write_text
from mlflow_bench.results.model import Result
from mlflow_bench.store import links, views
from mlflow_bench.store.connection import Store, connect
from mlflow_bench.store.destination import destination_of
from mlflow_bench.store.runs import BenchmarkRuns


@dataclass(frozen=True)
class Delivery:
    """`is_new` is false if the store had all of it already. `table_link` shows several variants in MLflow's table."""

    result: Result
    store: Store
    is_new: bool
    table_link: str | None = None

    @property
    def link(self) -> str:
        return links.run(self.store, str(self.result.experiment_id), str(self.result.run_id))


class Upload:
    """A benchmark's folder on its way to a store. Every step may be repeated, and stores nothing twice."""

    def __init__(self, layout: Layout, uri: str | None = None, *, patience_s: float = 30, is_new: bool = False) -> None:
        """`is_new`: the benchmark has only just begun, so it need not be looked for."""
        self._layout = layout
        self._destination = destination_of(layout)
        self._is_new = is_new
        self._runs: BenchmarkRuns | None = None
        uri = uri if is_new else self._destination.choose_uri(uri)
        self.store = connect(uri, workspace=self._destination.workspace_at(uri), patience_s=patience_s)

    def open(self, result: Result) -> BenchmarkRuns:
        """Find or make the parent run, which also shows that we may write."""
        if self._runs is None:
            # If the answer to this attempt is lost, the run may be there all the same.
            is_new, self._is_new = self._is_new, False
            self._runs = BenchmarkRuns(self.store, result, self._destination, is_new=is_new)
        return self._runs

    def finish(self, result: Result) -> Delivery:
        """Write the result file and the report into the folder, send everything, and end the runs."""
        runs, layout = self.open(result), self._layout
        # The journal is the truth, but a result file may be a copy from before a resume.
        is_new = not (runs.has_all_of(result) or (not layout.journal.exists() and runs.has_later_than(result)))
        result = runs.with_runs(result)
        result = result.model_copy(
            update={"run_link": links.run(self.store, runs.parent.experiment_id, runs.parent.run_id)}
        )
        if is_new:
            _write_files(result, layout)
            runs.finish(result, layout)
        if layout.journal.exists():
            write_text(layout.receipt, str(layout.journal.stat().st_size))
        if len(result.variants) < 2 or not links.has_known_pages(self.store):
            return Delivery(result, self.store, is_new)
        table_link = links.table(self.store, result, is_saved=views.save(self.store, result))
        return Delivery(result, self.store, is_new, table_link)


def _write_files(result: Result, layout: Layout) -> None:
    write_text(layout.result, result.to_json())
    from mlflow_bench.report import html, plots

    output.write(html.of_result(result), layout.report)
    if result.bisect:
        plots.save(plots.along_commits(result.bisect), layout.along_commits)
    elif scaling := plots.scaling(result):
        plots.save(scaling, layout.scaling)
