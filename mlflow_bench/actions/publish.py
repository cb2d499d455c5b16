"""Putting a result into MLflow, once."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlflow_bench.actions.sources import load_path
from mlflow_bench.results.files import write_text
from mlflow_bench.results.layout import Layout
from mlflow_bench.results.model import Result
from mlflow_bench.tracking.store import Store, connect


def publish(store: Store, result: Result, layout: Layout) -> Result:
    """`result` has its parent run. The folder gets the result file and the report, and is attached."""
    from mlflow_bench.report import html, plots
    from mlflow_bench.tracking.upload import open_children, upload

    result = open_children(store, result)
    write_text(layout.result, result.to_json())
    write_text(layout.report, html.render_report(result))
    if scaling := plots.scaling(result):
        plots.save(scaling, layout.scaling)
    upload(store, result, layout)
    return result


def import_paths(paths: Sequence[Path]) -> Iterator[tuple[Path, str, bool]]:
    """Each path with the link to its run, and whether it was new. A bad file is refused before any is logged."""
    results = [load_path(path) for path in paths]
    store = connect()
    from mlflow_bench.tracking.upload import find_or_create_parent

    for path, loaded in zip(paths, results, strict=True):
        result, complete = find_or_create_parent(store, loaded)
        if not complete:
            with tempfile.TemporaryDirectory() as scratch:
                own_folder = path.is_dir() and Layout(path).journal.exists()
                publish(store, result, Layout(path if own_folder else Path(scratch)))
        yield path, store.run_link(str(result.experiment_id), str(result.run_id)), not complete
