"""What a tracked loop leaves in a real MLflow store."""

import json
import re
import socket
from pathlib import Path

import pytest

import mlflow_bench
from mlflow_bench.results.importers import read_result
from mlflow_bench.store.reading import fetch_result
from tests.support.results import render_report
from tests.support.scripts import local_results, python

SCRIPT = """
    import os, sys
    import mlflow_bench

    def loop(name):
        with mlflow_bench.track(name, warmup=1) as trial:
            for step, batch in trial.over(range(4)):
                step.log(loss=batch)

    before = dict(os.environ)
    loop("mine")
    assert "mlflow" not in sys.modules and dict(os.environ) == before

    import mlflow
    mlflow.set_experiment("theirs")
    run = mlflow.start_run(run_name="their run", description="their words", tags={"mlflow.user": "them"})
    mlflow.log_text("their accuracy", "result.json")
    loop("mine")
    loop("second")
    assert mlflow.get_run(run.info.run_id).info.status == "RUNNING"
    mlflow.end_run("KILLED")
"""


@pytest.fixture(scope="module")
def logged(shared_bench):
    python(shared_bench, shared_bench.write("loop.py", SCRIPT))
    return local_results(shared_bench)


def test_with_no_active_run_it_makes_one(shared_bench, logged):
    client, result = shared_bench.client(), logged[0]
    parent, child = client.get_run(result.run_id), client.get_run(result.variant().run_id)
    assert (parent.info.status, parent.data.tags["bench.role"]) == ("FINISHED", "benchmark")
    assert child.data.tags["mlflow.parentRunId"] == result.run_id
    assert child.data.metrics["step_ms"] == result.variant().metrics["step_ms"]
    points = client.get_metric_history(child.info.run_id, "step/loss")
    assert [(each.step, each.value) for each in points] == [(0, 1), (1, 2), (2, 3)]


def test_the_report_is_that_of_the_stored_result(shared_bench, logged, tmp_path):
    def without_pictures(page):  # Matplotlib gives their parts random ids.
        return re.sub(r"base64,[^\"]+", "picture", page)

    stored = Path(shared_bench.client().download_artifacts(logged[0].run_id, "report.html", tmp_path))
    result = read_result(Path(shared_bench.client().download_artifacts(logged[0].run_id, "result.json", tmp_path)))
    assert without_pictures(stored.read_text()) == without_pictures(render_report(result))


def test_the_active_run_is_joined_and_stays_theirs(shared_bench, logged):
    client, (_, first, second) = shared_bench.client(), logged
    run = client.get_run(first.run_id)
    assert (run.info.run_name, run.info.status) == ("their run", "KILLED")
    assert (run.data.tags["mlflow.note.content"], run.data.tags["mlflow.user"]) == ("their words", "them")
    assert client.get_experiment(run.info.experiment_id).name == "theirs"
    assert client.get_run(second.run_id).data.tags["mlflow.parentRunId"] == first.run_id


def test_their_artifacts_are_not_replaced(shared_bench, logged, tmp_path):
    client, (_, first, second) = shared_bench.client(), logged
    ours = {"journal.jsonl", "report.html", "result.json"}

    def names(run_id, folder=None):
        return {Path(each.path).name for each in client.list_artifacts(run_id, folder)}

    assert Path(client.download_artifacts(first.run_id, "result.json", tmp_path)).read_text() == "their accuracy"
    assert names(first.run_id) == {"result.json", "mlflow-bench"}
    assert names(first.run_id, "mlflow-bench") == names(second.run_id) == ours


def test_a_variant_s_id_leads_to_the_result_beside_theirs(inside, shared_bench, logged, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", shared_bench.uri)
    variant = logged[1].variant()
    assert fetch_result(variant.run_id).variants[0].metrics == variant.metrics


def test_compare_and_history_take_them(shared_bench, logged):
    own, theirs, _ = logged
    found = json.loads(shared_bench.command("compare", own.run_id, theirs.run_id, "--format=json").text)
    [step_ms] = [each for each in found["comparisons"] if each["metric"] == "step_ms"]
    assert step_ms["ratio"] == pytest.approx(theirs.variant().metrics["step_ms"] / own.variant().metrics["step_ms"])
    assert (step_ms["ci"], step_ms["verdict"]) == (None, "inconclusive")
    assert not any(each["kind"] == "not_comparable" for each in found["problems"])
    text = shared_bench.command("history", "mine").text
    assert "2 runs" in text and own.variant().run_id in text and theirs.variant().run_id in text


def test_a_server_that_never_answers_leaves_it_for_sync(shared_bench, tmp_path):
    script = """
        import mlflow_bench
        with mlflow_bench.track("away", warmup=0) as trial:
            list(trial.over(range(3)))
    """
    home = {"MLFLOW_BENCH_HOME": str(tmp_path / "home")}
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        text = python(
            shared_bench, shared_bench.write("away.py", script), env=home | uri | {"MLFLOW_BENCH_PATIENCE": ""}
        )
    assert "not in MLflow yet" in text and "mlflow-bench sync" in text
    assert "delivered" in shared_bench.command("sync", f"--to={shared_bench.uri}", env=home).text


def test_a_killed_loop_keeps_its_steps(shared_bench, tmp_path):
    script = """
        import os, mlflow_bench
        with mlflow_bench.track("killed", warmup=0) as trial:
            for step, batch in trial.over(range(9)):
                step.log(loss=batch)
                if batch == 3:
                    os.kill(os.getpid(), 9)
    """
    home = {"MLFLOW_BENCH_HOME": str(tmp_path / "home")}
    python(shared_bench, shared_bench.write("killed.py", script), env=home, code=-9)
    [folder] = (tmp_path / "home" / "benchmarks").iterdir()
    assert "sync" in shared_bench.command("resume", folder, env=home, code=2).text
    shared_bench.command("sync", env=home)
    client, run_id = shared_bench.client(), mlflow_bench.BenchmarkResult.load(folder).variant().run_id
    assert client.get_run(run_id).info.status == "KILLED"
    assert [each.value for each in client.get_metric_history(run_id, "step/loss")] == [0, 1, 2]
