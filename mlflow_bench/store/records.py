"""What a result looks like in MLflow: tags, params and metric points. It needs no mlflow itself."""

import math
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from statistics import fmean

from mlflow_bench.record.metrics import split_statistic
from mlflow_bench.record.params import FILE_FACT, spell
from mlflow_bench.report import document, markdown, words
from mlflow_bench.report.ranking import Row, rows_of
from mlflow_bench.results.model import GateCheck, Result, Round, VariantResult
from mlflow_bench.results.soundness import unequal_work, work_unit
from mlflow_bench.store.defaults import TAGGED_PACKAGES

Point = tuple[str, float, int, int]
_LONGEST_TAG = 5000
_LONGEST_PARAM = 6000
ANSWER_TAG, GATE_TAG = "bench.answer", "bench.gate"
# With a dot, which the facts that a workload describes cannot have.
PLACE_TAG, MARKS_TAG = "bench.rank.place", "bench.rank.marks"
IGNORED_TAG, BETTER_TAG = "bench.fingerprint.ignores", "bench.metrics.better"
HEADLINE_TAG, STAGES_TAG, SAMPLES_TAG = "bench.metrics.headline", "bench.metrics.stages", "bench.metrics.samples"
VARIED_TAG, SEARCHED_TAG, DOUBT_TAG = "bench.params.varied", "bench.params.searched", "bench.figures.doubt"
OUTPUT_TAG = "bench.figures.output_differs"
_WORST_GATE_FIRST = ("tripped", "unjudged", "inconclusive", "passed")
_MOST_HEADLINES = 12
# The artifact folder with the benchmark's files, where they are not at the top.
FOLDER_TAG = "bench.artifacts"
RUN_STATUS = {"finished": "FINISHED", "skipped": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}


def milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(1000 * seconds)


def parent_tags(result: Result) -> dict[str, str]:
    tags = _common_tags(result) | {"bench.role": "benchmark", "bench.status": result.status}
    if warnings := words.warnings(result):
        tags["bench.warnings"] = "\n".join(warnings)
    if answers := document.answer_lines(result):
        tags[ANSWER_TAG] = answers[0].text
    if result.conclusions:
        tags["bench.verdict"] = _one_verdict({each.overall for each in result.conclusions})
    if result.gates:
        tags[GATE_TAG] = min((each.outcome for each in result.gates), key=_WORST_GATE_FIRST.index)
    if best := [row.variant for row in _rows(result) if row.is_best]:
        titles = (
            each.title + (f" ({words.OUTPUT_DIFFERS})" if result.differs_in_output(each) else "") for each in best
        )
        tags["bench.best"] = "; ".join(titles)
        if result.best and (tied := sum(bool(each.tied) for each in result.ranking)):
            tags["bench.best.tied"] = str(tied)
    return _cut(tags | {"mlflow.note.content": markdown.render(document.description(result))})


def parent_points(result: Result) -> Iterator[Point]:
    best = None if result.status == "interrupted" else result.best
    for name in headlines(result):
        if best and name in best.metrics:
            yield f"best/{name}", best.metrics[name], last_time_ms(result), 0


def headlines(result: Result) -> list[str]:
    """The metrics that stand for a configuration, most telling first."""
    measured = {name: each.meanings[name] for each in result.variants for name in each.metrics}
    first = [result.rank_by, *(result.pareto_of or ()), *(name for name, each in measured.items() if each.headline)]
    return [name for name in dict.fromkeys(first) if name in measured][:_MOST_HEADLINES]


def _rows(result: Result) -> list[Row]:
    """The ranked rows, but not before all have had their turn."""
    return [] if result.excerpt or result.status == "interrupted" else [row for row in rows_of(result) if row.ranked]


def _one_verdict(verdicts: set[str]) -> str:
    """Of many pairs. It is `better` only if each of them is better or the same."""
    telling = verdicts - {"same"} or verdicts
    if telling == {"worse", "inconclusive"}:
        return "worse"
    return telling.pop() if len(telling) == 1 else "mixed"


def opening_tags(result: Result, variant: VariantResult | None = None) -> dict[str, str]:
    """What is known before anything is measured."""
    own = _names(variant) if variant else {"role": "benchmark"}
    return _cut(_common_tags(result) | {f"bench.{name}": value for name, value in own.items() if value})


def variant_tags(result: Result) -> list[dict[str, str]]:
    """For each variant, in the result's order."""
    rows, ranks = _rows(result), {}
    for row in rows if len(rows) > 1 else ():
        # With leading zeros, as MLflow sorts a tag as text.
        ranks[id(row.variant)] = {PLACE_TAG: str(row.place).zfill(len(str(len(rows)))), MARKS_TAG: row.marks}
    return [_tags_of(result, each, ranks.get(id(each), {})) for each in result.variants]


def _tags_of(result: Result, variant: VariantResult, rank: dict[str, str]) -> dict[str, str]:
    conclusions = [c for c in result.conclusions if (c.case_label, c.candidate) == (variant.case_label, variant.name)]
    own = (
        variant.provenance
        | _names(variant)
        | {
            "status": variant.status,
            "reason": variant.reason,
            "fingerprint": variant.fingerprint,
            "memory": variant.memory_source,
            "energy": variant.energy_source or f"none: {variant.no_energy_reason or 'not measured'}",
            "warnings": "\n".join(variant.warnings),
            "gate": "tripped" if tripped(result.gates, variant) else None,
            "verdict": conclusions[0].overall if conclusions else None,
            **{f"package.{name}": variant.packages.get(name) for name in TAGGED_PACKAGES},
        }
    )
    commit = (
        {"mlflow.source.git.commit": variant.provenance["git_commit"]} if "git_commit" in variant.provenance else {}
    )
    tags = {f"bench.{name}": value for name, value in own.items()} | rank | _reading_tags(variant)
    tags[OUTPUT_TAG] = "true" if result.differs_in_output(variant) else None
    return _cut(_common_tags(result) | {name: value for name, value in tags.items() if value} | commit)


def _reading_tags(variant: VariantResult) -> dict[str, str]:
    """What history and the leaderboard cannot tell from a run's params and metrics."""
    distributions = [name for name in variant.metrics if f"{name}_p99" in variant.metrics]
    declared = variant.declared.items()
    listed = {
        IGNORED_TAG: [name for name in variant.params if variant.identity and f"params.{name}" not in variant.identity],
        BETTER_TAG: [f"{name}={each.better}" for name, each in declared if each.better],
        HEADLINE_TAG: [f"{name}={spell(each.headline)}" for name, each in declared if each.headline is not None],
        SAMPLES_TAG: [f"{name}={variant.fewest_samples(name) or 0}" for name in distributions or ["step_ms"]],
        STAGES_TAG: variant.stages,
        VARIED_TAG: list(variant.values),
        SEARCHED_TAG: [variant.searched or ""],
        DOUBT_TAG: variant.doubts[:1],
    }
    return {tag: ",".join(entries) for tag, entries in listed.items()}


def tripped(gates: Sequence[GateCheck], variant: VariantResult) -> bool:
    return any((g.outcome, g.case_label, g.candidate) == ("tripped", variant.case_label, variant.name) for g in gates)


def params(variant: VariantResult) -> dict[str, str]:
    return {name: spell(value)[:_LONGEST_PARAM] for name, value in variant.params.items()}


def datasets(variants: Sequence[VariantResult]) -> list[tuple[str, str, str]]:
    """List the name, digest and source of each dataset, cut to MLflow's limits.

    An input cannot be taken back, so it waits for the variant's end: until then, a search may change its data.
    """
    found = []
    for facts in (each.provenance for each in variants if each.status != "interrupted"):
        if digest := facts.get("data_digest"):
            source = facts.get("data_source", "data")
            name = PurePath(source).name if source.startswith(("/", ".", "~")) else source
            found.append(((name or source)[-500:], digest.rpartition(":")[2][:36], fit(source)))
    return list(dict.fromkeys(found))


def last_time_ms(result: Result) -> int:
    """When it ended, or was last heard of."""
    rounds = [each for variant in result.variants for each in variant.rounds]
    heard = [
        result.started_at,
        *(at for each in rounds for at in (each.started_at, each.ended_at, *each.steps_at[-1:])),
    ]
    return milliseconds(result.ended_at or max(filter(None, heard), default=0.0)) or 0


def summary_points(result: Result, variant: VariantResult) -> Iterator[Point]:
    """Key, value, time and step. Points depend on the result alone, so sending them again changes nothing."""
    ended = last_time_ms(result)
    yield from ((name, value, ended, 0) for name, value in variant.metrics.items())
    pair = (variant.case_label, variant.name)
    own = [c for c in result.comparisons if (c.case_label, c.candidate) == pair and c.method != "history"]
    for each in document.headlines(own) if result.status != "interrupted" else ():
        if each.ratio is not None:
            yield f"ratio/{each.metric}", each.ratio, ended, 0
            for end, value in zip(("low", "high"), each.ci or (), strict=False):
                yield f"ratio/{each.metric}_ci_{end}", value, ended, 0


def round_points(result: Result, variant: VariantResult, trial: Round) -> Iterator[Point]:
    began = milliseconds(result.started_at) or 0
    metrics = variant.meanings
    # First, as MLflow's side-by-side page plots the last point of a run's first metric: here, the verdict's figure.
    for name, value in _running_mean(result, variant, trial):
        yield f"round/{name}_running_mean", value, milliseconds(trial.ended_at) or began, trial.round
    for name, value in trial.metrics.items() if trial.status == "finished" and trial.whole else ():
        if metrics[name].is_judged and split_statistic(name)[1] not in ("min", "max", "p50"):
            yield f"round/{name}", value, milliseconds(trial.ended_at) or began, trial.round
    first = trial.round * (variant.params.get("steps") or 0)
    times = [milliseconds(at) or began for at in trial.steps_at]
    for name, column in trial.steps.items():
        for index, logged in enumerate(column):
            if logged is not None:
                # MLflow would store an infinity as 1.8e308, which reads like a measurement.
                value = logged if math.isfinite(logged) else math.nan
                yield f"step/{name}", value, times[index] if times else began, first + index
    for name, samples in trial.system.items():
        earlier = sum(len(each.system.get(name, ())) for each in variant.rounds if each.round < trial.round)
        for index, (at, value) in enumerate(samples, earlier):
            yield f"system/{name}", value, milliseconds(at) or began, index


def _running_mean(result: Result, variant: VariantResult, trial: Round) -> Iterator[tuple[str, float]]:
    """The speed up to this round: per step, or per unit of work where the variants' steps cannot be compared."""
    others = [each for each in result.variants if each.case_label == variant.case_label and each.metrics]
    unit = work_unit(variant) if variant.meanings.is_under_load else unequal_work(*others)
    name = f"{unit}_per_s" if unit else "step_ms"
    values, times = variant.by_round(name), variant.by_round("step_ms")
    so_far = [number for number in values if number <= trial.round and times.get(number)]
    if trial.whole and trial.round in so_far:
        yield name, fmean([values[n] for n in so_far], [times[n] for n in so_far] if unit else None)


def _names(variant: VariantResult) -> dict[str, str]:
    model = variant.provenance.get("model") or variant.model
    return {"role": "variant", "variant": variant.name, "case": variant.case_label, "model": model}


def _common_tags(result: Result) -> dict[str, str]:
    tags = {f"bench.{name}": value for name, value in result.provenance.items()}
    tags |= {"bench.schema": str(result.schema_version), "bench.id": result.id, "bench.workload": result.workload}
    if models := dict.fromkeys(filter(None, (each.model for each in result.variants))):
        tags["bench.model"] = ", ".join(models)
    for ours, theirs in (("user", "mlflow.user"), ("git_commit", "mlflow.source.git.commit")):
        if ours in result.provenance:
            tags[theirs] = result.provenance[ours]
    return tags


def description(text: str) -> str:
    return fit(markdown.escape(text))


def fit(text: str) -> str:
    """Cut to what a tag holds."""
    more = " ... (see result.json)"
    return text if len(text) <= _LONGEST_TAG else text[: _LONGEST_TAG - len(more)] + more


def _cut(tags: dict[str, str]) -> dict[str, str]:
    """Files' digests are only in the result, since a path need not be a valid key."""
    return {name: fit(text) for name, text in tags.items() if not name.startswith(f"bench.{FILE_FACT}")}
