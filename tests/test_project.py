"""`mlflow run`, bare: from another folder, with no environment active."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest
import yaml

from mlflow_bench.plan.request import installed
from tests.support.bench import ROOT, TOY, is_alive, wait_for
from tests.support.scripts import python


def mlflow_run(bench, *arguments):
    command = [os.path.join(os.path.dirname(sys.executable), "mlflow"), "run", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        command, cwd=bench.folder, env=bench.env | {"PATH": os.defpath}, start_new_session=True, **pipes
    )


@pytest.fixture
def project(bench):
    """The root MLproject, with the toy in place of a workload."""
    real = (ROOT / "MLproject").read_text()
    # A quote is doubled, since the command is YAML in single quotes.
    toy = shlex.join([f"{ROOT}/mlflow_bench/project.py", TOY]).replace("'", "''")
    return bench.write("project/MLproject", real.replace("mlflow_bench/project.py mlx_cce", toy)).parent


def test_every_workload_has_its_entry_points_and_none_declares_a_default():
    root = yaml.safe_load((ROOT / "MLproject").read_text())
    assert root["entry_points"].keys() == installed().keys()
    for name, entry in root["entry_points"].items():
        own = yaml.safe_load((ROOT / "projects" / name / "MLproject").read_text())
        assert entry.keys() == own["entry_points"]["main"].keys() == own["entry_points"]["full"].keys() == {"command"}
        assert entry["command"].endswith(f"project.py {name}")
        assert own["databricks_spark_job"] == {}


def test_parameters_pass_through_and_the_project_s_run_is_the_parent(bench, project):
    text = "--it's $(touch hacked) {x}"
    options = ["-P", "sleep_ms=1e-5", "-P", f"note={text}", "-P", "output=mine.json", "-P", "vary=seed=1,2"]
    options += ["-P", "trace=api_key=MadeUp12345"]
    with mlflow_run(bench, project, "-e", "mlx_cce", *options) as process:
        printed = process.communicate()[0]
    assert process.returncode == 0, printed
    # The secret reached the workload, and neither MLflow's store nor its line about the command.
    assert (bench.folder / "api_key=MadeUp12345").exists()
    assert "MadeUp" not in printed and b"MadeUp" not in (bench.folder / "mlflow.db").read_bytes()
    result = json.loads((bench.folder / "mine.json").read_text())
    assert [(v["name"], v["params"]["note"]) for v in result["variants"]] == [("seed=1", text), ("seed=2", text)]
    parent = bench.client().get_run(result["run_id"])
    assert (parent.info.status, parent.data.tags["mlflow.project.entryPoint"]) == ("FINISHED", "mlx_cce")
    assert parent.info.run_name.startswith("toy on ")
    assert len(bench.client().search_runs(["0"])) == 3


@pytest.mark.parametrize("how", ["Ctrl-C", "SIGTERM"])
def test_stopping_mlflow_run_leaves_no_worker_and_no_running_run(bench, project, how):
    with mlflow_run(bench, project, "-e", "mlx_cce", "-P", "b.fault=hang", "-P", "trace=trace") as process:
        wait_for(lambda: ("b", "measured 2") in [(row[0], row[2]) for row in bench.trace()])
        if how == "Ctrl-C":
            os.killpg(process.pid, signal.SIGINT)
        else:
            process.terminate()
        printed = process.communicate()[0]
    assert not any(is_alive(row[3]) for row in bench.trace())
    assert "RUNNING" not in {run.info.status for run in bench.client().search_runs(["0"])}, printed
    assert len(bench.series(bench.runs("variant")["b"].info.run_id, "interrupted/1/step/time_ms")) == 1


def test_from_python_paths_are_the_caller_s_and_the_run_keeps_its_name(bench, project):
    driver = f"""
        import os, mlflow
        os.makedirs("later")
        with mlflow.start_run():
            os.chdir("later")
            values = {{"output": "mine.json", "rounds": 1, "variants": "a"}}
            mlflow.projects.run({str(project)!r}, "mlx_cce", parameters=values, run_name="first-try-2")
    """
    env = {"MLFLOW_BENCH_PYTHON": sys.executable, "MLFLOW_TRACKING_URI": bench.uri}
    python(bench, bench.write("driver.py", driver), env=env)
    result = json.loads((bench.folder / "later/mine.json").read_text())
    assert bench.client().get_run(result["run_id"]).info.run_name == "first-try-2"
