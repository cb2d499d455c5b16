"""Writing a result as one parent run with a child per case and variant. Doing it again adds nothing."""

import os
from itertools import islice
from typing import Any

from mlflow.entities import Metric, Param, RunTag

from mlflow_bench.results.layout import Layout
from mlflow_bench.results.model import Result, VariantResult
from mlflow_bench.tracking import records
from mlflow_bench.tracking.store import Store

_BATCH = 1000
_COMPLETE = "bench.uploaded"


def open_parent(store: Store, result: Result) -> Result:
    """Use the run that `mlflow run` made for us, or start one. This also shows that we may write."""
    with store.reaching("start a run"):
        run = store.client.get_run(run_id) if (run_id := os.environ.get("MLFLOW_RUN_ID")) else None
        # One outer run may start several benchmarks, and only the first can be it.
        if run is None or "bench.id" in run.data.tags:
            run = _create_parent(store, result, run.info.experiment_id if run else store.experiment_id())
        else:
            _set_tags(store, run.info.run_id, records.opening_tags(result))
            if result.settings.get("run_name") or "mlflow.project.entryPoint" in run.data.tags:
                store.client.update_run(run.info.run_id, name=_name(result))
    return _in_run(result, run)


def find_or_create_parent(store: Store, result: Result) -> tuple[Result, bool]:
    """Also says whether the store has all of it already."""
    with store.reaching("look for the benchmark"):
        run = next(store.search(store.all_experiments(), {"bench.id": result.id, "bench.role": "benchmark"}), None)
        if run is None:
            run = _create_parent(store, result, store.experiment_id())
    if result.started_at is None:  # Some scripts' files have no time, and points need one that stays the same.
        result = result.model_copy(update={"started_at": run.info.start_time / 1000})
    return _in_run(result, run), _COMPLETE in run.data.tags


def open_children(store: Store, result: Result) -> Result:
    """The result with a run id for each variant."""
    assert result.run_id and result.experiment_id
    with store.reaching("create the variants' runs"):
        runs = store.search([result.experiment_id], {"mlflow.parentRunId": result.run_id})
        known = {(r.data.tags.get("bench.case", ""), r.data.tags.get("bench.variant")): r.info.run_id for r in runs}
        variants = []
        for variant in result.variants:
            tags = records.variant_tags(result, variant) | {"mlflow.parentRunId": result.run_id}
            run_id = known.get((tags.get("bench.case", ""), variant.name))
            if run_id is None:
                began = records.milliseconds((variant.rounds and variant.rounds[0].started_at) or result.started_at)
                run_id = store.client.create_run(result.experiment_id, began, tags, variant.title[:250]).info.run_id
            variants.append(variant.model_copy(update={"run_id": run_id}))
    return result.model_copy(update={"variants": variants})


def upload(store: Store, result: Result, layout: Layout) -> None:
    """Fill the runs, attach the folder's files, and end the runs, even if the rest fails."""
    assert result.run_id
    client, ended = store.client, records.milliseconds(result.ended_at)
    with store.reaching("log the results"):
        try:
            for number, variant in enumerate(result.variants):
                _fill(store, result, variant)
                if layout.artifacts(number).is_dir():
                    client.log_artifacts(variant.run_id, str(layout.artifacts(number)))
                if variant.status == "failed":
                    _attach_output(store, variant, layout, number)
            _set_tags(store, result.run_id, records.parent_tags(result))
            for path in sorted(layout.folder.iterdir()):
                if path.is_file() or path == layout.outputs:
                    client.log_artifact(result.run_id, str(path))
        finally:
            for variant in result.variants:
                client.set_terminated(variant.run_id, records.RUN_STATUS[variant.status], ended)
            client.set_terminated(result.run_id, records.RUN_STATUS[result.status], ended)
        client.set_tag(result.run_id, _COMPLETE, "true")


def _fill(store: Store, result: Result, variant: VariantResult) -> None:
    client = store.client
    client.log_batch(
        variant.run_id, params=[Param(*each) for each in records.params(variant).items()], synchronous=True
    )
    points = records.points(result, variant)
    while batch := list(islice(points, _BATCH)):
        client.log_batch(variant.run_id, metrics=[Metric(*point) for point in batch], synchronous=True)
    for name, rows in variant.tables.items():
        # `log_table` appends to a table that is there.
        if rows and f"{name}.json" not in {each.path for each in client.list_artifacts(variant.run_id)}:
            columns = dict.fromkeys(column for row in rows for column in row)
            client.log_table(variant.run_id, {c: [row.get(c) for row in rows] for c in columns}, f"{name}.json")


def _attach_output(store: Store, variant: VariantResult, layout: Layout, number: int) -> None:
    own = layout.output(number, 0).parent
    for path in sorted(own.iterdir() if own.is_dir() else layout.outputs.glob("prepare-*")):
        store.client.log_artifact(variant.run_id, str(path), "output")


def _create_parent(store: Store, result: Result, experiment_id: str | None) -> Any:
    began = records.milliseconds(result.started_at)
    return store.client.create_run(experiment_id, began, records.opening_tags(result), _name(result))


def _name(result: Result) -> str:
    host = result.provenance.get("host")
    return str(result.settings.get("run_name") or (f"{result.workload} on {host}" if host else result.workload))[:250]


def _in_run(result: Result, run: Any) -> Result:
    return result.model_copy(update={"run_id": run.info.run_id, "experiment_id": run.info.experiment_id})


def _set_tags(store: Store, run_id: str, tags: dict[str, str]) -> None:
    store.client.log_batch(run_id, tags=[RunTag(*each) for each in tags.items()], synchronous=True)
