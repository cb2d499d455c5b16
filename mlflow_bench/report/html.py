"""A benchmark's report as a page, with its pictures and its details."""

from collections.abc import Iterator

from mlflow_bench.record.params import spell
from mlflow_bench.report import bisect, document, plots, words
from mlflow_bench.report.blocks import Block, Code, Folded, Heading, Line, Picture, Table
from mlflow_bench.report.output import Document, rows_of_results
from mlflow_bench.report.plots import pictures
from mlflow_bench.report.ranking import Sweep
from mlflow_bench.results.model import Result, VariantResult

MOST_PLOTTED_CASES = 12
_UNFOLDED_LINES = 3
_MOST_TABLE_ROWS = 100
_TABLE_WIDTH = 110  # In characters. With its headings wrapped, it then fits MLflow's viewer.


def of_result(result: Result) -> Document:
    return Document(
        f"{result.workload}: {result.status}",
        blocks=lambda: document.pull_request(result),
        rows=lambda: rows_of_results([result]),
        page=lambda: report(result),
        data=result,
    )


def report(result: Result) -> list[Block]:
    """Lay out the page. Its first screen has the answer and the table that decides, and the details fold away."""
    sweep = Sweep.of(result)
    where = Line(" · ".join(f"{name}: {value}" for name, value in document.circumstances(result).items()), "note")
    blocks: list[Block]
    if found := result.bisect:
        blocks = [*document.answer_lines(result), where, *bisect.comparisons(found)]
        blocks += pictures({"Along the commits": plots.along_commits(found)})
        blocks += [*document.warning_lines(result), *_each_case(result)]
    else:
        blocks = _of_sweep(sweep, where) if sweep else _of_pair(result, where)
    provenance = [row for row in result.provenance.items() if row[0] != "command"]
    blocks.append(Folded("Provenance", [Table(["what", "value"], provenance)]))
    if command := result.provenance.get("command"):
        blocks += [Heading("To repeat it"), Code(command)]
    return blocks


def _of_pair(result: Result, where: Line) -> list[Block]:
    """Or of one configuration, or of a sweep in which none finished."""
    lines, shown = document.answer_lines(result), 2 * _UNFOLDED_LINES
    blocks: list[Block] = [*lines[:shown], Folded("The others", lines[shown:]), *document.gate_outcome(result.gates)]
    cases = result.cases()
    blocks += [where, *(each for label in cases if len(cases) <= 2 for each in document.case_blocks(result, label))]
    blocks += document.gate_lines(result.gates) + document.warning_lines(result)
    blocks += [*pictures({"Ratios": plots.ratios(result.comparisons, result.margin)}), *_load_curves(result)]
    if len(cases) > 2:
        return blocks + _each_case(result)
    blocks += pictures({"Scaling over the matrix": plots.scaling(result)})
    for label, variants in cases.items():
        blocks += [Heading(label)] if label else []
        blocks += [Folded("Plots", _case_pictures(variants)), *_details(result, label, variants)]
    return blocks


def _of_sweep(sweep: Sweep, where: Line) -> list[Block]:
    result, table = sweep.result, sweep.table(document.ROWS_SHOWN, _TABLE_WIDTH)
    blocks: list[Block] = [*document.answer_lines(result), *document.gate_outcome(result.gates), where]
    blocks += [Heading(sweep.title), table, *sweep.notes(len(sweep.rows))]
    blocks += _load_curves(result) or pictures({"Speed against memory": plots.pareto(sweep)})
    if (whole := sweep.table()) != table:
        blocks.append(Folded(f"The whole table, of {len(sweep.rows):,} rows and all headline metrics", [whole]))
    for what, lines in (
        ("What limits each configuration", document.largest_lines(result) if result.largest[2:] else []),
        ("Gate checks", document.gate_lines(result.gates)),
        ("Failed or skipped", sweep.endings()),
        ("Warnings", document.warning_lines(result)),
    ):
        blocks += lines if len(lines) <= _UNFOLDED_LINES else [Folded(f"{what} ({len(lines):,})", lines)]
    return [
        *blocks,
        Folded("Scaling", pictures({"Scaling over the matrix": plots.scaling(result)})),
        *_each_case(result),
    ]


def _each_case(result: Result) -> list[Block]:
    cases: list[Block] = []
    for place, (label, variants) in enumerate(result.cases().items()):
        own = [*document.verdict_lines(result, label), *document.case_blocks(result, label)]
        if place < MOST_PLOTTED_CASES:
            compared = [each for each in result.comparisons if each.case_label == label]
            own += pictures({"Ratios": plots.ratios(compared, result.margin)}) + _case_pictures(variants)
        cases.append(Folded(label or "The variants against their baseline", [*own, *_details(result, label, variants)]))
    if len(cases) > MOST_PLOTTED_CASES:
        cases.append(
            Line(f"Only the first {MOST_PLOTTED_CASES} cases have plots; MLflow has the series of all.", "note")
        )
    return cases if len(cases) == 1 else [Folded("Each case, with its comparisons and plots", cases)]


def _load_curves(result: Result) -> list[Picture]:
    return pictures({"Throughput against latency": plots.load_curves(result)})


def _case_pictures(variants: list[VariantResult]) -> list[Picture]:
    return pictures(
        {
            "Stage breakdown": plots.stages(variants),
            "Step times by round": plots.step_times(variants),
            "Loss curves": plots.losses(variants),
            "Memory over time": plots.over_time(
                variants, lambda name: name == "process_rss_mib", "resident memory (MiB)"
            ),
            "GPU memory over time": plots.over_time(
                variants, lambda name: name.endswith("memory_usage_megabytes"), "first GPU (MB)"
            ),
            "Power over time": plots.over_time(
                variants, lambda name: name.endswith(("power_w", "power_usage_watts")), "power (W)"
            ),
        }
    )


def _details(result: Result, label: str, variants: list[VariantResult]) -> Iterator[Block]:
    def side_by_side(columns: list[dict[str, str]], *, only_different: bool = False) -> Table:
        names = dict.fromkeys(name for column in columns for name in column)
        rows = [[name, *(column.get(name, "absent") for column in columns)] for name in names]
        return Table(["", *(each.name for each in ran)], [r for r in rows if not only_different or len(set(r[1:])) > 1])

    ran = [each for each in variants if each.rounds] or variants
    for variant in ran:
        for name, rows in variant.tables.items():
            columns = list(dict.fromkeys(column for row in rows for column in row))
            cells = [["" if row.get(c) is None else str(row[c]) for c in columns] for row in rows[:_MOST_TABLE_ROWS]]
            rest = f"The variant's run and the result file have all {len(rows):,} rows." * (len(rows) > len(cells))
            yield Folded(f"{name}, of {variant.name}", [Table(columns, cells), Line(rest, "note")])
    packages = [each.packages for each in ran]
    if (different := side_by_side(packages, only_different=True)).rows:
        yield from (Line("These packages differ between the variants:"), different)
    energy = [{"energy": each.energy_source or f"none: {each.no_energy_reason or 'not measured'}"} for each in ran]
    facts = [
        {"fingerprint": v.fingerprint or "", "memory": v.memory_source or ""} | e | v.provenance
        for v, e in zip(ran, energy, strict=True)
    ]
    if compared := [each for each in result.comparisons if each.case_label == label]:
        for candidate in dict.fromkeys((each.baseline, each.candidate) for each in compared):
            own = [each for each in compared if (each.baseline, each.candidate) == candidate]
            yield Folded(
                f"All comparisons of {candidate[1]} with {candidate[0]}", [document.comparison_table(own, deltas=True)]
            )
    yield Folded(
        "All metrics", [side_by_side([{n: words.number(v) for n, v in sorted(each.metrics.items())} for each in ran])]
    )
    yield Folded("Parameters", [side_by_side([{name: spell(v) for name, v in each.params.items()} for each in ran])])
    yield Folded("Sources and environment", [side_by_side(facts)])
