"""Links into a store's UI. Where its address or its pages are not known, there is no link."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from json import dumps
from urllib.parse import quote, urlencode, urlsplit

from mlflow_bench.record.params import spell
from mlflow_bench.redaction import redact
from mlflow_bench.results.model import Result, VariantResult
from mlflow_bench.store import views
from mlflow_bench.store.connection import Store

_LOCAL_UI = "http://127.0.0.1:5000"
_OPENED_DIRECTLY = ("", "file", "sqlite", "postgresql", "mysql", "mssql")


def ui_command(store: Store) -> str | None:
    """None where the store has a UI of its own."""
    return f"mlflow ui --backend-store-uri {shlex.quote(redact(store.uri))}" if _is_local(store) else None


def run(store: Store, experiment_id: str, run_id: str) -> str:
    """The run's page, or else its ids."""
    if _is_databricks(store):
        from mlflow.utils.databricks_utils import get_databricks_host_creds

        with suppress(Exception):  # A missing link must not cost the verdict.
            return (
                f"{get_databricks_host_creds(store.uri).host.rstrip('/')}/ml/experiments/{experiment_id}/runs/{run_id}"
            )
    page = _page(store, f"experiments/{experiment_id}/runs/{run_id}?workflowType=machine_learning")
    return page or f"{run_id} (experiment {experiment_id})"


def table(store: Store, result: Result, *, is_saved: bool) -> str | None:
    """The variants, best first. Without its saved view, the table has MLflow's usual columns."""
    facets = {name: spell(value) for name, value in views.facets(result).items()}
    query = urlencode({"viewStateShareKey": views.key(result)} if is_saved else facets, quote_via=quote)
    return _page(store, f"experiments/{result.experiment_id}/runs?workflowType=machine_learning&{query}")


def benchmarks(store: Store, experiment_id: str) -> str | None:
    """Link to the view of all benchmarks from within the UI, whichever address a colleague reaches that at."""
    query = f"workflowType=machine_learning&viewStateShareKey={views.STANDING}"
    page = _page(store, f"experiments/{experiment_id}/runs?{query}")
    return page and page[page.index("#/") :]


def has_known_pages(store: Store) -> bool:
    return _ui(store) is not None


def side_by_side(store: Store, experiment_id: str, run_ids: Sequence[str]) -> str | None:
    return _page(store, f"compare-runs?{_query(runs=run_ids, experiments=[experiment_id])}")


def curves(store: Store, experiment_id: str, run_ids: Sequence[str], series: str = "time_ms") -> str | None:
    """The side-by-side view has no curves; this one starts with one `series` of the steps, and offers the others."""
    key = f"step/{series}"
    query = _query(runs=run_ids, metric=key, experiments=[experiment_id], plot_metric_keys=[key])
    return _page(store, f"metric?{query}&x_axis=step")


def telling_series(variant: VariantResult) -> str:
    """Under a load a step's time says nothing, so a headline stands in for it, or else a rate."""
    meanings = variant.meanings
    names = [name for each in variant.rounds[:1] for name in each.steps if name != "time_ms"]
    telling = [name for name in names if meanings[name].headline] + [n for n in names if meanings[n].merge == "rate"]
    return telling[0] if telling and meanings.is_under_load else "time_ms"


def _page(store: Store, route: str) -> str | None:
    workspace = f"&workspace={quote(store.workspace, safe='')}" if store.workspace else ""
    return f"{ui}/#/{route}{workspace}" if (ui := _ui(store)) else None


def _ui(store: Store) -> str | None:
    parts = urlsplit(store.uri)
    if parts.scheme in ("http", "https"):
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
    return _LOCAL_UI if _is_local(store) else None


def _is_local(store: Store) -> bool:
    return urlsplit(store.uri).scheme.partition("+")[0] in _OPENED_DIRECTLY and not _is_databricks(store)


def _is_databricks(store: Store) -> bool:
    return store.uri.partition("://")[0] == "databricks"


def _query(**values: object) -> str:
    return "&".join(f"{name}={quote(dumps(value, separators=(',', ':')))}" for name, value in values.items())
