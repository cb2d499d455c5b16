"""A team on one MLflow server, with PostgreSQL and log-in."""

import json
import re
import subprocess

import pytest

from tests.support.bench import ROOT, TOY, Bench


def tags(run):
    return {each["key"]: each["value"] for each in run["data"]["tags"]}


def test_a_second_users_first_run_and_its_files(team, tmp_path):
    output, _ = team.finish_step(5, tmp_path, typed=team.passwords["user2"] + "\n")
    run_id = re.search(rf"{team.uri}/#/experiments/\d+/runs/(\w+)", output)[1]
    info = team.api("user1", "GET", "runs/get", run_id=run_id)["run"]["info"]
    assert info["status"] == "FINISHED" and info["artifact_uri"].startswith("mlflow-artifacts:")
    stored = {path.name for path in (team.folder / "mlflow-server" / "artifacts").glob(f"*/{run_id}/artifacts/*")}
    assert {"result.json", "report.html", "journal.jsonl"} <= stored

    [parent] = team.runs(f"attributes.run_id = '{run_id}'")
    for name in ("user", "host", "workload", "git_commit"):
        assert f"tags.`bench.{name}`" in (ROOT / "docs" / "team-server.md").read_text()
        found = team.runs(f"tags.`bench.{name}` = '{tags(parent)[f'bench.{name}']}'")
        assert sum(tags(run)["bench.id"] == tags(parent)["bench.id"] for run in found) == 3


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ({"MLFLOW_TRACKING_PASSWORD": "not-the-password"}, "MLFLOW_TRACKING_PASSWORD"),
        ({"MLFLOW_EXPERIMENT_NAME": "private"}, "EDIT"),
        ({"MLFLOW_EXPERIMENT_NAME": "deleted"}, "mlflow experiments restore"),
    ],
)
def test_a_server_that_says_no_stops_the_benchmark_before_it_measures(team, bench, change, fix):
    if name := change.get("MLFLOW_EXPERIMENT_NAME"):
        created = team.api("user1", "POST", "experiments/create", name=name)
        if name == "deleted":
            team.api("user1", "POST", "experiments/delete", **created)
    env = team.log_in("user2") | change
    text = bench.run(TOY, "--trace=trace", env=env, code=2, track=True).text
    assert fix in text and env["MLFLOW_TRACKING_PASSWORD"] not in text
    assert not bench.trace() and not bench.folders()


def test_no_password_is_stored_or_printed(team, bench):
    password, token = team.passwords["user1"], "a-token-for-the-remote"
    bench.write("code/toy.py", (ROOT / TOY).read_text() + "\nprint(os.environ['MLFLOW_TRACKING_URI'])\n")
    for command in (
        "init -q",
        "add .",
        "-c user.name=test -c user.email=test@example.com commit -qm toy",
        f"remote add origin https://user1:{token}@git.example.com/toy.git",
    ):
        subprocess.run(["git", *command.split()], cwd=bench.folder / "code", check=True)
    env = {
        "MLFLOW_TRACKING_URI": team.uri.replace("//", f"//user1:{password}@"),
        "MLFLOW_EXPERIMENT_NAME": "benchmarks",
    }
    outcome = bench.run("code/toy.py", f"--note={password}", "--rounds=1", env=env, track=True)

    assert "git.example.com" in outcome.result["provenance"]["git_remote"]
    dump = team.dump()
    assert outcome.result["run_id"].encode() in dump
    server = team.folder / "mlflow-server" / "artifacts"
    files = [path for folder in (bench.folder / "home", server) for path in folder.rglob("*") if path.is_file()]
    assert any(b"output of a: ***" in path.read_bytes() for path in files)
    kept = {"terminal": outcome.text.encode(), "database": dump} | {path: path.read_bytes() for path in files}
    assert [where for where, data in kept.items() if password.encode() in data or token.encode() in data] == []


@pytest.fixture(scope="module")
def crowd(team, tmp_path_factory):
    """The results of eight clients that ran at once. A client's losses are its number / (1 + step)."""
    benches = [Bench(tmp_path_factory.mktemp("client")) for _ in range(8)]
    options = ["--steps=150", "--warmup=0", "--sleep_ms=0", "--schedule=sequential", "--output=result.json"]
    clients = [
        bench.start("run", TOY, f"--loss_scale={number}", *options, env=team.log_in(f"user{1 + number % 2}"))
        for number, bench in enumerate(benches, 1)
    ]
    texts = [client.communicate()[0] for client in clients]
    for client, text in zip(clients, texts, strict=True):
        assert client.returncode == 0 and "Not in MLflow" not in text, text
    return [json.loads((bench.folder / "result.json").read_text()) for bench in benches]


def test_every_point_of_eight_clients_arrives(team, crowd):
    for number, result in enumerate(crowd, 1):
        runs = team.runs(f"tags.`bench.id` = '{result['id']}'")
        assert [run["info"]["status"] for run in runs] == ["FINISHED"] * 3
        for variant in result["variants"]:
            sent = {
                "step/loss": [number / (1 + step) for step in range(150)] * 2,
                "step/time_ms": [value for each in variant["rounds"] for value in each["steps"]["time_ms"]],
                "step/nap_ms": [value for each in variant["rounds"] for value in each["steps"]["nap_ms"]],
                "step/tokens": [10] * 300,
                "round/step_ms": [each["metrics"]["step_ms"] for each in variant["rounds"]],
            }
            for key, values in sent.items():
                points = team.api("user2", "GET", "metrics/get-history", run_id=variant["run_id"], metric_key=key)
                assert sorted((each["step"], each["value"]) for each in points["metrics"]) == list(enumerate(values))
            [run] = [each for each in runs if each["info"]["run_id"] == variant["run_id"]]
            assert variant["metrics"].items() <= {m["key"]: m["value"] for m in run["data"]["metrics"]}.items()


def test_compare_and_history_read_both_accounts_runs(team, crowd, bench):
    env = team.log_in("user1")
    first, second = crowd[:2]
    bench.command("compare", first["run_id"], second["run_id"], "--format=json", "--output=compared.json", env=env)
    compared = json.loads((bench.folder / "compared.json").read_text())
    found = [(c["baseline_value"], c["candidate_value"]) for c in compared["comparisons"] if c["metric"] == "step_ms"]
    pairs = zip(first["variants"], second["variants"], strict=True)
    assert found == [pytest.approx((a["metrics"]["step_ms"], b["metrics"]["step_ms"])) for a, b in pairs]

    text = bench.command("history", "toy", env=env).text
    assert all(result["variants"][0]["run_id"][:8] in text for result in crowd)
