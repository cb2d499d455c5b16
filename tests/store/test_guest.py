"""What the user set on a run, or did to it, is theirs."""

from collections import Counter

import pytest

import mlflow_bench
from mlflow_bench import Refusal
from mlflow_bench.commands.importing import import_paths
from mlflow_bench.results.layout import Layout
from mlflow_bench.results.model import Round
from mlflow_bench.store.errors import Deleted
from mlflow_bench.store.live import LiveUpload
from mlflow_bench.store.upload import Upload
from tests.support.bench import TOY
from tests.support.results import judge, result, variant

NOTE = "mlflow.note.content"
THEIRS = {NOTE: "their words", "mlflow.user": "them", "mlflow.source.git.commit": "theirs", "bench.host": "their name"}


def finished(**fields):
    return judge(result(variant("a", step_ms=[10, 11]), variant("b", step_ms=[20, 22]), **fields), {})


def interrupted(ended_at, cut_ms):
    cut = Round(round=1, status="interrupted", whole=False, steps={"time_ms": [cut_ms]}, steps_at=[ended_at - 1])
    sides = [variant(name, {"status": "interrupted"}, step_ms=[cut_ms]) for name in "ab"]
    sides = [each.model_copy(update={"rounds": [*each.rounds, cut]}) for each in sides]
    return result(*sides, status="interrupted", ended_at=ended_at)


def send(here, what):
    return Upload(Layout(here.folder / "files")).finish(what).result


@pytest.mark.parametrize("started_by", [{}, {"mlflow.project.entryPoint": "their_step"}])
def test_a_run_that_the_variable_names_is_added_to_and_never_ended(here, monkeypatch, started_by):
    client = here.client()
    run_id = client.create_run("0", tags=THEIRS | started_by).info.run_id
    client.log_text(run_id, "their accuracy", "result.json")
    before = client.get_run(run_id)
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    done = mlflow_bench.run(TOY, rounds=1, run_name="ours")
    # Also when it is found by its tag, for a later copy of the result.
    monkeypatch.delenv("MLFLOW_RUN_ID")
    client.delete_tag(run_id, "bench.uploaded")
    [(_, delivery)] = import_paths([here.write("copy.json", done.to_json())])
    after = client.get_run(run_id)
    assert done.run_id == delivery.result.run_id == run_id and delivery.is_new
    assert (after.info.status, after.info.run_name) == ("RUNNING", before.info.run_name)
    assert before.data.tags.items() < after.data.tags.items() and not after.data.metrics
    assert {each.path for each in client.list_artifacts(run_id)} == {"result.json", "mlflow-bench"}
    assert mlflow_bench.BenchmarkResult.load(run_id).id == done.id


def test_a_refused_benchmark_leaves_their_run_as_it_was(here, monkeypatch):
    run = here.client().get_run(here.client().create_run("0", tags=THEIRS).info.run_id)
    monkeypatch.setenv("MLFLOW_RUN_ID", run.info.run_id)
    monkeypatch.setattr("mlflow_bench.commands.flow.prepare", lambda context: (_ for _ in ()).throw(Refusal("no")))
    with pytest.raises(Refusal):
        mlflow_bench.run(TOY)
    assert here.client().get_run(run.info.run_id).to_dictionary() == run.to_dictionary()


def test_a_resume_replaces_our_description_and_keeps_theirs(here):
    client = here.client()
    for name, edited in (("kept", True), ("replaced", False)):
        run_id = send(here, interrupted(1.7e9 + 10, 5).model_copy(update={"id": name})).run_id
        if edited:
            client.set_tag(run_id, NOTE, "# their words")
            client.update_run(run_id, name="their name")
        send(here, finished(id=name))
        run = client.get_run(run_id)
        assert (run.data.tags[NOTE] == "# their words") == (run.info.run_name == "their name") == edited
        assert ("worse" in run.data.tags[NOTE] or "inconclusive" in run.data.tags[NOTE]) != edited


def test_no_point_is_doubled_by_interruptions_and_the_final_summary_is_shown(here):
    for state in (interrupted(1.7e9 + 10, 500), interrupted(1.7e9 + 20, 600), finished()):
        run_id = send(here, state).variants[0].run_id
        here.client().delete_tag(here.runs("benchmark")["w"].info.run_id, "bench.uploaded")
        send(here, state)
    metrics = here.client().get_run(run_id).data.metrics
    assert (metrics["interrupted/1/step/time_ms"], metrics["interrupted/2/step/time_ms"]) == (500, 600)
    assert metrics["step_ms"] == 10.5 and "step/time_ms" not in metrics
    assert here.series(run_id, "step_ms") == [(0, 500), (1, 600), (2, 10.5)]


@pytest.mark.parametrize("role", ["benchmark", "variant"])
def test_a_run_that_is_deleted_midway_is_made_again_and_no_other(here, monkeypatch, capsys, role):
    finish = LiveUpload.finish

    def delete_first(upload, done):
        here.client().delete_run(next(iter(here.runs(role).values())).info.run_id)
        return finish(upload, done)

    monkeypatch.setattr(LiveUpload, "finish", delete_first)
    done = mlflow_bench.run(TOY, rounds=1)
    runs = here.client().search_runs(["0"])
    assert Counter((each.data.tags.get("mlflow.parentRunId"), each.info.status) for each in runs) == {
        (None, "FINISHED"): 1,
        (done.run_id, "FINISHED"): 2,
    }
    assert all(len(here.series(each.run_id, "step/time_ms")) == 3 for each in done.variants)
    assert "warning: cannot" not in capsys.readouterr().err


def test_writing_to_a_deleted_run_names_that_cause(here):
    upload = Upload(Layout(here.folder / "files"))
    here.client().delete_run(upload.open(finished()).parent.run_id)
    with pytest.raises(Deleted, match="the run was deleted; restore it"):
        upload.finish(finished())


def test_a_file_store_s_refusal_keeps_mlflow_s_way_out(here, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (here.folder / "mlruns").as_uri())
    with pytest.raises(Refusal, match="MLFLOW_ALLOW_FILE_STORE=true"):
        send(here, finished())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    assert send(here, finished()).run_id
