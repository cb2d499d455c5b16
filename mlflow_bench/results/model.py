"""The result of a benchmark, which is also the result file."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from statistics import median
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator

from mlflow_bench.record.events import SCHEMA, Cause, Status
from mlflow_bench.record.metrics import Better, Metric, Metrics
from mlflow_bench.record.profile import Profile
from mlflow_bench.record.settings import Settings
from mlflow_bench.results.bisect import Bisect
from mlflow_bench.results.soundness import Problem, contests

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

    def series(self, metric: str) -> list[float]:
        return [
            value for value in self.steps.get("time_ms" if metric == "step_ms" else metric, ()) if value is not None
        ]


class VariantResult(_Model):
    """One variant of one case. `identity` is what the fingerprint hashes.

    `operators_ms` are times per step from the profiler's trial, and `operators_clock` says of what.
    `declared` and `model_parameter` are what the workload said about its metrics and its model.
    `preset` is the named variant that it came from, `values` are what `vary` set, and `largest` set `searched`.
    `looks`: its rounds were judged at planned looks, which its intervals allow for.
    `pilot_rounds`: in version 0.1.0, the first rounds of `rounds=auto`, whose spread decided how many followed.
    """

    name: str
    case: dict[str, Any] = {}
    case_label: str = ""
    preset: str | None = None
    values: dict[str, Any] = {}
    searched: str | None = None
    requested: bool = False
    run_id: str | None = None
    status: Status
    reason: str | None = None
    cause: Cause | None = None
    out_of_memory: bool = False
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
    looks: bool = False
    pilot_rounds: int | None = None
    rounds: list[Round] = []

    @property
    def title(self) -> str:
        return f"{self.name} ({self.case_label})" if self.case_label else self.name

    @property
    def meanings(self) -> Metrics:
        declared = self.declared
        if "samples" in self.metrics and "tokens" not in self.metrics:
            declared = {"samples_per_s": Metric(headline=True)} | declared
        return Metrics(declared, self.stages)

    @property
    def model(self) -> str:
        """Where no parameter was declared for it, one that is named as Hugging Face's scripts name theirs."""
        usual = ["model", *(name for name in self.params if name.endswith("_name_or_path") and "tokenizer" not in name)]
        names = [self.model_parameter] if self.model_parameter else usual
        return next((str(self.params[name]) for name in names if self.params.get(name)), "")

    def by_round(self, metric: str) -> dict[int, float]:
        """A metric in each finished round that has it."""
        return {r.round: r.metrics[metric] for r in self.rounds if r.status == "finished" and metric in r.metrics}

    def fewest_samples(self, name: str) -> int | None:
        """The values behind a distribution, in the round that has fewest."""
        counts = (r.observed.get(name) or len(r.series(name)) for r in self.rounds if r.status == "finished")
        return min(filter(None, counts), default=None)

    def early_slowness(self) -> float | None:
        """How much slower the first third of the steps was than the last, if that shows in every round."""
        rounds = [each.series("step_ms") for each in self.rounds if each.status == "finished"]
        if sum(map(len, rounds)) < 12 or min(map(len, rounds)) < 2:
            return None
        thirds = [max(1, len(times) // 3) for times in rounds]
        falls = [sum(own[:n]) / max(sum(own[-n:]), 1e-9) - 1 for own, n in zip(rounds, thirds, strict=True)]
        return median(falls) if min(falls) > 0.05 and median(falls) > 0.15 else None

    def is_summarized(self, metric: str) -> bool:
        """Whether a summary shows it. The time outside the stages is left out while it is under 1% of the step."""
        if metric == "other_ms" and "other" not in self.stages:
            return self.metrics.get(metric, 0) >= 0.01 * self.metrics.get("step_ms", 0)
        return self.meanings.is_summarized(metric)


class _Pair(_Model):
    case: dict[str, Any] = {}
    case_label: str = ""
    baseline: str
    candidate: str


class Comparison(_Pair):
    """`ratio` is candidate / baseline, and `ci` its 95% interval. `problems` say why either, or a verdict, is absent.

    Values of 0 or less have no ratio. They are judged by `difference_ci`, the interval of candidate - baseline.
    With `per`, the steps differed in that unit of work, by the amounts in `work`. The values are still those of a
    step, and the ratio is per unit. `better` and `in_summary` are None where the metric's name says it all.
    """

    metric: str
    ratio: float | None = None
    ci: tuple[float, float] | None = None
    verdict: Verdict = "inconclusive"
    baseline_value: float | None = None
    candidate_value: float | None = None
    per: str | None = None
    work: tuple[float, float] | None = None
    method: Literal["paired", "separate", "history"] = "paired"
    p_value: float | None = None
    rounds: int = 0
    rounds_needed: int | None = None  # Only results of version 0.1.0 have it.
    measured_once: bool = False
    problems: list[Problem] = []
    note: str | None = None
    difference_ci: tuple[float, float] | None = None
    better: Better | None = None
    in_summary: bool | None = None

    @property
    def lower_is_better(self) -> bool:
        return (self.better or Metrics()[self.metric].better) == "lower"

    @property
    def values(self) -> tuple[float | None, float | None]:
        """The baseline's and the candidate's, as they were judged."""
        before, after = self.baseline_value, self.candidate_value
        return (before / self.work[0], after / self.work[1]) if self.work and before and after else (before, after)


class Agreement(_Pair):
    """Whether two variants computed the same `output`. `first_difference` is a position, from 0, among `length`.

    `rows` has how many rows differ, and how many there are. Without a `tolerance` the values must be equal.
    """

    output: str
    agree: bool
    first_difference: int | None = None
    largest_difference: float | None = None
    length: int = 0
    rows: tuple[int, int] = (0, 0)
    tolerance: float | None = None
    detail: str = ""


class Aspect(_Model):
    """One of the things that an overall verdict rests on. Its `verdict` allows for how many they are."""

    name: str
    metric: str
    verdict: Verdict


class Conclusion(_Pair):
    """One verdict over time, memory, energy and the headline metrics.

    `lost` are headline metrics that the candidate logged with no finite value. Until it is `settled`, more rounds
    may say more.
    """

    overall: Overall
    aspects: list[Aspect] = []
    lost: list[str] = []
    settled: bool = True
    text: str = ""
    sides: tuple[VariantResult, VariantResult] | None = Field(default=None, exclude=True)


class GateCheck(_Pair):
    """With a `relation`, such as `<=`, it is a budget: `threshold` is its bound, and there is no baseline.

    `value`, with its interval `ci`, is a budget's figure, or else by how much the candidate is worse: as a share if
    `relative`, and otherwise in the metric's unit. `beyond` says that the value itself breaks the limit.
    """

    metric: str
    threshold: float
    relation: str | None = None
    outcome: Outcome
    fails: bool = False
    value: float | None = None
    ci: tuple[float, float] | None = None
    relative: bool = False
    per: str | None = None
    beyond: bool = False
    problems: list[Problem] = []
    detail: str = ""


class Ranked(_Model):
    """One configuration in the ranking. `value` is its figure of the metric that ranks, and `ci` its 95% interval.

    `fits` is false where it cannot be recommended, and `problems` say why. `pareto`: no other that fits beats it on
    speed or memory without losing on the other. `tied`: it cannot be told from the best; None if that is not known.
    `racing`: more rounds may show whether it is the best.
    """

    name: str
    case: dict[str, Any] = {}
    case_label: str = ""
    value: float | None
    ci: tuple[float, float] | None = None
    fits: bool
    pareto: bool
    tied: bool | None = None
    racing: bool = False
    problems: list[Problem] = []
    reason: str | None = None


class Largest(_Model):
    """What the search found for one variant. `value` is None if none held. `limit` says what bars the next value.

    `tried` has each value in its turn, and whether it fitted. One that did not hold in the rounds is there again.
    Under a load, `figures` has the times and rates at those values.
    """

    name: str
    case: dict[str, Any] = {}
    case_label: str = ""
    parameter: str
    value: int | float | None
    limit: str
    tried: list[tuple[int | float, bool]] = []
    figures: list[tuple[int | float, dict[str, float]]] = []


class Result(_Model):
    """An `excerpt` has one variant, picked out of a benchmark that may have had more.

    `interleaved`: each round covered all cases. `unsettled`: more rounds may answer what these did not.
    """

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
    interleaved: bool = False
    unsettled: bool = False
    provenance: dict[str, str] = {}
    warnings: list[str] = []
    conclusions: list[Conclusion] = []
    gates: list[GateCheck] = []
    comparisons: list[Comparison] = []
    agreements: list[Agreement] = []
    rank_by: str | None = None
    ties_by: str | None = None
    pareto_of: tuple[str, str] | None = None
    ranking: list[Ranked] = []
    largest: list[Largest] = []
    bisect: Bisect | None = None
    variants: list[VariantResult]

    def ranked(self) -> list[tuple[Ranked, VariantResult]]:
        """The ranking's rows with their variants. An excerpt has only its own."""
        variants = {(each.case_label, each.name): each for each in self.variants}
        return [(row, found) for row in self.ranking if (found := variants.get((row.case_label, row.name)))]

    def contests(self) -> list[list[VariantResult]]:
        """The rows that fit, best first, in the groups that each have a winner."""
        fitting = [variant for row, variant in self.ranked() if row.fits]
        return contests(fitting, self.rank_by, self.settings) if fitting else []

    @property
    def best(self) -> VariantResult | None:
        """The first configuration of the ranking, if it fits, and did the same work as the others."""
        groups = self.contests()
        return groups[0][0] if len(groups) == 1 and not self.excerpt else None

    @property
    def is_sweep(self) -> bool:
        """Whether its answer is a ranking, and not one pair's verdict."""
        labels = [each.case_label for each in self.variants if each.status != "skipped"]
        is_no_pair = len(labels) > 2 or len(set(labels)) > 1
        return not self.excerpt and (is_no_pair or bool(self.settings.rank_by or self.settings.within))

    def differs_in_output(self, variant: VariantResult) -> bool:
        pair = (variant.case_label, variant.name)
        return any(not each.agree and (each.case_label, each.candidate) == pair for each in self.agreements)

    def cases(self) -> dict[str, list[VariantResult]]:
        """The variants of each case, by its label."""
        found: dict[str, list[VariantResult]] = {}
        for variant in self.variants:
            found.setdefault(variant.case_label, []).append(variant)
        return found

    @property
    def file_name(self) -> str:
        """Safe whatever an imported file says, and different for two variant runs of one benchmark."""
        own = self.variants[0].run_id if len(self.variants) == 1 else None
        return re.sub(r"[^\w-]", "_", "-".join(filter(None, [self.id, own])))[:200] + ".json"


class Difference(_Pair):
    """Something other than a measurement that is not the same on both sides. None is absent."""

    source: str = ""
    what: str
    baseline_value: str | None
    candidate_value: str | None


class Comparisons(_Model):
    """What `compare` found. `sources` says what each letter in the variants' names stands for."""

    schema_version: int = Field(default=SCHEMA, alias="schema")
    sources: dict[str, str]
    problems: list[Problem] = []
    warnings: list[str] = []
    conclusions: list[Conclusion] = []
    gates: list[GateCheck] = []
    comparisons: list[Comparison] = []
    agreements: list[Agreement] = []
    differences: list[Difference] = []


class PastRun(VariantResult):
    """A variant's run as MLflow has it, for history and leaderboards. Its one round has only counts of samples.

    `traits` say what it did: the model, the params that are in its fingerprint, the digests of model and data, its
    repository, and the tool that it was imported from.
    """

    status: Status = "finished"
    benchmark: str
    workload: str
    started_at: float
    tripped_gate: bool = False
    output_differs: bool = False
    traits: dict[str, str] = {}

    @property
    def model(self) -> str:
        return self.traits.get("model", "")

    @property
    def commit(self) -> str | None:
        return self.provenance.get("git_commit")

    @property
    def dirty(self) -> bool:
        return self.provenance.get("git_dirty") == "true"

    @property
    def user(self) -> str:
        return self.provenance.get("user", "")

    @property
    def machine(self) -> str:
        return machine_name(self.provenance)

    @property
    def place_in_benchmark(self) -> tuple[int, str, str]:
        """Orders a benchmark's runs, which all start at once. Shorter labels are first, so 8 comes before 16."""
        return len(self.case_label), self.case_label, self.name


def machine_name(provenance: Mapping[str, str]) -> str:
    """Name a machine's kind: the accelerators that did the work, or else the CPU."""
    if cards := Counter(filter(None, provenance.get("accelerators_used", "").split(", "))):
        return ", ".join(name if count == 1 else f"{count} x {name}" for name, count in cards.items())
    cpu, count = provenance.get("cpu", ""), provenance.get("cpu_count")
    return f"{cpu} ({count} CPUs)" if cpu and count else cpu
