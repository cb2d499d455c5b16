"""A sweep as one table, with a row for each configuration, and its answer in a sentence."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from mlflow_bench.analysis.comparisons import shared_meanings
from mlflow_bench.analysis.ranking import contests, interval, rank
from mlflow_bench.limits import ranking_limits
from mlflow_bench.record.metrics import BUILT_IN
from mlflow_bench.record.params import case_label, spell
from mlflow_bench.report import figures
from mlflow_bench.report.blocks import Line, Table
from mlflow_bench.results.model import Ranked, Result, VariantResult

_MOST_METRICS = 6
_MOST_CASES = 6
_LONGEST_VALUE = 40


@dataclass(frozen=True)
class Row:
    """`values` are what tells it from the other rows. One that did not finish has no `ranked`.

    `lead` is its mark if it is the best, or the best of its case, or tied with the best.
    """

    place: int
    variant: VariantResult
    values: dict[str, str]
    ranked: Ranked | None
    lead: str = ""

    @property
    def fits(self) -> bool:
        return bool(self.ranked and self.ranked.fits)

    @property
    def is_best(self) -> bool:
        return self.lead.startswith("best")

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
        if not result.ranking:  # A stored result may have none.
            result = result.model_copy(update=dict(rank(result.variants, result.margin)))
        ranked = result.ranked()
        unranked = [each for each in result.variants if each.status in ("failed", "interrupted")]
        variants = [variant for _, variant in ranked] + unranked
        asked = bool(result.settings.rank_by or result.settings.within)
        if result.excerpt or not (ranked and result.rank_by and (len(variants) > 2 or asked)):
            return None
        entries = [*(entry for entry, _ in ranked), *[None] * len(unranked)]
        marks = [*leads(result), *[""] * len(unranked)]
        own = zip(variants, what_differs(variants, result.settings.largest), entries, marks, strict=True)
        return cls(result, result.rank_by, [Row(place, *each) for place, each in enumerate(own, 1)])

    @property
    def title(self) -> str:
        counted = "step_ms" if self.rank_by in self._quality else self.rank_by
        counts = sorted({len(row.variant.by_round(counted)) for row in self.rows if row.ranked} - {0}) or [1]
        rounds = f"{counts[0]} to {counts[-1]} rounds" if counts[1:] else figures.count(counts[0], "round")
        return f"{figures.count(len(self.rows), 'configuration')}, {rounds} each, ranked by {self.rank_by}"

    def answer(self) -> Line:
        best = self.rows[0]
        if not best.fits:
            reason = best.ranked.reason if best.ranked else ""
            return Line(f"No configuration can be recommended. The first, {best.label}: {reason}.", "worse")
        within = f" within {', '.join(map(str, limits))}" if (limits := ranking_limits(self.result.settings)) else ""
        said = dict.fromkeys([self.rank_by, *(name for name in self._traded if name in best.variant.metrics)])
        values = ", ".join(f"{name} {figures.number(best.variant.metrics[name])}" for name in said)
        text = f"Best{within}: {best.label} ({values})."
        if leaders := self._case_leaders():
            text = f"Best of each case: {leaders}. The cases may differ in work; {best.label} has the shortest step."
        elif tied := [row.place for row in self.rows if row.ranked and row.ranked.tied]:
            text += f" {_places(tied).capitalize()} cannot be told from it."
            text += " Some are far behind, and more rounds would rule them out." * self._has_distant_ties()
        elif any(row.ranked and row.ranked.tied is None for row in self.rows[1:] if row.fits):
            text += " The order may be chance: there are too few rounds or samples for intervals."
        return Line(text, "better")

    def table(self, most: int | None = None, width: int | None = None) -> Table:
        """Past `most` rows it keeps the Pareto front. To fit `width` it drops the columns that matter least."""
        kept = self.rows if most is None or len(self.rows) <= most else _telling(self.rows, most)
        needed, metrics = self._metrics()
        while (table := _table(kept, metrics)).width > (width or table.width) and len(metrics) > needed:
            metrics.pop()
        return table

    def notes(self, shown: int) -> list[Line]:
        """How to read a table of `shown` rows."""
        texts = []
        if any(row.ranked and row.ranked.ci for row in self.rows):
            texts.append(
                "± is the 95% interval. tied: cannot be told from the best, allowing for the many comparisons."
            )
        if axes := self.result.pareto_of:
            texts.append(f"Pareto: no row beats it on {axes[0]} or {axes[1]} without losing on the other.")
        if len({row.variant.case_label for row in self.rows if row.ranked}) > 1:
            texts.append(
                "Rows of different cases were not interleaved, so the machine's drift is in their differences."
            )
        if hidden := len(self.rows) - shown:
            texts.append(f"The report has the other {figures.count(hidden, 'row')}.")
        return [Line(text, "note") for text in texts]

    def endings(self) -> list[Line]:
        """Why configurations failed or were skipped, each reason once."""
        reasons: dict[tuple[str, str], list[VariantResult]] = {}
        for each in self.result.variants:
            if each.reason:
                reasons.setdefault((each.status, each.reason), []).append(each)
        return [
            Line(f"{self._names(own)} {status}: {reason}", "worse" if status == "failed" else "")
            for (status, reason), own in sorted(reasons.items(), key=lambda item: item[0][0])
        ]

    def warnings(self) -> list[Line]:
        """Those that differ only in their numbers are given once."""
        alike: dict[str, tuple[str, list[VariantResult]]] = {}
        for each in self.result.variants:
            for text in each.warnings:
                alike.setdefault(re.sub(r"[\d.,]+", "", text), (text, []))[1].append(each)
        lines = []
        for text, own in alike.values():
            everywhere = len({id(each) for each in own}) >= len(self.rows)
            varies = any(text not in each.warnings for each in own)
            lines.append(f"{'' if everywhere else f'{self._names(own)}: '}{text}{' (and the like)' * varies}")
        return [Line(f"warning: {text}", "warning") for text in (*self.result.warnings, *lines)]

    def _has_distant_ties(self) -> bool:
        """With many rows and few rounds, a row can tie though its interval is clear of the best's."""
        best, *rest = (row.ranked for row in self.rows if row.ranked)
        if not (best.ci and best.value):
            return False
        reach = self.result.margin * abs(best.value)
        low, high = best.ci[0] - reach, best.ci[1] + reach
        return any(each.ci[1] < low or each.ci[0] > high for each in rest if each.tied and each.ci)

    def _case_leaders(self) -> str:
        labels, said = {id(row.variant): row.label for row in self.rows}, []
        for variants in contests(self.result):
            rivals = rank(variants, self.result.margin).ranking[1:]
            said.append(labels[id(variants[0])] + " (not clearly)" * any(each.tied is not False for each in rivals))
        return "; ".join(said[:_MOST_CASES]) + (f"; {len(said) - _MOST_CASES} more" if said[_MOST_CASES:] else "")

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
        needed = dict.fromkeys([self.rank_by, *(self.result.pareto_of or ["peak_memory_mib"]), *limited])
        headlines = [name for name in measured if meanings[name].headline]
        headlines.sort(key=lambda name: (name != "cost_per_million_tokens", name in BUILT_IN))
        names = [name for name in dict.fromkeys([*needed, *self._traded, *headlines]) if name in measured]
        count = sum(name in measured for name in needed)
        shown = names[: max(count, _MOST_METRICS + len(self._traded))]
        return count, list(dict.fromkeys([*shown, *self._quality]))


def case_winners(result: Result) -> list[VariantResult]:
    """The best of each case, where there is no best of all."""
    return [variants[0] for variants in contests(result)]


def leads(result: Result) -> list[str]:
    """For each ranked row: `best`, `best of its case`, `tied` or nothing."""
    ranked = result.ranked()
    if winners := {id(variant) for variant in case_winners(result)}:
        return ["best of its case" * (id(variant) in winners) for _, variant in ranked]
    return ["tied" * bool(row.tied) if at else "best" * row.fits for at, (row, _) in enumerate(ranked)]


def label_of(values: Mapping[str, str]) -> str:
    return ", ".join(text if name in ("variant", "case") else f"{name}={text}" for name, text in values.items())


def what_differs(variants: Sequence[VariantResult], searched: str | None = None) -> list[dict[str, str]]:
    """A column for each varied parameter. A case or a variant that has a name of its own keeps it."""
    names = [dict(part.partition("=")[::2] for part in each.name.split(", ")) for each in variants]
    # `vary` within one named variant gives names such as `mlx, quantize=int4`.
    shared = {name for name in names[0] if len(names[0]) > 1 and all(own.get(name) == "" for own in names)}
    names = [{name: text for name, text in own.items() if name not in shared} or own for own in names]
    by_values = all(
        own.keys() == names[0].keys() <= each.params.keys() for own, each in zip(names, variants, strict=True)
    )
    by_axes = all(
        each.case_label == case_label(each.case) and each.case.keys() == variants[0].case.keys() for each in variants
    )
    rows = [
        ({name: spell(value) for name, value in each.case.items()} if by_axes else {"case": each.case_label})
        | (own if by_values else {"variant": each.name})
        | ({searched: spell(each.params.get(searched, ""))} if searched else {})
        for own, each in zip(names, variants, strict=True)
    ]
    varied = [name for name in rows[0] if name == searched or len({row[name] for row in rows}) > 1] or list(rows[0])
    return [{name: row[name] for name in varied} for row in rows]


def _telling(rows: Sequence[Row], most: int) -> list[Row]:
    """The first rows, the front, and the first that failed, in their order."""
    failed = [row.place for row in rows if row.variant.status == "failed"][: most // 4]
    front = [row.place for row in rows if row.ranked and row.ranked.pareto][: most // 2]
    places = list(dict.fromkeys([1, *front, *failed, *range(1, most + 1)]))[:most]
    return [rows[place - 1] for place in sorted(places)]


def _table(rows: Sequence[Row], metrics: Sequence[str]) -> Table:
    names = list(rows[0].values)
    cells = [
        [
            str(row.place),
            *(figures.shortened(row.values[name], _LONGEST_VALUE) for name in names),
            *(_figure(row.variant, metric) if row.ranked else "" for metric in metrics),
            _marks(row),
        ]
        for row in rows
    ]
    tones = [_tone(row) for row in rows]
    return Table(["#", *names, *metrics, ""], cells, [0, *range(len(names) + 1, len(names) + len(metrics) + 1)], tones)


def _figure(variant: VariantResult, metric: str) -> str:
    value, ends = variant.metrics.get(metric), interval(variant, metric)
    if value is None or ends is None or not value:
        return figures.number(value)
    share = (ends[1] - ends[0]) / 2 / abs(value)
    return f"{figures.number(value)} " + ("±>99%" if share > 0.99 else f"±{share:.{int(share < 0.095)}%}")


def _tone(row: Row) -> str:
    if not (row.ranked and row.ranked.fits):
        return "worse" if row.variant.status == "failed" else "warning"
    return "better" if row.is_best or row.ranked.pareto else ""


def _marks(row: Row) -> str:
    if row.ranked is None:
        return "out of memory" if row.variant.out_of_memory else row.variant.status
    if not row.ranked.fits:
        return "non-finite loss" if row.variant.metrics.get("nan_count") else "does not fit"
    return ", ".join(filter(None, [row.lead, "Pareto" * row.ranked.pareto]))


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
