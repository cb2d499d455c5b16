"""From a run to its MLflow keys, and on through compare, gates, history, report and export."""

import csv
import json
import sys
from urllib.parse import quote

import pytest
from mlflow.entities import Metric

import mlflow_bench
from mlflow_bench import Refusal
from mlflow_bench.commands.compare import compare
from mlflow_bench.commands.history import history
from mlflow_bench.commands.importing import import_paths
from mlflow_bench.commands.sources import load_one
from mlflow_bench.results.layout import Layout
from mlflow_bench.store import connection as stores
from mlflow_bench.store import records
from mlflow_bench.store.upload import Upload
from tests.support.bench import TOY
from tests.support.results import judge, result, variant


@pytest.fixture(scope="module")
def logged(shared_bench):
    return shared_bench.run(TOY, "--sleep_ms=1e-5", "--b.hold_mib=50", "--rounds=3", track=True)


def test_runs_have_the_keys_of_the_contract(shared_bench, logged):
    [parent] = shared_bench.runs("benchmark").values()
    b = shared_bench.runs("variant")["b"]
    assert (parent.info.run_id, b.info.run_id) == (logged.result["run_id"], logged.variant("b")["run_id"])
    for run in (parent, b):
        assert run.info.status == "FINISHED"
        assert (run.data.tags["bench.schema"], run.data.tags["bench.workload"]) == ("1", "toy")
        assert {
            f"bench.{name}" for name in ("host", "user", "os", "cpu", "memory_gib", "command")
        } <= run.data.tags.keys()
    assert "b against a:" in parent.data.tags["mlflow.note.content"]
    assert b.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert b.data.tags["bench.fingerprint"] == logged.variant("b")["fingerprint"] != logged.variant("a")["fingerprint"]
    assert {
        "bench.variant",
        "bench.energy",
        "bench.threads",
        "bench.python",
        "bench.package.numpy",
    } <= b.data.tags.keys()
    expected = {"sleep_ms": "1e-05", "hold_mib": "50", "trace": "none", "device": "cpu", "steps": "3"}
    assert expected.items() <= b.data.params.items()
    assert logged.metrics("b").items() <= b.data.metrics.items()
    times = [time for each in logged.variant("b")["rounds"] for time in each["steps"]["time_ms"]]
    assert shared_bench.series(b.info.run_id, "step/time_ms") == list(enumerate(times))
    assert [value for _, value in shared_bench.series(b.info.run_id, "step/loss")] == [1 / 2, 1 / 3, 1 / 4] * 3
    assert len(shared_bench.series(b.info.run_id, "round/peak_memory_mib")) == 3
    assert b.data.metrics["system/process_rss_mib"] > 0
    attached = {each.path for each in shared_bench.client().list_artifacts(parent.info.run_id)}
    assert attached == {"result.json", "report.html", "journal.jsonl", "output"}


def test_the_summary_ends_with_the_way_to_the_ui(shared_bench, logged):
    ids = json.dumps([each["run_id"] for each in logged.result["variants"]], separators=(",", ":"))
    assert f"mlflow ui --backend-store-uri {shared_bench.uri}" in logged.text
    assert f"http://127.0.0.1:5000/#/compare-runs?runs={quote(ids)}" in logged.text


def test_ids_links_and_files_name_the_same_thing(shared_bench, logged, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", shared_bench.uri)
    link = next(word for word in logged.text.split() if "compare-runs" in word)
    for references in ([link], [each["run_id"] for each in logged.result["variants"]]):
        found = {each.metric: each for each in compare(references, gate="peak_memory_mib:2%").comparisons}
        assert found["peak_memory_mib"].method == "paired"
        assert list(found["peak_memory_mib"].ci) == logged.comparison("peak_memory_mib")["ci"]
    assert load_one(logged.result["run_id"]) == load_one(str(shared_bench.folder / "result.json"))
    from_journal = load_one(str(shared_bench.folders()[0] / "journal.jsonl"))
    assert from_journal.comparisons == load_one(logged.result["run_id"]).comparisons
    with pytest.raises(Refusal, match="check the id"):
        load_one("0" * 32)


def test_compare_gates_and_writes_every_format_with_names_as_text(bench):
    for file, factor in (("old", 1), ("new", 1.5)):
        sides = [variant(name, step_ms=[factor * time for time in (100, 101, 99)]) for name in ("=1+1", "<script>|")]
        bench.write(f"{file}.json", judge(result(*sides, id=file), {}).to_json())
    assert (
        "gate FAILED"
        in bench.command("compare", "old.json", "new.json", "--gate=step_ms:5%", "--output=c.md", code=3).text
    )
    assert r"| metric | A: &lt;script&gt;\| | B: &lt;script&gt;\| | delta |" in (bench.folder / "c.md").read_text()
    printed = bench.command("compare", "new.json", "old.json", "--gate=step_ms:5%", "--format=json").text
    assert json.loads(printed)["comparisons"][0]["ratio"] == pytest.approx(1 / 1.5)
    bench.command("compare", "old.json", "new.json", "--output=c.csv")
    bench.command("export", "old.json", "new.json", "--output=e.csv")
    with open(bench.folder / "c.csv") as compared, open(bench.folder / "e.csv") as exported:
        assert [row["verdict"] for row in csv.DictReader(compared)] == ["worse"] * 2
        assert [(row["variant"], row["step_ms"]) for row in csv.DictReader(exported)][::2] == [
            ("'=1+1", "100.0"),
            ("'=1+1", "150.0"),
        ]
    bench.command("export", "old.json", "--output=out/")
    assert (bench.folder / "out/old.json").read_text() == (bench.folder / "old.json").read_text()
    assert "neither a file nor a run id" in bench.command("compare", "old.json", "missing.json", code=2).text


def past(inside, values, **fields):
    """Earlier benchmarks of one variant, a day apart, with the tags that a real one gets."""
    client = inside.client()
    for day, value in enumerate(values):
        whole = result(variant("it's", fields, step_ms=[value]), id=f"day-{day}", provenance={"git_commit": f"c{day}"})
        [tags] = records.variant_tags(whole)
        run_id = client.create_run("0", 86_400_000 * (day + 1), tags).info.run_id
        client.log_batch(run_id, metrics=[Metric("step_ms", value, 0, 0)])
        client.set_terminated(run_id)


def test_history_reads_every_page_and_marks_the_commit_that_changed(inside, monkeypatch):
    monkeypatch.setattr(stores, "_PAGE", 5)
    values = [100, 101, 99, 100, 102, 100, 130, 131, 129, 130, 132, 130]
    past(inside, values)
    past(inside, [500], fingerprint="1-other")
    main, other = sorted(history("w", "step_ms", "2%", "it's"), key=lambda each: -len(each.runs))
    assert (main.values, other.values) == (values, [500])
    assert main.changes == {6: pytest.approx(1.3, abs=0.01)}
    [marked] = [
        line for line in inside.command("history", "w", "--output=h.html").text.splitlines() if "change point:" in line
    ]
    assert " c6 " in marked
    assert "change point: x1.299" in (inside.folder / "h.html").read_text()
    with pytest.raises(Refusal, match="did you mean 'step_ms'"):
        history("w", "stepms", "2%", None)


def test_a_run_is_gated_against_the_earlier_runs_with_its_fingerprint_and_a_retry_fails_too(inside):
    past(inside, [300, 100, 101, 99, 100, 100])
    outcomes = []
    for day, (value, fingerprint) in enumerate([(120, "1-same"), (120, "1-same"), (100, "1-same"), (100, "1-new")]):
        today = result(
            variant("it's", {"fingerprint": fingerprint}, step_ms=[value]), id=f"new-{day}", started_at=1e9 + day
        )
        [check] = compare([Upload(Layout(inside.folder)).finish(today).result], gate="step_ms:5%", gate_history=5).gates
        outcomes.append((check.outcome, check.fails))
    assert outcomes == [("tripped", True), ("tripped", True), ("passed", False), ("unjudged", True)]


def test_an_older_copy_or_an_excerpt_never_replaces_what_is_stored(inside):
    whole = result(variant("a", step_ms=[1, 2]), variant("b", step_ms=[1, 2]))
    [(_, first)] = import_paths([inside.write("whole.json", whole.to_json())])
    older = whole.model_copy(update={"status": "interrupted", "ended_at": whole.started_at + 1})
    excerpt = load_one(first.result.variants[0].run_id)
    paths = [inside.write("older.json", older.to_json()), inside.write("excerpt.json", excerpt.to_json())]
    assert [delivery.is_new for _, delivery in import_paths(paths)] == [False, True]
    assert load_one(first.result.run_id) == first.result


def test_run_exits_3_when_its_gate_trips_or_its_history_is_too_short(bench):
    assert (
        "gate FAILED on peak_memory_mib:2%"
        in bench.run(TOY, "--b.hold_mib=50", "--rounds=3", "--gate=peak_memory_mib:2%", code=3).text
    )
    text = bench.run(TOY, "--variants=a", "--gate=step_ms:5%", "--gate_history=5", code=3, track=True).text
    assert "it takes 3 sound earlier runs" in text


def test_a_benchmark_that_is_read_from_its_journal_keeps_its_gate_against_history(inside):
    for _ in range(3):
        mlflow_bench.run(TOY, rounds=1)
    ran = mlflow_bench.run(TOY, rounds=2, gate="peak_memory_mib:50%", gate_history=3)
    assert [each.baseline for each in ran.gates] == ["3 earlier runs", "3 earlier runs", "a"]
    assert load_one(str(ran.folder / "journal.jsonl")).gates == ran.gates
    (ran.folder / "result.json").unlink()
    assert load_one(str(ran.folder)).gates == ran.gates
    (inside.folder / "mlflow.db").unlink()
    assert [each.fails for each in load_one(str(ran.folder)).gates] == [True, True, False]


def test_a_plug_in_workload_is_listed_and_runs(bench):
    with open(TOY) as file:
        bench.write("site/their_toy.py", file.read())
    bench.write("site/theirs-1.0.dist-info/METADATA", "Name: theirs\nVersion: 1.0\n")
    bench.write(
        "site/theirs-1.0.dist-info/entry_points.txt", "[mlflow_bench.workloads]\ntoy = their_toy:toy\nbroken = gone:x\n"
    )
    env = {"PYTHONPATH": str(bench.folder / "site")}
    listed = bench.command("list", env=env).text
    assert "Sleeps." in listed
    assert "No module named 'gone'" in listed
    assert "--sleep_ms 2.0" in bench.command("list", "toy", env=env).text
    assert bench.run("toy", "--rounds=1", env=env).result["status"] == "finished"


def test_list_keeps_a_long_problem_or_help_text_on_one_line(bench):
    module, explained = "gone_" * 40, " ".join(["well-known"] * 40)
    bench.write("site/theirs-1.0.dist-info/METADATA", "Name: theirs\nVersion: 1.0\n")
    bench.write("site/theirs-1.0.dist-info/entry_points.txt", f"[mlflow_bench.workloads]\nbroken = {module}:x\n")
    listed = bench.command("list", env={"PYTHONPATH": str(bench.folder / "site")}).text
    [line] = [line for line in listed.splitlines() if line.startswith("  broken")]
    assert sys.executable in line and f"No module named '{module}'" in line
    source = f"""
        from dataclasses import dataclass
        from mlflow_bench import param, workload

        @dataclass(frozen=True)
        class Config:
            size: int = param(1, {explained!r})

        @workload()
        def wordy(config: Config, trial): ...
        """
    assert explained in bench.command("list", bench.write("wordy.py", source)).text
