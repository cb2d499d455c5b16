"""Finding the largest value of a parameter with which a variant runs and keeps its limits.

Each value is prepared and tried in fresh processes, with a journal of its own. Only how it went is kept.
"""

import math
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from mlflow_bench.analysis.gate import check_names
from mlflow_bench.analysis.judge import judge
from mlflow_bench.errors import DiskFull, Refusal
from mlflow_bench.limits import Budget, ranking_limits
from mlflow_bench.plan.model import CasePlan, Plan, VariantPlan
from mlflow_bench.probes.host import available_memory_mib
from mlflow_bench.record.events import LargestFound, Tried, Warned
from mlflow_bench.record.metrics import samples_needed, split_statistic
from mlflow_bench.report import words
from mlflow_bench.results.journal import Journal, read_journal
from mlflow_bench.results.layout import Layout
from mlflow_bench.results.model import Result, VariantResult
from mlflow_bench.results.replay import replay
from mlflow_bench.results.soundness import breaches, problems
from mlflow_bench.runner.context import Context
from mlflow_bench.runner.header import header_of
from mlflow_bench.runner.preparation import prepare
from mlflow_bench.runner.trial_run import TrialRun
from mlflow_bench.temporary import TemporaryFolder

HIGHEST = 2**20
# A value that need not be whole is found to within this share, and no further below its start than this.
_CLOSE, _LEAST_SHARE = 0.04, 1 / 16
# What a try must leave free on the host. A process can take several hundred MiB between two looks.
_RESERVE_SHARE = 0.1
_LEAST_RESERVE_MIB = 1024


class _HostIsFull(Exception):
    pass


def next_value(fits: Mapping[float, bool], start: float, lowest: float, highest: float, *, whole: bool) -> float | None:
    """Double or halve until the answer lies between two values that were tried, then bisect. None at the end."""
    if not fits:
        return max(lowest, min(start, highest))
    good = max((value for value in fits if fits[value]), default=None)
    bad = min((value for value in fits if not fits[value]), default=None)
    if good is None:
        return max(min(fits) // 2 if whole else min(fits) / 2, lowest) if min(fits) > lowest else None
    if bad is None:
        return min(2 * good, highest) if good < highest else None
    if whole:
        return (good + bad) // 2 if bad - good > 1 else None
    return _rounded(math.sqrt(good * bad)) if bad > (1 + _CLOSE) * good else None


def find_largest(
    context: Context, case: CasePlan, variant: VariantPlan, earlier: list[Tried], end_s: float
) -> LargestFound:
    """It goes on from the `earlier` tries. After the time `end_s` it settles for a value that is known to fit."""
    name, whole = _searched(context.plan)
    start = variant.params[name] or (1 if whole else 1.0)
    lowest, highest = _bounds(context.plan, start)
    tries = {each.value: each for each in earlier}
    limit = f"{name} is not tried above {highest:,}"
    while True:
        fits = {value: each.problem is None for value, each in tries.items()}
        if (value := next_value(fits, start, lowest, highest, whole=whole)) is None:
            break
        if any(fits.values()) and time.monotonic() > end_s:
            limit = f"max_minutes ended the search, so a larger {name} may fit"
            context.journal.append(Warned(limit, variant=variant.id))
            return LargestFound(name, max(filter(fits.get, fits)), limit, variant=variant.id)
        context.progress.trying(variant, f"{name}={value}")
        tried = tries[value] = _try(context, case, variant.with_param(name, value), value)
        context.journal.append(tried)
        context.progress.tried(variant, _outcome(tried))
    best = max(filter(fits.get, fits), default=None)
    beyond = min((each for each in tries.values() if each.problem), key=lambda each: each.value, default=None)
    broke = beyond is not None and not beyond.too_large
    if beyond:
        limit = f"{name}={beyond.value}: {beyond.problem}"
    if broke and best is not None:
        context.journal.append(Warned(f"an error ended the search, and no limit: {limit}", variant=variant.id))
    return LargestFound(name, best, limit, failed=broke and best is None, variant=variant.id)


def step_back(
    context: Context, variant: VariantPlan, measured: VariantResult, earlier: Sequence[Tried]
) -> list[Tried | LargestFound]:
    """Give a smaller value, if a round has shown that the variant's does not hold. Each step doubles the distance."""
    name, whole = _searched(context.plan)
    value = variant.params[name]
    if not measured.rounds or not (tried := how_it_went(context.plan, measured, value, variant.id)).too_large:
        return []
    found = max((each.value for each in earlier if each.problem is None), default=value)
    lower = value - max(found - value, max(found * _CLOSE / 2, 1) if whole else found * _CLOSE)
    lowest = _bounds(context.plan, earlier[0].value if earlier else value)[0]
    lower = max(math.floor(lower) if whole else _rounded(lower), lowest)
    context.progress.trying(variant, f"{name}={value}")
    context.progress.tried(variant, f"it did not hold in the rounds: {tried.problem}")
    limit = f"{name}={value}: {tried.problem}"
    return [tried, LargestFound(name, lower if lower < value else None, limit, variant=variant.id)]


def _searched(plan: Plan) -> tuple[str, bool]:
    """The parameter's name, and whether it is a whole number."""
    name = str(plan.settings.largest)
    return name, plan.workload.parameters[name].kind != "float"


def _bounds(plan: Plan, start: float) -> tuple[float, float]:
    name, whole = _searched(plan)
    parameter = plan.workload.parameters[name]
    highest = min(parameter.maximum or HIGHEST, HIGHEST)
    if whole:
        return max(int(parameter.minimum or 1), 1), int(highest)
    return float(max(parameter.minimum or 0, start * _LEAST_SHARE)), float(highest)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _limits(plan: Plan) -> list[Budget]:
    """A try has no baseline to be scored against, so the limits on quality are left to the ranking."""
    return [each for each in ranking_limits(plan.settings) if not plan.workload.meanings[each.metric].quality]


def how_it_went(plan: Plan, measured: VariantResult, value: float, variant: int) -> Tried:
    if measured.status != "finished":
        too_large = measured.status == "skipped" or measured.cause in ("memory", "refusal")
        return Tried(value, measured.reason, too_large, measured.cause, variant=variant)
    found = [*problems(None, measured), *breaches(_limits(plan), measured, in_any_round=True)]
    figures = _of_load(measured) if measured.meanings.is_under_load else {}
    too_large = any(each.kind != "few_samples" for each in found)
    return Tried(value, words.reasons(found) or None, too_large, metrics=figures, variant=variant)


def _of_load(measured: VariantResult) -> dict[str, float]:
    """Pick the headline times and rates, with those percentiles that have enough samples."""
    figures = {}
    for name, value in measured.metrics.items():
        base = split_statistic(name)[0]
        meaning, samples = measured.meanings[base], measured.fewest_samples(base) or 1
        if meaning.headline and (meaning.is_time or meaning.merge == "rate") and samples >= samples_needed(name):
            figures[name] = value
    return figures


def _outcome(tried: Tried) -> str:
    figures = [f"{name} {words.number(value)}" for name, value in tried.metrics.items() if not split_statistic(name)[1]]
    return tried.problem or (f"it fits ({', '.join(figures[:4])})" if figures else "it fits")


def _try(context: Context, case: CasePlan, variant: VariantPlan, value: float) -> Tried:
    within = ",".join(map(str, _limits(context.plan)))
    settings = replace(
        context.plan.settings, rounds=1, largest=None, gate=None, rank_by=None, slurm=None, within=within
    )
    plan = replace(context.plan, cases=(CasePlan("", case.values, (variant,)),), settings=settings)
    with TemporaryFolder() as folder, closing(Journal(Layout(folder).journal)) as journal:
        aside = replace(
            context, plan=plan, layout=Layout(folder), scratch=folder, journal=journal, check=_guard(context.check)
        )
        try:
            result = _run_once(aside, variant)
        except DiskFull:
            raise
        except (Refusal, _HostIsFull) as error:
            return Tried(
                value, str(error), True, "refusal" if isinstance(error, Refusal) else "memory", variant=variant.id
            )
        if result.variants[0].status != "finished":
            for output in aside.layout.outputs.rglob("*.txt"):
                _keep(output, context.layout.search_output(variant.id, value, output.stem))
        elif len(context.plan.cases) == 1:
            check_names(result)
    return how_it_went(plan, judge(result).variants[0], value, variant.id)


def _run_once(context: Context, variant: VariantPlan) -> Result:
    context.journal.append(header_of(context.plan, context.layout))
    prepared = prepare(context, quietly=True)
    if variant.id in prepared:
        context.forker.choose([variant])
        trial = TrialRun(context, 0, variant, 0, prepared[variant.id])
        try:
            trial.run_to_end(lambda: _offer_to_kernel(trial))
        finally:
            trial.abort("interrupted")
        assert trial.ending is not None
        context.journal.append(trial.ending.event())
    return replay(read_journal(context.layout.journal))


def _guard(check: Callable[[], None]) -> Callable[[], None]:
    """A GPU refuses memory that it lacks. A host swaps, or kills any program, so the try is ended before that."""
    free_mib = available_memory_mib() or 0.0
    reserve_mib = min(max(_RESERVE_SHARE * free_mib, _LEAST_RESERVE_MIB), free_mib / 2)

    def guarded() -> None:
        check()
        if (now_mib := available_memory_mib()) is not None and now_mib < reserve_mib:
            raise _HostIsFull(f"out of memory (it was ended with under {reserve_mib:,.0f} MiB left on the host)")

    return guarded


def _offer_to_kernel(trial: TrialRun) -> None:
    """Should Linux run out all the same, it kills this trial first."""
    for pid in trial.pids:
        with suppress(OSError):
            Path(f"/proc/{pid}/oom_score_adj").write_text("1000")


def _keep(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
