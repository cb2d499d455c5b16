"""A setting or parameter that is added later disturbs neither history nor a user's own names."""

import json

import mlflow_bench
from mlflow_bench.commands.listing import manual
from mlflow_bench.plan.planner import plan_from_arguments
from mlflow_bench.results.journal import read_header
from mlflow_bench.results.model import Result

WORKLOAD = """
    from dataclasses import dataclass
    from mlflow_bench import param, workload

    @dataclass
    class Config:
        size: int = 1
        {more}

    @workload(steps=1, warmup=0, rounds=1, sensors="none", offline=True, variants=dict(big=dict(size=2)))
    def nap(config: Config, trial):
        for step in trial.steps():
            pass
"""


def test_only_what_was_changed_and_is_measured_starts_a_new_history(inside):
    before = mlflow_bench.run(inside.write("nap.py", WORKLOAD.format(more="")), schedule="sequential").variant()
    later = inside.write("later.py", WORKLOAD.format(more='fused: bool = param(False, fingerprint="unless_default")'))
    both = mlflow_bench.run(later, variants="big", vary={"fused": [False, True]}, schedule="sequential", margin="3%")
    plain, fused = both.variants
    assert plain.fingerprint == before.fingerprint != fused.fingerprint
    assert plain.params["fused"] is False and "cooldown" not in plain.params
    rested = mlflow_bench.run(later, cooldown=0.01, schedule="sequential").variant()
    assert rested.fingerprint != before.fingerprint and rested.params["cooldown"] == 0.01
    header = read_header(both.folder / "journal.jsonl")
    assert header.settings == both.settings and both.settings.margin == "3%"
    stored = [(each["preset"], each["values"]) for each in header.cases[0]["variants"]]
    assert stored == [("big", {"fused": False}), ("big", {"fused": True})]


def test_a_workload_s_parameter_keeps_its_name(inside):
    path = str(inside.write("nap.py", WORKLOAD.format(more='cooldown: str = "home"')))
    plan = plan_from_arguments([path, "--vary=cooldown=inn,tent", "--bench_cooldown=2"])
    assert [each.params["cooldown"] for each in plan.cases[0].variants] == ["inn", "tent"]
    assert plan.settings.cooldown == 2
    assert "--bench_cooldown 0.0" in dict(manual(path)[1]["Settings"])


def test_a_parameter_may_have_the_name_of_any_setting(inside):
    path = inside.write("nap.py", WORKLOAD.format(more='schedule: str = "cosine"; seed: str = "a"; margin: int = 0'))
    ran = mlflow_bench.run(path, vary={"margin": [1, 2]}, seed="b", bench_seed=7, bench_schedule="sequential")
    one, two = ran.variants
    assert [one.params[name] for name in ("schedule", "seed", "margin")] == ["cosine", "b", 1]
    assert [one.params[f"bench_{name}"] for name in ("schedule", "seed", "margin")] == ["sequential", 7, "2%"]
    assert one.fingerprint != two.fingerprint and "params.bench_margin" not in one.identity


def test_stored_settings_open_with_missing_and_unknown_keys():
    bare = {"id": "a", "workload": "w", "status": "finished", "variants": []}
    opened = Result.model_validate_json(json.dumps(bare | {"settings": {"rounds": 3, "colour": "blue"}}))
    assert (opened.settings.rounds, opened.settings.nnodes) == (3, 1)
    assert json.loads(Result(**bare).to_json())["settings"] == {}
