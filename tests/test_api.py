import os
import shlex
import sys
from dataclasses import dataclass

import pytest

import mlflow_bench
from mlflow_bench import Refusal, Trial
from mlflow_bench.plan.planner import plan_from_arguments
from tests.support.scripts import python

WORKLOAD = """
    import os, signal, time
    from dataclasses import dataclass
    from mlflow_bench import Trial, workload

    @dataclass(frozen=True)
    class Config:
        ms: float = 1
        size: int = 1
        text: str = ""

    @workload(steps=3, warmup=0, rounds=1, sensors="none")
    def nap(config: Config, trial: Trial):
        if config.text == "fail":
            raise ValueError("planted")
        if config.text == "interrupt":
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(60)
        for step in trial.steps():
            step.record_stage("nap", config.ms)
            step.log(tokens=config.size)
"""


@pytest.fixture
def nap(bench, monkeypatch):
    for name in os.environ.keys() - bench.env.keys():
        monkeypatch.delenv(name)
    for name, value in bench.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(bench.folder)
    return bench.write("nap.py", WORKLOAD)


def test_run_gives_a_result_that_prints_and_converts(nap):
    before = dict(os.environ)
    result = mlflow_bench.run(
        nap, vary={"ms": [2, 4]}, matrix={"size": range(1, 3)}, rounds=2, gate="nap_ms:5%", offline=True
    )
    assert dict(os.environ) == before
    assert isinstance(result, mlflow_bench.BenchmarkResult) and result.status == "finished" and not result.passed
    assert result.variant("ms=4.0", size=2).metrics["nap_ms"] == 4
    assert list(result.to_frame()["nap_ms"]) == [2, 4, 2, 4] and list(result.to_frame()["params.size"]) == [1, 1, 2, 2]
    assert [len(result.to_frame(rows)) for rows in ("rounds", "steps")] == [8, 24]
    compared = result.to_frame("comparisons").query("metric == 'nap_ms'")
    assert list(compared["ratio"]) == pytest.approx([2, 2]) and list(compared["verdict"]) == ["worse"] * 2
    assert "nap: 4 configurations, 2 rounds each" in repr(result) == str(result)
    assert "| metric | ms=2.0 | ms=4.0 |" in result._repr_markdown_()
    assert mlflow_bench.BenchmarkResult.load(result.folder).to_json() == result.to_json()
    with pytest.raises(Refusal, match="2 variants match"):
        result.variant(size=1)


def test_compare_takes_results_and_files(nap):
    a, b = (mlflow_bench.run("nap.py", ms=ms, offline=True) for ms in (2, 3))
    found = mlflow_bench.compare(a, b.folder / "result.json")
    [row] = found.to_frame().query("metric == 'nap_ms'").to_dict("records")
    assert row["ratio"] == pytest.approx(1.5) and row["verdict"] == "inconclusive"
    assert found.passed and "parameter ms" in str(found)
    assert not mlflow_bench.compare(a, b, gate="nap_ms:5%", gate_inconclusive=True).passed


def test_values_that_a_command_line_cannot_hold(nap):
    texts = ["a, b; c=d", "é: #1\n"]
    result = mlflow_bench.run("nap.py", variants={"x": {"ms": 1e-5}}, vary={"text": texts}, offline=True)
    assert [(each.params["text"], each.params["ms"]) for each in result.variants] == [(text, 1e-5) for text in texts]
    again = plan_from_arguments(shlex.split(result.provenance["command"])[2:])
    assert [each.params["text"] for each in again.cases[0].variants] == texts


def test_a_failed_trial_is_a_result_and_ctrl_c_is_an_exception(nap):
    result = mlflow_bench.run(nap, text="fail", offline=True)
    assert not result.passed and "planted" in str(result) and result.to_frame("comparisons").empty
    with pytest.raises(KeyboardInterrupt, match="kept in"):
        mlflow_bench.run(nap, text="interrupt", offline=True)


def test_bad_input_is_refused(nap):
    @dataclass
    class Config:
        size: int = 1

    @mlflow_bench.workload
    def local(config: Config, trial: Trial):
        pass

    for call, said in [
        (lambda: mlflow_bench.run(nap, sise=2), "did you mean 'size'"),
        (lambda: mlflow_bench.run(local), "top level of a .py"),
        (lambda: mlflow_bench.run(print), "under @workload"),
        (lambda: mlflow_bench.compare(["a", "b"]), "one by one"),
        (lambda: mlflow_bench.compare("a", "b", margin=0.05), "percentage"),
    ]:
        with pytest.raises(Refusal, match=said):
            call()


def test_a_script_that_runs_itself_unguarded_is_refused(bench):
    script = bench.write("self.py", WORKLOAD + "\n    import mlflow_bench\n    mlflow_bench.run(nap)\n")
    assert "__main__" in python(bench, script, code=1).splitlines()[-1]


def test_importing_the_package_loads_nothing_else(bench):
    code = "import sys, mlflow_bench; print(*sys.modules); from mlflow_bench import *; print(*sys.modules)"
    bare, everything = (
        {name.partition(".")[0] for name in line.split()} for line in python(bench, "-c", code).splitlines()
    )
    assert {name for name in bare - sys.stdlib_module_names if not name.startswith("_")} <= {
        "mlflow_bench",
        "sitecustomize",
    }
    assert not everything & {"mlflow", "torch", "transformers", "pandas", "matplotlib"}
