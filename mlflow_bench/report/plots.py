"""The report's figures. Each function gives None where the result has nothing to draw."""

import base64
import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from mlflow_bench.analysis.bisect import levels
from mlflow_bench.analysis.compare import interval
from mlflow_bench.analysis.history import Series
from mlflow_bench.errors import Refusal
from mlflow_bench.limits import ranking_limits
from mlflow_bench.record.metrics import samples_needed, split_statistic
from mlflow_bench.report import words
from mlflow_bench.report.blocks import Picture
from mlflow_bench.report.document import headlines
from mlflow_bench.report.ranking import Sweep, label_of, what_differs
from mlflow_bench.results.bisect import Bisect
from mlflow_bench.results.model import Comparison, Result, Round, VariantResult
from mlflow_bench.results.soundness import breaches, problems, shared_meanings

# Users' names are never read as mathematics, and stay text that the browser's own fonts draw.
_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
}
_TONES = {"better": "#1a7f37", "worse": "#cf222e", "same": "#0969da", "inconclusive": "#6e7781"}
_VERDICT_MARKERS = {"better": "o", "worse": "X", "same": "s", "inconclusive": "D"}
# Lines and bars differ in more than their colour.
_MARKERS = "os^Dvx+*<>"
_DASHES = ("-", "--", ":")
_HATCHES = ("", "///", "...", "xx", "\\\\\\")
_WIDTH = 6  # Inches: what MLflow's artifact viewer shows at full size.
_MOST_LINES = len(_MARKERS)
_MOST_PANELS = 10
_MOST_LABELS = 20
_MOST_POINTS = 1000
_WIDE_RANGE = 20  # Past this ratio, an axis is logarithmic.
_LOADS = ("concurrency", "rate")  # As `Load` names them.
_Curve = tuple[Sequence[float], Sequence[float]]
styled = matplotlib.rc_context(_STYLE)


@styled
def ratios(comparisons: Sequence[Comparison], margin: float) -> Figure | None:
    """Each row has its verdict in words, and a marker of its own, so that it reads without colour."""
    if not (shown := [each for each in headlines(comparisons) if each.ratio][:40]):
        return None
    figure, axes = _new(0.7 + 0.22 * len(shown))
    axes.axvspan(1 - margin, 1 + margin, color="#ddf4ff")
    axes.axvline(1, color="#57606a", linewidth=0.8)
    for row, each in enumerate(shown):
        if each.ci:
            ends = [each.ci[0], min(each.ci[1], 3 * (each.ratio or 1))]
            axes.plot(ends, [row, row], color=_TONES[each.verdict])
        fill = "white" if each.verdict == "inconclusive" else None
        axes.plot(each.ratio, row, _VERDICT_MARKERS[each.verdict], color=_TONES[each.verdict], markerfacecolor=fill)
        axes.annotate(
            f" {each.verdict}", (1, row), xycoords=("axes fraction", "data"), va="center", color=_TONES[each.verdict]
        )
    several = len({(each.baseline, each.candidate) for each in shown}) > 1
    labels = [f"{words.shortened(each.candidate, 30)}: " * several + _short(each.metric) for each in shown]
    axes.set_yticks(range(len(shown)), labels)
    pair = f"{words.shortened(shown[0].candidate, 24)} / {words.shortened(shown[0].baseline, 24)}"
    axes.set(
        ylim=(len(shown) - 0.5, -0.5), xlabel=f"{'ratio to the baseline' if several else pair}, with 95% intervals"
    )
    return figure


@styled
def pareto(sweep: Sweep) -> Figure | None:
    """Speed against memory. The numbers are the rows of the ranking."""
    if sweep.result.pareto_of is None:
        return None
    speed, memory = sweep.result.pareto_of
    rows = [row for row in sweep.rows if row.ranked]
    points = {row.place: (row.variant.metrics[memory], row.variant.metrics[speed]) for row in rows}
    front = [row.place for row in rows if row.ranked and row.ranked.pareto]
    best = [row.place for row in rows if row.is_best]
    figure, axes = _new(2.5)
    groups: dict[str, tuple[list[int], dict[str, Any]]] = {
        "best": (best, {"marker": "*", "markersize": 14, "color": _TONES["better"], "zorder": 4}),
        "Pareto front": (front, {"marker": "o", "color": _TONES["same"], "linestyle": "-", "zorder": 3}),
        "others": ([r.place for r in rows if r.fits and r.place not in front], {"marker": "o", "fillstyle": "none"}),
        "does not fit": ([row.place for row in rows if not row.fits], {"marker": "x", "color": _TONES["worse"]}),
    }
    drawn = {}
    for name, (places, style) in groups.items():
        if places:
            plain = {"linestyle": "", "linewidth": 1, "markersize": 5, "color": _TONES["inconclusive"]}
            drawn[name] = axes.plot(*zip(*sorted(points[at] for at in places), strict=True), **plain | style)[0]
    axes.margins(0.06, 0.12)
    axes.set(xlabel=memory, ylabel=_short(speed))
    limits = axes.get_xlim(), axes.get_ylim()
    for row in rows if len(rows) <= _MOST_LABELS else ():
        if ends := interval(row.variant, speed):
            axes.vlines(points[row.place][0], *ends, color="#afb8c1", linewidth=0.8, zorder=1)
    axes.set(xlim=limits[0], ylim=limits[1])
    labelled: list[tuple[float, float]] = []
    for place in dict.fromkeys([1, *front, *list(points)[:_MOST_LABELS]]):
        x, y = ((value - low) / (high - low) for value, (low, high) in zip(points[place], limits, strict=True))
        if all(abs(x - a) > 0.03 or abs(y - b) > 0.06 for a, b in labelled):  # Or it would cover a better row's.
            labelled.append((x, y))
            axes.annotate(str(place), points[place], xytext=(5, -9), textcoords="offset points", fontsize=8)
    _legend(figure, list(drawn.values()), list(drawn))
    return figure


@styled
def stages(variants: Sequence[VariantResult]) -> Figure | None:
    shown = [each for each in variants if "step_ms" in each.metrics]
    if not (names := list(dict.fromkeys(stage for each in shown for stage in each.stages))):
        return None
    figure, axes = _new(1.4 + 0.35 * len(shown))
    rows = range(len(shown))
    bars = [axes.barh(rows, [each.metrics["step_ms"] for each in shown], color="#d0d7de")]
    left = [0.0] * len(shown)
    for number, stage in enumerate(names):
        widths = [each.metrics.get(f"{stage}_ms", 0.0) for each in shown]
        style = {"facecolor": f"C{number}", "hatch": _HATCHES[number % len(_HATCHES)], "edgecolor": "white"}
        bars.append(axes.barh(rows, widths, left=left, height=0.6, **style))
        left = [start + width for start, width in zip(left, widths, strict=True)]
    axes.set_yticks(rows, [words.shortened(each.name) for each in shown])
    axes.set(ylim=(len(shown) - 0.5, -0.5), xlabel="ms per step")
    _legend(figure, bars, ["whole step", *names])
    return figure


@styled
def step_times(variants: Sequence[VariantResult]) -> Figure | None:
    def curve(variant: VariantResult, each: Round) -> _Curve:
        times = each.steps.get("time_ms", [])
        return [each.round + 0.6 + 0.8 * (i + 0.5) / len(times) for i in range(len(times))], _numbers(times)

    return _curves(variants, curve, "round", "step time (ms)")


@styled
def losses(variants: Sequence[VariantResult]) -> Figure | None:
    def curve(variant: VariantResult, each: Round) -> _Curve:
        values = each.steps.get("loss", []) if each is variant.rounds[0] else []
        return range(len(values)), _numbers(values)

    return _curves(variants, curve, "measured step, first round", "loss")


@styled
def over_time(variants: Sequence[VariantResult], wanted: Callable[[str], bool], label: str) -> Figure | None:
    """A `system` series, such as memory or power. With several that fit, the first of each trial."""
    began = min((each.started_at for v in variants for each in v.rounds if each.started_at), default=0.0)

    def curve(variant: VariantResult, each: Round) -> _Curve:
        samples = next((series for name, series in each.system.items() if wanted(name)), [])
        return [at - began for at, _ in samples], [value for _, value in samples]

    return _curves(variants, curve, "seconds since the first trial began", label, from_zero=True)


@styled
def scaling(result: Result) -> Figure | None:
    """The headline metrics and the stages, against the first varied parameter that is a number."""
    shown = [each for each in result.variants if each.metrics]
    if (axis := _numeric_axis(shown)) is None:
        return None
    meanings = shared_meanings(*shown)
    measured = list(dict.fromkeys(name for each in shown for name in each.metrics))
    main = sorted((name for name in measured if meanings[name].headline), key=lambda name: name != "tokens_per_s")
    metrics = [*main, *(name for name in measured if meanings.is_stage(name) and name not in main)]
    if not (metrics := metrics[:_MOST_PANELS] or [name for name in measured if split_statistic(name)[1] == "min"]):
        return None
    lines = _lines_along(shown, axis)
    names = list(lines)[:_MOST_LINES]
    rows = math.ceil(len(metrics) / 2)
    figure = Figure(figsize=(_WIDTH, 0.3 + 0.2 * len(names) + 1.9 * rows), layout="constrained")
    ticks = sorted({_at(each, axis) for each in shown})
    for place, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(rows, min(2, len(metrics)), place)
        drawn = []
        for number, name in enumerate(names):
            ys = [each.metrics.get(metric, math.nan) for each in lines[name]]
            style: dict[str, Any] = {
                "marker": _MARKERS[number] if len(ys) <= 30 else "",
                "linestyle": _DASHES[number % 3],
            }
            drawn += axes.plot([_at(each, axis) for each in lines[name]], ys, markersize=4, linewidth=1.2, **style)
        axes.set(xlabel=axis, ylabel=words.shortened(metric, 28), ylim=(0, None))
        if len(ticks) <= 5:
            axes.set_xticks(ticks)
    if len(lines) > len(names):
        figure.supxlabel(f"the first {len(names)} of {len(lines)} lines", fontsize=9)
    _legend(figure, drawn, names)
    return figure


@dataclass(frozen=True)
class _Level:
    """One point of a load's curve. It `holds` if it is sound and within the limits."""

    load: float
    metrics: Mapping[str, float]
    holds: bool


@styled
def load_curves(result: Result) -> Figure | None:
    """Throughput against the tail of each main time, over a load's levels or a search, with the limits as lines."""
    shown = [each for each in result.variants if each.status == "finished" and each.metrics]
    axis = result.largest[0].parameter if result.largest else _numeric_axis(shown, first=_LOADS)
    if axis is None or not shown or not (meanings := shared_meanings(*shown)).is_under_load:
        return None
    lines = _levels(result, shown, axis)
    levels = [level for line in lines.values() for level in line]
    measured = [name for name in levels[0].metrics if all(name in each.metrics for each in levels)]
    rates = sorted((n for n in measured if meanings[n].merge == "rate"), key=lambda name: name != "tokens_per_s")
    bounds = {name: meanings[name].limit for name in measured if name in meanings.declared}
    bounds |= {each.metric: each.bound for each in ranking_limits(result.settings)}
    limited = [name for name in measured if meanings[name].is_time and bounds.get(name) is not None]
    main = [*limited, *(name for name in measured if meanings[name].is_time and meanings[name].headline)]
    if not (rates and (times := list({split_statistic(name)[0]: None for name in main})[:2])):
        return None
    names = list(lines)[:_MOST_LINES]
    figure = Figure(figsize=(_WIDTH, 2.6 + 0.1 * len(names)), layout="constrained")
    drawn = {}
    for axes, base in zip(figure.subplots(1, len(times), sharey=True, squeeze=False)[0], times, strict=True):
        # The statistic that a limit names, or else the highest percentile that has enough samples.
        samples = min(each.fewest_samples(base) or 1 for each in shown)
        tails = [name for name in (f"{base}_p99", f"{base}_p95", f"{base}_p90") if samples >= samples_needed(name)]
        named = [each.metric for each in ranking_limits(result.settings) if split_statistic(each.metric)[0] == base]
        time = next(name for name in (*named, *tails, base) if name in measured or name == base)
        for number, name in enumerate(names):
            xs, ys = ([each.metrics.get(metric, math.nan) for each in lines[name]] for metric in (time, rates[0]))
            style: dict[str, Any] = {"marker": _MARKERS[number], "linestyle": _DASHES[number % 3], "linewidth": 1.2}
            [drawn[name]] = axes.plot(xs, ys, color=f"C{number}", markersize=4, **style)
            labelled = {each.load for each in lines[name] if len(levels) <= _MOST_LABELS or each is lines[name][-1]}
            if result.largest:  # A search's values crowd around its answer.
                labelled = {_at(each, axis) for each in _lines_along(shown, axis)[name]}
            for each, point in zip(lines[name], zip(xs, ys, strict=True), strict=True):
                if not each.holds:
                    ring: dict[str, Any] = {"color": _TONES["worse"], "fillstyle": "none", "markersize": 10}
                    [drawn["in doubt or over a limit"]] = axes.plot(*point, "o", **ring)
                if each.load in labelled:
                    offset = (-26, 5) if result.largest else (5, 4 if number % 2 else -10)
                    place = {"xytext": offset, "textcoords": "offset points"}
                    axes.annotate(f"{each.load:g}", point, color=f"C{number}", fontsize=8, **place)
        if (bound := bounds.get(time) or meanings[base].limit) is not None:
            drawn["limit"] = axes.axvline(bound, color=_TONES["worse"], linestyle="--", linewidth=0.8)
        values = [each.metrics[time] for each in levels if each.metrics.get(time)]
        if values and max(values) > _WIDE_RANGE * min(values):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:,g}")
            axes.xaxis.set_minor_formatter("")
        else:
            axes.update_datalim([(0, 0)], updatey=False)
            axes.margins(0.12)
            axes.set(xlim=(0, None))
        axes.set(xlabel=_short(f"mean {time}" if time == base else time))
    top = max(each.metrics[rates[0]] for each in levels)
    figure.axes[0].set(ylabel=_short(rates[0]), ylim=(0, 1.12 * top or None))
    cut = f"; the first {len(names)} of {len(lines)} curves" * (len(lines) > len(names))
    figure.supxlabel(f"The labels give {axis}{cut}. Up and to the left is better.", fontsize=9)
    _legend(figure, list(drawn.values()), list(drawn))
    return figure


def _levels(result: Result, shown: Sequence[VariantResult], axis: str) -> dict[str, list[_Level]]:
    """A variant whose load was searched has a curve of its own, through the values that were tried."""
    limits = ranking_limits(result.settings)
    searches = {(each.case_label, each.name): each for each in result.largest}
    lines = {}
    for name, variants in _lines_along(shown, axis).items():
        levels: dict[float, _Level] = {}
        for each in variants:
            if search := searches.get((each.case_label, each.name)):
                fits = dict(search.tried)
                levels |= {load: _Level(load, metrics, fits[load]) for load, metrics in search.figures}
            holds = not (problems(None, each) or breaches(limits, each))
            levels[_at(each, axis)] = _Level(_at(each, axis), each.metrics, holds)
        lines[name] = [levels[load] for load in sorted(levels)]
    return lines


@styled
def history(series: Series) -> Figure | None:
    if len(values := series.values) < 2:
        return None
    figure, axes = _new(2.8)
    sound = [at for at in range(len(values)) if at not in series.unsound]
    axes.plot([at + 1 for at in sound], [values[at] for at in sound], "o", markersize=4 if len(values) < 200 else 1.5)
    axes.plot([at + 1 for at in series.unsound], [values[at] for at in series.unsound], "x", color=_TONES["worse"])
    bounds = [0, *series.changes, len(values)]
    for start, end in pairwise(bounds) if series.changes else ():
        level = geometric_mean(values[at] for at in sound if start <= at < end)
        axes.hlines(level, start + 0.5, end + 0.5, color="#24292f")
        if start:
            axes.axvline(start + 0.5, color=_TONES["worse"], linestyle="--", linewidth=0.8)
            axes.annotate(
                f" {(series.runs[start].commit or '')[:10]}",
                (start + 0.5, 1),
                xycoords=("data", "axes fraction"),
                va="top",
            )
    axes.set(xlabel="run, oldest first", ylabel=series.metric + words.per(series.per))
    axes.xaxis.get_major_locator().set_params(integer=True)
    return figure


@styled
def along_commits(found: Bisect) -> Figure:
    """The metric at each commit that was measured, against the good one."""
    known = levels(found)
    points = {at: known[commit] for at, commit in enumerate(found.commits) if commit in known}
    figure, axes = _new(2.8)
    drawn = {"measured": axes.plot(points.keys(), points.values(), "o-", color=_TONES["same"], markersize=4)[0]}
    places = {commit: at for at, commit in enumerate(found.commits)}
    for culprit in found.culprits:
        if culprit.before in places and culprit.commit in places:
            span = places[culprit.before], places[culprit.commit]
            drawn["got worse"] = axes.axvspan(*span, color=_TONES["worse"], alpha=0.2, linewidth=0)
    if skipped := [places[each] for each in found.skipped if each in places]:
        drawn["skipped"] = axes.plot(skipped, [1] * len(skipped), "x", color=_TONES["inconclusive"])[0]
    named = {0, len(found.commits) - 1, *(places[each.commit] for each in found.culprits if each.commit in places)}
    axes.set_xticks(sorted(named), [found.commits[at][:7] for at in sorted(named)], rotation=45, ha="right")
    axes.set(xlabel="commits, oldest first", ylabel=f"{_short(found.metric)}, against the first")
    _legend(figure, list(drawn.values()), list(drawn))
    return figure


def pictures(by_caption: dict[str, Figure | None]) -> list[Picture]:
    return [Picture(caption, _data_uri(figure)) for caption, figure in by_caption.items() if figure]


@styled
def _data_uri(figure: Figure) -> str:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of glyphs that only the browser has to have.
        figure.savefig(buffer, format="svg", transparent=True, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


@styled
def save(figure: Figure, path: Path) -> None:
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror}; free some space") from None


def _new(height: float) -> tuple[Figure, Any]:
    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    return figure, figure.add_subplot()


def _curves(
    variants: Sequence[VariantResult],
    curve: Callable[[VariantResult, Round], _Curve],
    xlabel: str,
    ylabel: str,
    from_zero: bool = False,
) -> Figure | None:
    """A colour per variant, and a piece of line per round."""
    pieces = {v.name: [piece for each in v.rounds if (piece := curve(v, each))[0]] for v in variants}
    if not any(pieces.values()):
        return None
    figure, axes = _new(2.2 + 0.1 * len(pieces))
    drawn = {}
    for number, (name, own) in enumerate(pieces.items()):
        every = math.ceil(sum(len(xs) for xs, _ in own) / _MOST_POINTS)
        xs, ys = ([v for piece in own for v in (*_thin(piece[side], every), math.nan)] for side in (0, 1))
        if own:
            style = {
                "linestyle": _DASHES[number % 3],
                "marker": "." if len(xs) < 300 else "",
                "linewidth": 1.2,
            }
            drawn[name] = axes.plot(xs, ys, color=f"C{number}", **style)[0]
    axes.set(xlabel=xlabel, ylabel=ylabel, ylim=(0 if from_zero else None, None))
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    _legend(figure, list(drawn.values()), list(drawn))
    return figure


def _thin(values: Sequence[float], every: int) -> list[float]:
    return [fmean(values[start : start + every]) for start in range(0, len(values), every)]


def _numbers(column: Sequence[float | None]) -> list[float]:
    return [value if value is not None and math.isfinite(value) else math.nan for value in column]


def _legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    # The space keeps a name that starts with an underscore from being hidden.
    names = [f" {_short(label)}" for label in labels]
    columns = min(5, 90 // (max(map(len, names)) + 7))
    figure.legend(handles, names, loc="outside upper left", ncols=columns, frameon=False)


def _short(text: str) -> str:
    return words.shortened(text, 60)


def _at(variant: VariantResult, axis: str) -> Any:
    return variant.case.get(axis, variant.params.get(axis))


def _lines_along(variants: Sequence[VariantResult], axis: str) -> dict[str, list[VariantResult]]:
    """Those that differ only in `axis`, in its order, by what tells them from the others."""
    lines: dict[str, list[VariantResult]] = {}
    for each, values in sorted(zip(variants, what_differs(variants), strict=True), key=lambda pair: _at(pair[0], axis)):
        rest = {name: text for name, text in values.items() if name != axis}
        lines.setdefault(label_of(rest) or each.preset or axis, []).append(each)
    return lines


def _numeric_axis(variants: Sequence[VariantResult], first: Sequence[str] = ()) -> str | None:
    """Two values of `vary` are an A/B, and no curve."""
    varied = [*variants[0].case, *what_differs(variants)[0]] if variants else []
    for name in sorted(varied, key=lambda name: name not in first):
        values = [_at(each, name) for each in variants]
        if (
            all(type(value) in (int, float) for value in values)
            and len(set(values)) > (name not in variants[0].case) + 1
        ):
            return name
    return None
