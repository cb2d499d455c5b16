"""This host's accelerators, and telemetry and warnings for those that a trial uses."""

from __future__ import annotations

import os
import platform
import sys
from collections import Counter
from collections.abc import Mapping, Sequence

import psutil

from mlflow_bench.probes.cards import amd, nvidia
from mlflow_bench.probes.cards.card import MIB, POWER_CAP, Card, attempt, match
from mlflow_bench.probes.host import cpu_name, memory_bytes


def inventory() -> list[dict[str, str]]:
    """Each accelerator's `name`, `uuid`, `memory_mib`, `driver` and `power_limit_w`, as far as they are known."""
    found = [_describe(card) for card in all_cards()]
    if sys.platform == "darwin" and platform.machine() == "arm64":
        found.append({"name": cpu_name(), "memory_mib": str(memory_bytes() // MIB)})
    return found


def watch_gpus(accelerators: Sequence[Mapping[str, str]]) -> GpuWatch:
    return GpuWatch(match(accelerators, all_cards())[0] if accelerators else [])


class GpuWatch:
    """Follows one trial's cards. No method raises: what a card does not tell is left out."""

    def __init__(self, cards: Sequence[Card]) -> None:
        self._cards = cards
        self._samples = 0
        self._slowed: Counter[tuple[Card, str]] = Counter()
        self._shared: Counter[Card] = Counter()
        self._ours: set[int] = set()

    def sample(self, pids: set[int]) -> dict[str, float]:
        """Values for MLflow's `system/` series. `pids` are the trial's processes."""
        self._samples += 1
        values = {}
        for card in self._cards:
            processes = attempt(card.process_bytes) or {}
            for name, value in _telemetry(card, _held_bytes(processes, pids)).items():
                if value is not None:
                    values[f"gpu_{card.index}_{name}"] = float(value)
            self._slowed.update((card, cause) for cause in attempt(card.slowed_by) or ())
            self._shared[card] += self._has_stranger(set(processes), pids)
        return values

    def process_memory_mib(self, pids: set[int]) -> float | None:
        """What these processes hold on the trial's cards. None unless every card tells."""
        held = [_held_bytes(attempt(card.process_bytes) or {}, pids) for card in self._cards]
        return sum(filter(None, held)) / MIB if held and None not in held else None

    def warnings(self) -> list[str]:
        found = []
        for (card, cause), count in sorted(self._slowed.items(), key=lambda item: (item[0][0].sensor, item[0][1])):
            # A busy card touches its power limit now and then; only staying there sets the pace.
            if cause != POWER_CAP or count > max(1, self._samples / 2):
                found.append(f"GPU {card.index} was throttled by {cause}, so its times depend on cooling and power")
        # One sighting may be the last trial's process, which the driver is still clearing away.
        found += [
            f"another process was using GPU {card.index}; its work slows the steps and counts in the energy"
            for card, count in self._shared.items()
            if count > 1
        ]
        return found

    def facts(self) -> dict[str, str]:
        """`gpu_driver` and `gpu_power_limit_w`; cards that differ give a list."""
        described = [_describe(card) for card in self._cards]
        return {
            f"gpu_{name}": ", ".join(values)
            for name in ("driver", "power_limit_w")
            if (values := list(dict.fromkeys(card[name] for card in described if name in card)))
        }

    def _has_stranger(self, listed: set[int], pids: set[int]) -> bool:
        self._ours |= pids
        if listed <= self._ours:
            return False
        # Trials that take turns with this one are the runner's children too.
        family = pids | {child.pid for child in attempt(lambda: psutil.Process().children(recursive=True)) or ()}
        self._ours |= family | {os.getpid()}
        if listed & self._ours:
            return not listed <= self._ours
        # In a container the driver may list the host's ids. Then only their number says anything.
        return len(listed) > len(family)


def all_cards() -> list[Card]:
    return [*(attempt(nvidia.find_cards) or ()), *(attempt(amd.find_cards) or ())]


def _describe(card: Card) -> dict[str, str]:
    fields = {
        "name": attempt(card.name) or f"GPU {card.sensor}",
        "uuid": attempt(card.uuid),
        "memory_mib": attempt(lambda: str(card.memory_bytes()[1] // MIB)),
        "driver": attempt(card.driver),
        "power_limit_w": attempt(lambda: f"{card.power_limit_w():g}"),
    }
    return {name: value for name, value in fields.items() if value}


def _held_bytes(processes: Mapping[int, int | None], pids: set[int]) -> int | None:
    held = [size for pid, size in processes.items() if pid in pids]
    return sum(filter(None, held)) if held and None not in held else None


def _telemetry(card: Card, held_bytes: int | None) -> dict[str, float | None]:
    """Names and units are those of MLflow's own monitor, whose megabyte is 10^6 bytes."""
    used, total = attempt(card.memory_bytes) or (None, None)
    power_w = attempt(card.average_power_w) or attempt(card.instant_power_w)
    limit_w = attempt(card.power_limit_w)
    return {
        "utilization_percentage": attempt(card.utilization_percent),
        "memory_usage_megabytes": None if used is None else used / 1e6,
        "memory_usage_percentage": 100 * used / total if used is not None and total else None,
        "process_memory_megabytes": None if held_bytes is None else held_bytes / 1e6,
        "power_usage_watts": power_w,
        "power_usage_percentage": 100 * power_w / limit_w if power_w and limit_w else None,
        "temperature_celsius": attempt(card.temperature_c),
        "core_clock_mhz": attempt(card.core_clock_mhz),
        "memory_clock_mhz": attempt(card.memory_clock_mhz),
    }
