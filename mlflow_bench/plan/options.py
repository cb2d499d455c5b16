"""What the user gave, with where it came from, and turning that into a parameter's typed value."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlflow_bench.errors import Refusal, suggest
from mlflow_bench.plan.model import Parameter
from mlflow_bench.record.params import normalize, spell

STRUCTURE = ("variants", "vary", "matrix", "cases")
_REPEATABLE = {"vary": ";", "matrix": ";", "gate": ",", "within": ","}
_FLAG = re.compile(r"--[^\s=]+(=|$)")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_EXPECTED = {"bool": "true or false", "int": "a whole number", "float": "a finite number", "str": "text"} | {
    "int|str": "a whole number or text"
}
_LONGEST = 100_000


@dataclass(frozen=True)
class RawValue:
    """A value: text, None, a list of `RawValue`, a mapping of names to `RawValue`, or a number or a boolean."""

    value: Any
    where: str = ""
    bare: bool = False

    def refuse(self, problem: str) -> Refusal:
        return Refusal(f"{self.where}: {problem}" if self.where else problem)


RawOptions = dict[str, RawValue]


def from_code(value: Any, where: str = "") -> RawValue:
    if isinstance(value, dict):
        return RawValue({name: from_code(each, where) for name, each in value.items()}, where)
    if isinstance(value, list):
        return RawValue([from_code(each, where) for each in value], where)
    return RawValue(value, where)


def to_code(given: RawValue) -> Any:
    if isinstance(given.value, dict):
        return {name: to_code(each) for name, each in given.value.items()}
    return [to_code(each) for each in given.value] if isinstance(given.value, list) else given.value


def from_json(given: RawValue, name: str) -> RawValue:
    """Read what commas cannot say."""
    try:
        return from_code(json.loads(given.value), given.where)
    except (ValueError, RecursionError) as error:
        raise given.refuse(f"{name} begins like JSON, but is not valid ({error}); check quotes and commas") from None


def parse_arguments(arguments: Sequence[str]) -> tuple[RawOptions, list[str]]:
    """`--name value`, `--name=value`, `-P name=value` and bare flags; and whatever follows `--`."""
    options: RawOptions = {}
    pending = list(arguments)
    while pending:
        word = pending.pop(0)
        if word == "--":
            return options, pending
        if word == "-P" and pending and "=" in pending[0]:
            word = f"--{pending.pop(0)}"
        if not _FLAG.match(word):
            raise Refusal(f"unexpected argument {word!r}; give a parameter as --name value")
        name, equals, value = word[2:].partition("=")
        if equals:
            given = RawValue(value)
        elif pending and pending[0] not in ("--", "-P") and not _FLAG.match(pending[0]):
            given = RawValue(pending.pop(0))
        else:
            given = RawValue("true", bare=True)
        name = normalize(name)
        if name in options and name in _REPEATABLE:
            given = RawValue(f"{options[name].value}{_REPEATABLE[name]}{given.value}")
        options[name] = given
    return options, []


def items(given: RawValue, name: str) -> list[RawValue]:
    """A list, written as one or as text with commas."""
    if isinstance(given.value, str) and re.fullmatch(r'\[".*"\]', given.value, re.DOTALL):
        given = from_json(given, name)
    if isinstance(given.value, list):
        found = given.value
    elif isinstance(given.value, dict) or given.bare:
        raise given.refuse(f"{name} must be a list of values")
    elif isinstance(given.value, str):
        found = [RawValue(part.strip(), given.where) for part in given.value.split(",") if part.strip()]
    else:
        found = [given]
    if not found:
        raise given.refuse(f"{name} has no values; give at least one")
    return found


def axes(given: RawValue, setting: str) -> dict[str, RawValue]:
    """`a=1,2;b=3`, or a suite's mapping of names to lists."""
    if isinstance(given.value, dict):
        return given.value
    example = f"write it as {setting}=name=1,2 (several joined by ;)"
    if given.value is None or given.value == "":
        return {}
    if not isinstance(given.value, str):
        raise given.refuse(f"{setting} must map names to lists of values")
    found: dict[str, RawValue] = {}
    for part in filter(str.strip, given.value.split(";")):
        name, equals, values = part.partition("=")
        if not equals:
            raise given.refuse(f"{setting} got {part!r}; {example}")
        if normalize(name) in found:
            raise given.refuse(f"{setting} has {name.strip()!r} twice; {example}")
        found[normalize(name)] = RawValue(values, given.where)
    return found


def coerce(parameter: Parameter, given: RawValue) -> Any:
    name, value = parameter.name, given.value
    if given.bare and parameter.kind != "bool":
        raise given.refuse(f"--{name} needs a value; one that begins with -- is written --{name}=VALUE")
    nothing = value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null"))
    if nothing and parameter.optional:
        return None
    if parameter.many:
        return [] if value in ("", []) else [_scalar(parameter, each) for each in items(given, name)]
    return _scalar(parameter, given)


def _scalar(parameter: Parameter, given: RawValue) -> Any:
    name = parameter.name
    if given.value is None or isinstance(given.value, (list, dict)):
        listed = isinstance(given.value, list)
        found = (
            "nothing"
            if given.value is None
            else "a list; to try several, use vary or matrix"
            if listed
            else "a mapping"
        )
        raise given.refuse(f"{name} must be {_EXPECTED[parameter.kind]}, and got {found}")
    text = spell(given.value)
    if len(text) > _LONGEST or "\0" in text:
        raise given.refuse(f"{name} must be text of at most {_LONGEST:,} characters, with no NUL; put it in a file")
    if parameter.or_auto and normalize(text) == "auto":
        return "auto"
    try:
        value = _parse(parameter.kind, text)
    except (ValueError, KeyError):
        hint = "; to try several, use vary or matrix" if "," in text else ""
        expected = _EXPECTED[parameter.kind] + " or auto" * parameter.or_auto
        raise given.refuse(f"{name} must be {expected}, not {text!r}{hint}") from None
    if parameter.choices and value not in parameter.choices:
        by_spelling = {normalize(spell(choice)): choice for choice in parameter.choices}
        if normalize(text) not in by_spelling:
            raise given.refuse(f"{name} cannot be {text!r}; {suggest(text, map(spell, parameter.choices))}")
        value = by_spelling[normalize(text)]
    if isinstance(value, str):
        return value
    if parameter.minimum is not None and value < parameter.minimum:
        raise given.refuse(f"{name} must be at least {parameter.minimum:,}, not {text}")
    if parameter.maximum is not None and value > parameter.maximum:
        raise given.refuse(f"{name} must be at most {parameter.maximum:,}, not {text}")
    return value


def _parse(kind: str, text: str) -> Any:
    if kind == "str":
        return text
    if kind == "int|str":  # Only a number that is spelled the same again, so that `007` stays as it is.
        return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text
    if kind == "bool":
        return _BOOLEANS[text.strip().lower()]
    number = float(text)
    if not math.isfinite(number) or (kind == "int" and not number.is_integer()):
        raise ValueError(text)
    if kind == "float":
        return number
    return int(text) if re.fullmatch(r"\s*[+-]?[\d_]+\s*", text) else int(number)
