"""Saved views of MLflow's run table: all benchmarks with their answers, and one benchmark's variants, best first."""

import json
from contextlib import suppress
from typing import Any

from mlflow_bench.record.params import spell
from mlflow_bench.results.model import Result
from mlflow_bench.store import records
from mlflow_bench.store.connection import Store
from mlflow_bench.store.errors import StoreError

_TAG = "mlflow.sharedViewState."
_OURS = "bench-"
_MOST_VIEWS = 50  # They are tags of the experiment, which every listing of experiments carries.
_MOST_PARAMS = 6
_LONGEST_TAG = 5000
STANDING = "benchmarks"
_STANDING_COLUMNS = {"verdict": 120, "gate": 105, "best": 220, "answer": 640, "model": 260, "user": 120}
_NEWEST_FIRST = {
    "searchFilter": "tags.`bench.role` = 'benchmark'",
    "orderByKey": "attributes.start_time",
    "orderByAsc": False,
}
_DESCRIPTION = "mlflow.note.content"
_KIND, _KIND_FOR_RUNS = "mlflow.experimentKind", "custom_model_development"


def furnish(store: Store, result: Result, link: str | None) -> None:
    """Give the experiment a view of its benchmarks, and have it open on its runs. What it has already stays.

    Newer UIs open on traces whatever the kind is, and show the description there. So that gets the `link` to the view.
    """
    with suppress(StoreError), store.reaching("tag the experiment"):
        client, experiment = store.client, result.experiment_id
        stored = client.get_experiment(experiment).tags
        if _TAG + STANDING not in stored:
            widths = {f"tags.`bench.{name}`": width for name, width in _STANDING_COLUMNS.items()}
            client.set_experiment_tag(experiment, _TAG + STANDING, _spelt("Benchmarks", result, _NEWEST_FIRST, widths))
        if stored.get(_KIND) or client.search_traces(locations=[experiment], max_results=1, include_spans=False):
            return
        client.set_experiment_tag(experiment, _KIND, _KIND_FOR_RUNS)
        if link and not stored.get(_DESCRIPTION):
            text = f"Benchmarks are logged here. [See their verdicts and best configurations]({link})."
            client.set_experiment_tag(experiment, _DESCRIPTION, text)


def key(result: Result) -> str:
    return f"{_OURS}{str(result.run_id)[:12]}"


def facets(result: Result) -> dict[str, Any]:
    """Select and order its variants. Sorted by anything but time, child runs are not folded under their parent."""
    return {
        "searchFilter": f"tags.`mlflow.parentRunId` = '{result.run_id}' and tags.`bench.role` = 'variant'",
        "orderByKey": f"tags.`{records.PLACE_TAG}`",
        "orderByAsc": True,
    }


def save(store: Store, result: Result) -> bool:
    """Save the view of its variants, and say whether it is there now. A user may not be allowed to."""
    with suppress(StoreError), store.reaching("save the view"):
        stored = store.client.get_experiment(result.experiment_id).tags
        name = _TAG + key(result)
        if name in stored and _untouched_since(stored[name]) is None:
            return True
        if len(view := _view(result)) > _LONGEST_TAG:
            return False
        store.client.set_experiment_tag(result.experiment_id, name, view)
        ages = {tag: _untouched_since(text) for tag, text in stored.items() if tag.startswith(_TAG + _OURS)}
        others = sorted((at, tag) for tag, at in ages.items() if at is not None and tag != name)
        with suppress(StoreError), store.reaching("remove the oldest views"):
            for _, tag in others[: 1 - _MOST_VIEWS]:
                store.client.delete_experiment_tag(result.experiment_id, tag)
        return True
    return False


def _untouched_since(view: str) -> int | None:
    """Read when we saved a view. It is None if the user has saved over it, which makes it theirs."""
    with suppress(ValueError, KeyError, TypeError):
        found = json.loads(view)
        return int(found["createdAt"]) if found["updatedAt"] == found["createdAt"] else None
    return None


def _view(result: Result) -> str:
    variants = result.variants
    tags = records.variant_tags(result)
    metrics = records.headlines(result)
    if len(variants) == 2:
        logged = {point[0] for each in variants for point in records.summary_points(result, each)}
        metrics = [key for name in metrics[:3] for key in (name, f"ratio/{name}") if key in logged]
    # Where the variants have names of their own, those tell them apart.
    varied = dict.fromkeys(name for each in variants for name in (*each.case, *each.values, each.searched) if name)
    params = [name for name in varied if len({spell(each.params.get(name)) for each in variants}) > 1]
    told = [records.GATE_TAG, "bench.verdict" if len(variants) == 2 else records.MARKS_TAG]
    groups = {
        "params": params[:_MOST_PARAMS],
        "metrics": metrics,
        "tags": [name for name in told if any(name in each for each in tags)],
    }
    # MLflow cuts a long run name, so a sweep's rows are known by their params.
    order = ("tags", "metrics", "params") if len(variants) == 2 else ("tags", "params", "metrics")
    widths = {f"{kind}.`{name}`": max(100, 30 + 8 * len(name)) for kind in order for name in groups[kind]}
    return _spelt(f"{result.settings.run_name or result.workload} {result.id}"[:200], result, facets(result), widths)


def _spelt(name: str, result: Result, which_runs: dict[str, Any], widths: dict[str, int]) -> str:
    """Write a view as MLflow's UI stores it. `widths` has its columns, in their order."""
    state = which_runs | {"selectedColumns": list(widths), "columnOrder": list(widths), "columnWidths": widths}
    at = records.milliseconds(result.started_at)
    return json.dumps({"name": name, "createdAt": at, "updatedAt": at, "state": json.dumps(state)})
