"""Where two variants' profiles differ: in which lines, modules and operators, and in what they hold in memory."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import product

from mlflow_bench.record.profile import Profile, Site
from mlflow_bench.results.model import VariantResult

_ALIKE = 0.6
_NOTABLE_SHARE = 0.2


@dataclass(frozen=True)
class Row:
    """Something on both sides, in ms per step or in MiB. None is a side on which it was not seen.

    A line's `name` is its place in the candidate, if it is there, and `text` its source. `calls` are per step.
    """

    name: str
    baseline: float | None
    candidate: float | None
    text: str = ""
    calls: tuple[float | None, float | None] = (None, None)

    @property
    def change(self) -> float:
        return (self.candidate or 0.0) - (self.baseline or 0.0)


@dataclass
class Flame:
    """A frame with its time on both sides, which includes that of the frames that it called."""

    name: str
    text: str = ""
    baseline: float = 0.0
    candidate: float = 0.0
    children: dict[Site, "Flame"] = field(default_factory=dict)


@dataclass(frozen=True)
class Explanation:
    """Rows are in the order of the size of their change, but stages in their own.

    Attributes:
        step, peak: As the rounds measured them, without the profiler.
        held: The lines whose tensors are alive at the peak.
    """

    step: Row
    lines: list[Row]
    modules: list[Row]
    operators: list[Row]
    peak: Row
    stages: list[Row]
    held: list[Row]
    flame: Flame

    def slower_lines(self, most: int = 3) -> list[Row]:
        """The user's lines that each account for a good share of a longer step."""
        return _notable(self.lines, self.step)[:most]

    def larger_lines(self, most: int = 3) -> list[Row]:
        """The user's lines that each account for a good share of a higher peak."""
        return _notable(self.held, self.peak)[:most]


def explain(baseline: VariantResult | None, candidate: VariantResult) -> Explanation | None:
    """Without a baseline, it says where the candidate's own time goes. None if there is no profile to go by."""
    if not candidate.operators_clock or (baseline and baseline.operators_clock != candidate.operators_clock):
        return None
    # Earlier releases stored only the operators.
    nothing = Profile([], [])
    ours, theirs = (baseline and baseline.profile) or nothing, candidate.profile or nothing
    renamed = match_lines(ours.sites, theirs.sites)

    def lines(values: Callable[[Profile], list[tuple[Site, float]]]) -> list[Row]:
        sides: list[dict[Site, float]] = [defaultdict(float), defaultdict(float)]
        for site, value in values(ours):
            sides[0][renamed[site]] += value
        for site, value in values(theirs):
            sides[1][site] += value
        return _by_change([Row(_place(s), sides[0].get(s), sides[1].get(s), s.text) for s in sides[0] | sides[1]])

    def measured(metric: str) -> Row:
        return Row(metric, baseline.metrics.get(metric) if baseline else None, candidate.metrics.get(metric))

    module_times = [{name: ms for name, (ms, _) in each.modules.items()} for each in (ours, theirs)]
    module_calls = [{name: calls for name, (_, calls) in each.modules.items()} for each in (ours, theirs)]
    operators = baseline.operators_ms if baseline else {}
    return Explanation(
        step=measured("step_ms"),
        lines=lines(_line_times),
        modules=_by_change(_rows(*module_times, *module_calls)),
        operators=_by_change(_rows(operators, candidate.operators_ms, ours.operator_calls, theirs.operator_calls)),
        peak=measured("peak_memory_mib"),
        stages=_rows(ours.stages_mib, theirs.stages_mib, {}, {}),
        held=lines(lambda profile: [(profile.sites[at], mib) for at, mib in profile.held_mib]),
        flame=_flame(ours, theirs, renamed),
    )


def match_lines(before: list[Site], after: list[Site]) -> dict[Site, Site]:
    """Find what each site became, although lines were added above it, or it was moved or edited.

    One that is gone stays itself. Since its text is part of it, it is never taken for the line that has its number now.
    """
    found: dict[Site, Site] = {}
    keys: list[Callable[[Site], Hashable]] = [
        lambda site: (site.file, site.function, site.text),
        lambda site: (site.function, site.text) if site.text else site,
        lambda site: (site.file, site.text) if site.text else site,
    ]
    for key in keys:
        groups: dict[Hashable, tuple[list[Site], list[Site]]] = defaultdict(lambda: ([], []))
        for side, sites in enumerate(_unmatched(before, after, found)):
            for site in sites:
                groups[key(site)][side].append(site)
        for ours, theirs in groups.values():
            if len(ours) == len(theirs):
                found |= zip(ours, theirs, strict=True)
            else:  # Of equal lines, one is new or took too little time to be seen.
                _pair_best(found, ours, theirs, lambda a, b: 1 + 1 / (1 + abs(a.line - b.line)))
    _pair_best(found, *_unmatched(before, after, found), _likeness)
    return {site: found.get(site, site) for site in before}


def _unmatched(before: list[Site], after: list[Site], found: dict[Site, Site]) -> tuple[list[Site], list[Site]]:
    def in_order(sites: set[Site]) -> list[Site]:
        return sorted(sites, key=lambda site: (site.file, site.line, site.function))

    return in_order(set(before) - found.keys()), in_order(set(after) - set(found.values()))


def _pair_best(
    found: dict[Site, Site], ours: list[Site], theirs: list[Site], score: Callable[[Site, Site], float]
) -> None:
    taken = set()
    for points, a, b in sorted(((score(a, b), a, b) for a, b in product(ours, theirs)), key=lambda each: -each[0]):
        if points >= _ALIKE and a not in found and b not in taken:
            found[a] = b
            taken.add(b)


def _likeness(a: Site, b: Site) -> float:
    is_near = a.text and (a.file, a.function) == (b.file, b.function)
    return SequenceMatcher(None, a.text, b.text).ratio() if is_near else 0.0


def _line_times(profile: Profile) -> list[tuple[Site, float]]:
    """Time in a library goes to the user's line that called it. With no such line, it stays in the library."""
    found = []
    for stack in profile.stacks:
        sites = [profile.sites[at] for at in stack.sites]
        found += [(site, stack.time_ms) for site in ([each for each in sites if each.is_own] or sites)[-1:]]
    return found


def _flame(ours: Profile, theirs: Profile, renamed: dict[Site, Site]) -> Flame:
    root = Flame("step")
    for profile in (ours, theirs):
        for stack in profile.stacks:
            path = [root]
            for site in (profile.sites[at] for at in stack.sites):
                site = renamed[site] if profile is ours else site
                path.append(path[-1].children.setdefault(site, Flame(_place(site), site.text)))
            for frame in path:
                frame.baseline += stack.time_ms if profile is ours else 0.0
                frame.candidate += 0.0 if profile is ours else stack.time_ms
    return root


def _place(site: Site) -> str:
    return f"{site.file}:{site.line}" if site.is_own else f"{site.function} ({site.file})"


def _rows(*sides: Mapping[str, float]) -> list[Row]:
    """`sides` are the values of the baseline and of the candidate, and then their calls."""
    ours, theirs, our_calls, their_calls = sides
    return [
        Row(name, ours.get(name), theirs.get(name), calls=(our_calls.get(name), their_calls.get(name)))
        for name in {**theirs, **ours}
    ]


def _by_change(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -abs(row.change))


def _notable(rows: list[Row], whole: Row) -> list[Row]:
    """The profiler may have seen only a part of the difference, so the share is of that part."""
    seen = min(whole.change, sum(row.change for row in rows if row.change > 0))
    return [row for row in rows if row.text and seen > 0 and row.change >= _NOTABLE_SHARE * seen]
