"""Work that overlaps, such as requests to a server: one unbroken load, cut into steps as its calls finish."""

from __future__ import annotations

import asyncio
import itertools
import math
import queue
import random
import threading
import time
from bisect import bisect
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from mlflow_bench.errors import Refusal

T = TypeVar("T")
_TICK_S = 0.01
_PROGRESS_S = 1.0
_MOST_AT_ONCE = 100
_MOST_GAPS = 10_000
# How much of a replay a warm-up step plays.
_OPENING_S = 4.0
# A step ends with this many times its calls in failures, so that it ends though nothing is served.
_MOST_FAILED = 4


@dataclass(frozen=True, slots=True)
class Call(Generic[T]):
    """One finished call. Its times are readings of `time.perf_counter`.

    Attributes:
        index: Counts from 0, in the order in which calls were due.
        due_s: When it should have begun. Time it from here, and any wait in the client counts too.
        value: What it returned.
        ahead: The calls that were in flight when it began.
    """

    index: int
    due_s: float
    end_s: float
    value: T
    ahead: int = 0

    @property
    def latency_ms(self) -> float:
        return 1000 * (self.end_s - self.due_s)


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """What a call returns in place of its value, to say what follows it.

    Attributes:
        then: Makes the same user's next call, such as the next turn of a conversation.
        pause_s: How long that user waits before any next call.
        failed: The call did no work, so it does not fill a step.
    """

    value: T
    then: Callable[[], Awaitable[T | Outcome[T]]] | None = None
    pause_s: float = 0.0
    failed: bool = False


@dataclass(frozen=True)
class Finished(Generic[T]):
    """The calls that finished during one step.

    Attributes:
        time_s: From the end of the step before to the end of the last of these calls.
        in_flight: Calls that were due and unfinished at that moment.
        lag_ms: How long the event loop kept an event or a call that was due waiting, on average.
        cpu_s: The CPU time of the event loop. Near `time_s`, the client limits the load.
    """

    calls: list[Call[T]]
    time_s: float
    in_flight: int
    lag_ms: float
    cpu_s: float


@dataclass(frozen=True, kw_only=True)
class Load:
    """How calls arrive. Give `concurrency`, `rate` or `times_s`.

    Attributes:
        concurrency: So many calls are in flight: each is replaced as it finishes.
        rate: Calls a second, at random (Poisson) times, however many are in flight.
        times_s: When each call is due, in rising order. The measured steps hold exactly these calls, from the first to
            the end of the last. Each warm-up step plays their beginning, and each play has `len(times_s)` indexes.
        per_step: The least number of calls in a step. It is rounded up to a multiple of `concurrency`.
        ramp_s: With `concurrency`, the first calls are spread over this time, so that they do not move as one wave.
        burstiness: With `rate`, the shape of the gaps' gamma distribution. 1 is Poisson, and less is burstier.
        per_user: With `rate`, the calls that an arrival makes on average, with those that follow from it.
        per_warmup: `per_step` for the warm-up steps, if they need fewer calls.
    """

    concurrency: int | None = None
    rate: float | None = None
    times_s: Sequence[float] = field(default=(), repr=False)
    per_step: int = 1
    ramp_s: float = 0.0
    burstiness: float = 1.0
    per_user: float = 1.0
    per_warmup: int | None = None

    def __post_init__(self) -> None:
        given = [each for each in (self.concurrency, self.rate, len(self.times_s) or None) if each is not None]
        if len(given) != 1 or not 0 < given[0] < math.inf or self.per_step < 1 or self.burstiness <= 0:
            raise Refusal(
                "a Load needs either concurrency or rate above 0, or times_s, "
                f"with a per_step of 1 or more and a burstiness above 0; got {self}"
            )

    @property
    def step_calls(self) -> int:
        return self._in_batches(self.per_step)

    @property
    def warmup_calls(self) -> int:
        return self._in_batches(self.per_warmup or self.per_step)

    def _in_batches(self, calls: int) -> int:
        """A server that batches finishes its calls together. Part of a batch would get none of the batch's time."""
        whole = self.concurrency or 1
        return math.ceil(calls / whole) * whole


Work = Callable[[int], Awaitable[T | Outcome[T]]]


class _Driver(Generic[T]):
    """Runs on an event loop in a thread of its own, so that the load goes on while the trial talks to the runner."""

    def __init__(self, work: Work[T], load: Load, seed: str, warmup: int, steps: int) -> None:
        self.steps: queue.SimpleQueue[Finished[T] | BaseException] = queue.SimpleQueue()
        self.finished = 0
        self.wanted = 0
        self._work = work
        self._load = load
        self._warmup = warmup
        self._measured = steps
        self._random = random.Random(seed)
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopped = False
        self._indexes = itertools.count()
        self._overdue = itertools.count(1)
        self._users = itertools.count()
        self._open: dict[int, None] = {}  # In the order of their indexes.
        self._calls: list[Call[T]] = []
        self._failed = self._cuts = 0
        self._start_s = self._start_cpu_s = self._waited_s2 = self._late_s = 0.0

    async def run(self, within: AbstractAsyncContextManager[Any] | None, stop: Awaitable[object]) -> None:
        async with AsyncExitStack() as stack:
            if within is not None:
                await stack.enter_async_context(within)
            self._begin_step(time.perf_counter())
            self._spawn(self._watch_lag())
            if self._load.rate:
                self._spawn(self._arrive(self._load.rate))
            elif len(self._load.times_s):
                self._spawn(self._replay(self._load.times_s))
            for place in range(count := self._load.concurrency or 0):
                self._spawn(self._keep_busy(self._load.ramp_s * place / count))
            await stop
            self._stopped = True
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if task.cancelled():
            self.steps.put(Refusal("a call was cancelled; let it return, with its error as its value"))
        elif error := task.exception():
            self.steps.put(error)

    async def _keep_busy(self, delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        while not self._stopped:
            loop_ran = asyncio.Event()
            asyncio.get_running_loop().call_soon(loop_ran.set)
            if pause_s := await self._serve_user(next(self._users), time.perf_counter()):
                await asyncio.sleep(pause_s)
            await loop_ran.wait()  # It holds up only a call that never waited, which would keep the loop to itself.

    async def _arrive(self, rate: float) -> None:
        """The gaps of the warm-up, and those of the steps, are scaled to the rate. Chance would move it by percents."""
        due_s = self._start_s
        first = self._warmup * self._load.warmup_calls or self._load.step_calls
        for calls in itertools.chain([first], itertools.repeat(self._measured * self._load.step_calls)):
            count = min(math.ceil(calls / self._load.per_user), _MOST_GAPS)
            gaps = [self._random.gammavariate(self._load.burstiness, 1) or 1e-300 for _ in range(count)]
            scale_s = count / rate / sum(gaps)
            for gap in gaps:
                self._spawn(self._serve_user(next(self._users), due_s))
                due_s += gap * scale_s
                await self._wait_unless_behind(due_s)

    async def _replay(self, times_s: Sequence[float]) -> None:
        opening = min(bisect(times_s, times_s[0] + _OPENING_S), len(times_s) // self._measured)
        for play in itertools.count():
            while self.wanted <= self._cuts:
                await asyncio.sleep(_TICK_S)
            count, steps = (opening, 1) if play < self._warmup else (len(times_s), self._measured)
            await self._play(times_s[:count], play * len(times_s), steps)

    async def _play(self, times_s: Sequence[float], first: int, steps: int) -> None:
        ends = {len(times_s) * (step + 1) // steps for step in range(steps)}
        users, over = itertools.count(1), asyncio.Event()

        async def serve(index: int, due_s: float) -> None:
            await self._serve_user(index, due_s)
            if (served := next(users)) in ends:
                self._cut(time.perf_counter())
            if served == len(times_s):
                over.set()

        self._begin_step(start_s := time.perf_counter())
        for index, at_s in enumerate(times_s, first):
            await self._wait_unless_behind(due_s := start_s + at_s - times_s[0])
            self._spawn(serve(index, due_s))
        await over.wait()

    async def _wait_unless_behind(self, due_s: float) -> None:
        """A busy loop that began one call in each of its passes would never catch up."""
        if time.perf_counter() < due_s or not next(self._overdue) % _MOST_AT_ONCE:
            await _sleep_until(due_s)

    async def _serve_user(self, user: int, due_s: float) -> float:
        """Make a call and those that follow from it. Returns the pause after the last."""
        outcome = await self._call(partial(self._work, user), due_s)
        while outcome.then:
            await _sleep_until(due_s := time.perf_counter() + outcome.pause_s)
            outcome = await self._call(outcome.then, due_s)
        return outcome.pause_s

    async def _call(self, work: Callable[[], Awaitable[T | Outcome[T]]], due_s: float) -> Outcome[T]:
        index, ahead = next(self._indexes), len(self._open)
        self._open[index] = None
        self._late_s += time.perf_counter() - due_s
        value = await work()
        end_s = time.perf_counter()
        outcome = value if isinstance(value, Outcome) else Outcome(value)
        del self._open[index]
        self.finished += 1
        self._failed += outcome.failed
        self._calls.append(Call(index, due_s, end_s, outcome.value, ahead))
        if not len(self._load.times_s) and self._is_full():
            self._cut(end_s)
        return outcome

    def _is_full(self) -> bool:
        """A step also waits for its share of the earliest calls, or one that hangs would never be seen."""
        load, warmups = self._load, min(self._cuts + 1, self._warmup)
        size = load.warmup_calls if self._cuts < self._warmup else load.step_calls
        owed = warmups * load.warmup_calls + (self._cuts + 1 - warmups) * load.step_calls
        enough = len(self._calls) - self._failed >= size or self._failed >= _MOST_FAILED * size
        return enough and next(iter(self._open), owed) >= owed

    def _cut(self, end_s: float) -> None:
        time_s = end_s - self._start_s
        lag_ms = 1000 * max(self._waited_s2 / time_s, self._late_s / (len(self._calls) + len(self._open)))
        self.steps.put(Finished(self._calls, time_s, len(self._open), lag_ms, time.thread_time() - self._start_cpu_s))
        self._cuts += 1
        self._begin_step(end_s)

    def _begin_step(self, start_s: float) -> None:
        self._calls, self._failed, self._late_s = [], 0, 0.0
        self._start_s, self._start_cpu_s, self._waited_s2 = start_s, time.thread_time(), 0.0

    async def _watch_lag(self) -> None:
        """An event falls into a stall in proportion to its length, and then waits for half of it."""
        while True:
            due_s = time.perf_counter() + _TICK_S
            await _sleep_until(due_s)
            self._waited_s2 += (time.perf_counter() - due_s) ** 2 / 2


async def _sleep_until(due_s: float) -> None:
    """uvloop counts whole milliseconds and may wake early. A call that began before it was due would seem faster."""
    await asyncio.sleep(due_s - time.perf_counter())
    while time.perf_counter() < due_s:
        await asyncio.sleep(0.001)


@contextmanager
def running(
    work: Work[T],
    load: Load,
    seed: str,
    warmup: int,
    steps: int,
    within: AbstractAsyncContextManager[Any] | None,
    progress: Callable[[], None],
    loop_factory: Callable[[], asyncio.AbstractEventLoop] | None = None,
) -> Iterator[Callable[[], Finished[T]]]:
    """Start the load, and give a function that waits for its next step. What is in flight at the end is cancelled."""
    if 0 < len(load.times_s) < steps:
        raise Refusal(f"{len(load.times_s)} calls cannot fill {steps} steps; give more calls, or lower steps")
    driver, loop = _Driver(work, load, seed, warmup, steps), (loop_factory or asyncio.new_event_loop)()
    stop = loop.create_future()

    def run() -> None:
        try:
            loop.run_until_complete(driver.run(within, stop))
        except BaseException as error:
            driver.steps.put(error)

    def next_step() -> Finished[T]:
        driver.wanted += 1
        while True:
            seen = driver.finished
            with suppress(queue.Empty):
                step = driver.steps.get(timeout=_PROGRESS_S)
                break
            if driver.finished > seen:
                progress()
        if isinstance(step, BaseException):
            raise step
        return step

    thread = threading.Thread(target=run, name="load", daemon=True)
    thread.start()
    try:
        if not (warmup or len(load.times_s)):
            next_step()  # The ramp-up.
        yield next_step
    finally:
        loop.call_soon_threadsafe(stop.set_result, None)
        thread.join()
        loop.close()
