"""Getting results and past runs back out of MLflow."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args
from urllib.parse import parse_qs, unquote, urlsplit

from mlflow_bench.errors import Refusal
from mlflow_bench.record.metrics import Better, Metric, Metrics
from mlflow_bench.record.settings import ROLES, Role
from mlflow_bench.results import stored
from mlflow_bench.results.importers import read_result
from mlflow_bench.results.model import PastRun, Result, Round
from mlflow_bench.store import records
from mlflow_bench.store.connection import Store, connect
from mlflow_bench.store.defaults import TAGGED_PACKAGES
from mlflow_bench.store.errors import StoreError
from mlflow_bench.temporary import TemporaryFolder

_RUN_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])")
_FACTS_OF_THE_WORK = ("model", "model_revision", "data_digest", "imported_from", "code")
_NO_FIGURES = ("step/", "round/", "system/", "interrupted/", "ratio/")
_CREDENTIALS = ("MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_PASSWORD")


def run_ids(reference: str) -> list[str]:
    """The run that an id names, or those in a link of MLflow's UI."""
    if reference.startswith(("http://", "https://")):
        # Databricks has the run in the path, and other servers in the fragment.
        return _RUN_ID.findall(unquote(reference.partition("#")[2] or reference.partition("/runs/")[2]))
    return [reference.lower()] if _RUN_ID.fullmatch(reference.lower()) else []


def fetch_result(run_id: str, link: str | None = None) -> Result:
    """A parent run's whole result, or a variant run's part of it.

    A link is tried in the configured store first, since the UI of a local store need not be running.
    """
    workspace = next(iter(parse_qs((link or "").rpartition("?")[2]).get("workspace", ())), None)
    try:
        return _fetch(connect(workspace=workspace, create=False), run_id)
    except StoreError as error:
        if link is None:
            raise
        server = link.partition("#")[0].partition("?")[0].rstrip("/")
        if any(map(os.environ.get, _CREDENTIALS)):
            raise Refusal(
                f"{error}. Your log-in is not sent to {urlsplit(server).hostname} unless MLFLOW_TRACKING_URI names it"
            ) from None
    return _fetch(connect(server, workspace=workspace), run_id)


def past_runs(store: Store, tags: dict[str, str], metrics: Iterable[str] = ()) -> Iterator[PastRun]:
    """Finished variant runs with these tags, newest first: from the experiment that is set, or else from all.

    `metrics` are those that will be judged.
    """
    peaks = list(filter(Metrics().is_peak, metrics))
    # Version 0.1.0 did not say which params its fingerprint ignores. Later runs of the workload tell.
    ignored: dict[str, set[str]] = defaultdict(lambda: {name for name in ROLES if ROLES[name] is Role.NOTED})
    with store.reaching("search the runs"):
        for run in store.search(store.experiments_to_read(), tags | {"bench.status": "finished"}, newest_first=True):
            own = run.data.tags
            if "bench.fingerprint" not in own or run.info.status != "FINISHED":
                continue
            said = set(_listed(own, records.IGNORED_TAG))
            ignored[own["bench.workload"]] |= said
            past = _past_run(run, said or ignored[own["bench.workload"]])
            for name in past.metrics.keys() & peaks if stored.has_mean_peaks(past) else ():
                points = store.client.get_metric_history(past.run_id, f"round/{name}")
                past.metrics[name] = max([past.metrics[name], *(each.value for each in points)])
            yield past if records.SAMPLES_TAG in own else stored.upgraded_run(past)


def _listed(tags: dict[str, str], name: str) -> dict[str, str]:
    """Read a tag such as `a=1,b=2`, or `a,b`."""
    return dict(each.partition("=")[::2] for each in tags.get(name, "").split(",") if each)


def _past_run(run: Any, ignored: set[str]) -> PastRun:
    tags, params = run.data.tags, run.data.params
    provenance = {name.removeprefix("bench."): value for name, value in tags.items() if name.startswith("bench.")}
    facts = {name: provenance[name] for name in _FACTS_OF_THE_WORK if name in provenance}
    if remote := provenance.get("git_remote"):
        # Its name alone, which is the same over SSH and HTTPS, and in a fork.
        facts["repository"] = re.split("[/:]", remote.rstrip("/"))[-1].removesuffix(".git")
    better: dict[str, Any] = {k: v for k, v in _listed(tags, records.BETTER_TAG).items() if v in get_args(Better)}
    headline = {name: text == "true" for name, text in _listed(tags, records.HEADLINE_TAG).items()}
    counts = {name: int(text) for name, text in _listed(tags, records.SAMPLES_TAG).items() if text.isdigit()}
    energy = provenance.get("energy", "none")
    return PastRun(
        run_id=run.info.run_id,
        benchmark=provenance["id"],
        workload=provenance["workload"],
        started_at=run.info.start_time / 1000,
        name=provenance["variant"],
        values={name: params.get(name) for name in _listed(tags, records.VARIED_TAG)},
        searched=tags.get(records.SEARCHED_TAG),
        case_label=provenance.get("case", ""),
        fingerprint=provenance["fingerprint"],
        tripped_gate=tags.get(records.GATE_TAG) == "tripped",
        output_differs=records.OUTPUT_TAG in tags,
        memory_source=provenance.get("memory"),
        energy_source=None if energy.startswith("none") else energy,
        metrics={name: value for name, value in run.data.metrics.items() if not name.startswith(_NO_FIGURES)},
        stages=list(_listed(tags, records.STAGES_TAG)),
        declared={name: Metric(better=better.get(name), headline=headline.get(name)) for name in better | headline},
        rounds=[Round(round=0, status="finished", observed=counts)],
        doubts=[tags[records.DOUBT_TAG]] if records.DOUBT_TAG in tags else [],
        warnings=provenance.get("warnings", "").splitlines(),
        provenance=provenance,
        params=params,
        traits={k: v for k, v in sorted(params.items()) if k not in ignored and v != facts.get("model")} | facts,
        packages={name: tags[f"bench.package.{name}"] for name in TAGGED_PACKAGES if f"bench.package.{name}" in tags},
    )


def _fetch(store: Store, run_id: str) -> Result:
    with store.reaching(f"read the run {run_id}"), TemporaryFolder() as folder:
        tags = store.client.get_run(run_id).data.tags
        if "bench.role" not in tags:
            raise Refusal(f"the run {run_id} was not made by mlflow-bench; give the id of a benchmark or a variant")
        parent = tags.get("mlflow.parentRunId", run_id) if tags["bench.role"] == "variant" else run_id
        within = (tags if parent == run_id else store.client.get_run(parent).data.tags).get(records.FOLDER_TAG) or None
        path = f"{within}/result.json" if within else "result.json"
        if path not in {each.path for each in store.client.list_artifacts(parent, within)}:
            raise Refusal(
                f"the run {parent} has no result.json: it is still running, or its artifacts cannot be reached from "
                "here. If it was killed, `mlflow-bench import` its folder on the machine where it ran"
            )
        result = read_result(Path(store.client.download_artifacts(parent, path, str(folder))))
    if tags["bench.role"] != "variant":
        return result
    variants = [each for each in result.variants if each.run_id == run_id]
    if not variants:
        raise Refusal(f"the run {run_id} is not in the result of its parent; give the parent's id, {parent}")
    dropped: dict[str, Any] = {name: [] for name in ("comparisons", "agreements", "conclusions", "gates", "warnings")}
    return result.model_copy(update={"variants": variants, "excerpt": True, **dropped})
