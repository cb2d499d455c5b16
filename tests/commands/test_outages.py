"""Nothing is lost when the server or the runner dies."""

import json
import random
import shutil
import signal
import time
from collections import Counter

import pytest
from mlflow import MlflowClient

from mlflow_bench import Refusal
from mlflow_bench.commands.flow import run
from mlflow_bench.commands.sync import deliver, sync
from mlflow_bench.plan.planner import plan_from_arguments
from mlflow_bench.results.layout import Layout
from mlflow_bench.runner.signals import Stop
from mlflow_bench.store.defaults import MLFLOW_DEFAULTS
from tests.support.bench import TOY, is_alive, wait_for
from tests.support.server import Server, free_port, misbehaving


def stored(uri):
    """All that a store holds, less its own ids."""
    client, found = MlflowClient(uri), []
    for each in client.search_runs(["0"]):
        run_id = each.info.run_id
        history = {key: client.get_metric_history(run_id, key) for key in each.data.metrics}
        found.append(
            {
                "info": (each.info.run_name, each.info.status, each.info.start_time, each.info.end_time),
                "tags": {name: value for name, value in each.data.tags.items() if name != "mlflow.parentRunId"},
                "params": each.data.params,
                "points": {
                    key: sorted((p.step, p.timestamp, p.value) for p in points) for key, points in history.items()
                },
                "artifacts": sorted(file.path for file in client.list_artifacts(run_id)),
            }
        )
    return sorted(found, key=lambda each: each["info"])


@pytest.fixture
def here(inside, monkeypatch):
    """Runs the toy in this process, against the store at `uri`."""
    for name, value in MLFLOW_DEFAULTS.items():
        monkeypatch.setenv(name, value)

    def toy(uri, *options):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        return run(plan_from_arguments([TOY, *options]), Stop())

    return toy


@pytest.mark.slow
def test_a_server_killed_midway_ends_up_with_what_an_undisturbed_one_has(inside, monkeypatch):
    (inside.folder / "server").mkdir()
    server = Server(inside.folder / "server").start()
    env = {"MLFLOW_TRACKING_URI": server.uri}
    try:
        # The benchmark is held open by a step that waits for this test.
        inside.write(
            "held.py",
            """
            import os, time
            from dataclasses import dataclass
            from mlflow_bench import workload

            @dataclass
            class Config:
                pass

            @workload(variants={"a": {}, "b": {}}, steps=50, rounds=1000)
            def held(config: Config, trial):
                for step in trial.steps():
                    step.log(loss=1 / (1 + step.index))
                if os.path.exists("enough"):
                    trial.skip("enough")
                time.sleep(0.5)
            """,
        )
        client = MlflowClient(server.uri)
        with inside.start("run", "held.py", "--schedule=sequential", env=env) as runner:
            live = wait_for(lambda: time.sleep(0.5) or client.search_runs(["0"], "metrics.`step/loss` > 0"), 300)
            assert live[0].info.status == "RUNNING"
            server.kill()
            inside.write("enough", "")
            text = runner.communicate()[0]
        assert runner.returncode == 0, text
        assert "warning: cannot" in text
        assert "to deliver it: mlflow-bench sync" in text
        assert "is still pending" in inside.command("sync", env=env, code=2).text

        server.start()
        with inside.start("sync", env=env) as killed:
            wait_for(lambda: time.sleep(0.1) or client.search_runs(["0"], "attributes.status = 'FINISHED'"))
            killed.kill()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
        assert all(not isinstance(outcome, Refusal) for _, outcome in sync([], None))
        assert list(sync([], None)) == []
        [folder] = inside.folders()
        assert not deliver(Layout(folder)).is_new

        shutil.copytree(folder, inside.folder / "copy", ignore=shutil.ignore_patterns("result.json"))
        deliver(Layout(inside.folder / "copy"), inside.uri)
        disturbed = stored(server.uri)
        assert disturbed == stored(inside.uri)
        assert len(disturbed) == 3
        assert len(disturbed[0]["points"]["step/loss"]) >= 50
    finally:
        server.kill()


@pytest.mark.parametrize("status", [429, 500, 503, None])
def test_a_server_that_fails_or_hangs_does_not_fail_the_benchmark(here, capsys, monkeypatch, status):
    monkeypatch.delenv("MLFLOW_BENCH_PATIENCE")
    with misbehaving(status) as uri:
        outcome = here(uri)
    assert (outcome.result.status, outcome.store, len(outcome.result.conclusions)) == ("finished", None, 1)
    before_measuring = capsys.readouterr().err.partition("round 1")[0]
    assert "mlflow-bench sync" in before_measuring


@pytest.mark.parametrize("text", ["soon", "30s", "0", "-5", "121", "nan", "inf"])
def test_a_patience_that_is_no_number_of_seconds_is_refused_before_measuring(here, inside, monkeypatch, text):
    monkeypatch.setenv("MLFLOW_BENCH_PATIENCE", text)
    with pytest.raises(Refusal, match=f"MLFLOW_BENCH_PATIENCE is '{text}'; set it to a number of seconds"):
        here(f"http://127.0.0.1:{free_port()}", "--trace=trace")
    assert inside.trace() == []


def test_what_is_pending_goes_to_the_experiment_that_was_meant_or_to_another_store(here, inside, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "ours")
    here(f"http://127.0.0.1:{free_port()}")
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    [(_, delivery)] = sync([], inside.uri)
    assert inside.client().get_experiment(delivery.result.experiment_id).name == "ours"

    inside.client().delete_experiment(delivery.result.experiment_id)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "ours")
    with pytest.raises(Refusal, match="'ours' is deleted; restore it"):
        here(inside.uri)


@pytest.mark.parametrize(
    "uri", ["htp://127.0.0.1:5000", "http://", "http://127.0.0.1:port", "127.0.0.1:5000", "sqlite://x", "folder"]
)
def test_a_malformed_uri_is_refused_before_measuring(here, inside, uri):
    with pytest.raises(Refusal, match="set MLFLOW_TRACKING_URI to a server"):
        here(uri, "--trace=trace")
    assert inside.trace() == []


@pytest.mark.slow
def test_after_twenty_kills_at_random_moments_every_round_is_there_once(inside):
    chance = random.Random(7)
    toy = shutil.copy(TOY, inside.folder)  # Out of this repository, a change to which would bar the resume.
    for attempt in range(20):
        schedule = ("lockstep", "sequential")[attempt % 2]
        options = ["--rounds=3", f"--schedule={schedule}", "--trace=trace", "--offline"]
        (inside.folder / "trace").unlink(missing_ok=True)
        # A benchmark writes 30 lines of trace. The moment is one of them, and then a little more.
        lines, delay_s = chance.randrange(1, 31), chance.uniform(0, 0.1)
        with inside.start("run", toy, *options) as runner:
            wait_for(lambda lines=lines: len(inside.trace()) >= lines)
            time.sleep(delay_s)
            runner.kill()
        wait_for(lambda: not any(is_alive(row[3]) for row in inside.trace()))
        folder = max(inside.folders(), key=lambda each: (each / "journal.jsonl").stat().st_mtime_ns)
        whole = (folder / "journal.jsonl").read_text().count('"round_end"')
        before = len(inside.trace())
        inside.command("resume", folder.name)
        result = json.loads((folder / "result.json").read_text())
        assert result["status"] == "finished"
        for variant in result["variants"]:
            assert [(each["round"], len(each["steps"]["time_ms"])) for each in variant["rounds"]] == [
                (0, 3),
                (1, 3),
                (2, 3),
            ]
        assert min((row[1] for row in inside.trace()[before:]), default=3) >= whole


@pytest.mark.slow
def test_sync_settles_a_killed_benchmark_and_resume_finishes_it_in_the_same_runs(inside):
    with inside.start(
        "run", shutil.copy(TOY, inside.folder), "--rounds=3", "--sleep_ms=100", "--trace=trace"
    ) as runner:
        wait_for(lambda: (1, "measured 2") in [row[1:3] for row in inside.trace()])
        runner.send_signal(signal.SIGSTOP)
        [(_, busy)] = sync([], None)
        assert "still running" in str(busy)
        runner.kill()
    assert {each.info.status for each in inside.client().search_runs(["0"])} == {"RUNNING"}
    list(sync([], None))
    killed = {each.info.run_id: each.info.status for each in inside.client().search_runs(["0"])}
    assert list(killed.values()) == ["KILLED"] * 3

    inside.command("resume")
    assert {each.info.run_id: each.info.status for each in inside.client().search_runs(["0"])} == dict.fromkeys(
        killed, "FINISHED"
    )
    for each in inside.runs("variant").values():
        assert Counter(step for step, _ in inside.series(each.info.run_id, "step/time_ms")) == Counter(range(9))
        rounds = inside.series(each.info.run_id, "round/step_ms")
        assert [step for step, _ in rounds] == [0, 1, 2]
        assert each.data.metrics["step_ms"] == pytest.approx(sum(value for _, value in rounds) / 3)
        assert "bench.reason" not in each.data.tags


def test_resume_refuses_when_something_changed(bench):
    with open(TOY) as file:
        code = bench.write("code/mine.py", file.read())
    suite = bench.write("s.yaml", "workload: code/mine.py\nfault: hang\ntrace: trace\nhold_mib: 1")
    with bench.start("run", "s.yaml", "--offline") as runner:
        wait_for(bench.trace)
        runner.terminate()
        runner.communicate()
    journal = bench.folders()[0] / "journal.jsonl"
    changes = {
        "the code changed": (code, "Sleeps.", "Naps."),
        "hold_mib of variant 0 (a) was 1, and is 2": (suite, "hold_mib: 1", "hold_mib: 2"),
        "the hardware changed (cpu was another": (journal, '"cpu":"', '"cpu":"another'),
        "a package changed (psutil was 0.": (journal, '"psutil":"', '"psutil":"0.'),
    }
    for message, (path, old, new) in changes.items():
        original = path.read_text()
        path.write_text(original.replace(old, new))
        assert message in bench.command("resume", code=2).text
        path.write_text(original)
