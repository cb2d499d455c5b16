"""The settings that every workload has. A new one needs its field here, and the code that reads it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any, Literal, TypeVar

T = TypeVar("T")
MAX_STEPS = 1_000_000
_PREFIX = "bench_"


class Role(Enum):
    """What a setting means for a variant's params and its fingerprint. No setting changes what work is done."""

    STEERS = "is no param"
    NOTED = "is a param, outside the fingerprint"
    SHAPES = "is a param, and part of the fingerprint"
    # For a new setting that shapes a measurement, so that histories continue.
    SHAPES_IF_SET = "is a param and part of the fingerprint, unless it is at its default"


def setting(default: T, help: str, role: Role = Role.STEERS, **bounds: float) -> T:
    return field(default=default, metadata={"help": help, "role": role, **bounds})


@dataclass(frozen=True)
class TrialSettings:
    """Settings that may differ between cases and variants."""

    steps: int = setting(20, "measured steps per trial", Role.SHAPES, minimum=1, maximum=MAX_STEPS)
    warmup: int = setting(
        3, "warm-up steps per trial, which are left out of every figure", Role.SHAPES, minimum=0, maximum=MAX_STEPS
    )
    seed: int = setting(0, "the random seed of Python and the framework", Role.SHAPES, minimum=0, maximum=2**32 - 1)
    device: str = setting("auto", "where to compute: auto, cpu, gpu, cuda, cuda:N or mps", Role.SHAPES)
    threads: int = setting(
        0, "CPU threads per rank; 0 is the framework's default", Role.SHAPES, minimum=0, maximum=4096
    )
    nproc: int = setting(1, "ranks to start on this node, with torchrun", Role.SHAPES, minimum=1, maximum=256)
    python: str | None = setting(None, "run trials with another Python, such as old/bin/python", Role.NOTED)
    git_ref: str | None = setting(None, "run your code from this commit; by default the working tree", Role.NOTED)


@dataclass(frozen=True)
class Settings:
    """Settings of the whole benchmark."""

    rounds: int | Literal["auto"] | None = setting(
        None,
        "trials per variant; by default until the answer is settled, within 14 rounds; auto goes on past that",
        Role.NOTED,
        minimum=1,
        maximum=1000,
    )
    max_minutes: float | None = setting(
        None, "time limit; the benchmark ends after the last whole round that fits", minimum=0.001
    )
    dry_run: bool = setting(False, "check the options and list the trials, but run none")
    largest: str | None = setting(
        None, "find and benchmark the largest value that fits of a parameter, such as batch_size"
    )
    schedule: Literal["auto", "sequential", "lockstep"] = setting(
        "auto", "sequential runs whole trials in turn; lockstep alternates the variants step by step", Role.SHAPES
    )
    cooldown: float = setting(0.0, "seconds of rest before each trial", Role.SHAPES_IF_SET, minimum=0, maximum=3600)
    spawn: bool = setting(False, "start a new interpreter for every trial, instead of forking after the imports")
    sensors: str = setting("auto", "energy sensors: auto, none, or a list such as nvml:0,rapl", Role.NOTED)
    energy_window: float = setting(
        5.0, "seconds over which each energy figure is measured", Role.NOTED, minimum=1, maximum=3600
    )
    watts_per_core: float | None = setting(
        None, "estimate energy as CPU time multiplied by this power", Role.NOTED, minimum=0.001, maximum=1000
    )
    timeout: float = setting(1800.0, "end a trial that finishes no step for this many seconds", Role.NOTED, minimum=0.1)
    margin: str = setting("2%", "a difference smaller than this counts as the same", Role.NOTED)
    gate: str | None = setting(
        None, "exit with 3 on a regression or a broken budget, such as 'step_ms:5%,peak_memory_mib<=8000'"
    )
    gate_inconclusive: bool = setting(False, "also fail the gate when a regression cannot be ruled out")
    gate_history: int = setting(0, "also gate against this many earlier comparable runs", minimum=0, maximum=1000)
    rank_by: str | None = setting(
        None, "the metric to rank a sweep by; by default tokens_per_s, else samples_per_s, else step_ms"
    )
    within: str | None = setting(
        None, "limits that a configuration must keep to be ranked, such as 'peak_memory_mib<=8000'"
    )
    price_per_hour: float | None = setting(
        None, "the hardware's price per hour, to compute cost_per_million_tokens", minimum=1e-6
    )
    profile: bool = setting(
        False, "run one more trial of each variant under a profiler; it does not count in the timings"
    )
    profile_on_failure: bool = setting(False, "profile only if the gate fails, so that the result shows the cause")
    output: str | None = setting(None, "also write the result as JSON to this file or folder")
    save_code: bool = setting(
        False, "also store your uncommitted changes, so that `mlflow-bench rerun` can repeat them"
    )
    run_name: str | None = setting(None, "the name of the parent run in MLflow")
    offline: bool = setting(False, "contact no MLflow store; `mlflow-bench sync` uploads the result later")
    exclusive: bool = setting(True, "wait while another benchmark uses this machine's CPU or the same GPU")
    slurm: str | None = setting(None, "run each case as a Slurm job, with the options in this JSON file")
    nnodes: int = setting(
        1, "the number of nodes; without slurm, run the same command on each", Role.SHAPES, minimum=1, maximum=1024
    )
    node_rank: int = setting(0, "this node's number, from 0; node 0 logs the result", minimum=0)
    master_addr: str | None = setting(None, "the address of node 0")
    master_port: int = setting(
        29500, "torchrun's port on node 0; the next port is used too", minimum=1024, maximum=65534
    )

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Settings:
        """What an earlier version lacked is at its default, and what a later one added is passed over."""
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})


_FIELDS = {each.name: each for each in (*fields(TrialSettings), *fields(Settings))}
ROLES: dict[str, Role] = {name: each.metadata["role"] for name, each in _FIELDS.items()}


def logged(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the settings that are params of a variant."""
    return {
        name: value
        for name, value in settings.items()
        if ROLES.get(name, Role.STEERS) is not Role.STEERS
        and (ROLES[name] is not Role.SHAPES_IF_SET or value != _FIELDS[name].default)
    }


def name_beside(name: str, parameters: Collection[str]) -> str:
    """Name a setting beside a workload's own parameters, which keep their names."""
    return _PREFIX + name if name in parameters else name


def role_among(param: str, params: Collection[str]) -> Role | None:
    """Find the role of one of a variant's logged `params`. It is None for the workload's own."""
    return None if _PREFIX + param in params else ROLES.get(param.removeprefix(_PREFIX))


def logged_value(name: str, params: Mapping[str, Any]) -> Any:
    """Find a setting's value among a variant's logged `params`."""
    return params.get(_PREFIX + name, params.get(name))
