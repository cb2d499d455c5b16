"""Reaching the MLflow store that MLflow's own variables name."""

import logging
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from json import dumps
from typing import Any
from urllib.parse import quote, urlsplit

from mlflow_bench.errors import Refusal
from mlflow_bench.redaction import redact

_PAGE = 1000
# With MLflow's defaults, one call to a server that is down blocks for four minutes.
_PATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1"}


class StoreError(Refusal):
    """The store could not be reached, or said no."""


@dataclass(frozen=True)
class Store:
    client: Any
    uri: str

    @contextmanager
    def reaching(self, doing: str) -> Iterator[None]:
        with _translated(doing, self.uri):
            yield

    def experiment_id(self, *, create: bool = True) -> str | None:
        """The one that MLFLOW_EXPERIMENT_NAME or MLFLOW_EXPERIMENT_ID names, or else the default one."""
        if name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            experiment = self.client.get_experiment_by_name(name)
            if experiment is None:
                return str(self.client.create_experiment(name)) if create else None
        else:
            experiment = self.client.get_experiment(os.environ.get("MLFLOW_EXPERIMENT_ID") or "0")
        if experiment.lifecycle_stage != "active":
            raise Refusal(
                f"the experiment {experiment.name!r} is deleted; restore it with `mlflow experiments restore "
                f"-x {experiment.experiment_id}`, or set MLFLOW_EXPERIMENT_NAME to another"
            )
        return str(experiment.experiment_id)

    def all_experiments(self) -> list[str]:
        found, token = [], None
        while True:
            page = self.client.search_experiments(max_results=_PAGE, page_token=token)
            found += [str(each.experiment_id) for each in page]
            if not (token := page.token):
                return found

    def experiments_to_read(self) -> list[str]:
        """The one that is set, or else all. `mlflow run` sets one."""
        if os.environ.get("MLFLOW_EXPERIMENT_NAME") or os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return list(filter(None, [self.experiment_id(create=False)]))
        return self.all_experiments()

    def search(self, experiments: Sequence[str], tags: dict[str, str], *, newest_first: bool = False) -> Iterator[Any]:
        """Every run with these tags, however many pages that takes."""
        # A filter cannot escape quotes, so a value that has one is matched here instead.
        plain = {name: value for name, value in tags.items() if not set(value) & set("'\"\\")}
        condition = " AND ".join(f"tags.`{name}` = '{value}'" for name, value in plain.items())
        order = [f"attributes.start_time {'DESC' if newest_first else 'ASC'}"]
        token = None
        while experiments:
            page = self.client.search_runs(
                list(experiments), condition, max_results=_PAGE, order_by=order, page_token=token
            )
            yield from (run for run in page if tags.items() <= run.data.tags.items())
            if not (token := page.token):
                return

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http://", "https://"))

    @property
    def ui_command(self) -> str | None:
        """None where the store is a server, which has its own UI."""
        if self.is_server or self.uri.startswith("databricks"):
            return None
        return f"mlflow ui --backend-store-uri {shlex.quote(redact(self.uri))}"

    def run_link(self, experiment_id: str, run_id: str) -> str:
        return f"{self._ui}/#/experiments/{experiment_id}/runs/{run_id}?workflowType=machine_learning"

    def side_by_side_link(self, experiment_id: str, run_ids: Sequence[str]) -> str:
        runs, experiments = (quote(dumps(ids, separators=(",", ":"))) for ids in (list(run_ids), [experiment_id]))
        return f"{self._ui}/#/compare-runs?runs={runs}&experiments={experiments}"

    @property
    def _ui(self) -> str:
        if not self.is_server:
            return "http://127.0.0.1:5000"
        parts = urlsplit(self.uri)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def connect(uri: str | None = None, *, create: bool = True) -> Store:
    """With `create=False`, a local store that does not exist is an error and not a new, empty one."""
    for name, value in _PATIENCE.items():
        os.environ.setdefault(name, value)
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    uri = uri or str(mlflow.get_tracking_uri())
    if uri.startswith("sqlite:///") and "?" not in uri:
        path = os.path.abspath(uri.removeprefix("sqlite:///"))
        uri = f"sqlite:///{path}"
        if not create and not os.path.exists(path):
            raise StoreError(
                f"there is no MLflow store at {path}; run where you benchmarked, or set MLFLOW_TRACKING_URI"
            )
    with _translated("open the store", uri):
        return Store(mlflow.MlflowClient(uri), uri)


@contextmanager
def _translated(doing: str, uri: str) -> Iterator[None]:
    """MLflow lets the errors of its HTTP, SQL and artifact libraries through, so all are caught."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        text = " ".join(str(error).split())[:300]
        fix = "check MLFLOW_TRACKING_URI, and that the server is up"
        if "RESOURCE_DOES_NOT_EXIST" in text or "not found" in text or text.startswith("No Experiment"):
            fix = "check the id, and that MLFLOW_TRACKING_URI names the store that has it"
        elif re.search(r"\b401\b", text) or "UNAUTHENTICATED" in text:
            fix = "check MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"
        elif re.search(r"\b403\b", text) or "PERMISSION_DENIED" in text:
            fix = "ask the server's administrator for permission on the experiment"
        raise StoreError(redact(f"cannot {doing} at {uri}: {text}; {fix}")) from None
