"""`mlflow-bench compare`: results against each other, or against the runs before them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from string import ascii_uppercase

import click

from mlflow_bench.analysis.differences import compare_results
from mlflow_bench.analysis.gate import check_gate, held_to_budgets, refuse_unknown
from mlflow_bench.commands import Exit, deliver, with_output
from mlflow_bench.commands.sources import load, with_history
from mlflow_bench.errors import Refusal
from mlflow_bench.limits import FEWEST_EARLIER, parse_gate, percentage, require_direction
from mlflow_bench.record.settings import Settings
from mlflow_bench.redaction import redact
from mlflow_bench.report import comparisons, words
from mlflow_bench.results.model import Comparisons, Result
from mlflow_bench.results.soundness import shared_meanings
from mlflow_bench.store.connection import connect
from mlflow_bench.store.errors import StoreError
from mlflow_bench.store.records import GATE_TAG, tripped


@click.command("compare")
@click.argument("sources", nargs=-1, required=True, metavar="A B [C ...]")
@click.option(
    "--gate",
    "gates",
    multiple=True,
    metavar="METRIC:N%,METRIC<=N,...",
    help="Exit with 3 if a metric is significantly worse and by more than N%, or if it breaks a budget.",
)
@click.option(
    "--gate-inconclusive", "--gate_inconclusive", is_flag=True, help="Also fail when a regression cannot be ruled out."
)
@click.option(
    "--gate-history",
    "--gate_history",
    default=0,
    metavar="K",
    help="Gate one run against the K comparable runs before it.",
)
@click.option("--margin", default="2%", show_default=True, help="A difference smaller than this counts as the same.")
@with_output
def command(
    sources: tuple[str, ...],
    gates: tuple[str, ...],
    gate_inconclusive: bool,
    gate_history: int,
    margin: str,
    form: str | None,
    output: Path | None,
) -> int:
    """Compare earlier runs with each other.

    Give each as a run id, an MLflow link, a result file or a benchmark's folder. A is the baseline.

    \b
    Examples:
        mlflow-bench compare before.json after.json --output comparison.md
        mlflow-bench compare RUN_ID --gate step_ms:5% --gate-history 10
    """
    gate = ",".join(gates)
    found = compare(sources, gate=gate, margin=margin, gate_inconclusive=gate_inconclusive, gate_history=gate_history)
    deliver(comparisons.of_comparisons(found), comparisons.compared(found), form, output)
    if form == "csv" and not output:  # It has no place for these.
        for line in (*(f"warning: {each}" for each in found.warnings), *map(words.gate, found.gates)):
            click.echo(line, err=True)
    return Exit.GATE_FAILED if any(each.fails for each in found.gates) else Exit.DONE


def compare(
    references: Sequence[str | Result],
    *,
    gate: str | None = None,
    margin: str = "2%",
    gate_inconclusive: bool = False,
    gate_history: int = 0,
) -> Comparisons:
    limits, band = parse_gate(gate), percentage(margin, "margin")
    thresholds, budgets = limits.thresholds, limits.budgets
    if (gate_history and not thresholds) or (gate_inconclusive and not limits.metrics):
        raise Refusal("--gate-history and --gate-inconclusive need a gate; add one, such as --gate step_ms:5%")
    if gate_history and (gate_history < FEWEST_EARLIER or len(references) != 1):
        raise Refusal(f"--gate-history takes one run, and at least {FEWEST_EARLIER} earlier ones to hold it against")
    named = [
        (_describe(each, result), result)
        for each in references
        for result in ([each] if isinstance(each, Result) else load(each))
    ]
    if not named:
        raise Refusal("compare needs two runs or files, and got none")
    if len(named) > len(ascii_uppercase):
        raise Refusal(f"compare takes at most {len(ascii_uppercase)} runs; `history` shows more")
    sources = {letter: name for letter, (name, _) in zip(ascii_uppercase, named, strict=False)}
    results = {letter: result for letter, (_, result) in zip(ascii_uppercase, named, strict=False)}
    variants = [variant for result in results.values() for variant in result.variants]
    require_direction(thresholds, shared_meanings(*variants), "gate on")
    refuse_unknown(limits.metrics, variants, "gate")
    # Whatever rule ended their rounds, no more will follow here.
    settings = Settings(gate=gate, margin=margin, gate_inconclusive=gate_inconclusive, rounds="auto")
    held = held_to_budgets(results["A"])
    if gate_history:
        store = connect(create=False)
        found = [each for r in results.values() for each in with_history(store, r, thresholds, band, gate_history)]
        gates = check_gate(found, held, settings)
        for variant in results["A"].variants:
            # So that the next run is not held against this one. Whoever may only read still gets the verdict.
            if variant.run_id and tripped(gates, variant):
                with suppress(StoreError), store.reaching("tag the run"):
                    store.client.set_tag(variant.run_id, GATE_TAG, "tripped")
        return words.worded(Comparisons(sources=sources, comparisons=found, gates=gates))
    if len(results) < 2:
        if budgets and not thresholds:
            return words.worded(Comparisons(sources=sources, gates=check_gate([], held, settings)))
        raise Refusal("compare needs two runs or files; `mlflow-bench report` shows the variants of one")
    theirs = [f"{letter}: {text}" for letter, result in results.items() for text in words.warnings(result)]
    return words.worded(compare_results(results, sources, settings).model_copy(update={"warnings": theirs}))


def _describe(reference: str | Result, result: Result) -> str:
    if isinstance(reference, Result) or "://" in reference:
        reference = (result.variants[0].run_id if len(result.variants) == 1 else result.run_id) or result.id
    commit = result.variants[0].provenance.get("git_commit") or result.provenance.get("git_commit")
    return redact(f"{reference} ({result.workload}{f' at {commit[:10]}' if commit else ''})")
