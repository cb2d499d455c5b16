"""Every kind of problem against every consumer of figures, and time per unit of work."""

from dataclasses import dataclass, field, replace
from typing import get_args

import pytest

from mlflow_bench import Metric
from mlflow_bench.analysis.history import against_past, series_of
from mlflow_bench.analysis.leaderboard import boards
from mlflow_bench.commands.compare import compare
from mlflow_bench.plan.planner import plan_from_arguments
from mlflow_bench.report import comparisons, document, leaderboard, terminal, words
from mlflow_bench.results.model import Output, PastRun
from mlflow_bench.results.soundness import Kind, Problem
from mlflow_bench.runner.largest import how_it_went
from mlflow_bench.store import records
from tests.support.bench import SIZED
from tests.support.results import judge, result, variant

SPREAD = (1, 1.001, 0.999, 1)


@dataclass(frozen=True)
class Case:
    """How the flawed side differs from a sound one. It looks twice as good on `metric`."""

    metric: str = "step_ms"
    fields: dict = field(default_factory=dict)
    metrics: dict = field(default_factory=dict)
    samples: int = 100
    is_between: bool = False  # Neither side is unsound alone.


CASES = {
    "sound": Case(),
    "doubt": Case(fields={"doubts": ["half was dropped"]}),
    "nan_loss": Case(metrics={"nan_count": 1}),
    "unfinished": Case(fields={"status": "interrupted"}),
    "few_samples": Case("gap_ms_p99", samples=12),
    "missing": Case("load_s", metrics={"load_s": None}),
    "unlike_memory": Case("peak_memory_mib", {"memory_source": "mlx allocator"}, is_between=True),
    "unlike_energy": Case("energy_j_per_step", {"energy_source": "nvml"}, is_between=True),
    "unlike_tokens": Case("perplexity", {"provenance": {"quality_digest": "other"}}, is_between=True),
    "unknown_work": Case(fields={"params": {"batch_size": 1}}, is_between=True),
}


def side(name, case, value, is_flawed):
    figures = {"step_ms": 100, case.metric: value} | (case.metrics if is_flawed else {})
    fields = {"energy_source": "rapl", "params": {"batch_size": 8}}
    fields["declared"] = {"perplexity": Metric(better="lower", quality=True)}
    by_round = {key: [figure * each for each in SPREAD] for key, figure in figures.items() if figure}
    made = variant(name, fields | (case.fields if is_flawed else {}), **by_round)
    for each in made.rounds:
        each.observed["gap_ms"] = case.samples if is_flawed else 100
    return made


def stored(run, day):
    own = dict(run) | {"run_id": str(day), "traits": {k: str(v) for k, v in run.params.items()} | {"which": run.name}}
    return PastRun(**own, benchmark=str(day), workload="w", started_at=day)


def wins_verdict(sound, flawed, metric):
    return any(c.metric == metric and c.verdict == "better" for c in judge(result(sound, flawed)).comparisons)


def passes_gate(sound, flawed, metric):
    return not judge(result(sound, flawed, settings={"gate": f"{metric}:5%"})).gates[0].fails


def passes_compare(sound, flawed, metric):
    return not compare([result(sound), result(flawed, id="two")], gate=f"{metric}:5%").gates[0].fails


def passes_budget(sound, flawed, metric):
    return not judge(result(flawed, settings={"gate": f"{metric}<=500"})).gates[0].fails


def keeps_within(sound, flawed, metric):
    return judge(result(flawed, settings={"within": f"{metric}<=500"})).best is not None


def wins_ranking(sound, flawed, metric):
    judged = judge(result(sound, flawed, settings={"rank_by": None if metric == "step_ms" else metric}))
    return records.parent_tags(judged).get("bench.best") == "flawed" and judged.best.name == "flawed"


def passes_history_gate(sound, flawed, metric):
    found = against_past(flawed, [stored(sound, day) for day in range(4)], metric, 0.02, 10)
    return (
        not judge(result(flawed, settings={"gate": f"{metric}:5%", "gate_history": 4}), against=[found]).gates[0].fails
    )


def enters_history(sound, flawed, metric):
    past = [stored(run, day) for day, run in enumerate([flawed, sound, sound, sound])]
    return against_past(sound, past, metric, 0.02, 10).baseline == "4 earlier runs"


def makes_a_change_point(sound, flawed, metric):
    runs = [stored(run, day).model_copy(update={"name": "v"}) for day, run in enumerate([sound] * 5 + [flawed] * 5)]
    return any(each.changes for each in series_of(runs, metric, 0.02))


def leads_leaderboard(sound, flawed, metric):
    runs = [stored(run, day) for day, run in enumerate([sound, flawed]) if metric in run.metrics]
    return any(
        b.entries[1:] and b.entries[0].runs[0].name == "flawed" and b.entries[0].row.fits
        for b in boards([runs], metric)
    )


def fits_in_a_search(sound, flawed, metric):
    plan = replace(PLAN, settings=replace(PLAN.settings, within=f"{metric}<=500"))
    return how_it_went(plan, flawed.model_copy(update={"reason": "cut"}), 8, 0).problem is None


PLAN = plan_from_arguments([SIZED])
OF_ONE_RUN = [passes_budget, keeps_within, fits_in_a_search]
OF_SEVERAL = [wins_verdict, passes_gate, passes_compare, wins_ranking, leads_leaderboard]
OF_HISTORY = [passes_history_gate, enters_history, makes_a_change_point]


@pytest.mark.parametrize("consumer", [*OF_ONE_RUN, *OF_SEVERAL, *OF_HISTORY], ids=lambda each: each.__name__)
@pytest.mark.parametrize("kind", CASES)
def test_unsound_figures_never_win_and_never_pass(kind, consumer):
    case = CASES[kind]
    sound, flawed = side("sound", case, 100, False), side("flawed", case, 50, True)
    is_fine = kind == "sound" or (case.is_between and consumer in OF_ONE_RUN)
    assert consumer(sound, flawed, case.metric) == is_fine
    assert consumer(sound, side("flawed", case, 50, False), case.metric)


def test_every_kind_has_words_and_unsound_runs_stay_visible_with_the_reason():
    assert all(words.mark([Problem(kind)]) and words.reasons([Problem(kind)]) for kind in get_args(Kind))
    sound, flawed = side("sound", CASES["doubt"], 100, False), side("flawed", CASES["doubt"], 50, True)
    runs = [stored(sound, 0), stored(flawed, 1)]
    for blocks in (
        document.summary(judge(result(sound, flawed))),
        document.summary(judge(result(sound, flawed, settings={"rank_by": "step_ms"}))),
        leaderboard.blocks(boards([runs], "step_ms")),
        comparisons.history(series_of(runs, "step_ms", 0.02), None),
    ):
        assert "in doubt" in terminal.render(blocks)


def test_a_run_in_doubt_that_is_a_little_worse_still_passes_no_gate():
    sides = side("a", CASES["doubt"], 100, False), side("b", CASES["doubt"], 103, True)
    assert judge(result(*sides, settings={"gate": "step_ms:5%"})).gates[0].outcome == "unjudged"


def working(name, unit, amount, step_ms, **fields):
    figures = {"step_ms": step_ms, f"{unit}_per_s": 1000 * amount / step_ms}
    return variant(name, fields, **{key: [v * f for f in SPREAD] for key, v in figures.items()}, **{unit: [amount] * 4})


@pytest.mark.parametrize("unit", ["tokens", "samples"])
@pytest.mark.parametrize(
    ("amount", "step_ms", "overall", "outcome"), [(4, 85, "worse", "tripped"), (16, 150, "better", "passed")]
)
def test_time_is_judged_per_unit_of_work_by_every_consumer(unit, amount, step_ms, overall, outcome):
    a, b = working("a", unit, 8, 100), working("b", unit, amount, step_ms)
    judged = judge(result(a, b, settings={"gate": "step_ms:5%"}))
    assert (judged.conclusions[0].overall, judged.gates[0].outcome) == (overall, outcome)
    assert judged.comparisons[0].ratio == pytest.approx(step_ms / amount / 12.5)
    assert judged.best.name == ("b" if overall == "better" else "a")
    assert against_past(b, [stored(a, day) for day in range(4)], "step_ms", 0.02, 10).verdict == overall
    assert f"step_ms per {unit[:-1]}" in terminal.render(document.summary(judged))


def test_a_limit_on_memory_holds_for_the_highest_round_and_the_warm_up():
    def outcome(peaks, warmup):
        run = variant("a", step_ms=SPREAD, peak_memory_mib=peaks, warmup_peak_memory_mib=[warmup] * 4)
        judged = judge(result(run, settings={"gate": "peak_memory_mib<=200"}))
        return judged.gates[0].outcome, judged.best is not None

    assert outcome([100, 199, 100, 100], 150) == ("passed", True)
    assert outcome([100, 201, 100, 100], 150) == outcome([100] * 4, 201) == ("tripped", False)


def test_fixed_rounds_fail_a_limit_that_is_plainly_broken():
    steady = [variant("ab"[n % 2], {"case_label": str(n // 2)}, step_ms=[100] * 4) for n in range(23)]
    slow = variant("b", {"case_label": "11"}, step_ms=[160, 250, 180, 220])
    assert judge(result(*steady, slow, settings={"gate": "step_ms:5%", "rounds": 4})).gates[-1].outcome == "tripped"
    uneven = variant("a", step_ms=[230, 230, 480, 230])
    assert judge(result(uneven, settings={"gate": "step_ms<=200", "rounds": 4})).gates[0].outcome == "tripped"


def test_the_best_is_not_named_without_saying_that_its_output_differs():
    rows = [variant(name, step_ms=[ms * f for f in SPREAD]) for name, ms in (("a", 100), ("tuned", 80), ("zeros", 10))]
    for row in rows:
        row.rounds[0].outputs["logits"] = Output(rows=[[float(row.name != "zeros")]])
    judged = judge(result(*rows))
    assert "zeros (step_ms 10), but it did NOT compute" in document.summary(judged)[0].text
    assert records.parent_tags(judged)["bench.best"] == "zeros (output differs)"


def test_a_row_that_its_own_verdict_tells_from_the_best_is_not_tied():
    wild = [variant(f"v{n}", step_ms=[500, 5000, 700, 3000][n:] + [900] * n) for n in range(3)]
    judged = judge(result(variant("a", step_ms=[110 * f for f in SPREAD]), variant("b", step_ms=[100] * 4), *wild))
    assert (judged.conclusions[0].overall, judged.ranking[1].name, judged.ranking[1].tied) == ("better", "a", False)


def test_a_verdict_per_token_does_not_tell_rows_apart_by_their_steps():
    rows = working("a", "tokens", 8, 100), working("b", "tokens", 16, 100.5)
    assert judge(result(*rows, settings={"rank_by": "step_ms"})).ranking[1].tied


def varied(step_ms, **values):
    name = ", ".join(f"{key}={value}" for key, value in values.items())
    made = variant(name, {"values": values, "params": values}, step_ms=[step_ms * f for f in SPREAD])
    made.rounds[0].outputs["logits"] = Output(rows=[[float(values.get("kernel") != "zeros")]])
    return made


@pytest.mark.parametrize(
    ("name", "times", "best"),
    [
        ("n", {1: 100, 2: 170, 4: 300}, None),
        ("resolution", {"256x256": 100, "512x512": 110}, None),
        ("context", {"4k": 100, "8k": 110}, None),
        ("threads", {1: 100, 2: 170, 4: 300}, 1),
        ("delay_ms", {100: 100, 200: 200, 400: 400}, 100),
        ("stage", {1: 100, 2: 110, 3: 140}, 1),
        ("level", {0: 100, 1: 200, 2: 400}, 0),
        ("warps", {1: 300, 2: 170, 4: 100}, 4),
    ],
)
def test_no_row_wins_by_doing_less_whatever_its_size_is_called(name, times, best):
    rows = [varied(ms, **{name: value}) for value, ms in times.items()]
    winner = judge(result(*rows)).best
    assert (winner and winner.values[name]) == best
    tables = boards([[stored(row, 0) for row in rows]], "step_ms")
    assert len(tables) == (len(rows) if best is None else 1)
    assert "--across" not in terminal.render(leaderboard.blocks(tables))  # It could not join these.


def test_outputs_are_checked_where_the_baseline_failed_or_has_another_size():
    failed = varied(100, kernel="stock").model_copy(update={"status": "failed"})
    after_failure = judge(result(failed, varied(90, kernel="tuned"), varied(10, kernel="zeros")))
    assert records.parent_tags(after_failure)["bench.best"] == "kernel=zeros (output differs)"
    rows = [varied(ms, batch=batch, kernel=kernel) for batch in (1, 2) for kernel, ms in (("stock", 90), ("zeros", 10))]
    judged = judge(result(*rows))
    assert [judged.differs_in_output(each) for each in rows] == [False, True, False, True]


def test_a_run_that_counts_no_work_does_not_hide_that_the_others_changed_theirs():
    full, half = working("a", "tokens", 10, 100), working("a", "tokens", 5, 100)
    uncounted = variant("a", step_ms=[100] * 4)
    past = [stored(run, day) for day, run in enumerate([uncounted, full, full, full])]
    found = against_past(half, past, "step_ms", 0.02, 10)
    assert (found.ratio, found.verdict, found.baseline) == (pytest.approx(2), "worse", "3 earlier runs")
    [series] = series_of([*past, *(stored(half, day) for day in (4, 5, 6))], "step_ms", 0.02)
    assert (series.changes, list(series.unsound)) == ({4: pytest.approx(2)}, [0])
    assert "nan" not in terminal.render(comparisons.history([series], None))
    assert against_past(uncounted, [stored(half, 4), *past], "step_ms", 0.02, 10).problems[0].kind == "missing"


def test_two_cases_are_ranked_as_they_are_raced():
    rows = [variant("a", {"case_label": label}, step_ms=[ms * f for f in SPREAD]) for label, ms in (("x", 9), ("y", 5))]
    assert document.summary(judge(result(*rows)))[0].text == "Best: y (step_ms 5)."


def test_one_round_that_a_time_limit_left_can_go_on():
    rows = [variant(name, {"looks": True}, step_ms=[100]) for name in "ab"]
    assert judge(result(*rows)).unsettled
    assert not judge(result(rows[0])).unsettled
