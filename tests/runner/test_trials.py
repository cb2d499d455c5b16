"""What one benchmark measures, in which order, and what becomes of a trial that goes wrong."""

import signal
import venv

import psutil
import pytest

from tests.support.bench import TOY, is_alive, wait_for


def test_a_known_duration_and_allocation_are_reported_without_the_warm_up(bench):
    outcome = bench.run(TOY, "--sleep_ms=20", "--warmup_ms=900", "--warmup_mib=600", "--b.hold_mib=200", "--rounds=1")
    a, b = outcome.metrics("a"), outcome.metrics("b")
    [trial] = outcome.variant("a")["rounds"]
    # Sleeps give only lower bounds. tests/worker has the exact sums, on a simulated clock.
    assert a["step_ms_min"] >= a["nap_ms_min"] >= 20
    assert len(trial["steps"]["time_ms"]) == 3
    assert a["step_ms"] == pytest.approx(sum(trial["steps"]["time_ms"]) / 3)
    assert a["step_ms_max"] < trial["warmup_ms"][0] >= 900
    assert a["tokens_per_s"] == pytest.approx(10_000 / a["step_ms"])
    assert b["peak_memory_mib"] - a["peak_memory_mib"] == pytest.approx(200, abs=2)
    assert a["peak_memory_mib"] == a["peak_rss_mib"] < 50
    assert a["final_loss"] == 1 / 4


def test_memory_covers_the_process_tree_and_no_child_is_left(bench):
    outcome = bench.run(TOY, "--b.child_mib=150", "--rounds=1", "--schedule=sequential", "--trace=trace")
    assert 150 < outcome.metrics("b")["peak_rss_mib"] - outcome.metrics("a")["peak_rss_mib"] < 165
    [child] = [int(what.split()[1]) for _, _, what, _ in bench.trace() if what.startswith("child")]
    assert not is_alive(child)


def test_sequential_rounds_are_balanced_and_every_trial_is_a_new_process(bench):
    outcome = bench.run(TOY, "--schedule=sequential", "--rounds=4", "--trace=trace")
    starts = [(variant, pid) for variant, _, what, pid in bench.trace() if what == "start"]
    assert "".join(variant for variant, _ in starts) == "abbaabba"
    assert len({pid for _, pid in starts}) == 8
    assert "".join(row[0] for row in bench.trace()[:10]) == "aaaaabbbbb"
    assert outcome.variant("a")["params"]["schedule"] == "sequential"
    assert "round 3/4  a: starting  (about " in outcome.text


def test_lockstep_takes_turns_after_all_have_warmed_up(bench):
    outcome = bench.run(TOY, "--steps=4", "--trace=trace", "--schedule=lockstep")
    rounds = [[f"{variant} {what}" for variant, r, what, _ in bench.trace() if r == round] for round in (0, 1)]
    assert rounds[0][:4] == ["a start", "a warmup 0", "b start", "b warmup 0"]
    assert ["".join(row[0] for row in rows[4:]) for rows in rounds] == ["abbaabba", "baabbaab"]
    assert outcome.variant("a")["params"]["schedule"] == "lockstep"


def test_waiting_for_a_turn_does_not_count_toward_the_time_limit(bench):
    outcome = bench.run(TOY, "--b.warmup=20", "--b.warmup_ms=300", "--rounds=1", "--timeout=5", "--schedule=lockstep")
    assert outcome.metrics("b")["warmup_s"] > 5
    assert outcome.variant("a")["status"] == "finished"


def test_lockstep_stops_the_whole_tree_and_a_killed_runner_leaves_nothing(bench):
    options = ["--a.child_mib=1", "--b.fault=hang", "--b.fault_at=1", "--trace=trace", "--offline"]
    with bench.start("run", TOY, "--schedule=lockstep", *options) as runner:
        wait_for(lambda: ("b", "measured 1") in [(row[0], row[2]) for row in bench.trace()])
        pids = {row[0]: row[3] for row in bench.trace()}
        [child] = [int(row[2].split()[1]) for row in bench.trace() if row[2].startswith("child")]
        wait_for(lambda: {psutil.Process(pid).status() for pid in (pids["a"], child)} == {psutil.STATUS_STOPPED})
        runner.kill()
    wait_for(lambda: not any(map(is_alive, [child, *pids.values()])))


def test_auto_is_sequential_when_the_variants_do_not_fit_together(bench):
    # The runner is shown little free memory; the workers are real.
    bench.write(
        "shim/sitecustomize.py",
        """
        import sys
        if "-m" in sys.orig_argv:
            import psutil
            real = psutil.virtual_memory
            psutil.virtual_memory = lambda: real()._replace(available=200 * 2**20)
        """,
    )
    outcome = bench.run(TOY, "--hold_mib=300", "--trace=trace", env={"PYTHONPATH": str(bench.folder / "shim")})
    assert outcome.variant("b")["params"]["schedule"] == "sequential"
    assert "do not fit" in outcome.variant("b")["provenance"]["schedule_reason"]
    assert "".join(row[0] for row in bench.trace()) == "a" * 5 + "b" * 10 + "a" * 5


def test_each_kind_of_fault_fails_its_own_variant_only(bench):
    faults = "none,raise,segfault,kill,memory,hang,break,exit,skip"
    outcome = bench.run(TOY, f"--vary=fault={faults}", "--timeout=4", code=1, track=True)
    reasons = {v["case_label"] + v["params"]["fault"]: (v["status"], v["reason"]) for v in outcome.result["variants"]}
    assert reasons.pop("none") == ("finished", None)
    assert reasons.pop("skip") == ("skipped", "not on this machine")
    expected = {
        "raise": "RuntimeError: the toy broke (toy.py, line",
        "segfault": "SIGSEGV",
        "kill": "ran out of memory",
        "memory": "out of memory",
        "hang": "no progress for 4 s",
        "break": "ended after 2 of 1 warm-up + 3 measured steps",
        "exit": "exited with status 0",
    }
    runs = bench.runs("variant")
    for fault, words in expected.items():
        assert reasons[fault][0] == "failed"
        assert words in reasons[fault][1]
        run = runs[f"fault={fault}"]
        assert (run.info.status, run.data.tags["bench.reason"]) == ("FAILED", reasons[fault][1])
        assert "step_ms" not in run.data.metrics
        assert len(bench.series(run.info.run_id, "step/time_ms")) == 1
        with open(bench.client().download_artifacts(run.info.run_id, "output/round-0.txt", bench.folder)) as file:
            assert f"output of fault={fault}" in file.read()
    assert "toy.py, line" in reasons["hang"][1]
    assert len(outcome.variant("fault=none")["rounds"]) == 2
    assert outcome.result["status"] == "failed"
    assert outcome.result["comparisons"] == []


def test_non_finite_losses_are_counted_and_bar_a_better_verdict(bench):
    outcome = bench.run(TOY, "--a.sleep_ms=100", "--b.fault=nan", "--rounds=4", "--steps=2", "--fault_at=1")
    assert outcome.metrics("b")["nan_count"] == 8
    assert "final_loss" not in outcome.metrics("b")
    assert outcome.comparison("step_ms")["ratio"] < 1
    assert "better" not in {each["verdict"] for each in outcome.result["comparisons"]}
    assert outcome.variant("b")["rounds"][0]["steps"]["loss"] == ["NaN", "Infinity"]


def test_loss_curves_that_part_are_said_loudly(bench):
    outcome = bench.run(TOY, "--b.loss_scale=1.01", "--rounds=1")
    assert "They did NOT compute the same thing: loss differs from position 0 of 4" in outcome.text
    assert (outcome.comparison("step_ms")["ci"], outcome.comparison("step_ms")["verdict"]) == (None, "inconclusive")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_the_measured_steps_and_ends_everything(bench, number):
    with bench.start("run", TOY, "--steps=5", "--b.fault=hang", "--b.fault_at=3", "--trace=trace") as runner:
        wait_for(lambda: ("b", "measured 3") in [(row[0], row[2]) for row in bench.trace()])
        runner.send_signal(number)
        text = runner.communicate()[0]
    assert runner.returncode == 130, text
    assert not any(is_alive(row[3]) for row in bench.trace())
    runs = bench.runs("variant") | bench.runs("benchmark")
    assert [run.info.status for run in runs.values()] == ["KILLED"] * 3
    assert len(bench.series(runs["b"].info.run_id, "interrupted/1/step/time_ms")) == 2
    assert "mlflow-bench resume" in text


def test_a_trial_runs_in_an_environment_that_has_neither_this_package_nor_mlflow(bench):
    for name, version in (("old", "1.0"), ("new", "2.0")):
        venv.create(bench.folder / name)
        [site] = (bench.folder / name).glob("lib/*/site-packages")
        (site / "framework.py").write_text(f"VERSION = {version}")
        (site / f"framework-{version}.dist-info").mkdir()
    bench.write(
        "mine.py",
        """
        import importlib.util, sys
        from dataclasses import dataclass
        import framework
        from mlflow_bench import workload

        @dataclass
        class Config:
            pass

        @workload(steps=1, rounds=1, requires=["framework"])
        def mine(config: Config, trial):
            assert not any(map(importlib.util.find_spec, ["mlflow", "psutil", "numpy", "pydantic"]))
            trial.record(version=framework.VERSION)
            for step in trial.steps():
                pass
        """,
    )
    outcome = bench.run("mine.py", "--vary", "python=old/bin/python,new/bin/python")
    old, new = outcome.result["variants"]
    assert (old["metrics"]["version"], new["metrics"]["version"]) == (1, 2)
    assert (old["packages"], new["packages"]) == ({"framework": "1.0"}, {"framework": "2.0"})
    assert new["provenance"]["python_executable"] == str(bench.folder / "new/bin/python")
    bench.command("report", "result.json")
    assert "These packages differ" in (bench.folder / "report.html").read_text()


PREPARED = """
    import os
    from dataclasses import dataclass
    from mlflow_bench import Refusal, workload

    @dataclass
    class Config:
        size: int = 1
        skipped: bool = False

    def prepare(case):
        with open("prepared", "a") as file:
            print(case.variants[0].config.size, file=file)
        for variant in case.variants:
            if variant.config.size == 13:
                raise Refusal("13 is too little data; give more")
            if variant.config.size == 66:
                os.abort()
            if variant.config.skipped:
                variant.skip("no such engine")
            variant.share(doubled=2 * variant.config.size)
            variant.describe(data_digest=f"digest-{variant.config.size}")

    @workload(variants={"off": {"skipped": True}, "x": {}, "y": {}}, prepare=prepare, steps=1, rounds=2)
    def mine(config: Config, trial):
        trial.record(doubled=trial.prepared["doubled"])
        for step in trial.steps():
            pass
"""


def test_prepare_runs_once_per_case_and_a_crash_fails_only_its_case(bench):
    outcome = bench.run(bench.write("mine.py", PREPARED), "--matrix=size=1,66,3", code=1)
    assert (bench.folder / "prepared").read_text().split() == ["1", "66", "3"]
    assert [outcome.metrics("y", size=size)["doubled"] for size in (1, 3)] == [2, 6]
    assert "SIGABRT" in outcome.variant("x", size=66)["reason"]
    assert outcome.variant("off", size=1)["status"] == "skipped"
    assert outcome.comparison("step_ms", size=3)["baseline"] == "x"
    assert outcome.variant("x", size=3)["identity"]["data_digest"] == "digest-3"


def test_a_refusal_in_prepare_comes_before_any_trial_and_leaves_no_run(bench):
    outcome = bench.run(bench.write("mine.py", PREPARED), "--matrix=size=1,13", code=2, track=True)
    assert "error: size=13: 13 is too little data; give more" in outcome.text
    assert "round 1" not in outcome.text
    assert bench.runs("benchmark") == {}
    assert bench.folders() == []


def test_a_device_that_the_workload_ignores_is_an_error(bench):
    assert "computed on cpu" in bench.run(TOY, "--device=cuda", "--rounds=1", code=1).variant("a")["reason"]


def test_cpu_time_gives_only_a_labelled_estimate_of_energy(bench):
    outcome = bench.run(TOY, "--watts_per_core=10", "--sensors=none", "--rounds=1", "--variants=a")
    metrics = outcome.metrics("a")
    assert metrics["estimated_energy_j_per_step"] == pytest.approx(10 * metrics["cpu_s"] / 3)
    assert not {"energy_j_per_step", "power_w"} & metrics.keys()
    assert outcome.variant("a")["no_energy_reason"] == "sensors=none"


def test_a_second_benchmark_waits_for_the_first_unless_told_not_to(bench):
    with bench.start("run", TOY, "--fault=hang", "--trace=trace", "--offline") as first:
        wait_for(bench.trace)
        assert "waiting" not in bench.run(TOY, "--exclusive=false", "--rounds=1").text
        with bench.start("run", TOY, "--rounds=1", "--offline") as second:
            assert "another benchmark is running" in second.stdout.readline()
            assert len(bench.folders()) == 2
            first.kill()
            second.communicate()
    assert second.returncode == 0


def test_auto_does_not_give_a_prefetching_loader_the_other_variant_s_turns(bench):
    bench.write(
        "mine.py",
        """
        import itertools, queue, threading
        from dataclasses import dataclass
        from mlflow_bench import workload

        @dataclass
        class Config:
            pass

        @workload(variants={"a": {}, "b": {}}, steps=2, warmup=0, rounds=1)
        def mine(config: Config, trial):
            ready = queue.Queue(2)
            threading.Thread(target=lambda: all(ready.put(n) is None for n in itertools.count()), daemon=True).start()
            for step, batch in trial.over(iter(ready.get, None)):
                pass
        """,
    )
    assert "a thread runs in the background" in bench.run("mine.py").variant("b")["provenance"]["schedule_reason"]
    assert "warning: it waits, or works in the background" in bench.run("mine.py", "--schedule=lockstep").text
