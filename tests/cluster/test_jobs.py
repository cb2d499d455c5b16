"""Benchmarks through a real Slurm."""

import fcntl
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from mlflow_bench.cluster.slurm import explain
from tests.cluster.login import Cluster
from tests.support.bench import MADE_UP, ROOT, SIZED, wait_for
from tests.support.slurm import running_slurm, two_free_ports


@contextmanager
def ending_with(code, process):
    """Gives a list that holds the process's output afterwards."""
    output = []
    with process:
        try:
            yield output
            output.append(process.communicate(timeout=200)[0])
        finally:
            process.kill()
    assert process.returncode == code, output[0]
    assert "Traceback" not in output[0], output[0]


def with_cpus(cluster, count):
    """Lines of `setup` after which Python sees another kind of machine."""
    path = cluster.write(f"cpus-{count}/sitecustomize.py", f"import psutil; psutil.cpu_count = lambda *a, **k: {count}")
    return [f"export PYTHONPATH={path.parent}"]


def test_one_of_four_jobs_is_cancelled_and_resume_completes_the_suite(cluster):
    with ending_with(130, cluster.submit(cluster.suite(1, 2, 3, 4, hold=[3]))) as output:
        job = cluster.waiting_job(3)
        details = cluster.slurm.ask("scontrol", "show", "job", job)
        assert "OverSubscribe=NO" in details and "NumCPUs=2" in details
        cluster.slurm.ask("scancel", job)
    reason = f"stopped after 1 of 2 rounds: Slurm job {job} was cancelled"
    assert cluster.reasons() == {(3, "a"): reason}
    assert reason in output[0] and "mlflow-bench resume" in output[0]
    before = cluster.runs("variant")
    assert [name for name, run in before.items() if run.info.status != "FINISHED"] == ["a (size=3)"]
    assert (before["a (size=3)"].info.status, before["a (size=3)"].data.tags["bench.reason"]) == ("KILLED", reason)

    cluster.release(3)
    cluster.command("resume")
    cluster.assert_complete()
    for size in (1, 2, 4):
        assert len(cluster.traced("trial", size)) == 4
        assert len({row[-1] for row in cluster.traced("trial", size)}) == 1
    assert [row[:2] for row in cluster.traced("trial", 3)[4:]] == [["b", "1"], ["a", "1"]]
    assert len({row[-1] for row in cluster.traced("trial")}) == 5
    assert ["None"] not in [row[1:] for row in cluster.traced("prepare")]

    [parent] = cluster.client().search_runs(["0"], "tags.`bench.role` = 'benchmark'")
    after = cluster.runs("variant")
    assert parent.info.status == "FINISHED" and len(cluster.client().search_runs(["0"])) == 9
    for name, run in after.items():
        assert (run.info.run_id, run.info.status) == (before[name].info.run_id, "FINISHED")
        assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id and "bench.reason" not in run.data.tags
        size = int(run.data.params["size"])
        points = cluster.series(run.info.run_id, "step/loss")
        # MLflow cannot take back the points of the round that was cut short.
        assert (sorted(set(points)) if size == 3 else points) == [(n, size + n % 3 / 8) for n in range(6)]


def test_jobs_outlive_their_submitter_and_are_not_submitted_twice(cluster):
    with ending_with(-signal.SIGKILL, submitter := cluster.submit(cluster.suite(1, 2, hold=[1, 2]), "--offline")):
        kept, cancelled = cluster.waiting_job(1), cluster.waiting_job(2)
        submitter.kill()
    assert "still running" in cluster.command("sync").text
    cluster.slurm.ask("scancel", cancelled)
    wait_for(lambda: cancelled not in cluster.slurm.active())
    cluster.release(2)

    hiding = {"SQUEUE_PARTITION": "urgent"}
    with ending_with(-signal.SIGKILL, resumer := cluster.start("resume", env=hiding)):
        wait_for(lambda: len(cluster.traced("waiting", 2)) == 2)
        resumer.kill()
    cluster.release(1)
    wait_for(lambda: not cluster.slurm.active())
    assert [row[-1] for row in cluster.traced("trial", 1)] == [kept] * 4
    assert len(cluster.traced("prepare")) == 3

    assert "(finished): delivered" in cluster.command("sync").text
    assert "Nothing is pending" in cluster.command("sync").text
    cluster.assert_complete(json.loads((cluster.folders()[0] / "result.json").read_text()))
    runs = cluster.runs("variant").values()
    assert [len(cluster.series(run.info.run_id, "step/loss")) for run in runs] == [6] * 4


def test_the_hardware_is_the_nodes_and_resume_checks_it_there(cluster):
    cluster.configure(setup=with_cpus(cluster, 96), nodelist="n2")
    with ending_with(130, submitter := cluster.submit(cluster.suite(1, 2, hold=[1]), "--offline")):
        job = cluster.waiting_job(1)
        wait_for(lambda: cluster.slurm.jobs("pending"))
        os.killpg(submitter.pid, signal.SIGINT)
    assert not cluster.slurm.active() and not cluster.traced("prepare", 2)
    assert all("was cancelled" in cluster.reasons()[size, "a"] for size in (1, 2))
    result, measured = cluster.result(), cluster.result()["variants"][0]
    assert psutil.cpu_count() != 96
    assert result["provenance"]["cpu_count"] == measured["identity"]["cpu_count"] == "96"
    assert (measured["provenance"]["slurm_job"], measured["provenance"]["slurm_nodes"]) == (job, "n2")

    cluster.release(1)
    cluster.configure(setup=with_cpus(cluster, 48))
    text = cluster.command("resume", code=130).text
    assert "the hardware changed (cpu_count was 96, and is 48)" in cluster.reasons()[1, "a"]
    assert "the cases ran on different hardware" in text

    cluster.configure(setup=with_cpus(cluster, 96))
    cluster.command("resume")
    cluster.assert_complete()
    assert [each["identity"]["cpu_count"] for each in cluster.result()["variants"]] == ["96", "96", "48", "48"]


def test_a_trial_spans_two_nodes(cluster):
    pytest.importorskip("torch")
    port = two_free_ports()
    options = ["--nnodes=2", f"--master_port={port}", "--variants=a", "--rounds=1", "--device=cpu"]
    outcome = cluster.run(cluster.suite(1), "--slurm=slurm.json", *options)
    variant = outcome.variant("a")
    assert variant["rounds"][0]["steps"]["tokens"] == [20, 20, 20]
    assert variant["provenance"]["slurm_nodes"] == "n[1-2]" and "node.1.cpu" in variant["provenance"]


def test_the_mlflow_backend_waits_and_ctrl_c_cancels_its_jobs(cluster):
    arguments = shlex.join([f"{ROOT}/mlflow_bench/project.py", str(cluster.suite(2, hold=[2]))])
    command = 'exec "${{MLFLOW_BENCH_PYTHON}}" ' + arguments
    project = {"databricks_spark_job": {}, "entry_points": {"main": {"command": command}}}
    cluster.write("MLproject", json.dumps(project))
    cluster.configure(partition="urgent")

    def mlflow_run(config):
        options = ["--backend=bench-slurm", "--run-name=mine", "--backend-config", config]
        return subprocess.Popen(
            [Path(sys.executable).with_name("mlflow"), "run", ".", *options],
            cwd=cluster.folder,
            env=cluster.env | {"SBATCH_PARTITION": "main"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    with ending_with(130, process := mlflow_run("slurm.json")):
        job = cluster.waiting_job(2)
        assert cluster.slurm.ask("squeue", "--noheader", f"--jobs={job}", "--format=%P") == "urgent"
        os.killpg(process.pid, signal.SIGINT)
    assert not cluster.slurm.active()
    [parent] = cluster.runs("benchmark").values()
    assert (parent.info.status, parent.data.tags["mlflow.project.backend"]) == ("KILLED", "bench-slurm")
    assert parent.info.run_name == "mine"

    cluster.release(2)
    with ending_with(0, mlflow_run('{"time": 10}')):
        pass
    parent, *_ = cluster.client().search_runs(["0"], "tags.`bench.role` = 'benchmark'")
    children = cluster.client().search_runs(["0"], f"tags.`mlflow.parentRunId` = '{parent.info.run_id}'")
    assert [run.info.status for run in (parent, *children)] == ["FINISHED"] * 3

    with ending_with(2, mlflow_run('{"partiton": "main"}')) as output:
        pass
    assert "did you mean 'partition'" in output[0]
    assert not cluster.client().search_runs(["0"], "attributes.status = 'RUNNING'")


def test_users_text_stays_text_and_the_login_node_takes_no_lock(cluster):
    text = 'it\'s "$(touch made)" `touch made`; # x'
    cluster.configure(sbatch={"comment": text}, setup=["mkdir locks", "export MLFLOW_BENCH_LOCKS=$PWD/locks"])
    cluster.env["MLFLOW_BENCH_HOME"] = str(cluster.folder / text)
    with (cluster.folder / "mlflow-bench-host.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        outcome = cluster.run("held.py", "--slurm=slurm.json", f"--note={text}", "--rounds=1", "--variants=a")
    variant = outcome.variant("a")
    assert variant["params"]["note"] == text and not (cluster.folder / "made").exists()
    assert cluster.slurm.ask("squeue", "-h", "-t", "all", "-j", variant["provenance"]["slurm_job"], "-o", "%k") == text


def test_a_case_whose_variants_are_skipped_does_not_fail_the_others(cluster):
    cluster.write("skip-2", "")
    outcome = cluster.run(cluster.suite(1, 2), "--slurm=slurm.json", "--rounds=1", "--variants=a")
    assert [each["status"] for each in outcome.result["variants"]] == ["finished", "skipped"]
    assert "no variant can run" in cluster.run(cluster.suite(2), "--slurm=slurm.json", code=2).text


@pytest.mark.parametrize(
    ("options", "note", "said"),
    [
        ({}, "refuse", "the model is missing; download it"),
        ({"setup": ["no-such-module load"]}, "", "no-such-module: command not found"),
        ({"setup": ["echo >> held.py"]}, "", "the code changed"),
    ],
)
def test_a_job_that_cannot_start_says_why(cluster, options, note, said):
    cluster.configure(**options)
    assert said in cluster.run("held.py", "--slurm=slurm.json", f"--note={note}", code=2).text
    assert not cluster.traced("trial")


def test_a_limit_on_jobs_and_a_controller_that_is_away_lose_nothing(cluster):
    for program, when, error in (
        ("sbatch", "[ -e full ] || ! touch full", "QOSMaxSubmitJobPerUserLimit"),
        ("squeue", "[ -e away ] && rm away", "Unable to contact slurm controller"),
    ):
        script = f'#!/bin/sh\nif {when}; then echo {error} >&2; exit 1; fi\nexec {shutil.which(program)} "$@"\n'
        cluster.write(f"bin/{program}", script).chmod(0o755)
    limited = {"PATH": f"{cluster.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    arguments = ("run", cluster.suite(1, 2, hold=[1]), "--slurm=slurm.json", "--output=result.json", "--offline")
    with ending_with(130, cluster.start(*arguments, env=limited)) as output:
        cluster.waiting_job(1)
        away = cluster.write("away", "")
        wait_for(lambda: not away.exists())
        cluster.release(1)
    assert "Unable to contact" in output[0] and "resume` submits the remaining cases" in output[0]
    assert cluster.reasons().keys() == {(2, "a"), (2, "b")} and "QOSMax" in cluster.reasons()[2, "a"]
    cluster.command("resume")
    cluster.assert_complete()


def test_a_rejected_partition_leaves_nothing(cluster):
    cluster.configure(partition="gpu")
    text = cluster.run(cluster.suite(1, 2), "--slurm=slurm.json", code=2).text
    assert "invalid partition specified: gpu" in text and "correct slurm.json" in text
    assert not cluster.folders()


@pytest.fixture(scope="module", autouse=True)
def doomed(tmp_path_factory):
    """Slurm looks at time limits every 30 s, so these jobs wait on a Slurm of their own while the other tests run."""
    with running_slurm() as slurm:
        cluster = Cluster(tmp_path_factory.mktemp("doomed"), slurm)
        with cluster.submit(cluster.suite(1, 2, hold=[1, 2]), "--offline") as submitter:
            try:
                preempted, timed_out = cluster.waiting_job(1), cluster.waiting_job(2)
                slurm.ask("scontrol", "update", f"JobId={timed_out}", "EndTime=now+2")
                node = slurm.ask("squeue", "--noheader", f"--jobs={preempted}", "--format=%N")
                slurm.ask("sbatch", "--partition=urgent", f"--nodelist={node}", "--exclusive", "--wrap=true")
                yield cluster, submitter, preempted, timed_out
            finally:
                submitter.kill()


def test_preempted_and_timed_out_jobs_show_as_such(doomed):
    cluster, submitter, preempted, timed_out = doomed
    with ending_with(130, submitter):
        pass
    assert cluster.reasons() == {
        (1, "a"): f"stopped after 1 of 2 rounds: Slurm job {preempted} was pre-empted",
        (2, "a"): f"stopped after 1 of 2 rounds: Slurm job {timed_out} ran out of time",
    }

    forgotten = [explain(None, logs)[1] for logs in sorted(cluster.folders()[0].glob("jobs/case-*/bench-*"))]
    assert forgotten == [f"Slurm job {preempted} was pre-empted", f"Slurm job {timed_out} ran out of time"]

    cluster.release(1, 2)
    cluster.command("resume")
    cluster.assert_complete()


def test_each_job_searches_and_chooses_its_own_rounds_within_its_share_of_the_time(cluster):
    common = [
        SIZED,
        "--exclusive=false",
        "--variants=a",
        "--largest=size",
        "--matrix=capacity=1,3",
        "--rounds=auto",
        "--offline",
    ]
    for limit, rounds, sizes in (("--margin=10000%", [4, 4], [1, 3]), ("--max_minutes=0.001", [1, 1], [1, 1])):
        with ending_with(0, cluster.submit(*common, limit)) as output:
            pass
        result = cluster.result()
        assert [(each["status"], len(each["rounds"])) for each in result["variants"]] == [
            ("finished", n) for n in rounds
        ]
        assert [each["value"] for each in result["largest"]] == sizes
        assert "capacity=3: done" in output[0]


def test_an_unsettled_benchmark_goes_on_in_new_jobs(cluster):
    with ending_with(0, cluster.submit(MADE_UP, "--exclusive=false", "--vary=ms=100,105", "--swing=0.04", "--offline")):
        pass
    assert cluster.result()["unsettled"]
    cluster.command("resume", "--rounds=auto")
    result = cluster.result()
    assert (result["status"], result["unsettled"], result["conclusions"][0]["overall"]) == ("finished", False, "worse")
    assert len(result["variants"][0]["rounds"]) in (21, 32)
