"""A program's own flags as parameters, and defaults that follow from parameters."""

import random
import re
import shlex

import pytest

import mlflow_bench
from mlflow_bench import Refusal
from mlflow_bench.plan.placeholders import Placeholders
from mlflow_bench.plan.planner import plan_from_arguments

WORKLOAD = """
    import os, shlex
    from dataclasses import dataclass
    from mlflow_bench import Metric, Refusal, workload

    @dataclass
    class Config:
        args: str = ""
        env: str = ""
        note: str = ""
        rate: float | None = None
        length: int | str = 16

    def adapt(config, asked):
        loaded = config.rate or asked.largest == "rate"
        return {"rank_by": "wait_ms", "metrics": {"wait_ms": Metric(headline=True)}} if loaded else {}

    @workload(
        passthrough="args", placeholders=("args", "env"), adapt=adapt,
        environment=lambda config: {"ROWS": "".join(shlex.split(config.env))},
        steps=1, warmup=0, rounds=1, sensors="none", offline=True,
    )
    def program(config: Config, trial):
        if config.args.isdigit() and int(config.args) > 2:
            raise MemoryError
        trial.describe(got=f"{config.args} {os.environ['ROWS']}", judged=",".join(trial.judged_metrics))
        for step in trial.steps():
            pass
"""


@pytest.fixture
def plan(inside):
    path = str(inside.write("program.py", WORKLOAD))
    return lambda line: plan_from_arguments([path, *shlex.split(line)])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--vary rows=1,2 --lr 1e-4 -- -b {rows} --lr={LR}", ["-b 1 --lr=1e-4", "-b 2 --lr=1e-4"]),
        ("--matrix id=007,none -- {id}", ["007", "none"]),
        ("--x 1 -- '${x}' '{{x}}' '{\"a\":{x}}' {y} {steps}", ["'${x}' '{{x}}' '{\"a\":1}' {y} {steps}"]),
        ("--vary threads=1,2 --note 'a b' --args '-t {threads} {note}'", ["-t 1 'a b'", "-t 2 'a b'"]),
        ("--vary flag=,--fast -- a {flag}", ["a", "a --fast"]),
        ("--vary args=-a,-b{n} --n 3 -- --out scratch", ["-a --out scratch", "-b3 --out scratch"]),
        ("""--cases '[{"args": "-a"}, {}]' --args=-b -- -c""", ["-a -c", "-b -c"]),
    ],
)
def test_the_program_gets_each_value(plan, line, expected):
    planned = plan(line)
    got = [shlex.split(each.config_params["args"]) for case in planned.cases for each in case.variants]
    assert got == list(map(shlex.split, expected)) and not planned.warnings
    assert plan_from_arguments(planned.arguments) == planned


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--row 8 -- {rows}", "did you mean 'rows'"),
        ("--x 1 --note {x}", "counts only in args, env"),
        ("""--variants '{"a": {"n": 1}, "b": {}}' -- {n}""", "{n} has no value in some"),
        ("--timeout 5 -- {timeout}", "name it otherwise"),
        ("--largest rows --rows many -- {rows}", "rows must be a whole number"),
        ("--largest length --length 1-9", "length must be a whole number"),
        ("--largest note", "a parameter that is a number"),
    ],
)
def test_mistakes_are_refused(plan, line, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        plan(line)


def test_any_value_stays_inside_its_word():
    chance = random.Random(0)
    for _ in range(500):
        value, before, other = ("".join(chance.choices(" '\"\\;a\n#", k=chance.randint(1, 5))) for _ in range(3))
        text = shlex.join([other, before + "{x}", other])
        filled = Placeholders(("args",), {"x": value}, ("x",)).config_params({"args": text, "x": value})
        assert list(filled) == ["args"] and shlex.split(filled["args"]) == [other, before + value, other]


def test_a_placeholder_is_searched_and_logged_like_any_parameter(inside):
    path = inside.write("program.py", WORKLOAD)
    found = mlflow_bench.run(path, largest="rows", args="{rows}", env="{rows}", within="step_ms<=1e6").variant()
    assert (found.params["rows"], found.params["args"], found.identity["params.rows"]) == (2, "{rows}", "2")
    assert (found.provenance["got"], found.provenance["judged"]) == ("2 2", "step_ms")


def test_what_can_be_searched(plan):
    for line, kind in [("rate", "float"), ("length", "int"), ("share --share 0.5 -- {share}", "float")]:
        planned = plan(f"--largest {line}")
        assert planned.workload.parameters[planned.settings.largest].kind == kind
    assert [each.params["length"] for each in plan("--vary length=8,8-16").cases[0].variants] == [8, "8-16"]


def test_defaults_that_follow_from_parameters_yield_to_the_user(plan):
    lines = ["--rate 2", "--largest rate", "--rate 2 --rank_by step_ms", "--vary rate=none,2"]
    plans = list(map(plan, lines))
    assert [each.settings.rank_by for each in plans] == ["wait_ms", "wait_ms", "step_ms", None]
    assert ["wait_ms" in each.workload.metrics for each in plans] == [True, True, True, False]


def test_too_many_runs_are_refused_before_they_are_made(plan, monkeypatch):
    monkeypatch.setattr("mlflow_bench.plan.expansion._label", None)
    with pytest.raises(Refusal, match="1,200 runs"):
        plan(f"""--cases '[{{"note": "a"}}, {{"note": "b"}}]' --matrix seed={",".join(map(str, range(600)))}""")
