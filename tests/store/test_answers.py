"""What MLflow's run list can show of a result."""

import json

import mlflow
import pytest

from mlflow_bench.limits import parse_gate
from mlflow_bench.report.ranking import Sweep
from mlflow_bench.results.layout import Layout
from mlflow_bench.store import records, views
from mlflow_bench.store.connection import connect
from mlflow_bench.store.errors import StoreError
from mlflow_bench.store.reading import past_runs
from mlflow_bench.store.upload import Upload
from tests.support.results import judge, result, variant

KIND, NOTE, STANDING = "mlflow.experimentKind", "mlflow.note.content", "mlflow.sharedViewState.benchmarks"


def send(here, name="one", gate=None, **times):
    sides = [variant(side, step_ms=[ms, 1.01 * ms, 0.99 * ms], peak_memory_mib=[50] * 3) for side, ms in times.items()]
    started_at = 1.7e9 + len(here.runs("benchmark")) + len(name)
    done = judge(result(*sides, id=name, started_at=started_at), parse_gate(gate).thresholds)
    return Upload(Layout(here.folder / name)).finish(done)


def test_the_parent_has_the_answer_and_a_variant_its_place_and_ratios(here):
    send(here, gate="step_ms:5%", a=100, slow=200, fast=50)
    [parent], runs = here.runs("benchmark").values(), here.runs("variant")
    tags = parent.data.tags
    assert (tags["bench.verdict"], tags["bench.gate"], tags["bench.best"]) == ("mixed", "tripped", "fast")
    assert tags["bench.answer"] == "Best: fast (step_ms 50)."
    assert parent.data.metrics == pytest.approx({"best/step_ms": 50, "best/peak_memory_mib": 50})
    assert [runs[name].data.tags[records.PLACE_TAG] for name in ("fast", "a", "slow")] == ["1", "2", "3"]
    slow = runs["slow"].data.metrics
    assert slow["ratio/step_ms_ci_low"] <= slow["ratio/step_ms"] == pytest.approx(2)
    assert "ratio/step_ms" not in runs["a"].data.metrics
    # A ratio to one benchmark's baseline means nothing in a leaderboard or a history.
    past = list(past_runs(connect(), {"bench.role": "variant"}))
    assert len(past) == 3 and not [name for run in past for name in run.metrics if name.startswith("ratio/")]
    assert next(iter(slow.items())) == ("round/step_ms_running_mean", pytest.approx(slow["step_ms"]))


def test_without_tokens_each_case_has_its_own_best_in_tags_and_table():
    sides = [
        variant(name, {"case": {"n": n}, "case_label": f"n={n}"}, step_ms=[ms, 1.01 * ms, 0.99 * ms])
        for n, name, ms in ((1, "a", 10), (1, "b", 10.05), (64, "a", 600), (64, "b", 100))
    ]
    done = judge(result(*sides), {})
    tags = records.parent_tags(done)
    assert tags["bench.best"] == "a (n=1); b (n=64)" and "bench.best.tied" not in tags
    assert not [point for point in records.parent_points(done) if point[0].startswith("best/")]
    marks = [tags.get(records.MARKS_TAG) for tags in records.variant_tags(done)]
    assert marks == ["best of its case", "tied", None, "best of its case"]
    assert [row[-1] for row in Sweep.of(done).table().rows] == ["best of its case", "tied", "best of its case", ""]
    asked = judge(result(*sides, settings={"rank_by": "step_ms"}), {})
    assert [row[-1] for row in Sweep.of(asked).table().rows] == ["best", "tied", "", ""]


def test_side_by_side_opens_on_throughput_where_the_steps_differ_in_size():
    small = variant("small", step_ms=[100, 100], tokens=[10, 10], tokens_per_s=[100, 100])
    large = variant("large", step_ms=[100, 300], tokens=[30, 30], tokens_per_s=[300, 100])
    first = next(records.round_points(result(small, large), large, large.rounds[-1]))
    assert first[:2] == ("round/tokens_per_s_running_mean", pytest.approx(60 / 0.4))


@pytest.mark.parametrize(
    ("times", "verdict"), [((100, 50, 100), "better"), ((100, 200, 100), "worse"), ((100, 100, 100), "same")]
)
def test_one_verdict_stands_for_many_pairs(times, verdict):
    sides = [variant(str(index), step_ms=[ms, 1.01 * ms, 0.99 * ms]) for index, ms in enumerate(times)]
    assert records.parent_tags(judge(result(*sides), {}))["bench.verdict"] == verdict


def test_old_views_make_way_but_never_one_that_the_user_saved(here, monkeypatch):
    monkeypatch.setattr(views, "_MOST_VIEWS", 2)
    client = here.client()
    client.set_experiment_tag("0", "mlflow.sharedViewState.mine", "their view")
    keys = []
    for name in ("e", "ee", "eee", "eeee"):
        keys.append("mlflow.sharedViewState." + send(here, name, a=1, b=2).table_link.rpartition("=")[2])
        if name == "e":
            edited = json.dumps(json.loads(client.get_experiment("0").tags[keys[0]]) | {"updatedAt": 1})
            client.set_experiment_tag("0", keys[0], edited)
    send(here, "e", a=1, b=2)
    stored = client.get_experiment("0").tags
    assert stored.keys() == {KIND, NOTE, STANDING, "mlflow.sharedViewState.mine", keys[0], keys[2], keys[3]}
    assert stored[keys[0]] == edited


def test_an_experiment_gets_a_kind_and_a_view_of_benchmarks_but_keeps_what_the_team_has(here, monkeypatch):
    client = here.client()
    send(here, a=1)
    tags = client.get_experiment("0").tags
    assert tags[KIND] == "custom_model_development"
    columns = json.loads(json.loads(tags[STANDING])["state"])["selectedColumns"]
    assert columns[:3] == ["tags.`bench.verdict`", "tags.`bench.gate`", "tags.`bench.best`"]

    theirs = {KIND: "genai_development", STANDING: "their own"}
    chosen = client.create_experiment("chosen", tags=theirs)
    traced = client.create_experiment("traced")
    client.end_trace(client.start_trace("a call", experiment_id=traced).trace_id)
    mlflow.flush_trace_async_logging()
    described = client.create_experiment("described", tags={NOTE: "their words"})
    for name in ("chosen", "traced", "described"):
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", name)
        send(here, name, a=1)
    assert client.get_experiment(described).tags[NOTE] == "their words"
    assert client.get_experiment(chosen).tags == theirs
    assert client.get_experiment(traced).tags.keys() == {STANDING}


def test_the_data_is_an_input_of_the_benchmark_and_of_each_variant_once(here):
    facts = {
        "a": {"data_digest": "sha256:" + "a" * 64, "data_source": "/data/chats.jsonl"},
        "b": {"data_digest": "sha256:" + "b" * 32, "data_source": "openai/gsm8k"},
        "c": {},
    }
    done = judge(result(*(variant(name, {"provenance": own}, step_ms=[1, 1]) for name, own in facts.items())), {})
    for ended_at in (2e9, 2e9 + 1):  # As after a resume.
        Upload(Layout(here.folder / "one")).finish(done.model_copy(update={"ended_at": ended_at}))

    def inputs(run):
        return sorted((each.dataset.name, each.dataset.digest) for each in run.inputs.dataset_inputs)

    [parent], runs = here.runs("benchmark").values(), here.runs("variant")
    assert inputs(parent) == [("chats.jsonl", "a" * 36), ("openai/gsm8k", "b" * 32)]
    assert [inputs(runs[name]) for name in "abc"] == [inputs(parent)[:1], inputs(parent)[1:], []]
    source = mlflow.data.get_source(runs["a"].inputs.dataset_inputs[0])
    assert source.to_dict()["tags"] == {"mlflow.source.name": "/data/chats.jsonl"}


def test_where_no_view_can_be_saved_the_link_still_filters_and_sorts(here, monkeypatch):
    monkeypatch.setattr("mlflow.MlflowClient.set_experiment_tag", lambda *arguments: 1 / 0)
    delivery = send(here, a=1, b=2)
    assert delivery.result.run_id in delivery.table_link and "orderByAsc=true" in delivery.table_link


def test_an_experiment_whose_files_go_through_a_server_names_that_server(here, monkeypatch):
    here.client().create_experiment("from the UI", artifact_location="mlflow-artifacts:/1")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "from the UI")
    with pytest.raises(StoreError, match="only go through that server; set MLFLOW_TRACKING_URI to the server"):
        send(here, a=1)
