from types import SimpleNamespace

from mlflow_bench.plan.planner import plan_from_arguments
from mlflow_bench.runner import progress
from mlflow_bench.runner.diagnosis import Ending
from tests.support.bench import TOY


def test_time_left_comes_from_the_running_case_alone(monkeypatch, capsys):
    clock = SimpleNamespace(now_s=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    plan = plan_from_arguments([TOY, "--variants=a", "--rounds=3", "--matrix=hold_mib=1,2"])
    shown = progress.Progress(plan)
    for case, trial_s in zip(plan.cases, (2, 30), strict=True):
        for round in range(3):
            shown.starting(case.variants[0], round)
            clock.now_s += trial_s
            shown.ended(case.variants[0], Ending("finished"))
    assert [line.partition("starting")[2].strip() for line in capsys.readouterr().err.splitlines()] == [
        "",
        "(about 4 s left in this case, and 1 more to go)",
        "(about 2 s left in this case, and 1 more to go)",
        "",
        "(about 60 s left)",
        "(about 30 s left)",
    ]
