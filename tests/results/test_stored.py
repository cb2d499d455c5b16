"""What release 0.1.0 stored must open in every later one. The files are real runs, less paths and most packages.

`effective.jsonl` has what each built-in's stored run logged in place of its planned parameters, such as what `auto`
became. With it, a fingerprint can be worked out on any machine, and with no model.
"""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

from mlflow_bench.commands.sources import load_path
from mlflow_bench.plan.planner import plan_from_arguments
from mlflow_bench.results.journal import Journal
from mlflow_bench.results.layout import Layout
from mlflow_bench.runner.header import header_of
from tests.support.results import STORED

TOY = STORED / "toy"
EFFECTIVE = [json.loads(line) for line in (STORED / "effective.jsonl").read_text().splitlines()]
OF_THE_MACHINE = ("cpu", "cpu_count")


def holds(whole, part):
    """Whether all of `part` is in `whole`, which may have gained fields."""
    if isinstance(part, dict):
        return all(name in whole and holds(whole[name], value) for name, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def portable(variant, *also):
    return {name: value for name, value in variant.identity.items() if name not in (*OF_THE_MACHINE, *also)}


@pytest.mark.parametrize("path", sorted(STORED.rglob("*.json")), ids=lambda path: path.stem)
def test_a_result_file_opens_whole(path):
    assert holds(json.loads(load_path(path).to_json()), json.loads(path.read_text()))


@pytest.mark.parametrize("path", [STORED / "mlx_cce.jsonl", *sorted(TOY.glob("*.jsonl"))], ids=lambda path: path.stem)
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
    for theirs in stored.comparisons:
        ours = judged[theirs.case_label, theirs.candidate, theirs.metric]
        assert (ours.verdict, ours.ratio, ours.ci) == (theirs.verdict, *map(pytest.approx, (theirs.ratio, theirs.ci)))
    assert [each.outcome for each in replayed.gates] == [each.outcome for each in stored.gates]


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
