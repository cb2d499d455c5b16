"""A validated plan: everything that a benchmark will run."""

import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from mlflow_bench.plan.placeholders import Placeholders
from mlflow_bench.record.metrics import Metric, Metrics
from mlflow_bench.record.params import normalize
from mlflow_bench.record.settings import Settings, TrialSettings

MAX_VARIANT_RUNS = 1_000


@dataclass(frozen=True)
class Parameter:
    """An `added` one is known only from a placeholder."""

    name: str
    kind: str
    default: Any
    required: bool
    choices: list[Any]
    optional: bool
    many: bool
    or_auto: bool = False
    help: str = ""
    minimum: float | None = None
    maximum: float | None = None
    fingerprint: bool | Literal["unless_default"] = True
    added: bool = False


@dataclass(frozen=True)
class WorkloadSpec:
    """A workload as its worker described it. `sets_environment`: importing it changed variables or `sys.path`."""

    target: str
    name: str
    summary: str
    file: str
    parameters: dict[str, Parameter]
    variants: dict[str, dict[str, Any]]
    matrix: dict[str, list[Any]]
    settings: dict[str, Any]
    prepares: bool
    requires: list[str]
    install: str
    aliases: dict[str, str]
    passthrough: str | None
    distributed: bool
    sets_environment: bool
    metrics: dict[str, dict[str, Any]] = field(default_factory=dict)
    model_parameter: str | None = None
    gpu_defaults_unless: list[str] | None = None
    placeholders: list[str] = field(default_factory=list)
    adapts: bool = False

    @property
    def meanings(self) -> Metrics:
        return Metrics({name: Metric(**fields) for name, fields in self.metrics.items()})

    def install_command(self, missing: list[str], python: str = sys.executable) -> str:
        # Another interpreter only borrows this package, so pip there knows none of its extras.
        if python != sys.executable and "mlflow-bench[" in self.install:
            return shlex.join([python, "-m", "pip", "install", *missing])
        return self.install or f"pip install {' '.join(missing)}"


@dataclass(frozen=True)
class Commit:
    repository: str
    id: str


@dataclass(frozen=True)
class VariantPlan:
    """One variant of one case.

    Attributes:
        chosen: The params that are not just the config's defaults.
        code: The user's file or folder that it measures, where that is not the workload's own file.
        commit: What `git_ref` means.
        environment: The variables that the workload wants its trials to start with, before `variables` fills them.
        left_at_default: The params that would join the fingerprint only if they were changed.
        preset: The named variant, of the workload or of a suite, that it came from.
        values: What `vary` set. The name is made from `preset` and these.
    """

    id: int
    name: str
    named: bool
    params: dict[str, Any]
    settings: TrialSettings
    chosen: tuple[str, ...] = ()
    commit: Commit | None = None
    left_at_default: tuple[str, ...] = ()
    preset: str | None = None
    values: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    code: str | None = None
    placeholders: Placeholders = field(default_factory=Placeholders)
    judged_metrics: tuple[str, ...] = ()

    @property
    def config_params(self) -> dict[str, Any]:
        """What the workload's config is made from."""
        return self.placeholders.config_params(self.params)

    @property
    def variables(self) -> dict[str, str]:
        return {name: self.placeholders.fill(value) for name, value in self.environment.items()}

    def with_param(self, name: str, value: Any) -> "VariantPlan":
        own = self.placeholders
        chosen = self.chosen if name in (*self.chosen, *own.added) else (*self.chosen, name)
        if normalize(name) in own.values:
            own = replace(own, values=own.values | {normalize(name): value})
        return replace(self, params=self.params | {name: value}, chosen=chosen, placeholders=own)


@dataclass(frozen=True)
class CasePlan:
    label: str
    values: dict[str, Any]
    variants: tuple[VariantPlan, ...]

    def with_values(self, name: str | None, values: Mapping[int, Any]) -> "CasePlan":
        """With the parameter `name` changed in those variants whose ids `values` has."""
        changed = (v.with_param(name, values[v.id]) if name and v.id in values else v for v in self.variants)
        return replace(self, variants=tuple(changed))


@dataclass(frozen=True)
class Plan:
    """`preloads` has the modules to import before a fork, by the id of each variant that names any.

    `gpu_options` are the defaults for this GPU that were added to `arguments`.
    `provenance` replaces facts that would be recorded, or removes them where it is empty.
    `only_steps` says that no figure of the set-up or the warm-up is wanted, so trials in lockstep may start at once.
    """

    workload: WorkloadSpec
    cases: tuple[CasePlan, ...]
    settings: Settings
    margin: float
    arguments: tuple[str, ...]
    warnings: list[str] = field(default_factory=list)
    preloads: dict[int, tuple[str, ...]] = field(default_factory=dict)
    gpu_options: dict[str, str] = field(default_factory=dict)
    suite_digest: str | None = None
    provenance: dict[str, str] = field(default_factory=dict)
    only_steps: bool = False


@dataclass(frozen=True)
class Earlier:
    """The state of the repository when a benchmark first ran, for planning it again.

    Attributes:
        commits: What each `git_ref` meant then. None stands for the working tree.
        place: From a path in the working tree to that file as it was then.
        environment: The variables with which a worker imports the code of that time.
    """

    commits: Mapping[str | None, str] = field(default_factory=dict)
    place: Callable[[Path], Path] = Path
    environment: Mapping[str, str] = field(default_factory=dict)
