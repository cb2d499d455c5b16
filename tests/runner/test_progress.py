import math
from types import SimpleNamespace

from mlflow_bench.plan.planner import plan_from_arguments
from mlflow_bench.runner import progress
from mlflow_bench.runner.diagnosis import Ending
from tests.support.bench import SIZED


def shown(monkeypatch, capsys, rounds, until, most, end_s=math.inf, soft_end_s=math.inf):
    """Three cases, whose trials take 2 s, 3 s and 5 s. The third is out of the race after its first round."""
    clock = SimpleNamespace(now_s=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    plan = plan_from_arguments([SIZED, "--variants=a", "--matrix=size=1,2,3", f"--rounds={rounds}"])
    bar = progress.Progress(plan)
    bar.begin(end_s)
    for done, racing in enumerate(([0, 1, 2], [0, 1])):
        bar.expect(racing, done, until, most, soft_end_s)
        for number in racing:
            bar.starting(plan.cases[number].variants[0], done)
            clock.now_s += (2, 3, 5)[number]
            bar.ended(plan.cases[number].variants[0], Ending("finished"))
    return capsys.readouterr().err.splitlines()


def test_time_left_follows_each_case_s_own_pace(monkeypatch, capsys):
    lines = shown(monkeypatch, capsys, 3, 3, 3)
    assert lines[0] == "round 1/3  size=1, a: starting"
    assert [line.partition("  (")[2] for line in lines[1:]] == [f"about {s} s left)" for s in (16, 18, 10, 8)]
    assert shown(monkeypatch, capsys, 100, 100, 100, end_s=50)[1].endswith("(about 48 s left)")


def test_a_race_shows_its_rows_and_the_most_time_that_may_be_left(monkeypatch, capsys):
    line = shown(monkeypatch, capsys, "auto", 4, 14)[3]
    assert line == "round 2, look at 4, 2 of 3 in the race  size=1, a: starting  (at most 65 s left)"
    assert shown(monkeypatch, capsys, "auto", 4, 14, soft_end_s=30)[3].endswith("(at most 25 s left)")
    assert shown(monkeypatch, capsys, "auto", 4, None)[3].endswith("(about 15 s to the next look)")
