"""What is said of a result: in the terminal, on its run's page and in a pull request."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from mlflow_bench.record.metrics import split_statistic
from mlflow_bench.record.params import shorten_pair
from mlflow_bench.record.settings import logged_value
from mlflow_bench.report import figures
from mlflow_bench.report.blocks import Block, Folded, Heading, Line, Table, first_lines
from mlflow_bench.report.ranking import Sweep
from mlflow_bench.results.model import Comparison, GateCheck, Result, VariantResult

ROWS_SHOWN = 20
_WIDTH = 120
_FEW = 4
_PAIRS_IN_A_COMMENT = 30  # GitHub takes 65,536 characters.
_OPERATORS_SHOWN = 10
_NOTICEABLE = 0.02


def comparison_table(comparisons: Sequence[Comparison], *, deltas: bool = False) -> Table:
    """Of one baseline and one candidate."""
    names = shorten_pair(comparisons[0].baseline, comparisons[0].candidate)
    header = ["metric", *names, "delta", "ratio", "95% interval", "verdict"]
    rows = [
        [
            each.metric,
            figures.number(each.baseline_value),
            figures.number(each.candidate_value),
            figures.delta(each),
            figures.ratio(each),
            figures.interval(each),
            figures.verdict(each),
        ]
        for each in comparisons
    ]
    if not deltas:
        for row in (header, *rows):
            del row[3]
    return Table(header, rows, range(1, len(header) - 1), [each.verdict for each in comparisons])


def comparison_blocks(comparisons: Sequence[Comparison], *, deltas: bool = False) -> list[Block]:
    return [comparison_table(comparisons, deltas=deltas), *_uneven_note(comparisons)]


def _uneven_note(comparisons: Sequence[Comparison]) -> list[Line]:
    """For a reader who divides the values and does not get the ratios."""
    uneven = [
        each.metric
        for each in comparisons
        if each.ratio
        and not split_statistic(each.metric)[1]
        and each.baseline_value
        and each.candidate_value
        and abs(each.candidate_value / each.baseline_value / each.ratio - 1) > _NOTICEABLE
    ]
    note = (
        f"The rounds were uneven in {', '.join(dict.fromkeys(uneven))}. A value pools the rounds; a ratio is the "
        "geometric mean of their ratios, which one slow round moves less."
    )
    return [Line(note)] if uneven else []


def gate_lines(gates: Sequence[GateCheck]) -> list[Line]:
    tones = {"passed": "better", "inconclusive": "warning"}
    return [Line(figures.gate(each), "worse" if each.fails else tones[each.outcome]) for each in gates]


def case_blocks(result: Result, label: str, *, everything: bool = False) -> list[Block]:
    variants = result.cases()[label]
    schedule = next((logged_value("schedule", each.params) for each in variants if each.rounds), None)
    rounds = max(sum(each.status == "finished" for each in variant.rounds) for variant in variants)
    how = [label, f"{rounds} round{'' if rounds == 1 else 's'}" if rounds else "", schedule]
    blocks: list[Block] = [Heading(f"{result.workload}: {', '.join(filter(None, how))}".removesuffix(": "))]
    compared = [each for each in result.comparisons if each.case_label == label]
    for _, group in groupby(compared, key=lambda each: (each.baseline, each.candidate)):
        listed = list(group)
        blocks += comparison_blocks(listed if everything else figures.headlines(listed))
    shown = {name for each in compared if each.method != "history" for name in (each.baseline, each.candidate)}
    if alone := {
        v.name: figures.own_headlines(v) for v in variants if v.name not in shown and figures.own_headlines(v)
    }:
        names = dict.fromkeys(name for metrics in alone.values() for name in metrics)
        rows = [[name, *(figures.number(metrics.get(name)) for metrics in alone.values())] for name in names]
        blocks.append(Table(["metric", *alone], rows, range(1, len(alone) + 1)))
    return blocks + _operator_blocks(variants)


def _operator_blocks(variants: Sequence[VariantResult]) -> list[Block]:
    """What changed most against the baseline under the profiler, or what takes longest in a variant alone."""
    profiled = [each for each in variants if each.operators_clock]
    blocks: list[Block] = []
    for variant in profiled:
        baseline = profiled[0]
        ours, theirs = baseline.operators_ms, variant.operators_ms
        if variant is not baseline and variant.operators_clock == baseline.operators_clock:
            changes = {name: theirs.get(name, 0.0) - ours.get(name, 0.0) for name in ours | theirs}
            names = sorted(changes, key=lambda name: -abs(changes[name]))[:_OPERATORS_SHOWN]
            header = ["changed most", baseline.name, variant.name, "delta"]
            rows = [
                [n[:80], *(f"{side[n]:.3f}" if n in side else "" for side in (ours, theirs)), f"{changes[n]:+.3f}"]
                for n in names
            ]
        elif sum(each.operators_clock == variant.operators_clock for each in profiled) == 1 or variant is not baseline:
            header, rows = (
                ["longest", variant.name],
                [[n[:80], f"{ms:.3f}"] for n, ms in theirs.items()][:_OPERATORS_SHOWN],
            )
        else:
            continue
        caption = f"Under the profiler (one trial, so no verdict): {variant.operators_clock}, in ms per step"
        blocks += [Line(caption), Table(header, rows, range(1, len(header)))]
    return blocks


def verdict_lines(result: Result, label: str) -> list[Line]:
    lines = [Line(each.text, each.overall) for each in result.conclusions if each.case_label == label]
    for variant in result.cases()[label]:
        if variant.reason:
            tone = "worse" if variant.status == "failed" else ""
            lines.append(Line(f"{variant.name} {variant.status}: {variant.reason}", tone))
    return lines


def answer_lines(result: Result) -> list[Line]:
    """Every case's verdicts, for a result that is no sweep."""
    lines = [
        Line(f"{label}: {line.text}" if label else line.text, line.tone)
        for label in result.cases()
        for line in verdict_lines(result, label)
    ]
    lines = largest_lines(result) + lines
    return lines if result.conclusions else [*lines, Line("No two variants were compared, so there is no verdict.")]


def largest_lines(result: Result, most: int | None = None) -> list[Line]:
    """What `largest` found. A variant for which nothing fits says so in its own reason."""
    lines = [
        Line(
            f"Largest {each.parameter} of {each.name}{f' ({each.case_label})' * bool(each.case_label)}: "
            f"{each.value:,} ({figures.shortened(each.limit, 160)})"
        )
        for each in result.largest
        if each.value is not None
    ]
    return first_lines(lines, most, "such limits")


def few_conclusions(result: Result) -> list[Line]:
    """A small sweep's sentences. Those of a large one are folded away in the report."""
    lines = [Line(f"{each.case_label}: {each.text}".removeprefix(": "), each.overall) for each in result.conclusions]
    times = [each for each in result.comparisons if each.metric == "step_ms"]
    return lines + _uneven_note(times) if len(lines) <= _FEW else []


def warning_lines(result: Result) -> list[Line]:
    return [Line(f"warning: {text}", "warning") for text in result.all_warnings()]


def gate_outcome(gates: Sequence[GateCheck]) -> list[Line]:
    """One line for all the checks, or none if there is no gate."""
    checks = figures.count(len(gates), "check")
    if failed := sum(each.fails for each in gates):
        return [Line(f"Gate FAILED: {failed} of {checks}.", "worse")]
    if unsure := sum(each.outcome == "inconclusive" for each in gates):
        return [Line(f"Gate inconclusive: {unsure} of {checks} could go either way, and none failed.", "warning")]
    return [Line(f"Gate passed: {checks}.", "better")] if gates else []


def brief_gate_lines(gates: Sequence[GateCheck], most: int = _FEW) -> list[Line]:
    """Each check while they are few; else their outcome, and those that did not pass."""
    if len(gates) <= most:
        return gate_lines(gates)
    open_ones = sorted((each for each in gates if each.outcome != "passed"), key=lambda each: not each.fails)
    return [*gate_outcome(gates), *first_lines(gate_lines(open_ones), most - 2, "such checks")]


def circumstances(result: Result) -> dict[str, str]:
    """The model, the machine and the commits, as far as they are known."""
    ran = [each for each in result.variants if each.rounds] or result.variants
    facts = [result.provenance | each.provenance for each in ran]

    def commit(own: dict[str, str]) -> str:
        notes = [own.get("git_branch"), "with uncommitted changes" * (own.get("git_dirty") == "true")]
        said = ", ".join(filter(None, notes))
        return own["git_commit"][:10] + (f" ({said})" if said else "") if "git_commit" in own else ""

    def machine(own: dict[str, str]) -> str:
        cards = Counter(filter(None, own.get("accelerators_used", "").split(", ")))
        cpu = own.get("cpu", "") + (f", {own['cpu_count']} CPUs" if "cpu_count" in own else "")
        hardware = ", ".join(f"{n} x {name}" if n > 1 else name for name, n in cards.items()) or cpu
        return " on ".join(filter(None, [hardware, own.get("host")]))

    found = {"Model": [each.model for each in ran], "Machine": [*map(machine, facts)], "Commit": [*map(commit, facts)]}
    distinct = {name: list(dict.fromkeys(filter(None, values))) for name, values in found.items()}
    return {
        name + "s" * (len(values) > 1): "; ".join(values[:4]) + (f"; {len(values) - 4} more" if values[4:] else "")
        for name, values in distinct.items()
        if values
    }


def _pairwise(result: Result) -> list[Block]:
    return [each for label in result.cases() for each in (*case_blocks(result, label), *verdict_lines(result, label))]


def _folded_pairs(result: Result) -> list[Block]:
    few = 0 < len(result.conclusions) <= _PAIRS_IN_A_COMMENT
    return [Folded("Each variant against its baseline", _pairwise(result))] if few else []


def summary(result: Result) -> list[Block]:
    """For the terminal. That of a sweep fits on one screen, whatever its size."""
    if (sweep := Sweep.of(result)) is None:
        return [*_pairwise(result), *largest_lines(result), *warning_lines(result), *gate_lines(result.gates)]
    table = sweep.table(ROWS_SHOWN, _WIDTH)
    blocks: list[Block] = [Heading(f"{result.workload}: {sweep.title}"), table, sweep.answer()]
    blocks += sweep.notes(len(table.rows)) + largest_lines(result, _FEW) + few_conclusions(result)
    for label, variants in result.cases().items():
        if profile := _operator_blocks(variants):
            blocks += [Heading(label or result.workload), *profile]
    blocks += first_lines(sweep.endings(), _FEW, "reasons") + first_lines(sweep.warnings(), _FEW - 1, "warnings")
    return blocks + brief_gate_lines(result.gates) + _folded_pairs(result)


def description(result: Result) -> list[Block]:
    """For the parent run's page, which shows no tables."""
    if (sweep := Sweep.of(result)) is None:
        blocks: list[Block] = [Heading("Verdict"), *answer_lines(result), *gate_lines(result.gates)]
        warnings = warning_lines(result)
    else:
        blocks = [Heading("Ranking"), sweep.answer(), *brief_gate_lines(result.gates)]
        blocks += [*few_conclusions(result), Line(f"report.html, under Artifacts, has the table of {sweep.title}.")]
        blocks += first_lines(sweep.endings(), _FEW, "reasons")
        warnings = first_lines(sweep.warnings(), _FEW, "warnings")
    return blocks + warnings


def pull_request(result: Result) -> list[Block]:
    """For a comment: first whether the gate passed, then the answer, where it was measured, and the figures."""
    unfinished = [Line(f"The benchmark did not finish: {result.status}.")] * (result.status != "finished")
    opening = [Heading(line.text.removesuffix(".")) for line in gate_outcome(result.gates)]
    blocks: list[Block] = [*opening, *unfinished, *brief_gate_lines(result.gates, 2 * _FEW)]
    facts = circumstances(result) | ({"Run": result.run_link or result.run_id} if result.run_id else {})
    where = [Table(["Workload", result.workload], [[name, str(value)] for name, value in facts.items()])]
    if (sweep := Sweep.of(result)) is None:
        tables = [each for label in result.cases() for each in case_blocks(result, label)]
        return [*blocks, *answer_lines(result), *where, *tables, *warning_lines(result)]
    table = sweep.table(ROWS_SHOWN)
    blocks += [sweep.answer(), *where, Heading(sweep.title), table, *sweep.notes(len(table.rows))]
    blocks += largest_lines(result, _FEW)
    blocks += first_lines(sweep.endings(), _FEW, "reasons") + first_lines(sweep.warnings(), _FEW, "warnings")
    return blocks + _folded_pairs(result)
