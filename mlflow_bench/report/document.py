"""What is said of a result: in the terminal, on its run's page and in a pull request."""

from collections.abc import Sequence
from itertools import groupby

from mlflow_bench.record.metrics import Metrics, split_statistic
from mlflow_bench.record.params import shorten_pair
from mlflow_bench.record.settings import logged_value
from mlflow_bench.report import bisect, words
from mlflow_bench.report.blocks import WIDTH, Block, Folded, Heading, Line, Table, first_lines
from mlflow_bench.report.profile import profile_blocks
from mlflow_bench.report.ranking import Sweep
from mlflow_bench.results.model import Comparison, GateCheck, Result, VariantResult, machine_name

ROWS_SHOWN = 20
_FEW = 4
_PAIRS_IN_A_COMMENT = 30  # GitHub takes 65,536 characters.
_LONGEST_NAME = 22
_NOTICEABLE = 0.01


def headlines(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Pick what a summary shows. Resident memory stands in where the allocators' peaks could not be compared."""

    def is_shown(each: Comparison) -> bool:
        if each.in_summary is not None:
            return each.in_summary
        return each.method == "history" or bool(split_statistic(each.metric)[1]) or Metrics().is_summarized(each.metric)

    has_memory = any(each.metric == "peak_memory_mib" and each.ratio is not None for each in comparisons)
    return [each for each in comparisons if is_shown(each) or (each.metric == "peak_rss_mib" and not has_memory)]


def comparison_table(comparisons: Sequence[Comparison], *, deltas: bool = False) -> Table:
    """Of one baseline and one candidate."""
    names = shorten_pair(comparisons[0].baseline, comparisons[0].candidate)
    short = [words.shortened(name, _LONGEST_NAME) for name in names]
    header = ["metric", *(short if short[0] != short[1] else names), "delta", "ratio", "95% interval", "verdict"]
    rows = []
    for each in comparisons:
        before, after = each.values
        delta = (
            after - before if (each.ratio or each.difference_ci) and before is not None and after is not None else None
        )
        rows.append(
            [
                each.metric + words.per(each.per),
                words.number(before),
                words.number(after),
                "" if delta is None else ("+" if delta > 0 else "") + words.number(delta),
                "" if each.ratio is None else f"{each.ratio:.3f}",
                words.interval(each),
                words.verdict(each),
            ]
        )
    if not deltas:
        for row in (header, *rows):
            del row[3]
    return Table(header, rows, range(1, len(header) - 1), [each.verdict for each in comparisons])


def comparison_blocks(comparisons: Sequence[Comparison], *, deltas: bool = False) -> list[Block]:
    """The table, with notes for a reader who divides its values and does not get its ratios."""
    notes = []
    if own := next((each for each in comparisons if each.work), None):
        before, after = map(words.number, own.work or ())
        notes.append(f"A step has {before} {own.per} in {own.baseline}, and {after} in {own.candidate}.")
    uneven = [
        each.metric
        for each in comparisons
        for before, after in [each.values]
        if each.ratio and before and after and abs(after / before / each.ratio - 1) > _NOTICEABLE
    ]
    if uneven:
        notes.append(
            f"The rounds were uneven in {', '.join(uneven[:_FEW])}{' and more' if uneven[_FEW:] else ''}. A value "
            "pools the rounds, and a peak is their highest. A ratio is the geometric mean of the rounds' ratios."
        )
    return [comparison_table(comparisons, deltas=deltas), *(Line(text, "note") for text in notes)]


def gate_lines(gates: Sequence[GateCheck]) -> list[Line]:
    tones = {"passed": "better", "inconclusive": "warning"}
    return [Line(words.gate(each), "worse" if each.fails else tones[each.outcome]) for each in gates]


def case_blocks(result: Result, label: str) -> list[Block]:
    variants = result.cases()[label]
    schedule = next((logged_value("schedule", each.params) for each in variants if each.rounds), None)
    rounds = max(sum(each.status == "finished" for each in variant.rounds) for variant in variants)
    how = [label, words.count(rounds, "round") if rounds else "", schedule]
    blocks: list[Block] = [Heading(f"{result.workload}: {', '.join(filter(None, how))}")] if any(how) else []
    compared = [each for each in result.comparisons if each.case_label == label]
    # A tiny stage can be all noise. Its row is still among the report's details.
    compared = [each for each in compared if not words.is_noise(each) or variants[0].meanings[each.metric].headline]
    for _, group in groupby(compared, key=lambda each: (each.baseline, each.candidate)):
        blocks += comparison_blocks(listed) if (listed := headlines(list(group))) else []
    shown = {name for each in compared if each.method != "history" for name in (each.baseline, each.candidate)}
    if alone := {v.name: own for v in variants if v.name not in shown and (own := _own_headlines(v))}:
        names = dict.fromkeys(name for metrics in alone.values() for name in metrics)
        rows = [[name, *(words.number(metrics.get(name)) for metrics in alone.values())] for name in names]
        blocks.append(Table(["metric", *alone], rows, range(1, len(alone) + 1)))
    return blocks + profile_blocks(variants)


def _own_headlines(variant: VariantResult) -> dict[str, float]:
    """For a variant that has nothing to be compared with."""
    names = [name for name in variant.metrics if variant.is_summarized(name) or name in ("final_loss", "mfu")]
    return {name: variant.metrics[name] for name in sorted(names, key=lambda name: not name.startswith("step_ms"))}


def verdict_lines(result: Result, label: str) -> list[Line]:
    lines = [Line(each.text, each.overall) for each in result.conclusions if each.case_label == label]
    for variant in result.cases()[label]:
        if variant.reason:
            tone = "worse" if variant.status == "failed" else ""
            lines.append(Line(f"{variant.name} {variant.status}: {variant.reason}", tone))
    return lines


def answer_lines(result: Result) -> list[Line]:
    """What a result begins with: a sweep's best, or else every case's verdicts."""
    if result.bisect:
        return bisect.answer_lines(result, result.bisect)
    if sweep := Sweep.of(result):
        # Two configurations are also a pair.
        pair = [Line(each.text, each.overall) for each in result.conclusions if len(sweep.rows) == 2]
        found = largest_lines(result, _FEW)
        is_told = found and len(sweep.rows) == 1 and sweep.rows[0].fits  # The search's value is the whole answer.
        return [*([] if is_told else [sweep.answer()]), *pair, *found, *_way_on(result)]
    labels = list(result.cases())
    lines = [
        Line(f"{label}: {line.text}" if label and labels[1:] else line.text, line.tone)
        for label in labels
        for line in verdict_lines(result, label)
    ]
    return [*largest_lines(result), *lines, *_way_on(result)]


def _way_on(result: Result) -> list[Line]:
    if result.unsettled:
        rounds = words.count(max(len(each.rounds) for each in result.variants), "round")
        return [Line(f"Not settled after {rounds}. To go on: mlflow-bench resume {result.id} --rounds auto", "warning")]
    is_open = any(each.outcome == "inconclusive" and not each.fails for each in result.gates)
    is_open |= not (result.gates or result.is_sweep) and not all(each.settled for each in result.conclusions)
    if is_open and isinstance(result.settings.rounds, int):
        return [
            Line(f"Not settled after rounds={result.settings.rounds}. With rounds=auto it runs until it is.", "note")
        ]
    return []


def largest_lines(result: Result, most: int | None = None) -> list[Line]:
    """What `largest` found. A variant for which nothing fits says so in its own reason."""
    lines = []
    for each in (each for each in result.largest if each.value is not None):
        whose = f" of {each.name}" if len(result.variants) > 1 else ""
        where = f" ({each.case_label})" if each.case_label else ""
        own = next((v.metrics for v in result.cases()[each.case_label] if v.name == each.name), {})
        cost = own.get("cost_per_million_tokens")
        found = f"{each.value:,}" + (f", at {words.number(cost)} per million tokens" if cost else "")
        text = f"Largest {each.parameter}{whose}{where}: {found}. Limit: {words.shortened(each.limit, 160)}"
        tried = ", ".join(f"{value:,}{'' if fits else ' (no)'}" for value, fits in each.tried)
        lines.append(Line(f"{text}."))
        if tried and (most is None or len(result.largest) <= 2):  # Many searches have theirs behind a click.
            lines.append(Line(f"  Tried: {tried}.", "note"))
    return first_lines(lines, most, "such limits")


def warning_lines(result: Result, most: int | None = None) -> list[Line]:
    return first_lines([Line(f"warning: {text}", "warning") for text in words.warnings(result)], most, "warnings")


def gate_outcome(gates: Sequence[GateCheck]) -> list[Line]:
    """One line for all the checks, or none if there is no gate."""
    checks = words.count(len(gates), "check")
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
        branch = own.get("git_branch", "")
        notes = [] if own.get("git_commit", "").startswith(branch) else [branch]  # A `git_ref` may be the id itself.
        notes += ["with uncommitted changes"] if own.get("git_dirty") == "true" else []
        said = ", ".join(notes)
        return own["git_commit"][:10] + (f" ({said})" if said else "") if "git_commit" in own else ""

    def machine(own: dict[str, str]) -> str:
        return " on ".join(filter(None, [machine_name(own), own.get("host")]))

    found = {"Model": [each.model for each in ran], "Machine": [*map(machine, facts)], "Commit": [*map(commit, facts)]}
    distinct = {name: list(dict.fromkeys(filter(None, values))) for name, values in found.items()}
    return {
        name + "s" * (len(values) > 1): "; ".join(values[:4]) + (f"; {len(values) - 4} more" if values[4:] else "")
        for name, values in distinct.items()
        if values
    }


def _figures(result: Result, width: int | None) -> list[Block]:
    """What supports the answer: a sweep's table, or else each case's. That of a sweep fits on one screen."""
    if result.bisect:
        return [*bisect.comparisons(result.bisect), *warning_lines(result, _FEW)]
    if (sweep := Sweep.of(result)) is None:
        return [*(each for label in result.cases() for each in case_blocks(result, label)), *warning_lines(result)]
    table = sweep.table(ROWS_SHOWN, width)
    blocks: list[Block] = [Heading(f"{result.workload}: {sweep.title}"), table, *sweep.notes(len(table.rows))]
    # Under a load even one or two are ranked, and the ranking has no room for the figures that explain them.
    is_few = len(result.variants) == 1 + len(result.conclusions) <= 2 and result.variants[0].meanings.is_under_load
    for label, variants in result.cases().items():
        if is_few:
            blocks += case_blocks(result, label)
        elif profile := profile_blocks(variants):
            blocks += [Heading(label or result.workload), *profile]
    blocks += first_lines(sweep.endings(), _FEW, "reasons") + warning_lines(result, _FEW - 1)
    if 0 < len(result.conclusions) <= _PAIRS_IN_A_COMMENT and not is_few:
        pairs = [
            each for label in result.cases() for each in (*case_blocks(result, label), *verdict_lines(result, label))
        ]
        blocks.append(Folded("Each variant against its baseline", pairs))
    return blocks


def summary(result: Result) -> list[Block]:
    """For the terminal."""
    return [*answer_lines(result), *brief_gate_lines(result.gates), *_figures(result, WIDTH)]


def description(result: Result) -> list[Block]:
    """For the parent run's page, which shows no tables."""
    sweep = Sweep.of(result)
    blocks: list[Block] = [Heading("Ranking" if sweep else "Verdict")]
    blocks += answer_lines(result) or [Line("No two variants were compared, so there is no verdict.")]
    blocks += brief_gate_lines(result.gates)
    if sweep:
        blocks.append(Line(f"report.html, under Artifacts, has the table of {sweep.title}."))
        blocks += first_lines(sweep.endings(), _FEW, "reasons")
    return blocks + warning_lines(result, _FEW)


def pull_request(result: Result) -> list[Block]:
    """For a comment: first whether the gate passed, then the answer, where it was measured, and the figures."""
    blocks: list[Block] = [Heading(line.text.removesuffix(".")) for line in gate_outcome(result.gates)]
    if result.status != "finished":
        blocks.append(Line(f"The benchmark did not finish: {result.status}."))
    facts = circumstances(result) | ({"Run": result.run_link or result.run_id} if result.run_id else {})
    where = Table(["Workload", result.workload], [[name, str(value)] for name, value in facts.items()])
    return [*blocks, *brief_gate_lines(result.gates, 2 * _FEW), *answer_lines(result), where, *_figures(result, None)]
