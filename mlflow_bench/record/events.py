"""A type for each kind of event in a journal, and its form as a line of JSON.

A kind's name and its fields' names are the stored format. A new field needs a default, so that old journals open.
All `at` are seconds since the epoch, and a variant is given by its id.
"""

from __future__ import annotations

import json
from dataclasses import MISSING, asdict, dataclass, field, fields
from functools import cache
from typing import Any, ClassVar, Literal, TypedDict

from mlflow_bench.record.settings import Settings

SCHEMA = 1
UNSEEN = "none"  # The `memory_source` of work that is done out of the trial's sight.
STEP_PREFIX = b'{"event":"step",'

Status = Literal["finished", "failed", "skipped", "interrupted"]
# A discarded trial was begun in lockstep, and is repeated alone.
TrialStatus = Status | Literal["discarded"]
# Why a trial failed.
Cause = Literal["memory", "refusal", "timeout", "error"]

_KINDS: dict[str, type[Event]] = {}
_JSON = json.JSONEncoder(separators=(",", ":"))


@dataclass(frozen=True)
class Event:
    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str = "") -> None:
        if kind:
            cls.kind, _KINDS[kind] = kind, cls


# Of the whole benchmark.


class PlannedVariant(TypedDict, total=False):
    """A `VariantPlan` as it is stored. Every journal has the first five."""

    id: int
    name: str
    named: bool
    params: dict[str, Any]
    settings: dict[str, Any]
    chosen: list[str]
    commit: dict[str, str] | None
    left_at_default: list[str]
    preset: str | None
    values: dict[str, Any]


class PlannedCase(TypedDict):
    label: str
    values: dict[str, Any]
    variants: list[PlannedVariant]


@dataclass(frozen=True, kw_only=True)
class Header(Event, kind="benchmark"):
    """A journal's first event. `arguments`, `folder` and `code_digest` are for `resume`; a tracked loop has none."""

    schema: int = SCHEMA
    id: str
    at: float
    workload: str
    tracked: bool | None = None
    arguments: list[str] | None = None
    folder: str | None = None
    code_digest: str | None = None
    settings: Settings
    margin: float
    cases: list[PlannedCase]
    fingerprint_ignores: list[str]
    provenance: dict[str, str]
    warnings: list[str]
    metrics: dict[str, dict[str, Any]] = field(default_factory=dict)  # The fields of each `Metric` that is declared.
    model_parameter: str | None = None


@dataclass(frozen=True, kw_only=True)
class Tracked(Event, kind="tracked"):
    """Where in MLflow the benchmark goes. The last one holds.

    `adopt` is a run that was made for it, as by `mlflow run`. `joined` says that `run_id` is the user's own.
    """

    uri: str | None
    experiment_name: str | None = None
    experiment_id: str | None = None
    run_id: str | None = None
    adopt: str | None = None
    joined: bool | None = None
    workspace: str | None = None


@dataclass(frozen=True)
class NodeJoined(Event, kind="node"):
    node: int
    facts: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class RoundEnd(Event, kind="round_end"):
    """From here on, a resume keeps these trials. `seconds` is the benchmark's running time since the round before."""

    variants: list[int] = field(default_factory=list)
    round: int = 0
    trials: list[int]
    seconds: float | None = None
    profiled: bool = False


@dataclass(frozen=True)
class Resumed(Event, kind="resumed"):
    at: float


@dataclass(frozen=True)
class End(Event, kind="end"):
    status: Status
    at: float


# Of one trial.


@dataclass(frozen=True, kw_only=True)
class TrialEvent(Event):
    trial: int = 0


@dataclass(frozen=True)
class TrialStart(TrialEvent, kind="trial"):
    variant: int
    round: int
    host: str
    at: float
    profiled: bool = False


@dataclass(frozen=True)
class TrialEnd(TrialEvent, kind="trial_end"):
    status: TrialStatus
    reason: str | None
    at: float
    cause: Cause | None = None


@dataclass(frozen=True)
class Sample(TrialEvent, kind="sample"):
    """A point of each system series."""

    node: int
    at: float
    values: dict[str, float]


@dataclass(frozen=True)
class Probes(TrialEvent, kind="probes"):
    """What one node's monitor found. `tree_peaks_mib` is by rank, and `energy` is a meter's report."""

    node: int
    tree_peaks_mib: dict[str, float]
    nvml_peak_mib: float | None
    children_cpu_s: float
    energy: dict[str, Any] | None
    warmup_tree_peaks_mib: dict[str, float] = field(default_factory=dict)


# Of one rank of a trial. Whoever writes a worker's event fills in `trial` and `rank`.


@dataclass(frozen=True, kw_only=True)
class RankEvent(TrialEvent):
    rank: int = 0


@dataclass(frozen=True)
class StepTimed(RankEvent, kind="step"):
    """Warm-up steps have negative indexes. `stages` are times in ms, `values` were logged, and `samples` observed.

    `other_ms` is the time outside all stages, if the step had any.
    """

    index: int
    at: float
    time_ms: float
    cpu_s: float
    stages: dict[str, float] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)
    samples: dict[str, list[float]] = field(default_factory=dict)
    other_ms: float | None = None


@dataclass(frozen=True)
class Environment(RankEvent, kind="environment"):
    facts: dict[str, str]
    packages: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class MemoryPeaks(RankEvent, kind="memory"):
    peaks_mib: dict[str, float]
    stages_mib: dict[str, float]
    device: str
    accelerators: list[dict[str, str]]
    memory_source: str
    warmup_mib: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class EnergyWindow(RankEvent, kind="window"):
    """`count` passes of the work `label`, on the system's monotonic clock. `minus` is work that had to run with it."""

    label: str
    minus: str | None
    start_s: float
    end_s: float
    count: int
    timed_s: float
    tokens: float

    @property
    def length_s(self) -> float:
        return self.end_s - self.start_s


@dataclass(frozen=True)
class NoWindow(RankEvent, kind="no_window"):
    reason: str


@dataclass(frozen=True)
class Computed(RankEvent, kind="output"):
    name: str
    rows: list[list[float]]
    tolerance: float | None


@dataclass(frozen=True)
class LossTolerance(RankEvent, kind="loss_tolerance"):
    tolerance: float


@dataclass(frozen=True)
class Table(RankEvent, kind="table"):
    name: str
    rows: list[dict[str, Any]]


@dataclass(frozen=True)
class Operators(RankEvent, kind="operators"):
    """The profiler's times per step. `clock` says of what, and `profile` has the fields of a `Profile`."""

    clock: str
    times_ms: dict[str, float]
    profile: dict[str, Any] | None = None


# Of one variant.


@dataclass(frozen=True, kw_only=True)
class VariantEvent(Event):
    variant: int


@dataclass(frozen=True)
class Skip(VariantEvent, kind="skip"):
    reason: str


@dataclass(frozen=True)
class OnlyPrepared(VariantEvent, kind="finish"):
    """Preparing it was all that was asked."""


@dataclass(frozen=True)
class Unprepared(VariantEvent, kind="unprepared"):
    """Preparing it failed. `output` names the file with what was printed."""

    reason: str | None
    output: str
    cause: Cause | None = None


@dataclass(frozen=True)
class RankCount(VariantEvent, kind="ranks"):
    """How many ranks of a tracked loop reported their steps."""

    count: int


@dataclass(frozen=True)
class Tried(VariantEvent, kind="tried"):
    """A value in the search for the largest. `too_large`: its `problem` was memory, a limit or a refusal.

    Under a load, `metrics` has the times and rates that it gave, for the curve of throughput against latency.
    """

    value: float
    problem: str | None
    too_large: bool
    cause: Cause | None = None
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class LargestFound(VariantEvent, kind="largest"):
    """`value` is None if none fits, and `failed` if an error was the cause. `limit` says what bars the next value."""

    parameter: str
    value: float | None
    limit: str
    failed: bool = False


# Of several variants, mostly those of one case.


@dataclass(frozen=True, kw_only=True)
class CaseEvent(Event):
    variants: list[int]


@dataclass(frozen=True)
class Schedule(CaseEvent, kind="schedule"):
    schedule: str
    reason: str


@dataclass(frozen=True)
class Look(CaseEvent, kind="look"):
    """What was decided after `done` rounds: those in `going_on` are measured up to `until`. With none, all are done."""

    done: int
    going_on: list[int]
    until: int


@dataclass(frozen=True)
class Extended(CaseEvent, kind="extended"):
    """They had ended unsettled, and go on under `rounds=auto`."""

    at: float


@dataclass(frozen=True)
class Restarted(CaseEvent, kind="restarted"):
    """A value of `largest` did not hold, so their rounds so far are void."""


@dataclass(frozen=True)
class RoundsChosen(CaseEvent, kind="rounds"):
    """Version 0.1.0's number of rounds, in place of the setting. The spread of the first `pilot` decided it."""

    count: int
    pilot: int | None


@dataclass(frozen=True)
class Machine(CaseEvent, kind="machine"):
    """The compute node of a Slurm job."""

    facts: dict[str, str]


@dataclass(frozen=True)
class JobSubmitted(CaseEvent, kind="job"):
    case: int
    name: str


@dataclass(frozen=True)
class JobEnd(CaseEvent, kind="job_end"):
    case: int
    state: str
    reason: str | None


# Of a trial, a variant or a case, whichever is given.


@dataclass(frozen=True, kw_only=True)
class Annotation(Event):
    trial: int | None = None
    variant: int | None = None
    variants: list[int] = field(default_factory=list)
    rank: int = 0


@dataclass(frozen=True)
class Values(Annotation, kind="values"):
    values: dict[str, float]


@dataclass(frozen=True)
class Effective(Annotation, kind="effective"):
    params: dict[str, Any]


@dataclass(frozen=True)
class Facts(Annotation, kind="facts"):
    facts: dict[str, str]


@dataclass(frozen=True)
class Warned(Annotation, kind="warning"):
    message: str


@dataclass(frozen=True)
class Doubted(Annotation, kind="doubt"):
    """Why the figures cannot be believed."""

    reason: str


# From a worker to the runner. No result depends on them.


@dataclass(frozen=True)
class Preparing(Event, kind="preparing"):
    case: int


@dataclass(frozen=True)
class Shared(VariantEvent, kind="share"):
    values: dict[str, Any]


@dataclass(frozen=True)
class Beat(RankEvent, kind="beat"):
    """Progress that is no step, for the time limit."""

    at_barrier: bool = False


@dataclass(frozen=True)
class Exit(RankEvent, kind="exit"):
    """A rank's last word."""

    status: Status
    reason: str | None = None
    cause: Cause | None = None
    at: float = 0.0


def as_record(event: Event) -> dict[str, Any]:
    """An optional field is left out while it is None or empty."""
    optional = _optional_fields(event.kind)
    record: dict[str, Any] = {"event": event.kind}
    for name, value in vars(event).items():
        if value or name not in optional or value == 0:
            record[name] = value
    if isinstance(event, Header):
        record["settings"] = asdict(event.settings)
    return record


def from_record(record: dict[str, Any]) -> Event | None:
    """What a later version added is passed over: a field, or a whole kind. A missing field is a TypeError."""
    if (kind := _KINDS.get(record["event"])) is None:
        return None
    if kind is Header:
        record = record | {"settings": Settings.from_stored(dict(record["settings"]))}
    known = _field_names(kind.kind)
    return kind(**{name: value for name, value in record.items() if name in known})


def encode(record: dict[str, Any]) -> bytes:
    return _JSON.encode(record).encode() + b"\n"


@cache
def _optional_fields(kind: str) -> frozenset[str]:
    return frozenset(
        each.name for each in fields(_KINDS[kind]) if each.default is None or each.default_factory is not MISSING
    )


@cache
def _field_names(kind: str) -> frozenset[str]:
    return frozenset(each.name for each in fields(_KINDS[kind]))
