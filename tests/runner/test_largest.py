"""The search for the largest value, on a workload whose answer is known."""

import json
import random
from math import log2

import pytest

from mlflow_bench import Refusal, run
from mlflow_bench.plan.planner import plan_from_arguments
from mlflow_bench.runner.largest import next_value
from tests.support.bench import SIZED, is_alive


def trials(bench):
    """(variant, size, pid) in the order that they ran."""
    rows = map(str.split, (bench.folder / "trials").read_text().splitlines())
    return [(name, int(size), int(pid)) for name, size, _, pid in rows]


def largest(result):
    return {each["name"]: each["value"] for each in result["largest"]}


def test_the_search_is_exact_and_short_from_any_start():
    chance = random.Random(0)
    for _ in range(2000):
        lowest = chance.randint(1, 9)
        highest, capacity, start = chance.randint(lowest, 300), chance.randint(0, 350), chance.randint(1, 400)
        fits = {}
        while (value := next_value(fits, start, lowest, highest, whole=True)) is not None:
            assert lowest <= value <= highest and value not in fits
            fits[value] = value <= capacity
        assert max(filter(fits.get, fits), default=None) == (min(capacity, highest) if capacity >= lowest else None)
        assert len(fits) <= 2 * log2(highest) + 2


def test_a_rate_is_found_to_four_percent_and_never_above():
    chance = random.Random(0)
    for _ in range(500):
        capacity, fits = chance.uniform(0.2, 900), {}
        while (value := next_value(fits, 3.0, 0.1, 1000.0, whole=False)) is not None:
            assert value not in fits
            fits[value] = value <= capacity
        assert capacity / 1.04 <= max(filter(fits.get, fits)) <= capacity
        assert len(fits) <= 15


EDGY = """
    from dataclasses import dataclass
    from mlflow_bench import Refusal, workload

    @dataclass
    class Config:
        size: {kind} = 4
        how: str = "limit"

    def prepare(case):
        for variant in case.variants:
            (case.folder / variant.name).write_text(str(variant.config.size))

    @workload(steps=1, warmup=0, rounds=3, sensors="none", preload=["json"], prepare=prepare)
    def edgy(config: Config, trial):
        assert (trial.folder / trial.variant).read_text() == str(config.size)
        need = config.size + 2 * (trial.round == 1)
        if config.how == "never" or (config.how == "memory" and need > 10):
            raise MemoryError
        if config.how == "refusal" and need > 10:
            raise Refusal("it is too much")
        if config.how == "doubt" and need > 10:
            trial.doubt("the queue grew")
        step = trial.begin_step()
        step.log(samples=config.size, need=need if config.how == "limit" else 0)
        step.end(10)
    """


def test_a_value_that_a_round_does_not_hold_is_stepped_back_from(inside):
    options = {"vary": "how=never,limit,memory,refusal,doubt", "matrix": "seed=1,2", "within": "need<=10"}
    result = run(inside.write("edgy.py", EDGY.format(kind="int")), largest="size", **options, offline=True)
    assert [each.value for each in result.largest] == [None, 8, 8, 8, 8] * 2
    assert result.largest[1].tried[-4:] == [(10, True), (11, False), (10, False), (9, False)]
    assert result.passed and all(row.fits for row in result.ranking)
    assert {tuple(each.by_round("samples").items()) for each in result.variants} == {(), ((0, 8), (1, 8), (2, 8))}


def test_a_value_at_which_a_round_failed_is_not_reported(inside):
    source = EDGY.format(kind="int") + "    assert trial.round == 0\n"
    result = run(inside.write("edgy.py", source), largest="size", within="need<=10", offline=True)
    assert (result.status, result.largest[0].value) == ("failed", None)


def test_a_parameter_that_is_not_whole_is_searched_too(inside):
    result = run(inside.write("edgy.py", EDGY.format(kind="float")), largest="size", within="need<=10", offline=True)
    assert 6.5 < result.variant().params["size"] == result.largest[0].value <= 8
    assert "Tried: 4.0, 8.0, 16.0 (no), " in str(result)


def test_each_variant_is_benchmarked_at_the_largest_value_that_runs(bench):
    outcome = bench.run(SIZED, "--largest=size", "--size=4", "--a.capacity=6", "--b.capacity=3", "--rounds=2")
    assert largest(outcome.result) == {"a": 6, "b": 3}
    assert "size=7: out of memory" in outcome.result["largest"][0]["limit"]
    ran = trials(bench)
    assert [size for name, size, _ in ran if name == "a"] == [4, 8, 6, 7, 6, 6]
    assert [size for name, size, _ in ran if name == "b"] == [4, 2, 3, 3, 3]
    assert len({pid for *_, pid in ran}) == len(ran)
    a = outcome.variant("a")
    assert (a["status"], a["params"]["size"], a["metrics"]["tokens"], len(a["rounds"])) == ("finished", 6, 6, 2)
    given = bench.run(SIZED, "--size=6", "--capacity=6", "--variants=a").variant("a")
    assert a["fingerprint"] == given["fingerprint"]


def test_within_bounds_the_search_by_memory_or_by_time_whichever_is_first(bench):
    # The interpreter itself takes some 20 MiB, so 3 x 60 MiB fit in 230, and 4 x 60 do not.
    limits = "--within=peak_memory_mib<=230,work_ms<=50"
    outcome = bench.run(SIZED, "--largest=size", "--size=2", "--a.mib_each=60", limits)
    assert largest(outcome.result) == {"a": 3, "b": 5}
    assert all(each["fits"] for each in outcome.result["ranking"])


def test_a_limit_with_too_few_samples_is_an_error_and_not_the_answer_that_nothing_fits(bench):
    outcome = bench.run(SIZED, "--largest=size", "--size=1", "--variants=a", "--within=step_ms_p99<=9000", code=1)
    assert "raise steps" in outcome.variant("a")["reason"]


def test_nothing_fitting_is_an_answer_and_another_error_is_not(bench):
    outcome = bench.run(SIZED, "--largest=size", "--a.capacity=0", "--b.capacity=1", "--b.beyond=error")
    assert largest(outcome.result) == {"a": None, "b": 1}
    assert (outcome.variant("a")["status"], outcome.variant("a")["out_of_memory"]) == ("skipped", True)
    assert any("an error ended the search" in each for each in outcome.variant("b")["warnings"])
    broken = bench.run(SIZED, "--largest=size", "--variants=a", "--capacity=0", "--beyond=error", code=1)
    assert "the data ended" in broken.variant("a")["reason"]
    assert any("Traceback" in each.read_text() for each in bench.folders()[-1].glob("output/*/try-1-*"))


def test_a_value_that_the_workload_refuses_does_not_fit(inside):
    result = run(SIZED, largest="size", variants="a", capacity=1, beyond="refusal", offline=True)
    assert (result.passed, result.largest[0].value, result.largest[0].limit) == (True, 1, "size=2: it would not fit")


def test_a_limit_on_quality_is_left_to_the_ranking(inside):
    source = """
        from dataclasses import dataclass
        from mlflow_bench import Metric, param, workload

        @dataclass
        class Config:
            size: int = param(1, maximum=2)

        @workload(variants={"a": {}, "b": {}}, metrics={"drift": Metric(better="lower", quality=True)}, steps=1)
        def drifting(config: Config, trial):
            for step in trial.steps():
                pass
            if trial.round == 0 and trial.variants == ("a", "b"):
                trial.record(drift=trial.variants.index(trial.variant))
        """
    result = run(str(inside.write("w.py", source)), largest="size", within="drift<=0.5", rounds=2, offline=True)
    assert [each.value for each in result.largest] == [2, 2]
    assert [(row.name, row.fits) for row in result.ranking] == [("a", True), ("b", False)]


def test_a_try_is_ended_before_the_host_runs_out(bench):
    # The runner is shown a host with 400 MiB for its workers, of which it keeps half free. The workers are real.
    shim = bench.write(
        "shim/sitecustomize.py",
        """
        import sys
        if "-m" in sys.orig_argv:
            import psutil
            from contextlib import suppress
            real = psutil.virtual_memory

            def small():
                used = [0]
                for child in psutil.Process().children():
                    with suppress(psutil.Error):
                        used.append(child.memory_info().rss)
                return real()._replace(available=400 * 2**20 - max(used))

            psutil.virtual_memory = small
        """,
    )
    options = ["--largest=size", "--variants=a", "--mib_each=130", "--steps=300"]
    outcome = bench.run(SIZED, *options, env={"PYTHONPATH": str(shim.parent)})
    assert largest(outcome.result) == {"a": 1}
    assert "left on the host" in outcome.result["largest"][0]["limit"]
    assert not any(is_alive(pid) for *_, pid in trials(bench))


@pytest.mark.parametrize(("stop_at", "sizes"), [("a 4 0", [1, 2, 4, 4, 3, 3, 3]), ("a 3 1", [1, 2, 4, 3, 3, 3, 3])])
def test_a_resume_repeats_only_the_trial_that_was_cut_short(bench, stop_at, sizes):
    bench.run(SIZED, "--largest=size", "--variants=a", "--capacity=3", "--rounds=2", f"--stop_at={stop_at}", code=130)
    bench.command("resume")
    result = json.loads((bench.folder / "result.json").read_text())
    assert (result["status"], largest(result)) == ("finished", {"a": 3})
    assert [size for _, size, _ in trials(bench)] == sizes


def test_in_a_sweep_running_out_of_memory_is_told_from_other_failures(bench):
    outcome = bench.run(SIZED, "--matrix=size=1,2", "--capacity=1", "--b.beyond=error", code=1)
    found = [(each["status"], each["out_of_memory"]) for each in outcome.result["variants"]]
    assert found == [("finished", False), ("finished", False), ("failed", True), ("failed", False)]
    rows = [line.split() for line in outcome.text.splitlines()]
    assert ["3", "2", "a", "out", "of", "memory"] in rows and ["4", "2", "b", "failed"] in rows
    assert "Best: size=1, " in outcome.text


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (["--largest=sise"], "did you mean 'size'"),
        (["--largest=beyond"], "number"),
        (["--largest=size", "--vary=size=1,2"], "vary cannot set it"),
        (["--largest=size", "--matrix=size=1,2"], "give --size N"),
        (["--largest=size", "--schedule=lockstep"], "schedule=sequential"),
    ],
)
def test_a_search_that_cannot_be_made_is_refused(options, advice):
    with pytest.raises(Refusal, match=advice):
        plan_from_arguments([SIZED, *options])


def test_the_search_takes_the_place_of_the_workload_s_own_axis():
    [case] = plan_from_arguments(["moe_optimizer", "--largest=experts", "--device=cpu"]).cases
    assert ("experts" in case.label, case.variants[0].params["experts"]) == (False, 1)
