"""What the user asks for. The command line and the Python API each build one, and the planner reads nothing else."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlflow_bench.errors import Refusal, suggest
from mlflow_bench.plan.options import (
    STRUCTURE,
    RawOptions,
    RawValue,
    from_code,
    from_json,
    parse_arguments,
    to_code,
)
from mlflow_bench.record.params import normalize, spell
from mlflow_bench.redaction import MASK, redact_value
from mlflow_bench.worker.loading import no_workload_fixes, split_target
from mlflow_bench.worker.schema import plain

_MAKES_A_WORKLOAD = re.compile(rb"@[\w.]*workload\b|\bworkload(\(| as )|mlflow_bench\.workloads")


@dataclass(frozen=True)
class Request:
    """Values are checked once the workload has said what type each parameter has.

    Attributes:
        name: A workload, a file or a suite, as the user named it.
        options: They outrank a suite's.
        passed_through: The words after `--`.
    """

    name: str
    options: RawOptions = field(default_factory=dict)
    passed_through: tuple[str, ...] = ()

    @classmethod
    def from_arguments(cls, arguments: Sequence[str]) -> "Request":
        """Parse the arguments of `mlflow-bench run`."""
        options, passed_through = parse_arguments(arguments[1:])
        for name in options.keys() & STRUCTURE:
            if options[name].value.lstrip().startswith(("{", "[")):
                options[name] = from_json(options[name], name)
        return cls(arguments[0], options, tuple(passed_through))

    def with_values(self, values: Mapping[str, object]) -> "Request":
        """Add options from Python, in place of those of the same names."""
        given = {normalize(name): from_code(_short_form(name, plain(value))) for name, value in values.items()}
        return replace(self, options=self.options | given)

    @property
    def arguments(self) -> tuple[str, ...]:
        """The arguments of the `mlflow-bench run` that asks for the same. They are recorded, for `resume`."""
        options = (f"--{name}" if given.bare else f"--{name}={_as_text(given)}" for name, given in self.options.items())
        return self.name, *options, *(("--", *self.passed_through) if self.passed_through else ())

    @property
    def suite(self) -> Path | None:
        return Path(self.name).expanduser() if self.name.lower().endswith((".yaml", ".yml")) else None

    def resolve(self, place: Callable[[Path], Path] = Path) -> tuple[str, RawOptions]:
        """Find the workload, as a worker can load it, and the options of the suite, if it is one.

        `place` says where a file is to be read from.
        """
        for word in self.arguments:
            if re.search("[\ud800-\udfff]", word):
                raise Refusal(f"the argument {word!a} is not UTF-8 text; if it names a file, rename that")
        if not self.suite:
            return _find_target(RawValue(self.name), Path(), place), {}
        from mlflow_bench.plan.suite import read_suite  # Only a suite should pay for YAML.

        workload, options = read_suite(place(self.suite))
        return _find_target(workload, self.suite.parent, place), options


def lost_a_secret(arguments: Sequence[str]) -> bool:
    return any(MASK in each for each in arguments)


def installed() -> dict[str, str]:
    """The targets of built-in and plug-in workloads, by name."""
    from importlib.metadata import entry_points  # Slow, so it is imported while a worker starts.

    return {each.name: each.value for each in entry_points(group="mlflow_bench.workloads")}


def _find_target(given: RawValue, folder: Path, place: Callable[[Path], Path]) -> str:
    source, name = split_target(given.value)
    if not source.lower().endswith(".py"):
        known = installed()
        for each, target in known.items():
            if normalize(each) == normalize(given.value):
                return target
        hint = suggest(given.value, known)
        raise given.refuse(f"unknown workload {given.value!r}; {hint} (or give a .py or .yaml file)")
    path = (folder / Path(source).expanduser()).absolute()
    try:
        text = place(path).read_bytes()
    except OSError as error:
        raise given.refuse(f"there is no file {path} to read ({error.strerror}); check the path") from None
    # Importing a training script would run it.
    if not (name or (b"mlflow_bench" in text and _MAKES_A_WORKLOAD.search(text))):
        raise given.refuse(
            f"{source} has no workload, and was not run; {no_workload_fixes(source)}. "
            f"If it does import a workload, name that, as {path.name}:NAME"
        )
    return f"{path}:{name}" if name else str(path)


def _short_form(name: str, value: Any) -> Any:
    """A list means the same as its items with commas between them, also where text is expected, as in `gate`."""
    if isinstance(value, list) and all(map(_needs_no_quotes, value)):
        return spell(value)
    if isinstance(value, dict) and name in ("vary", "matrix"):
        axes = {axis: _short_form(axis, each if isinstance(each, list) else [each]) for axis, each in value.items()}
        if all(isinstance(each, str) for each in axes.values()):
            return ";".join(f"{axis}={text}" for axis, text in axes.items())
    return "" if value is None and name in ("vary", "matrix") else value


def _needs_no_quotes(item: Any) -> bool:
    return not isinstance(item, (dict, list)) and bool(re.fullmatch(r"[^,;\s]([^,;]*[^,;\s])?", spell(item)))


def _as_text(given: RawValue) -> str:
    value = to_code(given)
    if isinstance(value, list):
        value = [each if isinstance(each, dict) else spell(each) for each in value]
    return json.dumps(redact_value("", value), ensure_ascii=False) if isinstance(value, (dict, list)) else spell(value)
