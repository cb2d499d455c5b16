"""Running until the question is settled, `max_minutes` and `dry_run`, with real processes."""

import json
import re
import time
from types import SimpleNamespace

import pytest

import mlflow_bench
from mlflow_bench import Refusal
from mlflow_bench.commands.dry_run import dry_run
from mlflow_bench.plan.planner import plan_from_arguments
from mlflow_bench.record.events import Look
from mlflow_bench.results.completed import Completed
from mlflow_bench.runner import cases, largest
from tests.support.bench import MADE_UP, SIZED


@pytest.fixture
def minute_a_round(inside, monkeypatch):
    """The time limit's clock, on which each trial takes 30 s."""
    start_s, trials = time.monotonic(), inside.folder / "trials"
    trials.touch()
    clock = SimpleNamespace(monotonic=lambda: start_s + 30 * len(trials.read_text().splitlines()), time=time.time)
    for module in (cases, largest):
        monkeypatch.setattr(module, "time", clock)


def rounds(result):
    return [len(each.rounds) for each in result.variants]


def trials(bench):
    return (bench.folder / "trials").read_text().splitlines()


@pytest.mark.parametrize(
    ("options", "counts", "unsettled"),
    [
        ({}, [3], False),
        ({"vary": "ms=100,151", "noise": 0.01}, [4, 4], False),
        ({"vary": "ms=100,101", "swing": 0.05}, [14, 14], True),
        ({"vary": "ms=100,101", "swing": 0.05, "rounds": 5}, [5, 5], False),
        ({"vary": "ms=100,101", "swing": 0.05, "gate": "step_ms:90%"}, [4, 4], False),
        ({"vary": "ms=100,101,200", "swing": 0.02}, [14, 14, 4], True),
        ({"swing": 0.01, "rounds": "auto"}, [6], False),
    ],
)
def test_a_benchmark_runs_until_its_question_is_settled(inside, options, counts, unsettled):
    result = mlflow_bench.run(MADE_UP, **options, offline=True)
    assert (result.passed, rounds(result), result.unsettled) == (True, counts, unsettled)
    assert (f"resume {result.id} --rounds auto" in str(result)) == unsettled


def test_a_gate_that_looks_broken_goes_on_and_then_fails(inside):
    result = mlflow_bench.run(MADE_UP, vary="ms=100,109", swing=0.2, gate="step_ms:5%", offline=True)
    assert (rounds(result), result.gates[0].outcome) == ([32, 32], "tripped")


def test_the_default_ends_at_the_first_look_after_15_minutes(minute_a_round, monkeypatch):
    monkeypatch.setattr(cases, "USUAL_MINUTES", 5)
    monkeypatch.setattr("mlflow_bench.analysis.judge.USUAL_MINUTES", 5)
    assert rounds(mlflow_bench.run(MADE_UP, vary="ms=100,101", swing=0.05, offline=True)) == [6, 6]


def test_a_round_covers_all_cases_so_that_drift_picks_no_winner(inside):
    result = mlflow_bench.run(MADE_UP, matrix="ms=100,102,104,94", drift=0.02, rounds=4, offline=True)
    assert [each.split()[0] for each in trials(inside)[:8]] == ["100", "102", "104", "94", "94", "104", "102", "100"]
    assert result.best.case == {"ms": 94}


def test_a_killed_race_resumes_and_an_unsettled_one_goes_on_in_its_own_runs(bench):
    options = ["--matrix=ms=100,105,200", "--swing=0.04", "--stop_at=100 5", "--profile"]
    bench.run(MADE_UP, *options, code=-9, track=True)
    assert "--rounds auto" in bench.command("resume").text
    assert [each.split()[1] for each in trials(bench) if each.startswith("200")] == ["0", "1", "2", "3", "14"]
    assert "--rounds auto" not in bench.command("resume", "--rounds=auto").text
    result = mlflow_bench.BenchmarkResult.load(bench.folder / "result.json")
    count = len(result.best.rounds)
    assert (result.status, result.best.case, result.ranking[1].tied) == ("finished", {"ms": 100}, False)
    assert count in (21, 32) and [each.round for each in result.best.rounds] == list(range(count))
    [parent], run = bench.runs("benchmark").values(), bench.runs("variant")[result.best.title]
    assert (parent.info.status, "bench.best.tied" in parent.data.tags) == ("FINISHED", False)
    assert [step for step, _ in bench.series(run.info.run_id, "round/step_ms")] == list(range(count))
    assert run.data.metrics["step_ms"] == pytest.approx(result.best.metrics["step_ms"])


def test_fixed_rounds_are_not_added_to(bench):
    bench.run(MADE_UP, "--rounds=2")
    assert "had rounds=2" in bench.command("resume", "--rounds=auto", code=2).text


def test_max_minutes_ends_after_a_whole_round_of_all_cases(minute_a_round):
    result = mlflow_bench.run(SIZED, rounds=50, max_minutes=5.5, matrix={"size": [1, 2]}, offline=True)
    assert (result.passed, rounds(result)) == (True, [2, 2, 2, 2])
    assert "max_minutes left time for 2 of 50 rounds" in result.variants[0].warnings
    assert all(each.ci for each in result.comparisons if each.metric == "step_ms")


def test_a_case_for_which_no_time_is_left_says_so(minute_a_round):
    result = mlflow_bench.run(SIZED, rounds="auto", max_minutes=0.5, matrix={"size": [1, 2]}, offline=True)
    assert (result.status, rounds(result)) == ("finished", [1, 1, 0, 0])
    assert (result.variants[2].status, result.variants[2].reason) == ("skipped", "max_minutes left no time for it")


def test_max_minutes_ends_a_search_with_the_best_value_so_far(minute_a_round):
    result = mlflow_bench.run(SIZED, largest="size", variants="a", max_minutes=2.5, offline=True)
    assert (result.largest[0].value, result.variant().params["size"]) == (4, 4)
    assert "max_minutes ended the search" in result.largest[0].limit


def test_a_resume_counts_the_time_that_was_spent(bench):
    bench.run(SIZED, "--rounds=9", "--max_minutes=60", "--variants=a", "--stop_at=a 1 2", code=130)
    journal = bench.folders()[0] / "journal.jsonl"
    text, changed = re.subn(r'"seconds":[\d.]+', '"seconds":1800', journal.read_text())
    journal.write_text(text)
    bench.command("resume")
    [variant] = json.loads((bench.folder / "result.json").read_text())["variants"]
    assert (changed, variant["status"], len(variant["rounds"])) == (2, "finished", 2)


def test_a_dry_run_lists_the_trials_and_leaves_nothing(bench):
    text = bench.command("run", SIZED, "--dry_run", "--matrix=size=1,2", "--rounds=3", "--b.steps=7").text
    assert "2 cases x 2 variants, 12 trials to run" in text
    assert re.search(r"size=2 +b +3 +0 +7", text)
    assert list(bench.folder.iterdir()) == []


@pytest.mark.parametrize("option", ["--sensors=nvml:77", "--slurm=absent.json", "--size=65"])
def test_a_dry_run_refuses_what_the_run_would(bench, option):
    bench.command("run", SIZED, "--dry_run", option, code=2)


@pytest.mark.parametrize(
    ("look", "expected"),
    [(Look(6, [0], 9, variants=[0, 1]), ("3 to 8", "0 to 5")), (Look(6, [0, 1], 9, variants=[0, 1]), ("3 to 8",) * 2)],
)
def test_a_row_that_left_the_race_has_no_rounds_to_make_up(look, expected):
    completed = Completed(rounds_done={0: 6, 1: 4}, looks={0: look, 1: look})
    table = dry_run(plan_from_arguments([MADE_UP, "--vary=ms=1,2"]), completed)[1]
    assert tuple(row[1] for row in table.rows) == expected


def test_a_dry_run_from_python(inside):
    result = mlflow_bench.run(SIZED, dry_run=True, rounds="auto")
    assert [(each.name, each.status, each.metrics) for each in result.variants] == [(n, "skipped", {}) for n in "ab"]
    assert "8 to 324 trials" in str(result)
    assert list(inside.folder.iterdir()) == []


def test_rounds_is_a_number_or_auto():
    assert plan_from_arguments([SIZED, "--rounds=AUTO", "--gate=step_ms:5%"]).settings.rounds == "auto"
    with pytest.raises(Refusal, match="a whole number or auto, not 'many'"):
        plan_from_arguments([SIZED, "--rounds=many"])
    with pytest.raises(Refusal, match="margin above 0%"):
        plan_from_arguments([SIZED, "--rounds=auto", "--margin=0%"])
