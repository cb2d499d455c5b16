"""What `compare` and `history` found."""

import math
from collections.abc import Sequence
from datetime import datetime, timezone
from itertools import groupby

from mlflow_bench.analysis.history import Series
from mlflow_bench.record.metrics import split_statistic
from mlflow_bench.report import words
from mlflow_bench.report.blocks import WIDTH, Block, Folded, Heading, Line, Table
from mlflow_bench.report.document import comparison_blocks, gate_lines, gate_outcome
from mlflow_bench.report.output import Document, Rows
from mlflow_bench.results.model import Comparisons, PastRun

_METHODS = {"paired": "interleaved", "separate": "not interleaved", "history": "prediction interval"}


def compared(found: Comparisons) -> list[Block]:
    blocks: list[Block] = [Line(f"{c.case_label}: {c.text}".removeprefix(": "), c.overall) for c in found.conclusions]
    blocks += [*gate_lines(found.gates), *(Line(f"{letter}: {text}", "note") for letter, text in found.sources.items())]
    for pair, group in groupby(found.comparisons, key=lambda each: (each.case_label, each.baseline, each.candidate)):
        label, baseline, candidate = pair
        # The percentiles that nobody asked for are in the JSON and the CSV.
        listed = [each for each in group if each.in_summary is not False or not split_statistic(each.metric)[1]]
        how = ", ".join(filter(None, [label, _METHODS[listed[0].method]]))
        blocks += [Heading(f"{candidate} against {baseline} ({how})"), *comparison_blocks(listed, deltas=True)]
    # The same difference of machine or package holds for every pair of two sources.
    rows = dict.fromkeys(
        (each.what, each.baseline_value or "absent", f"{each.source}: {each.candidate_value or 'absent'}")
        for each in found.differences
    )
    if rows:
        blocks += [Heading("What else differs"), Table(["what", "in A", "in the other"], list(rows))]
    return [*blocks, *(Line(f"warning: {text}", "warning") for text in found.warnings)]


def of_comparisons(found: Comparisons) -> Document:
    def rows() -> Rows:
        for each in found.comparisons:
            yield {
                "case": each.case_label,
                **each.model_dump(
                    include={"baseline", "candidate", "metric", "baseline_value", "candidate_value", "ratio"}
                ),
                **dict(zip(("ci_low", "ci_high"), each.ci or (None, None), strict=True)),
                **each.model_dump(include={"verdict", "per", "method", "rounds_needed", "note"}),
            }

    opening = [Heading(line.text.removesuffix(".")) for line in gate_outcome(found.gates)]
    return Document("Comparison", lambda: [*opening, *compared(found)], rows, data=found)


def commit(run: PastRun) -> str:
    return f"{run.commit[:10]}{' (dirty)' if run.dirty else ''}" if run.commit else ""


def history(all_series: Sequence[Series], last: int | None) -> list[Block]:
    return [block for series in all_series for block in (_heading(series), _table(series, last))]


def of_history(workload: str, all_series: Sequence[Series], last: int | None) -> Document:
    def page() -> list[Block]:
        from mlflow_bench.report import plots

        blocks: list[Block] = []
        for series in all_series:
            blocks += [_heading(series), *plots.pictures({f"{series.metric} over time": plots.history(series)})]
            blocks += [_table(series, last=5), Folded("All runs", [_table(series)])]
        return blocks

    def rows() -> Rows:
        for series in all_series:
            for at, run in enumerate(series.runs):
                yield {
                    "series": series.title,
                    "started": started(run).isoformat(timespec="seconds"),
                    "git_commit": run.commit,
                    "run_id": run.run_id,
                    series.metric + words.per(series.per): None if math.isnan(series.values[at]) else series.values[at],
                    "change": series.changes.get(at),
                    "problem": words.reasons(series.unsound.get(at, [])),
                }

    return Document(f"History of {workload}", lambda: history(all_series, last), rows, page)


def started(run: PastRun) -> datetime:
    return datetime.fromtimestamp(run.started_at, timezone.utc)


def _table(series: Series, last: int | None = None) -> Table:
    """The latest runs, and both sides of every change point."""
    count = len(series.runs)
    wanted = {*range(max(0, count - (last or count)), count), *series.changes, *(index - 1 for index in series.changes)}
    rows, previous = [], -1
    for index in sorted(wanted):
        if index > previous + 1:
            rows.append([f"({index - previous - 1:,} more)", "", "", "", "", ""])
        run, change, previous = series.runs[index], series.changes.get(index), index
        mark = f"change point: x{change:.3f}" if change else words.mark(series.unsound.get(index, []))
        where = [commit(run), words.shortened(run.provenance.get("host", ""), 16), run.run_id or ""]
        rows.append([f"{started(run):%Y-%m-%d %H:%M}", *where, words.number(series.values[index]), mark])
    header = ["started (UTC)", "commit", "host", "run", series.metric + words.per(series.per), ""]
    table = Table(header, rows, [4], ["warning"] * len(rows))
    if table.width > WIDTH:  # The host goes, so that a run's id stays in one piece.
        header, *rows = ([*row[:2], *row[3:]] for row in (header, *rows))
        table = Table(header, rows, [3], table.tones)
    return table


def _heading(series: Series) -> Heading:
    counts = f"{words.count(len(series.runs), 'run')}, {words.count(len(series.changes), 'change point')}"
    return Heading(f"{series.title}: {counts}")
