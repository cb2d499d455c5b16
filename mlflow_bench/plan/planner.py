"""From a request to a plan. Everything that can be refused without a framework is refused here."""

import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from typing import Any

from mlflow_bench import redaction
from mlflow_bench.errors import Refusal, suggest
from mlflow_bench.limits import parse_gate, percentage
from mlflow_bench.plan import checks, commits
from mlflow_bench.plan.expansion import Overrides, check_size, last, make_cases, make_variants, read_axes
from mlflow_bench.plan.gpu_defaults import gpu_options
from mlflow_bench.plan.inspector import ImportFailure, Inspector, find_interpreter
from mlflow_bench.plan.model import CasePlan, Plan, VariantPlan, WorkloadSpec
from mlflow_bench.plan.options import STRUCTURE, RawOptions, RawValue, axes, coerce, from_code, items, normalize
from mlflow_bench.plan.request import Request
from mlflow_bench.plan.vocabulary import Vocabulary
from mlflow_bench.record.params import spell
from mlflow_bench.record.settings import Settings, TrialSettings


def plan_from_arguments(arguments: Sequence[str], *, recorded: bool = False) -> Plan:
    """`arguments` are those of `mlflow-bench run`: a target, then options."""
    return make_plan(Request.from_arguments(arguments), recorded=recorded)


def make_plan(request: Request, *, recorded: bool = False) -> Plan:
    """Arguments that a benchmark has `recorded` already hold whatever defaults it took for its GPU."""
    target, suite = request.resolve()
    command_line = dict(request.options)
    with ExitStack() as stack:
        inspector, workload = _inspect(stack, target, [suite, command_line])
        words = Vocabulary(workload)
        if request.passed_through:
            _pass_through(workload, command_line, request.passed_through)
        defaults = words.rename(from_code(workload.settings, f"{workload.name}'s defaults").value)
        layers = [defaults, *(_translate(inspector, target, words, layer) for layer in (suite, command_line))]
        plan = _assemble(workload, words, layers, request)
        if not recorded and (added := gpu_options(plan, words, layers[1:], inspector)):
            layers.insert(1, from_code(added).value)
            plan = replace(_assemble(workload, words, layers, request.with_values(added)), gpu_options=added)
        checks.check_settings(plan)
        checks.check_with_workload(plan, inspector)
        plan = commits.locate(plan, inspector)
        plan = replace(plan, cases=tuple(_with_environments(case, inspector, target) for case in plan.cases))
        preloads = {each.id: inspector.preload(target, each.params) for case in plan.cases for each in case.variants}
    return replace(plan, preloads={number: modules for number, modules in preloads.items() if modules})


def _with_environments(case: CasePlan, inspector: Inspector, target: str) -> CasePlan:
    variants = (replace(each, environment=inspector.environment(target, each.params)) for each in case.variants)
    return replace(case, variants=tuple(variants))


def _inspect(stack: ExitStack, target: str, layers: list[RawOptions]) -> tuple[Inspector, WorkloadSpec]:
    """A file that imports its framework at the top may load only under the trials' interpreter."""
    inspector = stack.enter_context(Inspector())
    try:
        return inspector, inspector.describe(target)
    except ImportFailure:
        python = _find_python(RawValue(layers[0] | layers[1]))
        if python is None:
            raise
    inspector = stack.enter_context(Inspector(find_interpreter(python)))
    return inspector, inspector.describe(target)


def _find_python(given: RawValue) -> str | None:
    """The first interpreter that is named anywhere in the options."""
    if isinstance(given.value, list):
        return next(filter(None, map(_find_python, given.value)), None)
    for name, each in given.value.items() if isinstance(given.value, dict) else ():
        if name.rpartition(".")[2] in ("python", "bench_python") and each.value:
            return str(items(each, name)[0].value)
        if found := _find_python(RawValue(axes(each, name)) if name in ("vary", "matrix") else each):
            return found
    return None


def _pass_through(workload: WorkloadSpec, options: RawOptions, flags: Sequence[str]) -> None:
    if workload.passthrough is None:
        raise Refusal(f"{workload.name} passes nothing through; remove `--`, and give parameters as --name value")
    earlier = options.get(workload.passthrough, RawValue("")).value
    options[workload.passthrough] = RawValue(f"{earlier} {shlex.join(flags)}".strip())


def _translate(inspector: Inspector, target: str, words: Vocabulary, options: RawOptions) -> RawOptions:
    """The options under their canonical names, as the workload rewrote them."""
    options = words.rename(options)
    texts = {
        name: "" if isinstance(given.value, (list, dict)) else spell(given.value) for name, given in options.items()
    }
    if not texts:
        return options
    where = next(iter(options.values())).where.partition(", line")[0]
    try:
        rewritten = inspector.translate(target, texts)
    except Refusal as refusal:
        raise RawValue(None, where).refuse(str(refusal)) from None
    kept = {name: given for name, given in options.items() if rewritten.get(name) == texts.get(name)}
    return kept | words.rename(
        {name: RawValue(text, where) for name, text in rewritten.items() if texts.get(name) != text}
    )


def _assemble(workload: WorkloadSpec, words: Vocabulary, layers: list[RawOptions], request: Request) -> Plan:
    defaults = {
        name: coerce(each, from_code(each.default, f"{workload.name}'s defaults"))
        if each.default is not None and (each.kind != "str" or each.many)
        else each.default
        for name, each in words.per_trial.items()
        if not each.required
    }
    given_settings = {
        setting.name: coerce(setting, given)
        for layer in layers
        for name, given in layer.items()
        if (setting := words.settings.get(name))
    }
    settings = Settings(**given_settings)
    if settings.largest:
        searched = _searched_parameter(workload, settings.largest)
        settings = replace(settings, largest=searched)
        if searched in workload.matrix:  # The search takes the place of the workload's own axis.
            defaults[searched] = min(workload.matrix[searched])
            workload = replace(workload, matrix={k: v for k, v in workload.matrix.items() if k != searched})
    base: dict[str, Any] = {}
    for layer in layers:
        for name, given in layer.items():
            if name in words.per_trial:
                if name not in workload.matrix:
                    base[name] = coerce(words.per_trial[name], given)
            elif name not in words.settings and name not in STRUCTURE and "." not in name:
                raise words.unknown(name, given)
    vary = read_axes(words, last(layers, "vary"), "vary")
    if settings.largest in vary:
        raise Refusal(f"largest searches for {settings.largest}, so vary cannot set it; keep it in one")
    cases = make_cases(workload, words, layers, vary)
    variants = make_variants(workload, words, layers, vary)
    check_size(len(cases) * len(variants))
    numbers = count()
    planned = []
    for case in cases:
        own = [
            _variant(workload, words, next(numbers), each, defaults, base | case.values | each.values)
            for each in variants
        ]
        planned.append(CasePlan(case.name, case.values, tuple(own)))
    warnings = _without_effect(workload, layers[-1], cases, variants) + _secrets(planned)
    margin = percentage(settings.margin, "margin")
    warnings += checks.thin_percentiles(settings, planned)
    return Plan(
        workload, tuple(planned), settings, margin, parse_gate(settings.gate).thresholds, request.arguments, warnings
    )


def _searched_parameter(workload: WorkloadSpec, written: str) -> str:
    """The name that `largest` means."""
    counts = {
        normalize(name): name
        for name, each in workload.parameters.items()
        if each.kind == "int" and not (each.many or each.choices)
    }
    aliases = {normalize(alias): normalize(name) for alias, name in workload.aliases.items()}
    if found := counts.get(aliases.get(normalize(written), normalize(written))):
        return found
    hint = suggest(written, counts.values()) if counts else "it has none"
    raise Refusal(f"largest needs a parameter of {workload.name} that is a whole number, not {written!r}; {hint}")


def _variant(
    workload: WorkloadSpec,
    words: Vocabulary,
    number: int,
    variant: Overrides,
    defaults: dict[str, Any],
    overrides: dict[str, Any],
) -> VariantPlan:
    chosen = defaults | overrides
    if missing := [each for each in workload.parameters if each not in chosen]:
        raise Refusal(f"{workload.name} has no default for {missing[0]}; give --{missing[0]} VALUE")
    settings = TrialSettings(**{each.name: chosen[name] for name, each in words.trial_settings.items()})
    settings = replace(settings, device=checks.check_device(settings.device))
    if settings.python:
        settings = replace(settings, python=find_interpreter(settings.python))
    params = {each: chosen[each] for each in workload.parameters}
    left_at_default = tuple(
        name
        for name, each in workload.parameters.items()
        if each.fingerprint == "unless_default" and params[name] == defaults.get(name)
    )
    set_by_user = tuple(filter(overrides.__contains__, params))
    return VariantPlan(
        number,
        variant.name,
        variant.named,
        params,
        settings,
        set_by_user,
        left_at_default=left_at_default,
        preset=variant.preset,
        values=variant.varied,
    )


def _without_effect(
    workload: WorkloadSpec, command_line: RawOptions, cases: list[Overrides], variants: list[Overrides]
) -> list[str]:
    return [
        f"{name}={spell(given.value)} has no effect: every {kind} sets {name}, and a {kind} outranks the command line"
        for name, given in command_line.items()
        for kind, group in (("case", cases), ("variant", variants))
        if name not in workload.matrix and all(name in each.values for each in group)
    ]


def _secrets(cases: list[CasePlan]) -> list[str]:
    found = {}
    for case in cases:
        for variant in case.variants:
            for name, value in variant.params.items():
                redaction.remember(name, value)
                if redaction.looks_secret(name, value):
                    found[name] = (
                        f"{name} looks like a secret. It is masked in what mlflow-bench stores, but `mlflow run` "
                        "logs its parameters itself; pass secrets in environment variables"
                    )
    return list(found.values())
