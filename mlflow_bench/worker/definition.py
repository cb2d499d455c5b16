"""Declaring a workload and its parameters."""

from __future__ import annotations

import dataclasses
import inspect
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from mlflow_bench.errors import Refusal
from mlflow_bench.record.metrics import Metric, declaration_problem

if TYPE_CHECKING:
    from pathlib import Path

    from mlflow_bench.worker.gpu_defaults import GpuDefaults
    from mlflow_bench.worker.recorder import Case
    from mlflow_bench.worker.trial import Trial

T = TypeVar("T")


def param(
    default: T,
    help: str = "",
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    fingerprint: bool | Literal["unless_default"] = True,
) -> T:
    """A field of a workload's config, with help text and inclusive bounds.

    `fingerprint=False` is for a value that cannot change a measurement, such as a cache folder.
    `fingerprint="unless_default"` is for a parameter added later, whose default does what the workload did before:
    runs that leave it alone continue their history.
    """
    metadata = {"help": help, "minimum": minimum, "maximum": maximum, "fingerprint": fingerprint}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Asked:
    """What the user asked of the benchmark.

    Attributes:
        largest: The parameter that is searched, if any.
        judged_metrics: The metrics that `within`, `gate` and `rank_by` name.
    """

    largest: str | None = None
    judged_metrics: tuple[str, ...] = ()


@dataclass(frozen=True)
class Workload:
    """A function that does the work, with what `workload` was told about it."""

    function: Callable[[Any, Trial], None]
    name: str
    variants: Mapping[str, Mapping[str, Any]]
    matrix: Mapping[str, Sequence[Any]]
    settings: Mapping[str, Any]
    prepare: Callable[[Case[Any]], None] | None
    requires: Sequence[str]
    install: str
    preload: Sequence[str] | Callable[[Any], Sequence[str]]
    aliases: Mapping[str, str]
    translate: Callable[[dict[str, str]], dict[str, str]] | None
    passthrough: str | None
    distributed: bool
    metrics: Mapping[str, Metric] = dataclasses.field(default_factory=dict)
    model_parameter: str | None = None
    gpu_defaults: GpuDefaults | None = None
    environment: Callable[[Any], Mapping[str, str]] | None = None
    user_code: Callable[[Any], str | Path] | None = None
    placeholders: Sequence[str] = ()
    adapt: Callable[[Any, Asked], Mapping[str, Any]] | None = None

    def __call__(self, config: Any, trial: Trial) -> None:
        self.function(config, trial)

    @property
    def config_type(self) -> type:
        """The dataclass that the function's first argument is annotated with."""
        arguments = list(inspect.signature(self.function).parameters.values())
        hint = arguments[0].annotation if len(arguments) == 2 else None
        if isinstance(hint, str):
            hint = self.function.__globals__.get(hint)
        if not (isinstance(hint, type) and dataclasses.is_dataclass(hint)):
            raise Refusal(
                f"workload {self.name!r} must take (config: Config, trial: Trial), "
                "where Config is a dataclass at the top level of its file"
            )
        return hint

    @property
    def hints(self) -> dict[str, Any]:
        return typing.get_type_hints(self.config_type)

    @property
    def summary(self) -> str:
        module = sys.modules.get(self.function.__module__)
        text = inspect.getdoc(self.function) or (module and inspect.getdoc(module)) or ""
        return text.partition("\n")[0]


def workload(
    function: Callable[[Any, Trial], None] | None = None,
    /,
    *,
    name: str | None = None,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    matrix: Mapping[str, Sequence[Any]] | None = None,
    prepare: Callable[[Case[Any]], None] | None = None,
    requires: Sequence[str] = (),
    install: str = "",
    preload: Sequence[str] | Callable[[Any], Sequence[str]] = (),
    aliases: Mapping[str, str] | None = None,
    translate: Callable[[dict[str, str]], dict[str, str]] | None = None,
    passthrough: str | None = None,
    distributed: bool = False,
    metrics: Mapping[str, Metric] | None = None,
    model_parameter: str | None = None,
    gpu_defaults: GpuDefaults | None = None,
    environment: Callable[[Any], Mapping[str, str]] | None = None,
    user_code: Callable[[Any], str | Path] | None = None,
    placeholders: Sequence[str] = (),
    adapt: Callable[[Any, Asked], Mapping[str, Any]] | None = None,
    **settings: Any,
) -> Any:
    """Make `function(config, trial)` a workload.

    Args:
        name: By default the function's.
        variants: Named overrides of parameters. The first is the baseline.
        matrix: Parameters that are axes of cases, with their default values. A user who sets one
            (`--experts 1,8`) replaces its values.
        prepare: Runs once per case before any trial, untimed, in a worker.
        requires: Modules that a trial's interpreter must have.
        install: The command that installs them.
        preload: Modules that every trial imports anyway, or a function from the config to them. Where it is
            safe, they are imported once, and trials are forked from that process.
        aliases: Other spellings of parameters and settings, as `{"iters": "steps"}`.
        translate: Rewrites the options of the command line, and then of a suite's top level, where
            renaming is not enough. Names come with `_` and after `aliases`. Values are text; a
            suite's list or mapping is shown as "", and kept if it comes back so.
        passthrough: The text parameter that receives whatever follows `--`, shell-quoted.
        distributed: The function can run on several ranks.
        metrics: What its own values mean, where their names do not say: `{"errors_per_s": Metric(better="lower")}`.
        model_parameter: The parameter that names the model, if that is not `model`.
        gpu_defaults: Larger defaults, for where the trials would run on a GPU.
        environment: A function from the config to the variables that a trial's process starts with.
        user_code: For a workload that runs someone's program, a function from the config to its file or folder.
            The run's commit and history, and `git_ref`, are then those of that code's repository.
        placeholders: Text parameters, quoted as for a shell, in which `{name}` is a parameter once the user gives
            `name` a value. The config arrives with them filled in.
        adapt: A function from the config and an `Asked` to defaults for the whole benchmark's settings, such as
            `rank_by`. Under the key "metrics" it may return more `metrics`. What not all variants agree on is dropped.
        **settings: Defaults for the settings that every workload has, as `steps=20, warmup=3`.
    """
    if not isinstance(metrics or {}, Mapping) or not (environment is None or callable(environment)):
        raise Refusal("metrics= takes a mapping, and environment= a function; give a parameter's default in the config")
    for key, metric in (metrics or {}).items():
        if problem := declaration_problem(key, metric):
            raise Refusal(problem)

    def define(function: Callable[[Any, Trial], None]) -> Workload:
        return Workload(
            function=function,
            name=name or function.__name__,
            variants=variants or {},
            matrix=matrix or {},
            settings=settings,
            prepare=prepare,
            requires=requires,
            install=install,
            preload=preload,
            aliases=aliases or {},
            translate=translate,
            passthrough=passthrough,
            distributed=distributed,
            metrics=metrics or {},
            model_parameter=model_parameter,
            environment=environment,
            gpu_defaults=gpu_defaults,
            placeholders=placeholders,
            adapt=adapt,
            user_code=user_code,
        )

    return define if function is None else define(function)
