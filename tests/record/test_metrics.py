"""What names mean, and a workload's own declarations from its file to its verdicts."""

import random

import pytest

import mlflow_bench
from mlflow_bench import Metric, Refusal, workload
from mlflow_bench.record.metrics import Metrics, name_problem, samples_needed
from mlflow_bench.store import records

DECLARING = """
    from dataclasses import dataclass
    from mlflow_bench import Metric, workload

    @dataclass(frozen=True)
    class Config:
        draft: str = "tiny"
        errors: int = 1

    @workload(
        variants={"a": {}, "b": {"errors": 3}},
        model_parameter="draft",
        metrics={
            "errors_per_s": Metric(better="lower"),
            "http/500": Metric(better="lower", merge="sum", headline=True),
        },
        steps=2, warmup=0, rounds=2, sensors="none",
    )
    def declaring(config: Config, trial):
        for step in trial.steps():
            for _ in range(2):
                step.log({"http/500": config.errors, "train/loss": 0.5}, errors_per_s=config.errors)
"""


@pytest.mark.parametrize(
    ("key", "better", "merge", "headline"),
    [
        ("step_ms", "lower", "slowest", True),
        ("step_ms_p99", "lower", "slowest", False),
        ("step_ms_sd", "neither", "slowest", False),
        ("forward_ms", "lower", "slowest", False),
        ("ttft_ms", "lower", "slowest", True),
        ("load_s", "lower", "slowest", False),
        ("data/images_per_s", "higher", "rate", False),
        ("errors_per_s_p90", "lower", "rate", False),
        ("decode_tokens", "neither", "sum", False),
        ("train/loss", "neither", "mean", False),
        ("rank/0/peak_memory_mib", "neither", "mean", False),
    ],
)
def test_an_ending_gives_defaults_and_a_declaration_overrides_them(key, better, merge, headline):
    metric = Metrics({"errors_per_s": Metric(better="lower")}, ["forward"])[key]
    assert (metric.better, metric.merge, metric.headline) == (better, merge, headline)


def test_a_percentile_needs_one_sample_beyond_it():
    assert [samples_needed(f"x_ms{end}") for end in ("", "_median", "_p90", "_p95", "_p99")] == [1, 1, 10, 20, 100]


def test_mlflow_takes_every_name_that_a_workload_may_use():
    from mlflow.utils.validation import _validate_metric_name

    chance = random.Random(0)
    drawn = ["".join(chance.choices("aé1_-.:/ @\n", k=chance.randint(0, 6))) for _ in range(3000)]
    usual = ["train/loss", "eval.top-1", "Loss/train step", "x" * 200]
    accepted = [name for name in usual + drawn if not name_problem(name, "value")]
    assert accepted[:4] == usual and len(accepted) > 100
    for name in accepted:
        for key in (name, f"step/{name}", f"round/observed/{name}_ms_median"):
            _validate_metric_name(key)
    assert all(name_problem(name, "value") for name in ("step/loss", "rank/0/x", "../x", "x" * 201, "wait_ms_p99"))


def test_declared_metrics_and_the_model_parameter_reach_verdicts_gates_and_tags(inside):
    result = mlflow_bench.run(inside.write("w.py", DECLARING), gate="errors_per_s:5%,http/500<=4", offline=True)
    b = result.variant("b")
    assert (b.metrics["http/500"], b.metrics["train/loss"]) == (6, 0.5)
    assert [(each.metric, each.candidate, each.outcome) for each in result.gates] == [
        ("errors_per_s", "b", "tripped"),
        ("http/500", "a", "passed"),
        ("http/500", "b", "tripped"),
    ]
    assert "worse http/500 (x3.00)" in result.conclusions[0].text
    assert records.variant_tags(result)[1]["bench.model"] == "tiny"
    assert mlflow_bench.BenchmarkResult.load(result.folder / "journal.jsonl").gates == result.gates


def test_a_misspelt_metric_of_the_workload_s_own_is_refused_after_one_round(inside):
    with pytest.raises(Refusal, match="gate names 'train/los', which was not measured; did you mean 'train/loss'"):
        mlflow_bench.run(inside.write("w.py", DECLARING), gate="train/los<=1", rounds=50, offline=True)
    assert [len(each.rounds) for each in mlflow_bench.BenchmarkResult.load(*inside.folders()).variants] == [1, 1]


def test_a_bad_declaration_is_refused():
    with pytest.raises(ValueError, match="choose from lower, higher, neither"):
        Metric(better="less")
    with pytest.raises(Refusal, match="must be a Metric"):
        workload(metrics={"x": "lower"})
    with pytest.raises(Refusal, match="only its headline"):
        workload(metrics={"step_ms": Metric(better="higher")})


def test_metrics_is_no_default_of_a_parameter():
    with pytest.raises(Refusal, match="default in the config"):
        workload(metrics="bleu")
