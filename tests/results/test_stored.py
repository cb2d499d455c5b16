"""What release 0.1.0 stored must open in every later one. The files are real runs, less paths and most packages.

Those in `later/` are from its last commit, and the others from its first. `mlflow_runs.ndjson` has runs of both.
`effective.jsonl` has what each built-in's stored run logged in place of its planned parameters, such as what `auto`
became. With it, a fingerprint can be worked out on any machine, and with no model.
"""

import json
import subprocess
import sys
from importlib.util import find_spec
from itertools import product

import pytest
from mlflow.entities import Metric, Param

import mlflow_bench
from mlflow_bench.commands.history import history
from mlflow_bench.commands.leaderboard import Filters, leaderboard
from mlflow_bench.commands.sources import load_path
from mlflow_bench.plan.planner import plan_from_arguments
from mlflow_bench.report.ranking import Sweep
from mlflow_bench.results.journal import Journal
from mlflow_bench.results.layout import Layout
from mlflow_bench.runner.header import header_of
from tests.support.results import STORED

TOY, LATER = STORED / "toy", STORED / "later"
EFFECTIVE = [json.loads(line) for line in (STORED / "effective.jsonl").read_text().splitlines()]
OF_THE_MACHINE = ("cpu", "cpu_count")


def holds(whole, part):
    """Whether all of `part` is in `whole`, which may have gained fields."""
    if isinstance(part, dict):
        return all(name in whole and holds(whole[name], value) for name, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part or (whole != whole and part != part)  # NaN


def portable(variant, *also):
    return {name: value for name, value in variant.identity.items() if name not in (*OF_THE_MACHINE, *also)}


@pytest.mark.parametrize("path", sorted(STORED.rglob("*.json")), ids=lambda path: path.stem)
def test_a_result_file_opens_whole(path):
    assert holds(json.loads(load_path(path).to_json()), json.loads(path.read_text()))


@pytest.mark.parametrize(
    "path", [STORED / "mlx_cce.jsonl", *sorted(STORED.glob("*/*.jsonl"))], ids=lambda path: path.stem
)
def test_a_journal_gives_the_figures_and_fingerprints_that_it_gave(path):
    replayed, stored = load_path(path), load_path(path.with_suffix(".json"))
    assert replayed.status == stored.status
    for ours, theirs in zip(replayed.variants, stored.variants, strict=True):
        # A peak was the mean of the rounds, and is their highest.
        theirs.metrics.update(
            {name: max(theirs.by_round(name).values()) for name in theirs.metrics if name.endswith("_mib")}
        )
        for one, other in [(ours, theirs), *zip(ours.rounds, theirs.rounds, strict=True)]:
            assert {name: one.metrics[name] for name in other.metrics} == pytest.approx(other.metrics)
        assert (ours.fingerprint, ours.identity) == (theirs.fingerprint, theirs.identity)
        rest = {"metrics": True, "run_id": True, "rounds": {"__all__": {"metrics"}}}
        assert holds(ours.model_dump(exclude=rest), theirs.model_dump(exclude=rest))
    judged = {(each.case_label, each.candidate, each.metric): each for each in replayed.comparisons}
    # The typical step's ratio was taken from neighbouring steps, where that looked sharper.
    for theirs in (each for each in stored.comparisons if each.metric != "step_ms_median"):
        ours = judged[theirs.case_label, theirs.candidate, theirs.metric]
        assert (ours.verdict, ours.ratio, ours.ci) == (theirs.verdict, *map(pytest.approx, (theirs.ratio, theirs.ci)))
    assert [each.outcome for each in replayed.gates] == [each.outcome for each in stored.gates]


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
def test_facts_that_were_only_words_are_data(suffix):
    stored = load_path(LATER / f"problems{suffix}")
    assert [(v.preset, v.values, v.doubts, v.out_of_memory) for v in stored.variants] == [
        ("fused", {"kernel": "stock"}, [], False),
        ("fused", {"kernel": "dropping"}, ["half of the work was dropped"], False),
        ("fused", {"kernel": "unstable"}, [], False),
        ("fused", {"kernel": "huge"}, [], True),
    ]
    rows = [(row.label, row.marks.partition(",")[0]) for row in Sweep.of(stored).rows]
    assert dict(rows) == {
        "kernel=stock": "best",
        "kernel=dropping": "in doubt",
        "kernel=unstable": "non-finite loss",
        "kernel=huge": "out of memory",
    }


def test_the_histories_of_stored_mlflow_runs_continue(inside):
    options = {"variants": "fused", "vary": "kernel=stock,dropping", "schedule": "lockstep"}
    now = mlflow_bench.run(LATER / "workload.py", **options, offline=True).variants
    assert list(map(portable, now)) == list(map(portable, load_path(LATER / "problems.json").variants[:2]))
    client, fingerprints = inside.client(), {each.name: each.fingerprint for each in now}
    for day, line in product(range(3), (STORED / "mlflow_runs.ndjson").read_text().splitlines()):
        run = json.loads(line)
        tags = run["tags"] | {"bench.id": str(day)}
        if fingerprint := fingerprints.get(tags["bench.variant"]):  # It also hashes the machine.
            tags["bench.fingerprint"] = fingerprint
        points = [Metric(name, value * (1 + day / 100), 0, 0) for name, value in run["metrics"].items()]
        points += [Metric("round/peak_memory_mib", 2 * peak, 0, at) for at, peak in enumerate(run["round_peaks"])]
        run_id = client.create_run("0", day, tags).info.run_id
        client.log_batch(run_id, points, [Param(*each) for each in run["params"].items()])
        client.set_terminated(run_id, run["status"])
    gates = mlflow_bench.run(LATER / "workload.py", **options, gate="step_ms:50%", gate_history=3).gates
    assert [(each.baseline, each.outcome) for each in gates[:2]] == [
        ("3 earlier runs", "passed"),
        ("0 earlier runs", "unjudged"),
    ]
    [series] = history("stored", "step_ms", "2%", "fused, kernel=stock")
    assert (len(series.runs), series.unsound) == (4, {})
    [first] = history("toy", "peak_memory_mib", "2%", None)
    assert min(first.values) > 30  # The highest of the rounds that were planted above, and not the run's mean.
    [board] = leaderboard("stored", None, Filters())
    assert {each.runs[0].values["kernel"] for each in board.entries if each.row.fits} == {"stock"}
    assert {each.row.problems[0].kind for each in board.entries if not each.row.fits} == {"doubt", "nan_loss"}


def test_a_workload_that_is_run_again_keeps_its_fingerprints_and_keys(bench):
    bench.run(
        TOY / "workload.py", "--vary=sleep_ms=2,4", "--matrix=size=1,2", "--watts_per_core=5", "--schedule=lockstep"
    )
    now, then = load_path(bench.folder / "result.json"), load_path(TOY / "sweep.json")
    for ours, theirs in zip(now.variants, then.variants, strict=True):
        assert portable(ours) == portable(theirs)
        assert ours.metrics.keys() >= theirs.metrics.keys()


def test_a_loop_that_is_tracked_again_keeps_its_fingerprint_and_keys(bench):
    subprocess.run([sys.executable, TOY / "loop.py"], cwd=bench.folder, env=bench.env, check=True)
    [ours], [theirs] = load_path(*bench.folders()).variants, load_path(TOY / "tracked.json").variants
    assert portable(ours, "params.threads") == portable(theirs, "params.threads")
    assert ours.metrics.keys() >= theirs.metrics.keys()


@pytest.mark.parametrize("recorded", EFFECTIVE, ids=lambda each: each["workload"])
def test_a_built_in_at_its_defaults_on_a_cpu_keeps_its_fingerprints(recorded, tmp_path):
    name = recorded["workload"]
    if name == "mlx_cce" and not find_spec("mlx"):
        pytest.skip("MLX is not installed")
    stored = load_path(STORED / f"{name}.json")
    options = [word for word in stored.provenance["command"].split() if word.startswith("--vary")]
    plan, layout = plan_from_arguments([name, "--device=cpu", *options]), Layout(tmp_path)
    journal = Journal(layout.journal)
    journal.append(header_of(plan, layout))
    journal.close()
    # Any finished trial will do, under what this variant's own logged.
    events = [json.loads(line) for line in (TOY / "tracked.jsonl").read_text().splitlines()]
    finished = [each for each in events if each["event"] in ("trial", "step", "memory", "probes", "trial_end")]
    with layout.journal.open("a") as file:
        for number, (variant, params) in enumerate(zip(stored.variants, recorded["variants"], strict=True)):
            facts = {key: value for key, value in variant.identity.items() if not key.startswith("params.")}
            logged = [
                {"event": "effective", "trial": 0, "params": params},
                {"event": "facts", "trial": 0, "facts": facts},
            ]
            for event in finished + logged if variant.fingerprint else ():
                print(json.dumps(event | dict.fromkeys({"trial", "variant"} & event.keys(), number)), file=file)
    for ours, theirs in zip(load_path(layout.journal).variants, stored.variants, strict=True):
        assert (ours.identity, ours.fingerprint) == (theirs.identity, theirs.fingerprint)
