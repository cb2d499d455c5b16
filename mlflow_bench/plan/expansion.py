"""Making cases from `cases` and `matrix`, and variants from `variants` and `vary`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from mlflow_bench.errors import Refusal, suggest
from mlflow_bench.plan.model import MAX_VARIANT_RUNS, WorkloadSpec
from mlflow_bench.plan.options import RawOptions, RawValue, axes, coerce, from_code, items
from mlflow_bench.plan.vocabulary import Vocabulary
from mlflow_bench.record.params import case_label, normalize, spell
from mlflow_bench.redaction import redact_value

_LONGEST_NAME = 200
Axes = dict[str, list[Any]]


@dataclass(frozen=True)
class Overrides:
    """A case or a variant: its name, and what it sets. Of a variant's values, `varied` are those from `vary`."""

    name: str
    values: dict[str, Any]
    named: bool = False
    preset: str | None = None
    varied: dict[str, Any] = field(default_factory=dict)


def check_size(count: int) -> None:
    if count > MAX_VARIANT_RUNS:
        raise Refusal(f"this makes {count:,} runs (cases x variants), and the limit is {MAX_VARIANT_RUNS:,}; split it")


def read_axes(words: Vocabulary, given: RawValue | None, setting: str) -> Axes:
    listed = words.rename(axes(given, setting)) if given else {}
    return {name: _axis(words, name, each) for name, each in listed.items()}


def make_cases(workload: WorkloadSpec, words: Vocabulary, layers: Sequence[RawOptions], vary: Axes) -> list[Overrides]:
    """Listed cases times the matrix. `layers` are in order of precedence, lowest first."""
    listed = _listed_cases(words, last(layers, "cases"))
    own = {name: _axis(words, name, from_code(values, workload.name)) for name, values in workload.matrix.items()}
    matrix: Axes = {}
    for layer in layers:
        for name in own.keys() & layer.keys():
            own[name] = _axis(words, name, layer[name])
            matrix.pop(name, None)
        if "matrix" in layer:
            matrix = read_axes(words, layer["matrix"], "matrix")
    for name in matrix:
        if name in vary or any(name in case.values for case in listed):
            other = "vary" if name in vary else "a listed case"
            raise Refusal(f"{name} is set by both matrix and {other}; keep it in one")
    taken = {*vary, *(name for name in own if all(name in case.values for case in listed))}
    matrix = {name: values for name, values in own.items() if name not in taken} | matrix
    cases: dict[str, Overrides] = {}
    for case, point in product(listed, _points(matrix, len(listed))):
        point = {name: value for name, value in point.items() if name not in case.values}
        label = _label(case.name, point if case.name else case.values | point, len(cases))
        cases[label] = Overrides(label, case.values | point)
    return list(cases.values())


def make_variants(
    workload: WorkloadSpec, words: Vocabulary, layers: Sequence[RawOptions], vary: Axes
) -> list[Overrides]:
    """Named variants times `vary`."""
    defined = {
        name: words.overrides(from_code(values, f"{workload.name}'s variant {name!r}"), "a variant")
        for name, values in workload.variants.items()
    }
    chosen: list[str] = []
    adjusted = set()
    for layer in layers:
        given = layer.get("variants")
        if given and isinstance(given.value, (dict, list)):
            check_size(len(given.value))
        if given and isinstance(given.value, dict):
            for name, each in given.value.items():
                defined[name] = defined.get(name, {}) | words.overrides(each, f"variant {name!r}")
            chosen = list(given.value)
        elif given:
            chosen = [_find_variant(each.value, each, list(defined)) for each in items(given, "variants")]
            _refuse_repeats(chosen, given, "variants")
        for key, each in layer.items():
            variant, dot, name = key.rpartition(".")
            if dot:
                found = _find_variant(variant, each, list(defined))
                adjusted.add(found)
                defined[found] = defined[found] | words.overrides(RawValue({name: each}), "a variant")
    asked = bool(chosen or vary)
    bases = [Overrides(name, defined[name], asked or name in adjusted) for name in (chosen if asked else defined)]
    if unused := adjusted - {base.name for base in bases}:
        raise Refusal(f"an option is given for the variant {min(unused)!r}, which is not run; add it to variants")
    for base in bases:
        if not base.name.strip() or len(base.name) > _LONGEST_NAME or not base.name.isprintable():
            raise Refusal(f"the variant name {base.name!r} must be 1 to {_LONGEST_NAME} printable characters")
        if both := base.values.keys() & vary.keys():
            raise Refusal(f"{min(both)} is set by both vary and the variant {base.name!r}; keep it in one")
    return [
        Overrides(
            _label(base.name, point, index) or "default", base.values | point, base.named, base.name or None, point
        )
        for index, (base, point) in enumerate(
            product(bases or [Overrides("", {}, named=True)], _points(vary, len(bases) or 1))
        )
    ]


def last(layers: Sequence[RawOptions], name: str) -> RawValue | None:
    return next((layer[name] for layer in reversed(layers) if name in layer), None)


def _label(name: str, values: dict[str, Any], index: int) -> str:
    """Names are stored unmasked, so a secret value is masked here, and a number tells such names apart."""
    shown = {key: redact_value(key, value) for key, value in values.items()}
    label = ", ".join(filter(None, [name, case_label(shown)]))
    return label if shown == values else f"{label} #{index + 1}"


def _axis(words: Vocabulary, name: str, given: RawValue) -> list[Any]:
    parameter = words.trial_parameter(name, given)
    listed = items(given, name)
    check_size(len(listed))
    values = [coerce(parameter, each) for each in listed]
    if (
        (parameter.optional or parameter.added)
        and isinstance(given.value, str)
        and given.value.lstrip().startswith(",")
    ):
        values.insert(0, "" if parameter.added else None)  # `args=,--fast` is without the flag, and with it.
    _refuse_repeats([spell(value) for value in values], given, name)
    return values


def _points(matrix: Axes, times: int) -> list[dict[str, Any]]:
    """All combinations, each of which will be used `times` times."""
    check_size(times * math.prod(map(len, matrix.values())))
    return [dict(zip(matrix, point, strict=True)) for point in product(*matrix.values())]


def _listed_cases(words: Vocabulary, given: RawValue | None) -> list[Overrides]:
    if given is None:
        return [Overrides("", {})]
    if not isinstance(given.value, list) or not given.value:
        raise given.refuse("cases must be a list of mappings, in a suite file")
    check_size(len(given.value))
    cases = []
    for each in given.value:
        label = ""
        if isinstance(each.value, dict) and not words.knows("name"):
            label = next((spell(v.value) for name, v in each.value.items() if normalize(name) == "name"), "")
            each = RawValue({name: v for name, v in each.value.items() if normalize(name) != "name"}, each.where)
        cases.append(Overrides(label, words.overrides(each, "a case")))
    _refuse_repeats([case_label(dict(sorted(case.values.items()))) for case in cases], given, "cases")
    _refuse_repeats([case.name for case in cases if case.name], given, "cases")
    return cases


def _find_variant(name: Any, given: RawValue, defined: list[str]) -> str:
    if not isinstance(name, str):
        raise given.refuse("variants must be a list of names, or a mapping of names to overrides")
    matches = [name] if name in defined else [each for each in defined if normalize(each) == normalize(name)]
    if not matches:
        raise given.refuse(f"unknown variant {name!r}; {suggest(name, defined)}")
    return matches[0]


def _refuse_repeats(values: list[str], given: RawValue, name: str) -> None:
    seen = set()
    for value in values:
        if value in seen:
            raise given.refuse(f"{name} has {value!r} twice; remove one")
        seen.add(value)
