"""Deriving a result from a journal. Verdicts are added by the analysis."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, cast

from mlflow_bench.record.events import (
    Annotation,
    CaseEvent,
    Cause,
    Doubted,
    End,
    Event,
    Extended,
    Header,
    LargestFound,
    Look,
    MemoryPeaks,
    NodeJoined,
    OnlyPrepared,
    Operators,
    PlannedCase,
    PlannedVariant,
    RankCount,
    Restarted,
    Resumed,
    RoundEnd,
    RoundsChosen,
    Schedule,
    Skip,
    Status,
    StepTimed,
    Table,
    Tracked,
    TrialEnd,
    TrialEvent,
    TrialStart,
    Tried,
    Unprepared,
    VariantEvent,
    Warned,
)
from mlflow_bench.record.metrics import Metric, Metrics
from mlflow_bench.record.params import spell
from mlflow_bench.record.settings import ROLES, Role, logged, name_beside
from mlflow_bench.results.model import Largest, Result, Round, VariantResult
from mlflow_bench.results.slurm import last_job, on_nodes
from mlflow_bench.results.stored import upgraded
from mlflow_bench.results.summary import fingerprint, lost_values, omissions, summarize
from mlflow_bench.results.trial_record import EventsByKind, TrialRecord


def replay(events: Iterable[Event]) -> Result:
    of_benchmark = EventsByKind()
    of_variants: dict[int, EventsByKind] = defaultdict(EventsByKind)
    trials: dict[int, TrialRecord] = defaultdict(TrialRecord)
    end, is_extended = None, False
    for event in events:
        match event:
            case StepTimed():
                trials[event.trial].steps.add(event)
            case TrialEvent(trial=number) | Annotation(trial=int(number)):
                trials[number].add(event)
            case VariantEvent(variant=number) | Annotation(variant=int(number)):
                of_variants[number].add(event)
            case Restarted():
                void = [
                    n for n, each in trials.items() if each.all(TrialStart) and each.start.variant in event.variants
                ]
                trials = defaultdict(TrialRecord, {n: each for n, each in trials.items() if n not in void})
            case Extended():
                is_extended = True
                for number in (each for each in event.variants if of_variants[each].all(Look)):
                    of_variants[number].add(Look(0, event.variants, 0, variants=event.variants))
            case CaseEvent() | Annotation():
                for number in event.variants:
                    of_variants[number].add(event)
            case RoundEnd():
                for number in event.trials:
                    trials[number].whole = True
            case Resumed():
                trials = defaultdict(TrialRecord, {number: each for number, each in trials.items() if each.whole})
                end = None
            case End():
                end = end or event
            case _:
                of_benchmark.add(event)
    header, tracked = of_benchmark.all(Header)[0], of_benchmark.last(Tracked)
    status = end.status if end else "interrupted"
    own: dict[int, list[TrialRecord]] = defaultdict(list)
    for trial in trials.values():
        trial.whole |= status == "finished"
        if trial.status != "discarded":
            own[trial.start.variant].append(trial)
    variants = {
        planned["id"]: _variant(header, case, planned, of_variants[planned["id"]], own[planned["id"]])
        for case in header.cases
        for planned in case["variants"]
    }
    if status == "finished" and any(each.status == "failed" for each in variants.values()):
        status = "failed"
    nodes = {f"node.{each.node}.{k}": v for each in of_benchmark.all(NodeJoined) for k, v in each.facts.items()}
    if header.settings.slurm:
        header = on_nodes(header, of_variants.values())
    result = Result(
        id=header.id,
        run_id=tracked.run_id if tracked else None,
        experiment_id=tracked.experiment_id if tracked else None,
        workload=header.workload,
        status=status,
        started_at=header.at,
        ended_at=end.at if end else None,
        settings=replace(header.settings, rounds="auto") if is_extended else header.settings,
        interleaved=not header.settings.slurm and any(each.all(Look) for each in of_variants.values()),
        margin=header.margin,
        provenance=header.provenance | nodes,
        warnings=header.warnings,
        largest=[
            _largest(variant, found, of_variants[number].all(Tried))
            for number, variant in variants.items()
            if (found := of_variants[number].last(LargestFound))
        ],
        variants=list(variants.values()),
    )
    return upgraded(result)


def _variant(
    header: Header,
    case: PlannedCase,
    planned: PlannedVariant,
    own: EventsByKind,
    trials: list[TrialRecord],
) -> VariantResult:
    """`own` are the variant's events that belong to no trial, such as those from preparing it."""
    settings, ranks = header.settings, own.first(RankCount)
    world_size = ranks.count if ranks else planned["settings"]["nproc"] * settings.nnodes
    planned, chosen = _at_largest(planned, own.last(LargestFound)), own.last(RoundsChosen)
    wanted = chosen.count if chosen else settings.rounds
    profiled = next((each for each in trials if each.start.profiled or each.start.round == wanted), TrialRecord())
    trials = [each for each in trials if each is not profiled]
    warnings = [event.message for source in (own, *trials) for event in source.all(Warned)]
    doubts = list(dict.fromkeys(event.reason for source in (own, *trials) for event in source.all(Doubted)))
    environments = [each.environment | each.facts for each in trials if each.status == "finished"]
    for name in ("threads", "blas", "start"):
        if len(seen := dict.fromkeys(each[name] for each in environments if name in each)) > 1:
            warnings.append(f"its rounds ran with different {name} ({' and '.join(seen)}), and are pooled all the same")
    if (profile_end := profiled.first(TrialEnd)) and profile_end.reason:
        warnings.append(f"there is no profile: {profile_end.reason}")
    declared = {name: Metric(**fields) for name, fields in header.metrics.items()}
    stages = list({stage: None for trial in trials for stage in trial.steps.stages})
    meanings = Metrics(declared, stages)
    prepared = {name: value for name, value in own.values.items() if math.isfinite(value)}
    rounds = [trial.to_round(world_size, settings.watts_per_core, prepared, meanings) for trial in trials]
    finished = [trial for trial in trials if trial.status == "finished"]
    first = next(iter(finished or trials), TrialRecord())
    provenance = own.environment | first.environment | own.facts | first.facts
    used = logged(planned["settings"] | vars(settings) | {"rounds": settings.rounds or "until settled"})
    for event in own.all(Schedule):
        used["schedule"], provenance["schedule_reason"] = event.schedule, event.reason
    if finished:
        memory = first.all(MemoryPeaks)
        used["device"] = memory[0].device if used["device"] in ("auto", "gpu") else used["device"]
        threads = provenance.get("threads", "")
        used["threads"] = int(threads) if threads.isdigit() else used["threads"]
        if names := sorted(card["name"] for event in memory for card in event.accelerators):
            provenance["accelerators_used"] = ", ".join(names)
    used["python"] = provenance.get("python_executable", used["python"])
    params = planned["params"] | {name_beside(name, planned["params"]): value for name, value in used.items()}
    params |= own.params | first.params

    samples: dict[str, list[float]] = defaultdict(list)
    for trial in finished:
        for name, values in trial.steps.samples.items():
            samples[name] += values
    metrics = prepared | summarize(rounds, samples, meanings)
    warnings += omissions(rounds, samples, meanings) + lost_values(own.values, prepared)
    for trial, summary in zip(trials, rounds, strict=True):
        warnings += lost_values(trial.values, summary.metrics) if trial.status == "finished" else []
    energy_source, no_energy_reason = _energy(finished)
    if energy_source is None and any(trial.energy_source for trial in finished):
        metrics = {name: value for name, value in metrics.items() if meanings.source(name) != "energy"}
    ignored = {name_beside(name, planned["params"]) for name in used if ROLES[name] is Role.NOTED}
    ignored |= {*header.fingerprint_ignores, *planned.get("left_at_default", ())}
    compared = {name: value for name, value in params.items() if name not in ignored}
    identity = _identity(header, compared, provenance) if finished else {}
    status, reason, cause = _status(own, trials, wanted)
    # A journal of version 0.1.0 has these only in the variant's name.
    known: dict[str, Any] = (
        {"preset": planned.get("preset"), "values": planned["values"]} if "values" in planned else {}
    )
    operators = profiled.first(Operators)
    return VariantResult(
        name=planned["name"],
        **known,
        searched=settings.largest,
        requested=planned.get("named", False),
        case=case["values"],
        case_label=case["label"],
        status=status,
        reason=reason,
        cause=cause,
        out_of_memory=cause == "memory",
        params=params,
        metrics=metrics,
        stages=stages,
        declared=declared,
        model_parameter=header.model_parameter,
        fingerprint=fingerprint(identity) if identity else None,
        identity=identity,
        memory_source=finished[0].memory_source if finished else None,
        energy_source=energy_source,
        no_energy_reason=no_energy_reason,
        provenance=provenance,
        packages=first.packages,
        warnings=list(dict.fromkeys(warnings)),
        doubts=doubts,
        operators_clock=operators.clock if operators else None,
        operators_ms=operators.times_ms if operators else {},
        profile=cast(Any, operators and operators.profile),
        tables={event.name: event.rows for event in first.all(Table) if not event.rank},
        looks=bool(own.all(Look)) and not isinstance(settings.rounds, int),
        pilot_rounds=chosen.pilot if chosen else None,
        rounds=[_with_token_rates(each) for each in rounds],
    )


def _largest(variant: VariantResult, found: LargestFound, tries: list[Tried]) -> Largest:
    """A value at which a round then failed has not held."""
    return Largest(
        **variant.model_dump(include={"name", "case", "case_label"}),
        parameter=found.parameter,
        value=None if variant.status == "failed" else found.value,
        limit=found.limit,
        tried=[(each.value, each.problem is None) for each in tries],
        figures=[(each.value, each.metrics) for each in tries if each.metrics],
    )


def _at_largest(planned: PlannedVariant, found: LargestFound | None) -> PlannedVariant:
    """As if the value that the search found had been given."""
    if found is None or found.value in (None, planned["params"][found.parameter]):
        return planned
    left = [name for name in planned.get("left_at_default", ()) if name != found.parameter]
    return {**planned, "params": planned["params"] | {found.parameter: found.value}, "left_at_default": left}


def _with_token_rates(trial: Round) -> Round:
    if "tokens" not in trial.steps:
        return trial
    pairs = zip(trial.steps["tokens"], trial.steps["time_ms"], strict=True)
    rates = [1000 * count / ms if count is not None and not count < 0 and ms else None for count, ms in pairs]
    return trial.model_copy(update={"steps": trial.steps | {"tokens_per_s": rates}})


def _status(
    own: EventsByKind, trials: list[TrialRecord], wanted: int | str | None
) -> tuple[Status, str | None, Cause | None]:
    if unprepared := own.first(Unprepared):
        return "failed", f"preparing failed: {unprepared.reason}", unprepared.cause
    if skip := own.first(Skip):
        return "skipped", skip.reason, None
    if own.first(OnlyPrepared):
        return "finished", "only prepared, as was asked", None
    if (found := own.last(LargestFound)) and found.value is None:
        cause = tried.cause if (tried := own.last(Tried)) else None
        return "failed" if found.failed else "skipped", f"no {found.parameter} fits ({found.limit})", cause
    for each in trials:
        if each.status in ("failed", "skipped") and (end := each.first(TrialEnd)):
            return each.status, end.reason, end.cause
    done, look, job = sum(each.status == "finished" for each in trials), own.last(Look), last_job(own)
    if done and (not look.going_on if look else done == wanted):
        return "finished", None, None
    stopped = f"stopped after {done}{f' of {wanted}' if isinstance(wanted, int) else ''} rounds"
    cause = "memory" if job and job.state == "OUT_OF_MEMORY" else None
    return "interrupted", f"{stopped}: {job.reason}" if job and job.reason else stopped, cause


def _energy(finished: list[TrialRecord]) -> tuple[str | None, str | None]:
    """The source that all rounds share, or why there is none."""
    if not finished:
        return None, "no trial finished"
    for trial in finished:
        if trial.energy_source is None:
            return None, trial.no_energy_reason
    if len({trial.energy_source for trial in finished}) > 1:
        return None, "the rounds were measured by different sensors"
    return finished[0].energy_source, None


def _identity(header: Header, params: dict[str, Any], provenance: dict[str, str]) -> dict[str, Any]:
    facts = header.provenance | provenance
    kept = ("cpu", "cpu_count", "accelerators_used", "model_revision", "data_digest", "code")
    return {
        "workload": header.workload,
        **{f"params.{name}": spell(value) for name, value in params.items()},
        **{name: facts[name] for name in kept if name in facts},
    }
