"""Getting results and past runs back out of MLflow."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args
from urllib.parse import parse_qs, unquote, urlsplit

from mlflow_bench.errors import Refusal
from mlflow_bench.record.metrics import Better
from mlflow_bench.record.settings import ROLES, Role
from mlflow_bench.results.importers import read_result
from mlflow_bench.results.model import PastRun, Result
from mlflow_bench.store.connection import Store, connect
from mlflow_bench.store.defaults import TAGGED_PACKAGES
from mlflow_bench.store.errors import StoreError
from mlflow_bench.store.records import BETTER_TAG, FOLDER_TAG, GATE_TAG, IGNORED_TAG
from mlflow_bench.temporary import TemporaryFolder

_RUN_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])")
_FACTS_OF_THE_WORK = ("model", "model_revision", "data_digest", "imported_from")
_CREDENTIALS = ("MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_PASSWORD")


def run_ids(reference: str) -> list[str]:
    """The run that an id names, or those in a link of MLflow's UI."""
    if reference.startswith(("http://", "https://")):
        # Databricks has the run in the path, and other servers in the fragment.
        return _RUN_ID.findall(unquote(reference.partition("#")[2] or reference.partition("/runs/")[2]))
    return [reference.lower()] if _RUN_ID.fullmatch(reference.lower()) else []


def fetch_result(run_id: str, link: str | None = None, *, for_report: bool = False) -> Result:
    """A parent run's whole result, or a variant run's part of it.

    A link is tried in the configured store first, since the UI of a local store need not be running.
    """
    workspace = next(iter(parse_qs((link or "").rpartition("?")[2]).get("workspace", ())), None)
    try:
        return _fetch(connect(workspace=workspace, create=False), run_id, for_report)
    except StoreError as error:
        if link is None:
            raise
        server = link.partition("#")[0].partition("?")[0].rstrip("/")
        if any(map(os.environ.get, _CREDENTIALS)):
            raise Refusal(
                f"{error}. Your log-in is not sent to {urlsplit(server).hostname} unless MLFLOW_TRACKING_URI names it"
            ) from None
    return _fetch(connect(server, workspace=workspace), run_id, for_report)


def past_runs(store: Store, tags: dict[str, str]) -> Iterator[PastRun]:
    """Finished variant runs with these tags, newest first: from the experiment that is set, or else from all."""
    # Version 0.1.0 did not say which params its fingerprint ignores. Later runs of the workload tell.
    ignored: dict[str, set[str]] = defaultdict(lambda: {name for name in ROLES if ROLES[name] is Role.NOTED})
    with store.reaching("search the runs"):
        for run in store.search(store.experiments_to_read(), tags | {"bench.status": "finished"}, newest_first=True):
            own = run.data.tags
            if "bench.fingerprint" in own and run.info.status == "FINISHED" and not run.data.metrics.get("nan_count"):
                said = set(own.get(IGNORED_TAG, "").split(","))
                ignored[own["bench.workload"]] |= said
                yield _past_run(run, said if IGNORED_TAG in own else ignored[own["bench.workload"]])


def _past_run(run: Any, ignored: set[str]) -> PastRun:
    tags = run.data.tags
    facts = {name: tags[f"bench.{name}"] for name in _FACTS_OF_THE_WORK if f"bench.{name}" in tags}
    if remote := tags.get("bench.git_remote"):
        # Its name alone, which is the same over SSH and HTTPS, and in a fork.
        facts["repository"] = re.split("[/:]", remote.rstrip("/"))[-1].removesuffix(".git")
    declared = (each.partition("=") for each in tags.get(BETTER_TAG, "").split(","))
    return PastRun(
        run_id=run.info.run_id,
        benchmark=tags["bench.id"],
        workload=tags["bench.workload"],
        started_at=run.info.start_time / 1000,
        variant=tags["bench.variant"],
        case_label=tags.get("bench.case", ""),
        fingerprint=tags["bench.fingerprint"],
        commit=tags.get("bench.git_commit"),
        dirty=tags.get("bench.git_dirty") == "true",
        tripped_gate=tags.get(GATE_TAG) == "tripped",
        host=tags.get("bench.host"),
        memory_source=tags.get("bench.memory"),
        energy_source=None if tags.get("bench.energy", "none").startswith("none") else tags["bench.energy"],
        metrics=run.data.metrics,
        model=facts.get("model", ""),
        machine=_machine(tags),
        user=tags.get("bench.user", ""),
        params=run.data.params,
        traits={k: v for k, v in sorted(run.data.params.items()) if k not in ignored and v != facts.get("model")}
        | facts,
        packages={name: tags[f"bench.package.{name}"] for name in TAGGED_PACKAGES if f"bench.package.{name}" in tags},
        better={name: side for name, _, side in declared if side in get_args(Better)},
    )


def _machine(tags: dict[str, str]) -> str:
    """Its kind: the accelerators that did the work, or else the CPU."""
    if cards := tags.get("bench.accelerators_used"):
        return ", ".join(
            name if count == 1 else f"{count} x {name}" for name, count in Counter(cards.split(", ")).items()
        )
    cpu, count = tags.get("bench.cpu", ""), tags.get("bench.cpu_count")
    return f"{cpu} ({count} CPUs)" if cpu and count else cpu


def _fetch(store: Store, run_id: str, for_report: bool) -> Result:
    with store.reaching(f"read the run {run_id}"), TemporaryFolder() as folder:
        tags = store.client.get_run(run_id).data.tags
        if "bench.role" not in tags:
            raise Refusal(f"the run {run_id} was not made by mlflow-bench; give the id of a benchmark or a variant")
        parent = tags.get("mlflow.parentRunId", run_id) if tags["bench.role"] == "variant" else run_id
        within = (tags if parent == run_id else store.client.get_run(parent).data.tags).get(FOLDER_TAG) or None
        path = f"{within}/result.json" if within else "result.json"
        if path not in {each.path for each in store.client.list_artifacts(parent, within)}:
            raise Refusal(
                f"the run {parent} has no result.json: it is still running, or its artifacts cannot be reached from "
                "here. If it was killed, `mlflow-bench import` its folder on the machine where it ran"
            )
        result = read_result(Path(store.client.download_artifacts(parent, path, str(folder))), for_report=for_report)
    if tags["bench.role"] != "variant":
        return result
    variants = [each for each in result.variants if each.run_id == run_id]
    if not variants:
        raise Refusal(f"the run {run_id} is not in the result of its parent; give the parent's id, {parent}")
    dropped: dict[str, Any] = {name: [] for name in ("comparisons", "agreements", "conclusions", "gates", "warnings")}
    return result.model_copy(update={"variants": variants, "excerpt": True, **dropped})
