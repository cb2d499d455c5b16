"""Work that goes on between steps would be free in lockstep."""

import pytest

WORKLOAD = """
import ctypes, subprocess, threading, time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from mlflow_bench import workload

@dataclass
class Config:
    how: str = "none"
    from_round: int = 0

@workload(variants={"a": {"how": "none"}, "b": {}}, steps=4, warmup=1, rounds=1, sensors="none")
def mine(config: Config, trial):
    pool = ThreadPoolExecutor(1)
    libc, native = ctypes.CDLL(None), ctypes.c_ulong()
    for step in trial.steps():
        if config.how == "native thread":  # Each step waits for what the step before began.
            if step.index:
                libc.pthread_join(native, None)
            libc.pthread_create(ctypes.byref(native), None, libc.usleep, ctypes.c_void_p(100_000))
        if config.how == "program":
            subprocess.run(["sleep", "0.01"])
        if config.how == "pool":
            pool.submit(time.sleep, 0.01)
        if step.index == 2 and trial.round >= config.from_round:
            if config.how == "thread":
                threading.Thread(target=time.sleep, args=[60], daemon=True).start()
            if config.how == "process":
                subprocess.Popen(["sleep", "60"])
"""


def run(bench, *options):
    return bench.run(bench.write("mine.py", WORKLOAD), *options)


def test_auto_keeps_no_round_in_which_something_worked_between_turns(bench):
    outcome = run(bench, "--matrix=how=thread,pool,process,native thread")
    for how, culprit in {"thread": "thread", "pool": "thread", "process": "child", "native thread": "waits"}.items():
        for name in "ab":
            variant = outcome.variant(name, how=how)
            assert variant["params"]["schedule"] == "sequential"
            assert culprit in variant["provenance"]["schedule_reason"]
            [only] = variant["rounds"]
            assert len(only["steps"]["time_ms"]) == 4
        first, second = sorted(
            (outcome.variant(name, how=how)["rounds"][0] for name in "ab"), key=lambda r: r["started_at"]
        )
        assert first["ended_at"] <= second["started_at"]


def test_a_later_round_can_end_lockstep_too(bench):
    b = run(bench, "--how=thread", "--from_round=1", "--rounds=3").variant("b")
    assert (b["params"]["schedule"], [each["round"] for each in b["rounds"]]) == ("sequential", [0, 1, 2])
    assert any("only its first 1 round(s) ran in lockstep" in each for each in b["warnings"])


@pytest.mark.parametrize("warmup", [0, 2])
def test_a_wait_is_found_whatever_the_warm_up(bench, warmup):
    b = run(bench, "--how=native thread", f"--warmup={warmup}").variant("b")
    assert "waits" in b["provenance"]["schedule_reason"]


def test_a_program_that_ends_within_its_step_hides_nothing(bench):
    assert run(bench, "--how=program").variant("b")["params"]["schedule"] == "lockstep"


def test_where_lockstep_was_asked_for_the_variant_is_warned(bench):
    outcome = run(bench, "--how=thread", "--schedule=lockstep")
    assert outcome.variant("b")["params"]["schedule"] == "lockstep"
    assert [any("background" in each for each in outcome.variant(name)["warnings"]) for name in "ab"] == [False, True]
