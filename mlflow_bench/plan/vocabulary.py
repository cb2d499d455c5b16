"""The names that one workload accepts: its parameters, the common settings, and their aliases."""

from typing import Any

from mlflow_bench.errors import Refusal, suggest
from mlflow_bench.plan.model import Parameter, WorkloadSpec
from mlflow_bench.plan.options import STRUCTURE, RawOptions, RawValue, coerce
from mlflow_bench.record.params import normalize
from mlflow_bench.record.settings import Settings, TrialSettings, name_beside
from mlflow_bench.worker.schema import describe_fields

TRIAL_SETTINGS = {each["name"]: Parameter(**each) for each in describe_fields(TrialSettings)}
SETTINGS = {each["name"]: Parameter(**each) for each in describe_fields(Settings)}
_TORCHRUN_SPELLINGS = {"nproc_per_node": "bench_nproc"}


class Vocabulary:
    """Settings are by the names that users write: `bench_NAME` where the workload has a NAME of its own."""

    def __init__(self, workload: WorkloadSpec) -> None:
        taken = {normalize(name) for name in (*workload.parameters, *workload.aliases)}
        if reserved := taken & {*STRUCTURE, "workload"}:
            raise Refusal(f"{workload.name} has a parameter {min(reserved)!r}, which is a word of suites; rename it")
        self._workload = workload.name
        self.trial_settings = {name_beside(name, taken): each for name, each in TRIAL_SETTINGS.items()}
        self.settings = {name_beside(name, taken): each for name, each in SETTINGS.items()}
        self.per_trial = workload.parameters | self.trial_settings
        self._canonical = {f"bench_{name}": name_beside(name, taken) for name in TRIAL_SETTINGS | SETTINGS}
        self._canonical |= {normalize(name): name for name in (*self.per_trial, *self.settings, *STRUCTURE)}
        for alias, name in (_TORCHRUN_SPELLINGS | workload.aliases).items():
            self._canonical.setdefault(normalize(alias), self._canonical.get(name, name))

    def canonical(self, name: str) -> str:
        return self._canonical.get(normalize(name), normalize(name))

    def knows(self, name: str) -> bool:
        return normalize(name) in self._canonical

    def rename(self, options: RawOptions) -> RawOptions:
        """The same options under their canonical names. Unknown names pass, for a workload's `translate`."""
        renamed: RawOptions = {}
        for name, given in options.items():
            canonical = self.canonical(name)
            if canonical in renamed and renamed[canonical].value != given.value:
                raise given.refuse(f"{name!r} is another spelling of {canonical!r}, which is set too; remove one")
            renamed[canonical] = given
        return renamed

    def unknown(self, name: str, given: RawValue) -> Refusal:
        if name.startswith("wandb"):
            return given.refuse(
                f"{name} is not supported: results go to MLflow; set MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME"
            )
        known = [each for each in self._canonical if not each.startswith("bench_") or each == self._canonical[each]]
        hint = suggest(name, known, otherwise=f"`mlflow-bench list {self._workload}` shows them all")
        return given.refuse(f"unknown parameter {name!r} for {self._workload}; {hint}")

    def trial_parameter(self, name: str, given: RawValue) -> Parameter:
        """A parameter or setting that may differ between cases and variants."""
        if name in self.settings or name in STRUCTURE:
            raise given.refuse(f"{name} applies to the whole benchmark, and cannot differ between cases or variants")
        if name not in self.per_trial:
            raise self.unknown(name, given)
        return self.per_trial[name]

    def overrides(self, given: RawValue, what: str) -> dict[str, Any]:
        """The typed values of one case or variant."""
        if given.value is None:
            return {}
        if not isinstance(given.value, dict):
            raise given.refuse(f"{what} must be a mapping of parameters to values")
        return {name: coerce(self.trial_parameter(name, each), each) for name, each in self.rename(given.value).items()}
