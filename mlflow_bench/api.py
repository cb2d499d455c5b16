"""`mlflow-bench run` and `compare`, from Python."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import PrivateAttr

from mlflow_bench.errors import Refusal
from mlflow_bench.plan.request import Request, installed
from mlflow_bench.record.params import spell
from mlflow_bench.report import comparisons, document, markdown, terminal
from mlflow_bench.report.document import Block, Line
from mlflow_bench.results.model import Comparison, Comparisons, Result, VariantResult
from mlflow_bench.store import links
from mlflow_bench.store.defaults import MLFLOW_DEFAULTS
from mlflow_bench.worker.definition import Workload

if TYPE_CHECKING:
    from pandas import DataFrame

_COMPARISON_COLUMNS = ["baseline", "candidate", "metric", "baseline_value", "candidate_value", "ratio"]
_VERDICT_COLUMNS = ["verdict", "method", "p_value", "rounds_needed", "note"]


class _Shown:
    """Prints as the command does, and as tables in a notebook."""

    def _blocks(self) -> list[Block]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return terminal.render(self._blocks()).strip("\n")

    __str__ = __repr__

    def _repr_markdown_(self) -> str:
        return markdown.render(self._blocks())


class BenchmarkResult(_Shown, Result):
    """What `run` returns. Its fields are those of the result file."""

    _folder: Path | None = PrivateAttr(None)
    _link: str | None = PrivateAttr(None)
    _planned: list[Block] | None = PrivateAttr(None)

    @classmethod
    def load(cls, source: str | os.PathLike[str]) -> "BenchmarkResult":
        """From a run id, a link to a run, a result file or a benchmark's folder."""
        from mlflow_bench.commands.sources import load_one

        with _mlflow_defaults():
            loaded = cls(**dict(load_one(os.fspath(source))))
        loaded._folder = Path(source) if os.path.isdir(source) else None
        return loaded

    @property
    def passed(self) -> bool:
        """Whether the command would exit with 0: everything finished, and no gate fails."""
        return self.status == "finished" and not any(each.fails for each in self.gates)

    @property
    def folder(self) -> Path | None:
        """Holds the journal, the report and each trial's output."""
        return self._folder

    def variant(self, name: str | None = None, /, **case: object) -> VariantResult:
        """The one with this name and these values of its case. Leave out what there is only one of."""
        found = [
            each
            for each in self.variants
            if name in (None, each.name)
            and all(k in each.case and spell(each.case[k]) == spell(v) for k, v in case.items())
        ]
        if len(found) != 1:
            titles = "; ".join(each.title for each in (found or self.variants)[:20])
            raise Refusal(f"{len(found)} variants match; give the name and the case of one of: {titles}")
        return found[0]

    def to_frame(self, rows: str = "variants") -> "DataFrame":
        """A row for each of the `variants`, `rounds`, `steps` or `comparisons`. What was not measured is NaN."""
        from pandas import DataFrame

        if rows == "comparisons":
            return _comparisons_frame(self.comparisons)
        if rows not in ("variants", "rounds", "steps"):
            raise Refusal(f"to_frame cannot give {rows!r}; choose from variants, rounds, steps, comparisons")
        return DataFrame([row for each in self.variants for row in _rows(each, rows)])

    def _blocks(self) -> list[Block]:
        return self._planned or [*document.summary(self), *([Line(f"The run: {self._link}")] if self._link else [])]


class ComparisonResult(_Shown, Comparisons):
    """What `compare` returns. Its fields are those of `compare --format json`."""

    @property
    def passed(self) -> bool:
        """Whether no gate fails."""
        return not any(each.fails for each in self.gates)

    def to_frame(self) -> "DataFrame":
        """A row for each metric of each pair."""
        return _comparisons_frame(self.comparisons)

    def _blocks(self) -> list[Block]:
        return comparisons.compared(self)


def run(target: str | os.PathLike[str] | Workload, /, **options: object) -> BenchmarkResult:
    """Run a benchmark, as `mlflow-bench run TARGET --name value ...` does.

        mlflow_bench.run("pretrain", vary={"attention": ["eager", "sdpa"]}, rounds=4)

    `target` is a workload's name, a .py or .yaml file, or a workload that was imported from a file. Bad input
    raises `Refusal`. A failed trial or gate raises nothing: ask the result's `passed`.
    """
    if "mlflow_bench.worker.main" in sys.modules:
        raise Refusal('every trial imports the workload\'s file; put its run(...) under `if __name__ == "__main__":`')
    from mlflow_bench.commands.dry_run import dry_run, unmeasured
    from mlflow_bench.commands.flow import run as run_plan
    from mlflow_bench.plan.planner import make_plan
    from mlflow_bench.runner.signals import Interrupted, Stop

    plan = make_plan(Request(_name_of(target)).with_values(options))
    if plan.settings.dry_run:
        result = BenchmarkResult(**dict(unmeasured(plan)))
        result._planned = dry_run(plan)
        return result
    if plan.settings.node_rank:
        raise Refusal("only node 0 gets a result; on the other nodes use `mlflow-bench run`")
    with _mlflow_defaults(), Stop().listening() as stop:
        try:
            outcome = run_plan(plan, stop)
        except Interrupted:
            raise KeyboardInterrupt from None
    if stop.asked:  # Ctrl-C must also end a loop of runs, which a pre-empted job must not.
        raise KeyboardInterrupt(f"the rounds so far are kept in {outcome.layout.folder}")
    result = BenchmarkResult(**dict(outcome.result))
    result.warnings.extend(outcome.problems)
    result._folder = outcome.layout.folder
    if outcome.store:
        result._link = links.run(outcome.store, str(result.experiment_id), str(result.run_id))
    return result


def compare(
    *sources: str | os.PathLike[str] | Result,
    gate: str | None = None,
    margin: str = "2%",
    gate_inconclusive: bool = False,
    gate_history: int = 0,
) -> ComparisonResult:
    """Compare with the first source, as `mlflow-bench compare` does: results, run ids, links or files."""
    from mlflow_bench.commands.compare import compare as compare_sources

    for source in sources:
        if not isinstance(source, (str, os.PathLike, Result)):
            raise Refusal(f"compare takes results, run ids, links or files, one by one, not {type(source).__name__}")
    with _mlflow_defaults():
        found = compare_sources(
            [each if isinstance(each, Result) else os.fspath(each) for each in sources],
            gate=None if gate is None else str(gate),
            margin=str(margin),
            gate_inconclusive=gate_inconclusive,
            gate_history=gate_history,
        )
    return ComparisonResult(**dict(found))


def _name_of(target: object) -> str:
    if isinstance(target, (str, os.PathLike)):
        return str(os.fspath(target))
    if not isinstance(target, Workload):
        raise Refusal(f"run takes a name, a file or a function under @workload, not {type(target).__name__}")
    for name, entry in installed().items():
        module, _, attribute = entry.partition(":")
        if getattr(sys.modules.get(module), attribute, None) is target:
            return name
    file = target.function.__globals__.get("__file__")
    if not file or "<locals>" in target.function.__qualname__:
        raise Refusal(
            f"each trial is a fresh process, which must import {target.name}; define it at the top level of a .py "
            "file (in a notebook, with %%writefile), or measure the loop where it is with mlflow_bench.track"
        )
    return f"{file}:{target.name}"


@contextmanager
def _mlflow_defaults() -> Iterator[None]:
    """For the call alone, since the caller's own MLflow calls read these too. Its log level would outlast it."""
    added = {name: v for name, v in MLFLOW_DEFAULTS.items() if name not in os.environ and "LOGGING" not in name}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def _rows(variant: VariantResult, kind: str) -> Iterator[dict[str, Any]]:
    which = {"case": variant.case_label, "variant": variant.name}
    if kind == "variants":
        params = {f"params.{name}": value for name, value in variant.params.items()}
        yield which | {"status": variant.status, "run_id": variant.run_id} | variant.metrics | params
    for each in variant.rounds:
        if kind == "rounds":
            yield which | {"round": each.round, "status": each.status} | each.metrics
        for index in range(len(each.steps.get("time_ms", ())) if kind == "steps" else 0):
            yield which | {"round": each.round, "step": index} | {name: v[index] for name, v in each.steps.items()}


def _comparisons_frame(listed: list[Comparison]) -> "DataFrame":
    from pandas import DataFrame

    rows = [
        dict(each) | {"case": each.case_label} | dict(zip(("ci_low", "ci_high"), each.ci or (), strict=False))
        for each in listed
    ]
    return DataFrame(rows, columns=["case", *_COMPARISON_COLUMNS, "ci_low", "ci_high", *_VERDICT_COLUMNS])
