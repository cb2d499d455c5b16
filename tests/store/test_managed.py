"""A real server with workspaces, behind a proxy that plays the limits of managed ones."""

import json

import pytest
from mlflow import MlflowClient

import mlflow_bench
from mlflow_bench.commands.sync import sync
from mlflow_bench.results.layout import Layout
from mlflow_bench.results.model import Round
from mlflow_bench.store import connection, links
from mlflow_bench.store.connection import Store, connect
from mlflow_bench.store.errors import NotFound, TooLarge
from mlflow_bench.store.reading import fetch_result, run_ids
from mlflow_bench.store.upload import Upload
from tests.support.bench import TOY
from tests.support.results import result, variant
from tests.support.server import Server, proxy

RUN = "0123456789abcdef" * 2


@pytest.fixture(scope="module")
def server(shared_bench):
    running = Server(shared_bench.folder, "--enable-workspaces").start()
    yield running
    running.kill()


def long_result(name):
    rounds = [Round(round=0, status="finished", steps={"time_ms": list(range(1500))})]
    return result(variant("a", {"rounds": rounds}, step_ms=[1]), id=name)


def test_a_proxy_s_limit_gets_smaller_batches_and_a_file_over_it_is_named(here, server):
    limit, refused = 8_000, []

    def rule(path, body):
        if len(body) <= limit:
            return None
        refused.append(len(body))
        return 413, b"<html>no</html>"

    with proxy(server, rule) as uri:
        with pytest.raises(TooLarge, match="client_max_body_size") as refusal:
            Upload(Layout(here.folder), uri).finish(long_result("proxied"))
        assert f"attach result.json ({refused[-1] / 1024:.0f} KiB)" in str(refusal.value)
        assert "MLFLOW_TRACKING_URI" not in str(refusal.value)
        limit = 100_000
        run_id = Upload(Layout(here.folder), uri).finish(long_result("proxied")).result.variants[0].run_id
    points = MlflowClient(server.uri).get_metric_history(run_id, "step/time_ms")
    assert sorted(each.step for each in points) == list(range(1500))


def test_a_server_that_takes_fewer_metrics_a_batch_gets_them_all(here, server):
    said = {
        "error_code": "INVALID_PARAMETER_VALUE",
        "message": "A batch logging request can contain at most 250 metrics",
    }

    def rule(path, body):
        is_over = path.endswith("log-batch") and len(json.loads(body).get("metrics", ())) > 250
        return (400, json.dumps(said).encode()) if is_over else None

    with proxy(server, rule) as uri:
        run_id = Upload(Layout(here.folder), uri).finish(long_result("limited")).result.variants[0].run_id
    assert len(MlflowClient(server.uri).get_metric_history(run_id, "step/time_ms")) == 1500


def test_a_search_names_at_most_100_experiments_and_keeps_the_order(here, server, monkeypatch):
    client = MlflowClient(server.uri)
    real = [client.create_experiment(f"searched {number}") for number in range(2)]
    for start in range(4):
        client.create_run(real[start % 2], start + 1, {"searched": "yes"})
    monkeypatch.setattr(connection, "_PAGE", 1)

    def rule(path, body):
        is_over = path.endswith("runs/search") and len(json.loads(body)["experiment_ids"]) > 100
        return (400, b"too many experiments") if is_over else None

    with proxy(server, rule) as uri:
        experiments = [real[0], *map(str, range(1000, 1150)), real[1]]
        found = connect(uri).search(experiments, {"searched": "yes"}, newest_first=True)
        assert [each.info.start_time for each in found] == [4, 3, 2, 1]


def test_a_later_sync_goes_to_the_workspace_that_was_meant(here, server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    MlflowClient(server.uri).create_workspace("team-a")
    with monkeypatch.context() as then:
        then.setenv("MLFLOW_WORKSPACE", "team-a")
        then.setenv("MLFLOW_EXPERIMENT_NAME", "theirs")
        mlflow_bench.run(TOY, rounds=1, variants="a", offline=True)
    [(_, delivery)] = sync([], None)
    assert delivery.link.endswith("&workspace=team-a")
    assert fetch_result(delivery.result.run_id, delivery.link).id == delivery.result.id
    with pytest.raises(NotFound):
        fetch_result(delivery.result.run_id)


def test_a_managed_server_gets_its_own_link_or_none(monkeypatch):
    monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")
    monkeypatch.setenv("DATABRICKS_HOST", "https://127.0.0.1:1/")
    monkeypatch.setenv("DATABRICKS_TOKEN", "made-up")
    link = links.run(Store(None, "databricks"), "7", RUN)
    assert link == f"https://127.0.0.1:1/ml/experiments/7/runs/{RUN}" and run_ids(link) == [RUN]
    for uri in ("arn:aws:sagemaker:eu-west-1:1:mlflow-tracking-server/a", "azureml://127.0.0.1/mlflow"):
        store = Store(None, uri)
        assert links.run(store, "7", RUN) == f"{RUN} (experiment 7)"
        assert links.ui_command(store) is links.curves(store, "7", [RUN]) is None
