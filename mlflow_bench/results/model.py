"""The result of a benchmark, which is also the result file."""

import re
from dataclasses import asdict
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator, computed_field

from mlflow_bench.record.events import SCHEMA, Status
from mlflow_bench.record.metrics import Better, Metric, Metrics
from mlflow_bench.record.profile import Profile
from mlflow_bench.record.settings import Settings

Verdict = Literal["better", "worse", "same", "inconclusive"]
Overall = Verdict | Literal["mixed"]
Outcome = Literal["passed", "tripped", "inconclusive", "unjudged"]
# Of a result that another tool measured. It reads as the defaults, and is stored as no settings at all.
_UNKNOWN = Settings()


def _read_settings(given: object) -> Settings:
    if isinstance(given, Settings):
        return given
    if not isinstance(given, dict):
        raise ValueError("must be a mapping")
    return Settings.from_stored(given) if given else _UNKNOWN


_StoredSettings = Annotated[
    Settings, PlainValidator(_read_settings), PlainSerializer(lambda each: {} if each is _UNKNOWN else asdict(each))
]


class _Model(BaseModel):
    # Strict JSON has no NaN, so a non-finite step value is the text "NaN", "Infinity" or "-Infinity".
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", populate_by_name=True)

    def to_json(self) -> str:
        return self.model_dump_json(by_alias=True) + "\n"


class Output(_Model):
    """What a trial computed. Without a tolerance it is compared exactly."""

    rows: list[list[float]]
    tolerance: float | None = None


class Round(_Model):
    """One trial.

    `steps` has a column per series and a row per measured step, with None where a step lacks the value.
    `observed` says how many values are behind each distribution that is no series of steps.
    `system` has (time, value) samples. All times are seconds since the epoch.
    `whole` is false while other variants' trials of the round are missing; `resume` repeats such a round.
    """

    round: int
    status: Status
    reason: str | None = None
    whole: bool = True
    host: str | None = None
    started_at: float | None = None
    ended_at: float | None = None
    metrics: dict[str, float] = {}
    steps: dict[str, list[float | None]] = {}
    steps_at: list[float] = []
    observed: dict[str, int] = {}
    warmup_ms: list[float] = []
    system: dict[str, list[tuple[float, float]]] = {}
    outputs: dict[str, Output] = {}


class VariantResult(_Model):
    """One variant of one case. `identity` is what the fingerprint hashes.

    `operators_ms` are times per step from the profiler's trial, and `operators_clock` says of what.
    `declared` and `model_parameter` are what the workload said about its metrics and its model.
    `pilot_rounds`: under `rounds=auto`, the first rounds, whose spread decided how many followed.
    """

    name: str
    case: dict[str, Any] = {}
    case_label: str = ""
    requested: bool = False
    run_id: str | None = None
    status: Status
    reason: str | None = None
    params: dict[str, Any] = {}
    metrics: dict[str, float] = {}
    stages: list[str] = []
    declared: dict[str, Metric] = {}
    model_parameter: str | None = None
    fingerprint: str | None = None
    identity: dict[str, Any] = {}
    memory_source: str | None = None
    energy_source: str | None = None
    no_energy_reason: str | None = None
    provenance: dict[str, str] = {}
    packages: dict[str, str] = {}
    warnings: list[str] = []
    doubts: list[str] = []
    tables: dict[str, list[dict[str, Any]]] = {}
    operators_clock: str | None = None
    operators_ms: dict[str, float] = {}
    profile: Profile | None = None
    pilot_rounds: int | None = None
    rounds: list[Round] = []

    @property
    def title(self) -> str:
        return f"{self.name} ({self.case_label})" if self.case_label else self.name

    @computed_field  # type: ignore[prop-decorator]
    @property
    def out_of_memory(self) -> bool:
        """The worker, the runner and Slurm's jobs all word the reason so."""
        return self.status != "finished" and "out of memory" in (self.reason or "").lower()

    @property
    def meanings(self) -> Metrics:
        return Metrics(self.declared, self.stages)

    @property
    def model(self) -> str:
        """Where no parameter was declared for it, one that is named as Hugging Face's scripts name theirs."""
        usual = ["model", *(name for name in self.params if name.endswith("_name_or_path") and "tokenizer" not in name)]
        names = [self.model_parameter] if self.model_parameter else usual
        return next((str(self.params[name]) for name in names if self.params.get(name)), "")

    def by_round(self, metric: str) -> dict[int, float]:
        """A metric in each finished round that has it."""
        return {r.round: r.metrics[metric] for r in self.rounds if r.status == "finished" and metric in r.metrics}


class _Pair(_Model):
    case: dict[str, Any] = {}
    case_label: str = ""
    baseline: str
    candidate: str


class Comparison(_Pair):
    """`ratio` is candidate / baseline, and `ci` its 95% interval. Both are None where `note` says why.

    Values of 0 or less have no ratio. They are judged by `difference_ci`, the interval of candidate - baseline.
    `better` and `in_summary` are None where the metric's name says it all.
    """

    metric: str
    ratio: float | None
    ci: tuple[float, float] | None
    verdict: Verdict
    baseline_value: float | None = None
    candidate_value: float | None = None
    method: Literal["paired", "separate", "history"] = "paired"
    p_value: float | None = None
    rounds_needed: int | None = None
    note: str | None = None
    difference_ci: tuple[float, float] | None = None
    better: Better | None = None
    in_summary: bool | None = None

    @property
    def lower_is_better(self) -> bool:
        return (self.better or Metrics()[self.metric].better) == "lower"


class Agreement(_Pair):
    """Whether two variants computed the same `output`. `first_difference` is a position, from 0."""

    output: str
    agree: bool
    first_difference: int | None = None
    largest_difference: float | None = None
    detail: str


class Conclusion(_Pair):
    """One verdict over time, memory and energy."""

    overall: Overall
    text: str


class GateCheck(_Pair):
    """With a `relation`, such as `<=`, it is a budget: `threshold` is its bound, and there is no baseline."""

    metric: str
    threshold: float
    relation: str | None = None
    outcome: Outcome
    fails: bool
    detail: str


class Ranked(_Model):
    """One configuration in the ranking. `value` is its figure of the metric that ranks, and `ci` its 95% interval.

    `fits` is false where it cannot be recommended, and `reason` says why. `pareto`: no other that fits beats it on
    speed or memory without losing on the other. `tied`: it cannot be told from the best; None if that is not known.
    """

    name: str
    case: dict[str, Any] = {}
    case_label: str = ""
    value: float | None
    ci: tuple[float, float] | None = None
    fits: bool
    pareto: bool
    tied: bool | None = None
    reason: str | None = None


class Ranking(_Model):
    """`pareto_of` names the metrics of speed and of memory that the front is drawn over."""

    rank_by: str | None = None
    pareto_of: tuple[str, str] | None = None
    ranking: list[Ranked] = []


class Largest(_Model):
    """What the search found for one variant. `value` is None if none fits. `limit` says what bars the next value."""

    name: str
    case: dict[str, Any] = {}
    case_label: str = ""
    parameter: str
    value: int | None
    limit: str


class Result(_Model):
    """An `excerpt` has one variant, picked out of a benchmark that may have had more."""

    schema_version: int = Field(default=SCHEMA, alias="schema")
    id: str
    run_id: str | None = None
    experiment_id: str | None = None
    run_link: str | None = None
    workload: str
    status: Status
    started_at: float | None = None
    ended_at: float | None = None
    settings: _StoredSettings = _UNKNOWN
    margin: float = 0.02
    excerpt: bool = False
    provenance: dict[str, str] = {}
    warnings: list[str] = []
    conclusions: list[Conclusion] = []
    gates: list[GateCheck] = []
    comparisons: list[Comparison] = []
    agreements: list[Agreement] = []
    rank_by: str | None = None
    pareto_of: tuple[str, str] | None = None
    ranking: list[Ranked] = []
    largest: list[Largest] = []
    variants: list[VariantResult]

    def ranked(self) -> list[tuple[Ranked, VariantResult]]:
        """The ranking's rows with their variants. An excerpt has only its own."""
        variants = {(each.case_label, each.name): each for each in self.variants}
        return [(row, found) for row in self.ranking if (found := variants.get((row.case_label, row.name)))]

    @property
    def best(self) -> VariantResult | None:
        """The first configuration of the ranking, if it fits."""
        return next((variant for row, variant in self.ranked()[:1] if row.fits and not self.excerpt), None)

    def cases(self) -> dict[str, list[VariantResult]]:
        """The variants of each case, by its label."""
        found: dict[str, list[VariantResult]] = {}
        for variant in self.variants:
            found.setdefault(variant.case_label, []).append(variant)
        return found

    def all_warnings(self) -> list[str]:
        """Each once, with the variants that it is about unless that is all that ran."""
        about: dict[str, list[str]] = {}
        for variant in self.variants:
            for message in variant.warnings:
                about.setdefault(message, []).append(variant.title)
        ran = sum(bool(variant.rounds) for variant in self.variants)
        listed = [text if len(names) >= ran else f"{', '.join(names)}: {text}" for text, names in about.items()]
        return [*self.warnings, *listed]

    @property
    def file_name(self) -> str:
        """Safe whatever an imported file says, and different for two variant runs of one benchmark."""
        own = self.variants[0].run_id if len(self.variants) == 1 else None
        return re.sub(r"[^\w-]", "_", "-".join(filter(None, [self.id, own])))[:200] + ".json"


class Difference(_Pair):
    """Something other than a measurement that is not the same on both sides. None is absent."""

    what: str
    baseline_value: str | None
    candidate_value: str | None


class Comparisons(_Model):
    """What `compare` found. `sources` says what each letter in the variants' names stands for."""

    schema_version: int = Field(default=SCHEMA, alias="schema")
    sources: dict[str, str]
    warnings: list[str] = []
    conclusions: list[Conclusion] = []
    gates: list[GateCheck] = []
    comparisons: list[Comparison] = []
    agreements: list[Agreement] = []
    differences: list[Difference] = []


class PastRun(_Model):
    """A finished variant run, as far as history and leaderboards need it.

    `traits` say what it did: the model, the params that are in its fingerprint, the digests of model and data, its
    repository, and the tool that it was imported from. `better` has the directions that its workload declared.
    """

    run_id: str
    benchmark: str
    workload: str
    started_at: float
    variant: str
    case_label: str = ""
    fingerprint: str
    commit: str | None = None
    dirty: bool = False
    tripped_gate: bool = False
    host: str | None = None
    memory_source: str | None = None
    energy_source: str | None = None
    metrics: dict[str, float]
    model: str = ""
    machine: str = ""
    user: str = ""
    params: dict[str, str] = {}
    traits: dict[str, str] = {}
    packages: dict[str, str] = {}
    better: dict[str, Better] = {}

    @property
    def title(self) -> str:
        return f"{self.variant} ({self.case_label})" if self.case_label else self.variant

    @property
    def place_in_benchmark(self) -> tuple[int, str, str]:
        """Orders a benchmark's runs, which all start at once. Shorter labels are first, so 8 comes before 16."""
        return len(self.case_label), self.case_label, self.variant
