"""A workload's config class as plain data for the runner, and plain data back as a config."""

from __future__ import annotations

import dataclasses
import enum
import functools
import operator
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlflow_bench.errors import Refusal, suggest
from mlflow_bench.worker.definition import Workload

_KINDS = {bool: "bool", int: "int", float: "float", str: "str", Path: "str", int | str: "int|str"}


def describe(workload: Workload) -> dict[str, Any]:
    fields = [each.name for each in dataclasses.fields(workload.config_type)]
    if (model := workload.model_parameter) and model not in fields:
        raise Refusal(f"model_parameter={model!r} is no parameter of {workload.name}; {suggest(model, fields)}")
    return {
        "name": workload.name,
        "summary": workload.summary,
        "parameters": describe_fields(workload.config_type),
        "variants": plain(workload.variants),
        "matrix": plain(workload.matrix),
        "settings": plain(workload.settings),
        "prepares": workload.prepare is not None,
        "requires": list(workload.requires),
        "install": workload.install,
        "aliases": dict(workload.aliases),
        "passthrough": workload.passthrough,
        "placeholders": list(workload.placeholders),
        "adapts": workload.adapt is not None,
        "distributed": workload.distributed,
        "metrics": {name: dataclasses.asdict(each) for name, each in workload.metrics.items()},
        "model_parameter": model,
        "gpu_defaults_unless": list(workload.gpu_defaults.unless) if workload.gpu_defaults else None,
        "file": workload.function.__code__.co_filename,
    }


def describe_fields(config_type: type) -> list[dict[str, Any]]:
    hints = typing.get_type_hints(config_type)
    described = []
    for field in dataclasses.fields(config_type):
        if not field.init:
            continue
        default = field.default
        if field.default_factory is not dataclasses.MISSING:
            default = field.default_factory()
        required = default is dataclasses.MISSING
        extras = {k: field.metadata[k] for k in ("help", "minimum", "maximum", "fingerprint") if k in field.metadata}
        described.append(
            {
                "name": field.name,
                "required": required,
                "default": None if required else plain(default),
                **_describe_type(field.name, hints[field.name]),
                **extras,
            }
        )
    return described


def build_config(workload: Workload, values: Mapping[str, Any]) -> Any:
    hints = workload.hints
    try:
        return workload.config_type(**{name: _restore(hints[name], value) for name, value in values.items()})
    except (ValueError, AssertionError) as error:
        raise Refusal(str(error) or f"{workload.name} rejects these parameters") from error


def _unwrap(hint: Any) -> tuple[Any, bool, type | None]:
    """The type of one item, whether None is allowed, and the sequence that holds the items."""
    optional = False
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        members = [member for member in typing.get_args(hint) if member is not type(None)]
        hint, optional = functools.reduce(operator.or_, members), type(None) in typing.get_args(hint)
    sequence = typing.get_origin(hint)
    if sequence in (tuple, list) and len(set(typing.get_args(hint)) - {...}) == 1:
        return typing.get_args(hint)[0], optional, sequence
    return hint, optional, None


def _describe_type(name: str, hint: Any) -> dict[str, Any]:
    item, optional, sequence = _unwrap(hint)
    if item == int | typing.Literal["auto"]:
        return _describe_type(name, int) | {"or_auto": True, "optional": optional}
    choices: list[Any] = []
    if typing.get_origin(item) is typing.Literal:
        choices = list(typing.get_args(item))
    elif isinstance(item, enum.EnumMeta):
        choices = plain(list(item))
    if len({type(choice) for choice in choices}) == 1:
        item = type(choices[0])
    if item not in _KINDS:
        raise Refusal(
            f"parameter {name!r} has the type {hint}; use bool, int, float, str, Path, int | str, a Literal, "
            "an Enum, a tuple or list of one of these, or any of them with `| None`"
        )
    return {"kind": _KINDS[item], "choices": choices, "optional": optional, "many": sequence is not None}


def _restore(hint: Any, value: Any) -> Any:
    if value is None:
        return None
    item, _, sequence = _unwrap(hint)
    if sequence:
        return sequence(_restore(item, each) for each in value)
    if item is Path:
        return Path(value).expanduser()
    return item(value) if isinstance(item, enum.EnumMeta) else value


def plain(value: Any) -> Any:
    """Turn mappings, sequences, arrays, enums and paths into JSON's types."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple, range)):
        return [plain(each) for each in value]
    if isinstance(value, enum.Enum):
        return value.value
    return value if value is None or isinstance(value, (bool, int, float, str)) else str(value)
