"""A setting or parameter that is added later disturbs neither history nor a user's own names."""

from dataclasses import dataclass

import pytest

import mlflow_bench
from mlflow_bench import param
from mlflow_bench.commands.listing import manual
from mlflow_bench.plan import planner, vocabulary
from mlflow_bench.plan.model import Parameter, Settings
from mlflow_bench.worker.schema import describe_fields

WORKLOAD = """
    from dataclasses import dataclass
    from mlflow_bench import param, workload

    @dataclass
    class Config:
        size: int = 1
        {more}

    @workload(steps=1, warmup=0, rounds=1, sensors="none", offline=True, schedule="sequential")
    def nap(config: Config, trial):
        for step in trial.steps():
            pass
"""


@dataclass(frozen=True)
class LaterSettings(Settings):
    rest: float = param(0.0, fingerprint="unless_default")
    colour: str = "blue"


@pytest.fixture
def upgrade(monkeypatch):
    def add_settings():
        monkeypatch.setattr(planner, "Settings", LaterSettings)
        for each in describe_fields(LaterSettings):
            monkeypatch.setitem(vocabulary.SETTINGS, each["name"], Parameter(**each))

    return add_settings


def test_only_what_was_changed_and_is_measured_starts_a_new_history(inside, upgrade):
    before = mlflow_bench.run(inside.write("nap.py", WORKLOAD.format(more=""))).variant().fingerprint
    upgrade()
    later = inside.write("later.py", WORKLOAD.format(more='fused: bool = param(False, fingerprint="unless_default")'))
    plain, fused = mlflow_bench.run(later, vary={"fused": [False, True]}, colour="red").variants
    assert plain.fingerprint == before != fused.fingerprint
    assert plain.params["fused"] is False
    rested = mlflow_bench.run(later, rest=2).variant()
    assert rested.fingerprint != before and rested.params["rest"] == 2


def test_a_workload_s_parameter_keeps_its_name(inside, upgrade):
    upgrade()
    path = str(inside.write("nap.py", WORKLOAD.format(more='rest: str = "home"')))
    plan = planner.plan_from_arguments([path, "--vary=rest=inn,tent", "--bench_rest=2"])
    assert [each.params["rest"] for each in plan.cases[0].variants] == ["inn", "tent"]
    assert plan.settings.rest == 2
    assert "--bench_rest 0.0" in dict(manual(path)[1]["Settings"])
