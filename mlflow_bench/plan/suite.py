"""Reading a suite file. Values stay text, with their line, until their parameter's type is known."""

from pathlib import Path

import yaml

from mlflow_bench.errors import Refusal
from mlflow_bench.plan.options import RawOptions, RawValue
from mlflow_bench.record.params import normalize

MAX_BYTES = 2**20
_MAX_VALUES = 100_000
_MERGE = "tag:yaml.org,2002:merge"


def read_suite(path: Path) -> tuple[RawValue, RawOptions]:
    """The suite's workload, and its other options."""
    try:
        root = yaml.compose(_read(path), yaml.SafeLoader)
        top = _Converter(path).convert(root) if root else RawValue(None)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        began = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        hint = (
            "indent with spaces, not tabs" if "\\t" in str(error.problem) else "check indentation, quotes and brackets"
        )
        raise Refusal(f"{path}, line {line}: not valid YAML: {error.problem}{began}; {hint}") from None
    except yaml.YAMLError as error:
        raise Refusal(f"{path} is not UTF-8 text ({str(error).splitlines()[0]}); save it as UTF-8 YAML") from None
    except RecursionError:
        raise Refusal(f"{path} is nested too deeply, or refers to itself; write its values out") from None
    if not isinstance(top.value, dict):
        raise Refusal(f"{path}, line 1: a suite is a mapping that starts with `workload: NAME`")
    options: RawOptions = {}
    for name, given in top.value.items():
        if normalize(name) in options:
            raise given.refuse(f"{name!r} is set twice; remove one")
        options[normalize(name)] = given
    workload = options.pop("workload", None)
    if workload is None or not isinstance(workload.value, str):
        raise Refusal(f"{workload.where if workload else f'{path}, line 1'}: add `workload: NAME` (or FILE.py)")
    return workload, options


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Refusal(f"cannot read the suite {path}: {error.strerror}; check the path") from None
    if len(data) > MAX_BYTES:
        raise Refusal(f"{path} is over 1 MiB, the limit for a suite; split it")
    return data


class _Converter:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._count = 0

    def convert(self, node: yaml.Node, key: yaml.Node | None = None) -> RawValue:
        where = f"{self._path}, line {(key or node).start_mark.line + 1}"
        self._count += 1
        if self._count > _MAX_VALUES:
            raise Refusal(f"{self._path} expands to over {_MAX_VALUES:,} values, the limit for a suite; split it")
        if isinstance(node, yaml.SequenceNode):
            return RawValue([self.convert(each) for each in node.value], where)
        if isinstance(node, yaml.MappingNode):
            return RawValue(self._mapping(node), where)
        return RawValue(None if node.tag.endswith(":null") else node.value, where)

    def _mapping(self, node: yaml.MappingNode) -> RawOptions:
        merged: RawOptions = {}
        own: RawOptions = {}
        for key, value in node.value:
            given = self.convert(value, key)
            if key.tag == _MERGE:
                for source in reversed(given.value if isinstance(given.value, list) else [given]):
                    if not isinstance(source.value, dict):
                        raise given.refuse("<< must refer to a mapping")
                    merged |= source.value
            elif not isinstance(key, yaml.ScalarNode):
                raise given.refuse("a name must be plain text")
            elif key.value in own:
                raise given.refuse(f"{key.value!r} is set twice; remove one")
            else:
                own[key.value] = given
        return merged | own
