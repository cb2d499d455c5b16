"""Finding results: those that a user names, the benchmarks on this machine, and the runs before one."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from mlflow_bench.analysis.history import against_past
from mlflow_bench.analysis.judge import judge
from mlflow_bench.errors import Refusal
from mlflow_bench.home import home
from mlflow_bench.limits import parse_gate
from mlflow_bench.record.events import Header, Tracked
from mlflow_bench.report.words import worded
from mlflow_bench.results.importers import read_result
from mlflow_bench.results.journal import read_header, read_journal
from mlflow_bench.results.layout import Layout
from mlflow_bench.results.model import Comparison, Result
from mlflow_bench.results.replay import replay
from mlflow_bench.results.soundness import Problem
from mlflow_bench.store.connection import Store, connect
from mlflow_bench.store.errors import StoreError
from mlflow_bench.store.reading import fetch_result, past_runs, run_ids


def load(reference: str) -> list[Result]:
    """A link to MLflow's side-by-side view names several."""
    path = Path(reference).expanduser()
    is_link = reference.startswith(("http://", "https://"))
    if not is_link and path.exists():
        return [load_path(path)]
    if ids := run_ids(reference):
        return [fetch_result(each, reference if is_link else None) for each in ids]
    if is_link:
        raise Refusal(f"the link {reference} names no run; copy it from a run's page, and put it in quotes")
    raise Refusal(f"{reference!r} is neither a file nor a run id (32 hex digits); check the path or the id")


def load_one(reference: str) -> Result:
    first, *more = load(reference)
    if more:
        raise Refusal("that link names several runs; give one run, such as their parent")
    return first


def load_path(path: Path) -> Result:
    if path.is_dir():
        layout = Layout(path)
        if not (layout.result.exists() or layout.journal.exists()):
            raise Refusal(
                f"the folder {path} holds no result.json or journal.jsonl; give a benchmark's folder, or a file"
            )
        path = layout.result if layout.result.exists() else layout.journal
    if header := read_header(path):
        return _from_journal(path, header)
    result = read_result(path)
    is_from_script = result.run_id is None and "imported_from" in result.provenance and not result.conclusions
    return worded(judge(result)) if is_from_script else result


def _from_journal(path: Path, header: Header) -> Result:
    """A gate against history needs more than the journal: the result that was stored beside it, or else the store."""
    result, store = replay(read_journal(path)), None
    if header.settings.gate_history and result.ended_at:
        beside = Layout(path.parent).result
        stored = read_result(beside) if beside.exists() else None
        if stored and (stored.id, stored.ended_at) == (result.id, result.ended_at):
            return stored
        with suppress(Refusal):
            store = connect(create=False)
    return worded(judge(result, history_gate(result, store, [])))


def all_local() -> list[Layout]:
    """Oldest first. One that was killed before its first line was whole holds nothing."""
    journals = sorted(home().glob("benchmarks/*/journal.jsonl"))
    return [Layout(path.parent) for path in journals if _has_a_line(path)]


def find_local(reference: str) -> Layout:
    """By its folder, its id, or the id of its parent run."""
    path = Path(reference).expanduser().absolute()
    for layout in (Layout(path), Layout(home() / "benchmarks" / reference), Layout(path.parent)):
        if layout.journal.is_file() and (layout.folder != path.parent or path == layout.journal):
            return layout
    for layout in reversed(all_local()):
        events = read_journal(layout.journal, steps=False)
        if any(isinstance(each, Tracked) and each.run_id == reference for each in events):
            return layout
    raise Refusal(
        f"there is no benchmark {reference!r} in {home() / 'benchmarks'}; give its folder, its id or its run's id"
    )


def _has_a_line(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline().endswith(b"\n")


def with_history(store: Store, result: Result, metrics: Collection[str], margin: float, most: int) -> list[Comparison]:
    """Each variant against earlier runs of the same name and fingerprint."""
    found = []
    for variant in result.variants:
        if variant.status != "skipped" or not any(each.metrics for each in result.variants):
            tags = {"bench.fingerprint": variant.fingerprint or "none", "bench.variant": variant.name}
            before = result.started_at or float("inf")
            past = [
                run for run in past_runs(store, tags, metrics) if run.benchmark != result.id and run.started_at < before
            ]
            found += [against_past(variant, past, metric, margin, most) for metric in metrics]
    return found


def history_gate(result: Result, store: Store | None, problems: list[str]) -> list[Comparison]:
    """What its `gate_history` asks for. Without a store that answers, the gate cannot be judged, and so fails."""
    if not (most := result.settings.gate_history):
        return []
    metrics = parse_gate(result.settings.gate).thresholds
    try:
        if store:
            return with_history(store, result, metrics, result.margin, most)
    except StoreError as error:
        problems.append(str(error))
    unread = [against_past(each, [], metric, result.margin, most) for each in result.variants for metric in metrics]
    return [each.model_copy(update={"problems": [Problem("unread_history")]}) for each in unread]
