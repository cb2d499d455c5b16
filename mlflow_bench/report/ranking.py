"""A ranking as one table, with a row for each configuration, and a sweep's answer in a sentence."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from mlflow_bench.analysis.compare import interval
from mlflow_bench.analysis.rank import ranked
from mlflow_bench.limits import ranking_limits
from mlflow_bench.record.metrics import BUILT_IN
from mlflow_bench.record.params import case_label, spell
from mlflow_bench.report import words
from mlflow_bench.report.blocks import Line, Table
from mlflow_bench.results.model import Ranked, Result, VariantResult
from mlflow_bench.results.soundness import Problem, problems, ranked_sizes, shared_meanings, unequal_work

_MOST_METRICS = 6
_MOST_CASES = 6
_LONGEST_VALUE = 40


@dataclass(frozen=True)
class Row:
    """`values` are what tells it from the other rows. One that did not finish has no `ranked`."""

    place: int
    variant: VariantResult
    values: dict[str, str]
    ranked: Ranked | None
    is_best: bool = False
    marks: str = ""

    @property
    def fits(self) -> bool:
        return bool(self.ranked and self.ranked.fits)

    @property
    def label(self) -> str:
        return label_of(self.values)


@dataclass(frozen=True)
class Sweep:
    """The ranked rows come first."""

    result: Result
    rank_by: str
    rows: list[Row]

    @classmethod
    def of(cls, result: Result) -> "Sweep | None":
        """None for one configuration, or two that a sentence compares, unless the user asked for a ranking."""
        if not result.is_sweep:
            return None
        if not result.ranking:  # A stored result may have none.
            result = ranked(result)
        return cls(result, result.rank_by, rows_of(result)) if result.ranking and result.rank_by else None

    @property
    def title(self) -> str:
        counts = sorted({len(row.variant.by_round("step_ms")) for row in self.rows if row.ranked} - {0}) or [1]
        rounds = f"{counts[0]} to {counts[-1]} rounds" if counts[1:] else words.count(counts[0], "round")
        if len(self.rows) == 1:
            return f"1 configuration, {rounds}"
        return f"{len(self.rows):,} configurations, {rounds} each, ranked by {self.rank_by}"

    def answer(self) -> Line:
        best = self.rows[0]
        if not best.fits:
            reason = (best.ranked.reason or words.reasons(best.ranked.problems)) if best.ranked else ""
            return Line(f"No configuration can be recommended. The first, {best.label}: {reason}.", "worse")
        if self.result.best is None:
            return self._answer_of_each()
        within = f" within {', '.join(map(str, limits))}" if (limits := ranking_limits(self.result.settings)) else ""
        said = dict.fromkeys([self.rank_by, *(name for name in self._traded if name in best.variant.metrics)])
        values = ", ".join(f"{name} {words.number(best.variant.metrics[name])}" for name in said)
        text, tone = f"Best{within}: {best.label} ({values})", "better"
        if self.result.differs_in_output(best.variant):
            text, tone = f"{text}, but it did NOT compute what its baseline did", "mixed"
            agreeing = (row for row in self.rows if row.fits and not self.result.differs_in_output(row.variant))
            text += f". The best that did is {other.label}" if (other := next(agreeing, None)) else ""
        text += "."
        if ties_by := self.result.ties_by:
            text += f" The first rows tie in {self.rank_by}, so {ties_by} orders them."
        fitting = [row.variant for row in self.rows if row.fits]
        if shared_meanings(*fitting).is_per_step(self.rank_by) and (unit := unequal_work(*fitting)):
            text += f" The steps differ in {unit}; rank by {unit}_per_s for the most work in the same time."
        if tied := [row.place for row in self.rows if row.ranked and row.ranked.tied]:
            text += f" {_places(tied).capitalize()} cannot be told from it."
        elif any(row.ranked and row.ranked.tied is None for row in self.rows[1:] if row.fits):
            text += " The order may be chance: there are too few rounds for intervals."
        return Line(text, tone)

    def table(self, most: int | None = None, width: int | None = None) -> Table:
        """Past `most` rows it keeps the Pareto front."""
        kept = self.rows if most is None or len(self.rows) <= most else _telling(self.rows, most)
        needed, metrics = self._metrics()
        figures = {name: [_figure(row.variant, name) if row.ranked else "" for row in kept] for name in metrics}
        return ranked_table(kept, figures, metrics[needed:], width)

    def notes(self, shown: int) -> list[Line]:
        """How to read a table of `shown` rows."""
        texts, rows = [], [row.ranked for row in self.rows if row.ranked]
        if any(row.ci for row in rows):
            texts.append("± is the 95% interval.")
        if any(row.tied for row in rows):
            texts.append("tied: cannot be told from the best, allowing for the many comparisons.")
        if (axes := self.result.pareto_of) and len(self.rows) > 2 and any(row.pareto for row in rows):
            texts.append(f"Pareto: no row beats it on {axes[0]} or {axes[1]} without losing on the other.")
        if len({len(row.variant.rounds) for row in self.rows if row.fits}) > 1:
            texts.append("Rows that were out got no more rounds, and the order allows for the machine's drift since.")
        if not self.result.interleaved and len({row.case_label for row in rows}) > 1:
            texts.append("Rows of different cases were not interleaved, so their ties allow for the machine's drift.")
        if hidden := len(self.rows) - shown:
            texts.append(f"The report has the other {words.count(hidden, 'row')}.")
        return [Line(text, "note") for text in texts]

    def endings(self) -> list[Line]:
        """Why configurations failed, were skipped or cannot be believed, each reason once."""
        reasons: dict[tuple[str, str], list[VariantResult]] = {}
        for each in self.result.variants:
            if each.reason:
                reasons.setdefault((each.status, each.reason), []).append(each)
        for row in self.rows:
            # A broken limit shows in the table, and doubts are among the warnings.
            for problem in row.ranked.problems if row.ranked else ():
                if problem.kind != "over_limit" and not problem.only_flatters:
                    reasons.setdefault(("cannot win", words.reasons([problem])), []).append(row.variant)
        return [
            Line(f"{self._names(own)} {status}: {reason}", "worse" if status == "failed" else "")
            for (status, reason), own in sorted(reasons.items(), key=lambda item: item[0][0] != "failed")
        ]

    def _answer_of_each(self) -> Line:
        groups, rows = self.result.contests(), {id(row.variant): row for row in self.rows}
        sizes = ", ".join(ranked_sizes([each for group in groups for each in group])) or "their case"
        why = words.reasons([Problem("unknown_work", sizes)])
        said = []
        for first, *rivals in (group for group in groups if group[1:]):
            is_clear = all(row.tied is False for each in rivals if (row := rows[id(each)].ranked))
            notes = [] if is_clear else ["not clearly"]
            notes += ["its output differs"] if self.result.differs_in_output(first) else []
            said.append(rows[id(first)].label + (f" ({', '.join(notes)})" if notes else ""))
        if not said:
            return Line(f"No winner: {why}.", "warning")
        more = f"; {len(said) - _MOST_CASES} more" if said[_MOST_CASES:] else ""
        return Line(f"Best of each case: {'; '.join(said[:_MOST_CASES])}{more}. None is best of all: {why}.", "better")

    @property
    def _quality(self) -> list[str]:
        meanings = shared_meanings(*(row.variant for row in self.rows))
        return list(dict.fromkeys(name for row in self.rows for name in row.variant.metrics if meanings[name].quality))

    @property
    def _traded(self) -> list[str]:
        """The measures of quality, if the rows differ in it by more than rounding."""
        for name in self._quality:
            values = [row.variant.metrics[name] for row in self.rows if name in row.variant.metrics]
            if not math.isclose(min(values), max(values), rel_tol=1e-4, abs_tol=1e-6):
                return self._quality
        return []

    def _names(self, variants: Sequence[VariantResult]) -> str:
        ids = {id(each) for each in variants}
        if len(ids) == 1:
            return variants[0].title
        places = [row.place for row in self.rows if id(row.variant) in ids]
        return _places(places) if places else ", ".join(dict.fromkeys(each.name for each in variants))

    def _metrics(self) -> tuple[int, list[str]]:
        """The columns, most telling first, and how many of them must stay."""
        variants = [row.variant for row in self.rows]
        meanings, measured = shared_meanings(*variants), dict.fromkeys(n for v in variants for n in v.metrics)
        limited = [each.metric for each in ranking_limits(self.result.settings)]
        limited += [name for name in measured if meanings[name].limit is not None and name in meanings.declared]
        traded = list(self.result.pareto_of or ["peak_memory_mib"])
        if meanings.is_under_load:
            # A server takes most of its memory as it starts, so the rows may all have the same.
            peaks = [each.metrics.get(traded[-1], 0.0) for each in variants if each.metrics]
            differs = max(peaks, default=0) > (1 + self.result.margin) * min(peaks, default=0)
            traded = ["cost_per_million_tokens", *(traded[-1:] if differs else [])]
        needed = dict.fromkeys([self.rank_by, *limited, *traded])
        headlines = [name for name in measured if meanings[name].headline]
        headlines.sort(key=lambda name: (name != "cost_per_million_tokens", name in BUILT_IN))
        names = [name for name in dict.fromkeys([*needed, *self._traded, *headlines]) if name in measured]
        count = sum(name in measured for name in needed)
        shown = names[: max(count, _MOST_METRICS + len(self._traded))]
        return count, list(dict.fromkeys([*shown, *self._quality]))


def rows_of(result: Result) -> list[Row]:
    """List the ranked configurations with their marks, and then those that did not finish."""
    groups = result.contests()
    best = {id(group[0]) for group in groups if group[1:] or len(groups) == 1}
    entries: list[tuple[Ranked | None, VariantResult]] = [*result.ranked()]
    entries += [(None, each) for each in result.variants if each.status in ("failed", "interrupted")]
    values = what_differs([variant for _, variant in entries]) if entries else []
    rows = []
    for place, ((row, variant), own) in enumerate(zip(entries, values, strict=True), 1):
        marks: list[str]
        if row is None:
            marks = ["out of memory" if variant.out_of_memory else variant.status]
        elif not row.fits:
            marks = [words.mark(row.problems or problems(None, variant)) or "does not fit"]
        else:
            lead = "best" if len(groups) == 1 else "best of its case"
            shown = {lead: id(variant) in best, "tied": row.tied, "Pareto": row.pareto and len(entries) > 2}
            shown[words.OUTPUT_DIFFERS] = result.differs_in_output(variant)
            marks = [mark for mark, applies in shown.items() if applies]
        rows.append(Row(place, variant, own, row, id(variant) in best, ", ".join(marks)))
    return rows


def ranked_table(
    rows: Sequence[Row], figures: Mapping[str, Sequence[str]], spare: Sequence[str], width: int | None
) -> Table:
    """Lay out ranked rows. To fit `width`, the `spare` columns go, from the last, and then the labels shrink."""
    names = list(rows[0].values)

    def laid_out(dropped: Sequence[str], longest: int) -> Table:
        labels = [(n, [words.shortened(row.values[n], longest) for row in rows]) for n in names if n not in dropped]
        numbers = [(name, cells) for name, cells in figures.items() if name not in dropped]
        columns = [("#", [str(row.place) for row in rows]), *labels, *numbers, ("", [row.marks for row in rows])]
        header, cells = zip(*columns, strict=True)
        numeric = [0, *range(len(labels) + 1, len(columns) - 1)]
        return Table(header, list(zip(*cells, strict=True)), numeric, [_tone(row) for row in rows])

    tries = [(spare[kept:], 2 * _LONGEST_VALUE) for kept in range(len(spare), -1, -1)]
    for dropped, longest in [*tries, (spare, _LONGEST_VALUE), (spare, _LONGEST_VALUE // 2)]:
        table = laid_out(dropped, longest)
        if table.width <= (width or table.width):
            break
    return table


def label_of(values: Mapping[str, str]) -> str:
    return ", ".join(text if name in ("variant", "case") else f"{name}={text}" for name, text in values.items())


def what_differs(variants: Sequence[VariantResult]) -> list[dict[str, str]]:
    """A column for each varied parameter. A case or a variant that has a name of its own keeps it."""
    first, searched = variants[0], variants[0].searched
    by_axes = all(
        each.case_label == case_label(each.case) and each.case.keys() == first.case.keys() for each in variants
    )
    # Masked values can be alike where the names are not.
    distinct = {(each.preset, case_label(each.values)) for each in variants}
    by_values = all(each.values and each.values.keys() == first.values.keys() for each in variants)
    by_values &= len(distinct) == len({each.name for each in variants})
    rows = []
    for each in variants:
        row = {name: spell(value) for name, value in each.case.items()} if by_axes else {"case": each.case_label}
        if by_values:
            row |= ({"variant": each.preset} if each.preset else {}) | {n: spell(v) for n, v in each.values.items()}
        else:
            row["variant"] = each.name
        rows.append(row | ({searched: spell(each.params.get(searched, ""))} if searched else {}))
    varied = [name for name in rows[0] if name == searched or len({row.get(name) for row in rows}) > 1] or list(rows[0])
    return [{name: row.get(name, "") for name in varied} for row in rows]


def _telling(rows: Sequence[Row], most: int) -> list[Row]:
    """The first rows, the front, and the first that failed, in their order."""
    failed = [row.place for row in rows if row.variant.status == "failed"][: most // 4]
    front = [row.place for row in rows if row.ranked and row.ranked.pareto][: most // 2]
    places = list(dict.fromkeys([1, *front, *failed, *range(1, most + 1)]))[:most]
    return [rows[place - 1] for place in sorted(places)]


def _figure(variant: VariantResult, metric: str) -> str:
    value, ends = variant.metrics.get(metric), interval(variant, metric)
    if value is None or ends is None or not value:
        return words.number(value)
    share = (ends[1] - ends[0]) / 2 / abs(value)
    return f"{words.number(value)} " + ("±>99%" if share > 0.99 else f"±{share:.{int(share < 0.095)}%}")


def _tone(row: Row) -> str:
    if not (row.ranked and row.ranked.fits):
        return "worse" if row.variant.status == "failed" else "warning"
    return "better" if row.is_best or row.ranked.pareto else ""


def _places(places: Iterable[int]) -> str:
    """As `rows 2-4, 7`."""
    runs: list[list[int]] = []
    for place in places:
        if runs and runs[-1][-1] == place - 1:
            runs[-1].append(place)
        else:
            runs.append([place])
    listed = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    more = f" and {sum(map(len, runs[6:])):,} more" if runs[6:] else ""
    return f"row{'s' * (runs[1:] != [] or len(runs[0]) > 1)} {', '.join(listed[:6])}{more}"
