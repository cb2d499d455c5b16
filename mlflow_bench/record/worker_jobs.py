"""What a worker is started for. The runner writes it into the worker's folder."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

_FILE = "job.json"
# All processes of a trial inherit its mark, `BENCHMARK-TRIAL` in hexadecimal, in this variable. A program can drop its
# environment, so on Linux the mark is also the value of RLIMIT_LOCKS, a limit that the kernel has long ignored.
MARK = "MLFLOW_BENCH_TRIAL"
MARK_LIMIT = 10


@dataclass(frozen=True)
class VisibleSettings:
    """The settings that a workload can read."""

    steps: int
    warmup: int
    schedule: str
    seed: int = 0
    device: str = "auto"
    threads: int = 0
    nproc: int = 1
    nnodes: int = 1
    git_ref: str | None = None
    within: str | None = None
    judged_metrics: Sequence[str] = ()

    @property
    def world_size(self) -> int:
        return self.nproc * self.nnodes


@dataclass(frozen=True)
class VariantJob:
    """`chosen` names the params that are not just the config's defaults. `artifacts` is a folder."""

    id: int
    name: str
    named: bool
    settings: VisibleSettings
    artifacts: str
    params: dict[str, Any] = field(default_factory=dict)
    chosen: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class TrialJob:
    """`trial` is its number in the journal, `prepared` what the hook shared, and `folder` the case's scratch folder.

    `variants` names those of the case that run, the baseline first.
    """

    target: str
    trial: int
    variant: VariantJob
    round: int
    prepared: dict[str, Any]
    folder: str
    profile: bool = False
    variants: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class CaseJob:
    index: int
    folder: str
    variants: list[VariantJob]


@dataclass(frozen=True)
class PrepareJob:
    target: str
    cache: str
    cases: list[CaseJob]


@dataclass(frozen=True)
class InspectJob:
    """Answer the planner's questions about workloads."""


@dataclass(frozen=True)
class TemplateJob:
    """Import `modules` with `path` at the front of `sys.path`, and fork workers."""

    path: list[str]
    modules: list[str]


Job = TrialJob | PrepareJob | InspectJob | TemplateJob


def mark_number(mark: str) -> int:
    """Its hexadecimal digits begin with the same eight for all trials of a benchmark."""
    return int("1" + "".join(part[:7] for part in mark.split("-")), 16)


def write_job(job: Job, folder: Path) -> None:
    (folder / _FILE).write_text(json.dumps([type(job).__name__, asdict(job)]))


def read_job(folder: Path) -> Job:
    kind, given = json.loads((folder / _FILE).read_text())
    if kind == TrialJob.__name__:
        return TrialJob(**given | {"variant": _variant(given["variant"])})
    if kind == PrepareJob.__name__:
        cases = [CaseJob(**case | {"variants": list(map(_variant, case["variants"]))}) for case in given["cases"]]
        return PrepareJob(**given | {"cases": cases})
    return TemplateJob(**given) if kind == TemplateJob.__name__ else InspectJob()


def _variant(given: Any) -> VariantJob:
    return VariantJob(**given | {"settings": VisibleSettings(**given["settings"])})
