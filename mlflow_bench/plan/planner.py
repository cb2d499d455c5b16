"""From a request to a plan. Everything that can be refused without a framework is refused here."""

import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from typing import Any

from mlflow_bench import redaction
from mlflow_bench.errors import Refusal
from mlflow_bench.limits import percentage
from mlflow_bench.plan import checks, commits
from mlflow_bench.plan.defaults import adapted, gpu_options
from mlflow_bench.plan.expansion import Overrides, check_size, last, make_cases, make_variants, read_axes
from mlflow_bench.plan.inspector import ImportFailure, Inspector, find_interpreter
from mlflow_bench.plan.model import CasePlan, Earlier, Parameter, Plan, VariantPlan, WorkloadSpec
from mlflow_bench.plan.options import STRUCTURE, RawOptions, RawValue, axes, coerce, from_code, items, to_code
from mlflow_bench.plan.placeholders import Placeholders, names_in
from mlflow_bench.plan.request import Request
from mlflow_bench.plan.vocabulary import Vocabulary
from mlflow_bench.record.params import file_digest, spell
from mlflow_bench.record.settings import Settings, TrialSettings
from mlflow_bench.worker.loading import split_target


def plan_from_arguments(arguments: Sequence[str], *, recorded: bool = False) -> Plan:
    """`arguments` are those of `mlflow-bench run`: a target, then options."""
    return make_plan(Request.from_arguments(arguments), recorded=recorded)


def make_plan(request: Request, *, recorded: bool = False, earlier: Earlier | None = None) -> Plan:
    """Arguments that a benchmark has `recorded` already hold whatever defaults it took for its GPU."""
    earlier = earlier or Earlier()
    target, suite = request.resolve(earlier.place)
    command_line = dict(request.options)
    with ExitStack() as stack:
        inspector, workload = _inspect(stack, target, [suite, command_line], earlier)
        if request.passed_through:
            _pass_through(workload, command_line, request.passed_through)
        workload = _with_placeholders(workload, [suite, command_line])
        words = Vocabulary(workload)
        defaults = words.rename(from_code(workload.settings, f"{workload.name}'s defaults").value)
        redaction.remember("", [to_code(RawValue(each)) for each in (suite, command_line)])  # Before names are made.
        layers = [defaults, *(_translate(inspector, target, words, layer) for layer in (suite, command_line))]
        plan = _assemble(workload, layers, request)
        if not recorded and (added := gpu_options(plan, words, layers[1:], inspector)):
            layers.insert(1, from_code(added).value)
            plan = replace(_assemble(workload, layers, request.with_values(added)), gpu_options=added)
        if workload.adapts:
            settings, metrics = adapted(plan, inspector)
            layers[0] |= words.rename(from_code(settings, f"{workload.name}'s defaults").value)
            again = _assemble(replace(workload, metrics=workload.metrics | metrics), layers, request)
            plan = replace(again, arguments=plan.arguments, gpu_options=plan.gpu_options)
        checks.check_settings(plan)
        checks.check_with_workload(plan, inspector)
        plan = commits.locate(plan, inspector, earlier.commits)
        if plan.settings.save_code:
            commits.require_own_repository(plan)
        plan = replace(plan, cases=tuple(_with_environments(case, plan, inspector) for case in plan.cases))
        preloads = {
            each.id: inspector.preload(target, each.config_params) for case in plan.cases for each in case.variants
        }
    if request.suite:
        plan = replace(plan, suite_digest=file_digest(earlier.place(request.suite).read_bytes()))
    return replace(plan, preloads={number: modules for number, modules in preloads.items() if modules})


def _with_environments(case: CasePlan, plan: Plan, inspector: Inspector) -> CasePlan:
    """A parameter that is searched stays a placeholder in them, and is filled in for each try."""

    def environment(variant: VariantPlan) -> dict[str, str]:
        if (searched := plan.settings.largest) and searched in variant.placeholders.added:
            variant = variant.with_param(searched, f"{{{searched}}}")
        return inspector.environment(plan.workload.target, variant.config_params)

    return replace(case, variants=tuple(replace(each, environment=environment(each)) for each in case.variants))


def _with_placeholders(workload: WorkloadSpec, layers: list[RawOptions]) -> WorkloadSpec:
    """Accept whatever may be a placeholder as a parameter. Those that turn out to be none are refused later."""
    if not workload.placeholders:
        return workload
    own = [workload.settings, workload.variants, [workload.parameters[name].default for name in workload.placeholders]]
    words = Vocabulary(workload)
    added = {
        name: Parameter(name, "int|str", None, required=True, choices=[], optional=False, many=False, added=True)
        for name in names_in([*own, *(to_code(RawValue(layer)) for layer in layers)])
        if not words.knows(name) and name != "workload"
    }
    return replace(workload, parameters=workload.parameters | added)


def _inspect(
    stack: ExitStack, target: str, layers: list[RawOptions], earlier: Earlier
) -> tuple[Inspector, WorkloadSpec]:
    """A file that imports its framework at the top may load only under the trials' interpreter."""
    file = split_target(target)[0]
    variables = earlier.environment if file.lower().endswith(".py") else {}

    def under(python: str | None) -> tuple[Inspector, WorkloadSpec]:
        inspector = stack.enter_context(Inspector(python, variables))
        workload = inspector.describe(target)
        return inspector, replace(workload, file=file) if variables else workload

    try:
        return under(None)
    except ImportFailure:
        python = _find_python(RawValue(layers[0] | layers[1]))
        if python is None:
            raise
    return under(find_interpreter(python))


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


def _assemble(workload: WorkloadSpec, layers: list[RawOptions], request: Request) -> Plan:
    """`layers` are in order of precedence: first the workload's own defaults, last the command line."""
    words = Vocabulary(workload)
    given_settings = {
        setting.name: coerce(setting, given)
        for layer in layers
        for name, given in layer.items()
        if (setting := words.settings.get(name))
    }
    settings = Settings(**given_settings)
    if settings.largest:
        searched = checks.searched_parameter(words, settings.largest)
        settings, workload = replace(settings, largest=searched), _for_search(workload, searched, layers)
        words = Vocabulary(workload)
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
    given_names = {name for layer in layers[1:] for name in layer} | set(filter(None, [settings.largest]))
    maker = _VariantMaker(workload, words, settings, base, given_names, request.passed_through)
    planned = [CasePlan(case.name, case.values, tuple(maker.make(case, each) for each in variants)) for case in cases]
    checks.check_placeholders(workload, planned)
    # What follows `--` reaches every variant.
    overridden = {k: v for k, v in layers[-1].items() if not (request.passed_through and k == workload.passthrough)}
    warnings = _without_effect(workload, overridden, cases, variants) + _secrets(planned)
    margin = percentage(settings.margin, "margin")
    warnings += checks.thin_percentiles(settings, planned)
    return Plan(workload, tuple(planned), settings, margin, request.arguments, warnings)


def _for_search(workload: WorkloadSpec, name: str, layers: list[RawOptions]) -> WorkloadSpec:
    """Give the parameter that `largest` searches a number's type, and a value to start from."""
    parameter, matrix = workload.parameters[name], dict(workload.matrix)
    if name in matrix:  # The search takes the place of the workload's own axis.
        parameter = replace(parameter, default=min(matrix.pop(name)), required=False)
    if parameter.added:
        start = last(layers, name)
        kind = "float" if start and "." in spell(start.value) else "int"
        parameter = replace(parameter, kind=kind, default=1, required=False)
    elif parameter.kind == "int|str":
        parameter = replace(parameter, kind="int")
    return replace(workload, matrix=matrix, parameters=workload.parameters | {name: parameter})


class _VariantMaker:
    """`base` holds for every case and variant that does not set it. `given` are the user's own options."""

    def __init__(
        self,
        workload: WorkloadSpec,
        words: Vocabulary,
        settings: Settings,
        base: dict[str, Any],
        given: set[str],
        passed_through: Sequence[str],
    ) -> None:
        self._workload, self._words, self._base, self._given = workload, words, base, given
        self._passed_through = shlex.join(passed_through)
        self._judged_metrics = checks.judged_metrics(settings)
        self._ids = count()
        self._defaults = {
            name: coerce(each, from_code(each.default, f"{workload.name}'s defaults"))
            if each.default is not None and (each.kind != "str" or each.many)
            else each.default
            for name, each in words.per_trial.items()
            if not each.required
        }

    def make(self, case: Overrides, variant: Overrides) -> VariantPlan:
        workload, own = self._workload, case.values | variant.values
        if self._passed_through and (name := workload.passthrough) in own:
            own[name] = f"{own[name] or ''} {self._passed_through}".strip()
        values = self._defaults | self._base | own
        fields = {name: each for name, each in workload.parameters.items() if not each.added}
        if missing := [name for name in fields if name not in values]:
            raise Refusal(f"{workload.name} has no default for {missing[0]}; give --{missing[0]} VALUE")
        params = {name: values[name] for name in workload.parameters if name in values}
        settings = TrialSettings(**{each.name: values[name] for name, each in self._words.trial_settings.items()})
        settings = replace(settings, device=checks.check_device(settings.device))
        if settings.python:
            settings = replace(settings, python=find_interpreter(settings.python))
        return VariantPlan(
            next(self._ids),
            variant.name,
            variant.named,
            params,
            settings,
            chosen=tuple(name for name in fields if name in self._base or name in own),
            left_at_default=tuple(
                name
                for name, each in fields.items()
                if each.fingerprint == "unless_default" and params[name] == self._defaults.get(name)
            ),
            preset=variant.preset,
            values=variant.varied,
            placeholders=self._placeholders(values, self._given | own.keys(), [n for n in params if n not in fields]),
            judged_metrics=self._judged_metrics,
        )

    def _placeholders(self, values: dict[str, Any], given: set[str], added: list[str]) -> Placeholders:
        texts, filled = self._workload.placeholders, {}
        for written in names_in([values[name] for name in texts]):
            if (name := self._words.canonical(written)) not in given:
                continue
            if name not in values:
                raise Refusal(f"{{{written}}} cannot be filled, since {name} is a setting of ours; name it otherwise")
            filled[written] = values[name]
        return Placeholders(tuple(texts) if filled else (), filled, tuple(added))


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
            redaction.remember("", [variant.params, variant.config_params])
            for name, value in variant.params.items():
                if redaction.looks_secret(name, value):
                    found[name] = (
                        f"{name} looks like a secret. It is masked in what is stored, so the benchmark cannot be "
                        "resumed; pass secrets in environment variables"
                    )
    return list(found.values())
