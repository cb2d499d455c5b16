"""`mlflow-bench compare`: results against each other, or against the runs before them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from string import ascii_uppercase

import click

from mlflow_bench.analysis.across import compare_results
from mlflow_bench.analysis.comparisons import shared_meanings
from mlflow_bench.analysis.gate import check_budgets, check_gates, refuse_unknown
from mlflow_bench.analysis.verdicts import held_to_budgets
from mlflow_bench.commands import Exit
from mlflow_bench.commands.sources import load, with_history
from mlflow_bench.errors import Refusal
from mlflow_bench.limits import FEWEST_EARLIER, parse_gate, percentage, require_direction
from mlflow_bench.redaction import redact
from mlflow_bench.report import comparisons, markdown, spreadsheet, terminal
from mlflow_bench.results.files import write_text
from mlflow_bench.results.model import Comparisons, Result
from mlflow_bench.store.connection import connect
from mlflow_bench.store.errors import StoreError
from mlflow_bench.store.records import GATE_TAG, tripped

_SUFFIXES = {".md": "markdown", ".json": "json", ".csv": "csv"}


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
@click.option(
    "--format",
    "form",
    type=click.Choice(["terminal", *_SUFFIXES.values()], case_sensitive=False),
    help="The output format. By default it follows from the name of --output.",
)
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write the comparison to a .md, .json or .csv file.",
)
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
    form = form or (_SUFFIXES.get(output.suffix.lower()) if output else "terminal")
    if form is None or (output and form == "terminal"):
        raise click.UsageError("name the output .md, .json or .csv, or give one of those as --format")

    gate = ",".join(gates)
    found = compare(sources, gate=gate, margin=margin, gate_inconclusive=gate_inconclusive, gate_history=gate_history)
    blocks = comparisons.compared(found)
    if output or form == "terminal":
        terminal.show(blocks)
    if form != "terminal":
        text = (
            markdown.render(comparisons.for_pull_request(found))
            if form == "markdown"
            else found.to_json()
            if form == "json"
            else spreadsheet.of_comparisons(found)
        )
        if output:
            write_text(output, text)
        else:
            click.echo(text, nl=False)
            if form == "csv":  # It has no place for these.
                for line in [
                    *(f"warning: {each}" for each in found.warnings),
                    *(each.text for each in comparisons.gate_lines(found.gates)),
                ]:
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
    over_budget = check_budgets(held_to_budgets(results["A"]), budgets, fail_inconclusive=gate_inconclusive)
    if gate_history:
        store = connect(create=False)
        found = [each for r in results.values() for each in with_history(store, r, thresholds, band, gate_history)]
        gates = check_gates(found, thresholds, fail_inconclusive=gate_inconclusive) + over_budget
        for variant in results["A"].variants:
            # So that the next run is not held against this one. Whoever may only read still gets the verdict.
            if variant.run_id and tripped(gates, variant):
                with suppress(StoreError), store.reaching("tag the run"):
                    store.client.set_tag(variant.run_id, GATE_TAG, "tripped")
        return Comparisons(sources=sources, comparisons=found, gates=gates)
    if len(results) < 2:
        if budgets and not thresholds:
            return Comparisons(sources=sources, gates=over_budget)
        raise Refusal("compare needs two runs or files; `mlflow-bench report` shows the variants of one")
    return compare_results(
        results, sources, margin=band, thresholds=thresholds, budgets=budgets, fail_inconclusive=gate_inconclusive
    )


def _describe(reference: str | Result, result: Result) -> str:
    if isinstance(reference, Result) or "://" in reference:
        reference = (result.variants[0].run_id if len(result.variants) == 1 else result.run_id) or result.id
    commit = result.variants[0].provenance.get("git_commit") or result.provenance.get("git_commit")
    return redact(f"{reference} ({result.workload}{f' at {commit[:10]}' if commit else ''})")
