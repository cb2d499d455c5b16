"""`track` in this process, offline."""

import itertools
import mmap
import os
import random
import sys
import threading
import time
import warnings

import pytest

import mlflow_bench
from mlflow_bench import Refusal
from mlflow_bench.inline import session
from mlflow_bench.results.journal import Journal
from mlflow_bench.worker import devices


def track(name="loop", **options):
    return mlflow_bench.track(name, **{"offline": True, "sensors": "none", "warmup": 1} | options)


def series(trial):
    return trial.result.variant().rounds[0].steps


def touch(mib):
    with mmap.mmap(-1, mib * 2**20) as block:
        for at in range(0, len(block), 4096):
            block[at] = 1
        time.sleep(0.25)


def test_it_gives_a_workloads_keys(tmp_path):
    def slow_batches():
        for index in range(5):
            time.sleep(0.01)
            yield index

    with track(params={"batch_size": 4, "optim.lr": 0.1, "steps": "many"}) as trial:
        with trial.timed("load"):
            time.sleep(0.01)
        for step, batch in trial.over(slow_batches()):
            with step.stage("forward", memory=True):
                time.sleep(0.02)
            step.log(tokens=100, loss=10 - batch)
            step.observe("size", [1, 2, 3])
    variant = trial.result.variant()
    metrics = variant.metrics
    assert trial.result.passed
    assert series(trial)["loss"] == [9, 8, 7, 6]
    assert metrics["fetch_ms"] >= 10 and metrics["forward_ms"] >= 20 and metrics["load_s"] >= 0.01
    assert metrics["step_ms"] >= metrics["fetch_ms"] + metrics["forward_ms"]
    assert metrics["tokens_per_s"] == pytest.approx(100_000 / metrics["step_ms"])
    assert (metrics["final_loss"], metrics["size_p50"]) == (6, 2)
    assert metrics["peak_memory_mib"] >= metrics["forward_peak_memory_mib"] > 0
    expected = {"batch_size": 4, "optim_lr": 0.1, "own_steps": "many", "steps": 4, "warmup": 1, "device": "cpu"}
    assert expected.items() <= variant.params.items()
    assert "seed" not in variant.params
    assert variant.no_energy_reason == "sensors=none"
    assert "pytest" in variant.packages and trial.result.provenance["cpu"]
    assert "mlflow-bench" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("seed", range(12))
def test_the_loop_gets_every_batch_and_no_more(seed):
    rng = random.Random(seed)
    warmup, steps = rng.randrange(4), rng.choice([None, 1, 3, 50])
    epochs = [range(rng.randrange(7)) for _ in range(3)]
    with track(warmup=warmup, steps=steps) as trial:
        seen = [(step.index, batch) for epoch in epochs for step, batch in trial.over(epoch)]
    assert seen == list(enumerate(itertools.chain(*epochs)))
    measured = min(max(len(seen) - warmup, 0), steps or 1000)
    assert len(series(trial).get("time_ms", [])) == trial.result.variant().params["steps"] == measured
    assert trial.result.status == ("finished" if measured else "failed")


def test_no_batch_is_taken_ahead_and_a_step_left_by_break_is_not_measured(capsys):
    source = iter(range(100))
    with track(warmup=0) as trial:
        for _ in range(2):
            for step, batch in trial.over(source):
                step.log(batch=batch)
                if batch % 3 == 2:
                    break
    assert next(source) == 6
    assert series(trial)["batch"] == [0, 1, 3, 4]
    assert "warning" not in capsys.readouterr().err


def test_steps_and_steps_by_call():
    with track(warmup=2, steps=3) as trial:
        assert [step.phase for step in trial.steps()] == ["warmup"] * 2 + ["measured"] * 3
        extra = trial.begin_step()
        extra.end()
    assert extra.phase == "unmeasured" and len(series(trial)["time_ms"]) == 3
    with track(warmup=0) as trial:
        for _ in range(4):
            trial.begin_step().end()
    assert len(series(trial)["time_ms"]) == 4


def test_reaching_the_default_limit_is_said(monkeypatch):
    monkeypatch.setattr(session, "DEFAULT_STEPS", 5)
    with track() as trial:
        assert len(list(trial.over(range(9)))) == 9
    assert "only the first 5 steps" in trial.result.variant().warnings[0]


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ValueError("theirs"), "failed"),
        (Refusal("theirs"), "failed"),
        (KeyboardInterrupt(), "interrupted"),
        (SystemExit(0), "finished"),
        (SystemExit(2), "failed"),
    ],
)
def test_their_exception_passes_through_and_the_steps_are_kept(error, status):
    with pytest.raises(type(error)) as caught, track() as trial:
        for step, batch in trial.over(range(10)):
            with step.stage("work"), step.untimed():
                if batch == 4:
                    raise error
            step.log(loss=batch)
    assert caught.value is error
    assert trial.result.status == status
    assert series(trial)["loss"] == [1, 2, 3]


def test_their_loaders_exception_passes_through():
    with pytest.raises(ZeroDivisionError), track() as trial:
        list(trial.over(1 / n for n in (3, 2, 1, 0)))
    assert "ZeroDivisionError" in trial.result.variant().reason


def test_each_misuse_is_one_warning_and_costs_only_itself(capsys):
    bodies = 0
    with warnings.catch_warnings(action="error"), track() as trial:
        for step, batch in trial.over(range(30)):
            with step.stage("no such name?"), trial.timed("nor this?"):
                bodies += 1
            step.log(loss=batch, text=f"batch {batch}", huge=10**400, **{"pass@1": 1})
            step.observe("sizes", 3)
            step.record_stage("theirs", -1)
            trial.artifact("missing.txt")
            trial.output("logits", None)
            trial.repeat("forward", lambda: pytest.fail("extra work"))
        step.log(late=1)
    trial.record(after=1)
    assert bodies == 30 and trial.result.passed
    assert set(series(trial)) == {"time_ms", "fetch_ms", "other_ms", "loss"}
    said = [line for line in capsys.readouterr().err.splitlines() if "warning:" in line]
    assert len(said) == len(set(said)) == 11
    assert sum("pass@1" in each for each in trial.result.variant().warnings) == 1


def test_a_fault_of_the_device_stops_measuring_and_not_the_loop(monkeypatch, capsys):
    def broken(self):
        raise RuntimeError("lost")

    seen = []
    with track() as trial:
        for step, batch in trial.over(range(8)):
            if batch == 3:
                monkeypatch.setattr(devices.Device, "synchronize", broken)
            with step.stage("work"):
                seen.append(batch)
    assert seen == list(range(8))
    assert (trial.result.status, len(series(trial)["time_ms"])) == ("failed", 2)
    assert capsys.readouterr().err.count("Your loop goes on") == 1


def test_an_unwritable_home_stops_measuring_and_not_the_loop(tmp_path, capsys):
    (tmp_path / "home").write_text("a file")
    with track() as trial:
        assert [batch for _, batch in trial.over("abc")] == list("abc")
    assert trial.result is None
    assert "MLFLOW_BENCH_HOME" in capsys.readouterr().err


def test_a_disk_that_fills_stops_measuring_and_not_the_loop(monkeypatch, capsys):
    def full(self, lines):
        raise Refusal("No space left on device")

    with track() as trial:
        for _, batch in trial.over(range(8)):
            if batch == 3:
                monkeypatch.setattr(Journal, "append_lines", full)
    assert batch == 7
    assert (trial.result.status, len(series(trial)["time_ms"])) == ("interrupted", 2)
    assert "No space left" in capsys.readouterr().err


def test_a_sensor_that_is_not_there_is_a_warning_with_its_reason():
    with track(sensors="nvml:77") as trial:
        list(trial.over(range(3)))
    assert trial.result.passed and "nvml:77" in trial.result.variant().no_energy_reason


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the resident peak")
def test_memory_is_that_of_the_measured_steps():
    peaks = {}
    for where in ("step", "between", "warmup"):
        with track() as trial:
            for epoch in range(2):
                for step, _ in trial.over(range(2)):
                    if (where, step.index) in (("step", 1), ("warmup", 0)):
                        touch(200)
                if where == "between":
                    touch(200 + epoch)
        peaks[where] = trial.result.variant().metrics["peak_rss_mib"]
    assert peaks["step"] - 150 > max(peaks["between"], peaks["warmup"])


def test_a_forked_process_neither_ends_the_journal_nor_keeps_it_locked():
    read, write = os.pipe()
    block = track()
    with block as trial:
        list(trial.over(range(3)))
        if (child := os.fork()) == 0:
            block.__exit__(ValueError, ValueError(), None)
            os.read(read, 1)
            os._exit(0)
    try:
        Journal(trial.result.folder / "journal.jsonl").close()
    finally:
        os.write(write, b".")
        os.waitpid(child, 0)
    assert trial.result.passed


def test_the_fingerprint_follows_params_and_not_length():
    def fingerprint(count, **params):
        with track(params=params) as trial:
            list(trial.over(range(count)))
        return trial.result.variant().fingerprint

    assert fingerprint(3, size=1) == fingerprint(5, size=1) != fingerprint(3, size=2)


def test_no_secret_is_kept():
    with pytest.raises(OSError), track(params={"hub_token": "s3cr3t-value"}) as trial:
        raise OSError("s3cr3t-value was refused")
    assert "s3cr3t" not in (trial.result.folder / "journal.jsonl").read_text()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"name": " "}, "name must be text"),
        ({"warmup": -1}, "warmup must be at least 0"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"params": [1]}, "params must be a mapping"),
        ({"energy_window": 0}, "energy_window must be at least"),
        ({"wait": "long"}, "wait must be"),
    ],
)
def test_a_wrong_argument_is_refused_at_the_call(options, said):
    with pytest.raises(Refusal, match=said):
        track(**options)
