"""Reported energy against the sensor itself, read many times a second across a long stretch of the same work."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from statistics import fmean, median

from mlflow_bench.probes.energy.sensors import open_sensors
from mlflow_bench.probes.energy.source import Source
from mlflow_bench.verify.runs import Finding, Runs, Skipped, judged

_POLL_S = 0.01
_POWER_LIMIT = 0.05
# Energy a step also moves with the step's time, which drifts.
_ENERGY_LIMIT = 0.10
# The stretch must hold several updates, or it proves nothing.
_FEWEST_UPDATES = 3

Readings = list[tuple[float, float]]
# By rail. A source that is read as a whole has the one rail "".
Rails = dict[str, Readings]


def readable_sources() -> list[Source]:
    if sources := open_sensors("auto").sources:
        return sources
    raise Skipped("no sensor can be read; `mlflow-bench doctor` says how to get one")


def check_energy(runs: Runs, name: str, framework: str) -> list[Finding]:
    with _polling(readable_sources()) as polled:
        [variant] = runs.load("steady", framework).variants
    [stretch], metrics = variant.tables["stretch"], variant.metrics
    start_s, end_s = stretch["start_s"], stretch["end_s"]
    during = {
        source: {rail: [each for each in readings if start_s <= each[0] <= end_s] for rail, readings in rails.items()}
        for source, rails in polled.items()
    }
    periods = [_period(source, rail, each) for source, rails in during.items() for rail, each in rails.items()]
    if "power_w" not in metrics:
        return [Finding(name, "skipped", f"the trial has no energy: {variant.no_energy_reason}"), *periods]
    # Other sensors are logged beside the one that counts, and a trial of one process has only one.
    source = min(during, key=lambda each: abs(metrics.get(f"sensor/{each.key}_power_w", 0) - metrics["power_w"]))
    direct_w = sum(_mean_w(source, readings) for readings in during[source].values())
    if not direct_w:
        return [Finding(name, "failed", f"{source.name} gave a figure, though it hardly moved"), *periods]
    power = metrics["power_w"] / direct_w - 1
    energy = metrics["energy_j_per_step"] / (direct_w * (end_s - start_s) / stretch["passes"]) - 1
    detail = (
        f"against {source.name} over {end_s - start_s:.0f} s at {direct_w:.0f} W: power {power:+.1%} "
        f"(limit {_POWER_LIMIT:.0%}), a step's energy {energy:+.1%} (limit {_ENERGY_LIMIT:.0%})"
    )
    holds = abs(power) <= _POWER_LIMIT and abs(energy) <= _ENERGY_LIMIT
    return [judged(name, holds, detail, direct_w=direct_w, power_error=power, energy_error=energy), *periods]


def _mean_w(source: Source, readings: Readings) -> float:
    if not source.is_counter:
        return fmean(value for _, value in readings) if readings else 0.0
    updates = _updates(readings)
    if len(updates) < _FEWEST_UPDATES:
        return 0.0
    return (updates[-1][1] - updates[0][1]) / (updates[-1][0] - updates[0][0])


def _period(source: Source, rail: str, readings: Readings) -> Finding:
    name, updates = f"period, {source.name} {rail}".strip(), _updates(readings)
    if len(updates) < _FEWEST_UPDATES:
        # A steady load may well give a steady reading of watts, and an unused part draws nothing.
        frozen = source.is_counter and not (source.rails and rail in source.rails.may_rest)
        detail = f"it changed {len(updates)} times in {len(readings)} readings"
        return Finding(name, "failed" if frozen else "skipped", detail, {"updates": len(updates)})
    period_s = median(later[0] - earlier[0] for earlier, later in pairwise(updates))
    every = "at every reading" if len(updates) == len(readings) - 1 else f"every {1000 * period_s:,.0f} ms"
    return Finding(name, "passed", f"it changes {every}", {"period_s": period_s})


def _updates(readings: Readings) -> Readings:
    return [now for before, now in pairwise(readings) if now[1] != before[1]]


@contextmanager
def _polling(sources: Sequence[Source]) -> Iterator[dict[Source, Rails]]:
    """A thread for each, since a slow sensor would delay the readings of the others."""
    polled: dict[Source, Rails] = {each: {} if each.rails else {"": []} for each in sources}
    done = threading.Event()

    def poll(source: Source) -> None:
        with suppress(Exception):  # It then shows as a sensor that does not move.
            while not done.wait(_POLL_S):
                for rail, value in (source.rails.read() if source.rails else {"": source.read()}).items():
                    polled[source].setdefault(rail, []).append((time.monotonic(), value))

    threads = [threading.Thread(target=poll, args=[each]) for each in sources]
    for thread in threads:
        thread.start()
    try:
        yield polled
    finally:
        done.set()
        for thread in threads:
            thread.join()
