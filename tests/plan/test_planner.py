import random
import re
import venv
from collections import Counter
from itertools import pairwise

import pytest

from mlflow_bench import Refusal
from mlflow_bench.limits import parse_gate
from mlflow_bench.plan.model import Parameter
from mlflow_bench.plan.options import RawValue, coerce, parse_arguments
from mlflow_bench.plan.planner import make_plan, plan_from_arguments
from mlflow_bench.plan.request import Request
from mlflow_bench.record.params import spell
from mlflow_bench.runner.rounds import balanced
from tests.support.bench import TOY

SUITE = f"""workload: {TOY}
rounds: 3
sleep-ms: 1e-5
note: no
variants:
  a:
  tuned: {{hold_mib: 4}}
cases:
  - {{name: small, child_mib: 1}}
  - child_mib: 2
matrix:
  loss_scale: [1, 2]
"""


def plan(*arguments):
    return plan_from_arguments([str(each) for each in arguments])


def column(planned, name):
    return [[variant.params[name] for variant in case.variants] for case in planned.cases]


@pytest.mark.parametrize("words", ["--sleep_ms 7", "--sleep-ms=7", "-P sleep_ms=7", "--Sleep-MS 7.0"])
def test_all_spellings_are_one_parameter(words):
    assert column(plan(TOY, *words.split()), "sleep_ms") == [[7.0, 7.0]]


def test_precedence_is_default_suite_command_line_case_variant(tmp_path):
    suite = tmp_path / "s.yaml"
    suite.write_text(
        f"workload: {TOY}\nhold_mib: 1\nwarmup_mib: 1\nfault_at: 1\n"
        "cases: [{}, {hold_mib: 3}]\nvariants: {a: , b: {hold_mib: 4}}"
    )
    planned = plan(suite, "--hold_mib=2", "--warmup_mib=2")
    assert column(planned, "hold_mib") == [[2, 4], [3, 4]]
    first = planned.cases[0].variants[0].params
    assert (first["child_mib"], first["fault_at"], first["warmup_mib"]) == (0, 1, 2)


def test_vary_alone_replaces_the_variants_and_with_them_gives_the_product():
    def names(*arguments):
        return [variant.name for variant in plan(TOY, *arguments).cases[0].variants]

    assert names("--vary", "seed=1,2") == ["seed=1", "seed=2"]
    assert names("--vary=seed=1,2", "--variants=b,a") == ["b, seed=1", "b, seed=2", "a, seed=1", "a, seed=2"]


def test_a_matrix_has_every_combination():
    cases = plan(TOY, "--matrix", "hold_mib=1,2; note=x,y").cases
    assert [case.values for case in cases] == [{"hold_mib": h, "note": n} for h in (1, 2) for n in "xy"]


def test_an_option_that_everything_overrides_is_a_warning():
    [warning] = plan(TOY, "--seed=5", "--vary=seed=1,2").warnings
    assert "seed=5 has no effect" in warning


@pytest.mark.parametrize(
    "saved",
    [
        SUITE.encode(),
        SUITE.encode("utf-8-sig"),
        SUITE.encode("utf-16"),
        SUITE.replace("\n", "\r\n").encode(),
        ("\n\n---\n" + SUITE.replace("\n", "  \n\n")).encode(),
        SUITE.replace("rounds", "Rounds").replace("workload:", "WORKLOAD:").replace("hold_mib", "Hold-MiB").encode(),
    ],
)
def test_a_suite_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "s.YML").write_bytes(saved)
    planned = plan(tmp_path / "s.YML")
    assert [case.label for case in planned.cases] == [
        "small, loss_scale=1.0",
        "small, loss_scale=2.0",
        "child_mib=2, loss_scale=1.0",
        "child_mib=2, loss_scale=2.0",
    ]
    assert column(planned, "hold_mib") == [[0, 4]] * 4
    params = planned.cases[0].variants[0].params
    assert (params["sleep_ms"], params["note"], planned.settings.rounds) == (1e-5, "no", 3)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("sleepms: 3", "line 2: unknown parameter 'sleepms' for toy; did you mean 'sleep_ms'?"),
        ("steps: 3\nhold_mib: lots", "line 3: hold_mib must be a whole number, not 'lots'"),
        ("variants:\n  a:\n    falt: hang", "line 4: unknown parameter 'falt'"),
        ("matrix:\n  hold_mib:\n    - 1\n    - x", "line 5: hold_mib must be a whole number"),
        ("steps: 3\nsteps: 4", "line 3: 'steps' is set twice"),
        ("steps: [1, 2]", "line 2: steps must be a whole number, and got a list"),
        ("variants:\n\ta: 1", "line 3: not valid YAML"),
        ("cases: [{rounds: 2}]", "line 2: rounds applies to the whole benchmark"),
        ("cases: [{seed: 1}, {seed: 1}]", "line 2: cases has 'seed=1' twice"),
        ("note: &a [*a]", "refers to itself"),
        pytest.param("note: " + "x" * 2**20, "over 1 MiB", id="too large"),
    ],
)
def test_a_broken_suite_is_refused_with_its_file_and_line(tmp_path, lines, message):
    (tmp_path / "s.yaml").write_text(f"workload: {TOY}\n{lines}\n")
    with pytest.raises(Refusal, match=f"s.yaml.*{re.escape(message)}"):
        plan(tmp_path / "s.yaml")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--steps 0", "steps must be at least 1"),
        ("--steps 2.5", "steps must be a whole number"),
        ("--sleep_ms nan", "sleep_ms must be a finite number"),
        ("--sleep_ms", "--sleep_ms needs a value"),
        ("--fault hnag", "did you mean 'hang'?"),
        ("--note impossible", "note cannot be impossible"),
        ("--variants a,c", "unknown variant 'c'"),
        ("--variants a --b.seed 1", "variant 'b', which is not run"),
        ("--vary seed", "write it as vary=name=1,2"),
        ("--vary seed=1,2 --matrix seed=3,4", "set by both matrix and vary"),
        ("--device tpu", "device cannot be 'tpu'"),
        ("--python /no/such/python", "is no executable"),
        ("--python /bin/true", "check that it is Python 3.10 or newer"),
        ("--nproc 2", "runs on one rank only"),
        ("--gate stepms:5%", "did you mean 'step_ms'?"),
        ("--gate step_ms:5", "must be a percentage such as 5%"),
        ("--gate step_ms:5% --rounds 1", "cannot be judged on one round"),
        ("--gate step_ms:5% --variants a", "needs something to compare with"),
        ("--wandb_project x", "results go to MLflow"),
        ("--output /dev/null/x.json", "is not a writable folder"),
        ("-- --lr 1", "passes nothing through"),
        ("--note caf\udce9", "is not UTF-8 text"),
        ("--vary {seed", "begins like JSON"),
        ("stray", "unexpected argument 'stray'"),
        (f"--matrix seed={','.join(map(str, range(40)))};hold_mib={','.join(map(str, range(40)))}", "limit is 1,000"),
    ],
)
def test_bad_options_are_refused_with_the_fix(words, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        plan(TOY, *words.split())


def test_bad_workloads_are_refused_with_the_fix(bench):
    head = "from dataclasses import dataclass\nfrom mlflow_bench import workload\n@dataclass\nclass C:\n    {}\n"
    body = "@workload({})\ndef one(config: C, trial): pass\n"
    files = {
        "no workload": "x = 1",
        "SyntaxError": head.format("pass") + body.format("") + "def (:",
        "No module named 'not_there' (bad.py, line 1)": "import not_there\n" + head.format("pass") + body.format(""),
        "install with: pip install thing": head.format("pass")
        + body.format("requires=['nope'], install='pip install thing'"),
        "which is a word of suites": head.format("vary: int = 0") + body.format(""),
        "has the type": head.format("x: dict = None") + body.format(""),
        "no default for x": head.format("x: int") + body.format(""),
        "several workloads (one, two)": head.format("pass") + body.format("") + body.format("").replace("one", "two"),
    }
    for message, text in files.items():
        with pytest.raises(Refusal, match=re.escape(message)):
            plan(bench.write("bad.py", text))
    assert plan(f"{bench.folder}/bad.py:two").workload.name == "two"
    with pytest.raises(Refusal, match="did you mean 'mlx_cce'"):
        plan("mlxcce")


def test_a_value_survives_its_canonical_spelling():
    chance = random.Random(0)
    makers = {
        "int": lambda: chance.randint(-(10**30), 10**30),
        "float": lambda: chance.uniform(-1, 1) * 10 ** chance.randint(-30, 30),
        "bool": lambda: chance.random() < 0.5,
    }
    for _ in range(600):
        kind, many = chance.choice(list(makers)), chance.random() < 0.3
        value = [makers[kind]() for _ in range(chance.randint(0, 3))] if many else makers[kind]()
        options, _ = parse_arguments(["--x", spell(value)])
        assert coerce(Parameter("x", kind, None, False, [], False, many), options["x"]) == value


def test_any_text_gives_a_value_or_a_refusal():
    chance = random.Random(1)
    outcomes = Counter()
    for _ in range(2000):
        text = "".join(chance.choices("0123456789+-_.e,inf \u0663", k=chance.randint(0, 6)))
        kind = chance.choice(["int", "float", "bool"])
        try:
            outcomes[
                type(coerce(Parameter("x", kind, None, False, [], False, False), RawValue(text))).__name__ == kind
            ] += 1
        except Refusal:
            outcomes["refused"] += 1
    assert outcomes.keys() == {True, "refused"}


@pytest.mark.parametrize("count", range(2, 8))
def test_order_is_balanced_for_place_and_for_predecessor(count):
    rows = [balanced(count, turn) for turn in range(count * (1 + count % 2))]
    places = Counter(pair for row in rows for pair in enumerate(row))
    neighbours = Counter(pair for row in rows for pair in pairwise(row))
    assert (len(places), len(set(places.values()))) == (count * count, 1)
    assert (len(neighbours), len(set(neighbours.values()))) == (count * (count - 1), 1)
    assert rows[0][0] == 0


def test_another_interpreter_is_told_to_install_the_framework_alone(tmp_path):
    venv.create(tmp_path)
    with pytest.raises(Refusal, match=re.escape(f"install with: {tmp_path}/bin/python -m pip install torch")):
        plan("moe_optimizer", "--python", tmp_path)


def test_a_second_gate_adds_to_the_first():
    assert parse_gate(plan(TOY, "--gate=step_ms:5%", "--gate=peak_memory_mib:2%").settings.gate).thresholds == {
        "step_ms": 0.05,
        "peak_memory_mib": 0.02,
    }


@pytest.mark.parametrize(
    "values",
    [
        {"sleep_ms": 1e-5, "offline": True, "trace": None, "vary": {"hold_mib": range(2)}, "gate": ["step_ms:5%"]},
        {"variants": {"x": {"sleep_ms": 3, "trace": None}}, "matrix": {"note": ["a, b", "--c"]}, "x.hold_mib": 2},
        {"cases": [{"name": "small", "hold_mib": 1}, {"hold_mib": 2}], "note": "--rounds"},
    ],
)
def test_a_request_from_python_records_a_command_that_plans_the_same(inside, values):
    planned = make_plan(Request(TOY).with_values(values))
    assert plan(*planned.arguments) == planned


@pytest.mark.parametrize(
    "source", ["", "import mlflow_bench  # Our workload.\nwith mlflow_bench.track('a'): pass", "workload(1)"]
)
def test_a_file_that_makes_no_workload_is_not_imported(inside, source):
    path = inside.write("train.py", f"open('trained', 'w')\n{source}")
    with pytest.raises(Refusal, match="was not run"):
        plan(path)
    assert not (inside.folder / "trained").exists()
