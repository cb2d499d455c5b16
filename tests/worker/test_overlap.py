import asyncio
import time
from itertools import pairwise
from statistics import fmean, stdev

import pytest
import uvloop

from mlflow_bench import Load, Outcome, Refusal
from tests.support.generation import SETTINGS, Record
from tests.support.worker import make_trial


def steps_of(work, load, runner=None, **settings):
    return [(step, done) for step, done in make_trial(runner or Record(), SETTINGS | settings).overlap(work, load)]


def test_a_slow_call_holds_no_other_back_and_is_waited_for():
    flying, most = set(), []

    async def work(index):
        flying.add(index)
        most.append(len(flying))
        await asyncio.sleep(0.3 if index == 7 else 0.005)
        flying.remove(index)

    steps = steps_of(work, Load(concurrency=3, per_step=4))
    assert set(most[2:]) == {3}
    [(step, done)] = [(step, done) for step, done in steps if any(call.index == 7 for call in done.calls)]
    assert step.measured and max(call.index for call in done.calls) > 12
    assert all(len(done.calls) >= 6 for _, done in steps)


def test_steps_leave_no_gap_while_the_runner_takes_its_time():
    class Slow(Record):
        def ask(self, kind, /, **fields):
            time.sleep(0.1)
            return super().ask(kind, **fields)

    steps = steps_of(lambda index: asyncio.sleep(0.01), Load(concurrency=2), Slow())
    for (_, before), (step, done) in pairwise(steps):
        assert step.time_ms == pytest.approx(1000 * (done.calls[-1].end_s - before.calls[-1].end_s))


def test_arrivals_are_poisson_and_timed_from_when_they_were_due_though_the_client_stalls():
    async def work(index):
        time.sleep(0.1 * (index == 600))

    steps = steps_of(work, Load(rate=5000, per_step=500))
    calls = sorted((call for _, done in steps for call in done.calls), key=lambda call: call.index)
    gaps_s = [later.due_s - earlier.due_s for earlier, later in pairwise(calls)]
    assert (fmean(gaps_s), stdev(gaps_s)) == pytest.approx((1 / 5000, 1 / 5000), rel=0.1)
    assert calls[601].latency_ms > 95


def test_no_call_begins_before_it_is_due_on_a_loop_that_wakes_early():
    async def work(index):
        return time.perf_counter(), type(asyncio.get_running_loop())

    steps = make_trial(Record(), SETTINGS).overlap(
        work, Load(rate=500, per_step=50), loop_factory=uvloop.new_event_loop
    )
    calls = [call for _, done in steps for call in done.calls]
    assert {call.value[1] for call in calls} == {uvloop.Loop}
    assert all(call.value[0] >= call.due_s for call in calls)


def test_a_call_that_raises_fails_the_trial_and_a_load_must_make_sense():
    async def work(index):
        raise KeyError("lost")

    with pytest.raises(KeyError, match="lost"):
        steps_of(work, Load(concurrency=2))
    with pytest.raises(Refusal, match="schedule=sequential"):
        steps_of(work, Load(rate=1), schedule="lockstep")
    with pytest.raises(Refusal, match="either concurrency or rate"):
        Load(concurrency=1, rate=1)


@pytest.mark.parametrize("burstiness", [0.25, 4])
def test_the_gaps_have_the_shape_that_was_asked_for_and_add_up_to_the_rate(burstiness):
    steps = steps_of(lambda index: asyncio.sleep(0), Load(rate=10_000, per_step=1000, burstiness=burstiness))
    due_s = sorted(call.due_s for _, done in steps for call in done.calls)[1000:3000]
    gaps_s = [later - earlier for earlier, later in pairwise(due_s)]
    assert fmean(gaps_s) == pytest.approx(1e-4, rel=0.01)
    assert stdev(gaps_s) / fmean(gaps_s) == pytest.approx(burstiness**-0.5, rel=0.15)


def test_users_who_make_several_calls_arrive_at_the_rate_within_the_measured_steps():
    async def work(index):
        return Outcome("first", lambda: asyncio.sleep(0, "second"))

    steps = steps_of(work, Load(rate=2000, per_step=100, per_user=2), warmup=1, steps=2)
    due_s = sorted(call.due_s for _, done in steps for call in done.calls if call.value == "first")
    assert due_s[50] - due_s[0] == pytest.approx(50 / 2000)


def test_the_measured_steps_hold_exactly_the_timed_calls_and_those_that_follow_them():
    async def work(index):
        return Outcome(index, lambda: asyncio.sleep(0, "again"), pause_s=0.01)

    steps = steps_of(work, Load(times_s=[0.01 * at for at in range(7)]))
    values = [call.value for step, done in steps if step.measured for call in done.calls]
    assert [each for each in values if each != "again"] == list(range(7, 14)) and len(values) == 14
    with pytest.raises(Refusal, match="cannot fill 2 steps"):
        steps_of(work, Load(times_s=[0]))


def test_failures_fill_no_step_unless_nothing_else_comes():
    async def some(index):
        return Outcome(index, failed=bool(index % 2))

    async def none(index):
        return Outcome(index, failed=True)

    assert [len(done.calls) for _, done in steps_of(some, Load(concurrency=1, per_step=3))] == [5, 6, 6]
    assert [len(done.calls) for _, done in steps_of(none, Load(concurrency=1, per_step=3))] == [12] * 3


def test_a_warm_up_can_be_shorter_than_a_step():
    steps = steps_of(lambda index: asyncio.sleep(0), Load(concurrency=1, per_step=9, per_warmup=2))
    assert [len(done.calls) for _, done in steps] == [2, 9, 9]
