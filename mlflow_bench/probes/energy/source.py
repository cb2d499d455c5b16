"""One energy sensor, whatever its vendor. A card's is its counter, or else its power, integrated."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from mlflow_bench.probes.cards.card import Card, attempt

_MAX_CARD_W = 5000.0
_CHECK_S = 0.5
# Wide, as the check is short and the card's load may change during it. Faulty counters are off by far more.
_CHECK_FACTOR = 3


@dataclass(frozen=True)
class Rails:
    """The counters that make up a source, where each is published at a pace of its own.

    Attributes:
        read: Joules by rail.
        may_rest: The GPU's, which stand still when it draws nothing. Any other that does is frozen.
        of_the_gpu: Those of them that must move in a trial on the GPU.
    """

    read: Callable[[], Mapping[str, float]]
    may_rest: frozenset[str]
    of_the_gpu: frozenset[str]


@dataclass(frozen=True)
class Source:
    """Attributes:
    name: As in the `sensors` setting: `nvml:0`, `rapl`.
    method: How it measures, or which parts. Sources that differ here are not comparable.
    read: Joules since an arbitrary moment if `is_counter`, else watts. It may raise.
    max_w: A mean power above this is a fault of the sensor.
    lag_s: How far back a reading of watts may average.
    card: None for a sensor that covers the whole host.
    rails: The parts of which `read` is the sum, if they must be rated one by one.
    without_cpu: Why a sensor of the whole host counts only its GPU.
    """

    name: str
    method: str
    read: Callable[[], float]
    max_w: float
    is_counter: bool = True
    lag_s: float = 0.0
    card: Card | None = None
    rails: Rails | None = None
    without_cpu: str | None = None

    @property
    def label(self) -> str:
        covered = "" if self.card else " (the GPU alone)" if self.without_cpu else " (whole host)"
        return f"{self.name} {self.method}{covered}"

    @property
    def key(self) -> str:
        """Its part of a metric's name."""
        if self.card:
            return self.name.replace(":", "_")
        return f"{self.name}_gpu" if self.without_cpu else f"{self.name}_host"

    def gpu_alone(self, why: str) -> Source:
        """The same sensor without the rails that cannot be believed."""
        assert self.rails is not None
        whole = self.rails

        def read() -> dict[str, float]:
            return {rail: joules for rail, joules in whole.read().items() if rail in whole.may_rest}

        rails = replace(whole, read=read)
        return replace(self, method="gpu", read=lambda: sum(read().values()), rails=rails, without_cpu=why)


def card_sources(cards: Sequence[Card]) -> list[Source]:
    """A source for each card that has one."""
    counting = [card for card in cards if attempt(card.energy_j)]
    faulty = _faulty([card for card in counting if not card.counter_is_reliable])
    sources = []
    for card in cards:
        of_card = partial(Source, card.sensor, max_w=_MAX_CARD_W, card=card)
        if card in counting and card not in faulty:
            sources.append(of_card("counter", card.energy_j))
        elif attempt(card.average_power_w):
            sources.append(of_card("integrated average power", card.average_power_w, is_counter=False, lag_s=1))
        # The last choice: unlike an average, it misses whatever happens between two readings.
        elif attempt(card.instant_power_w):
            sources.append(of_card("integrated power", card.instant_power_w, is_counter=False))
    return sources


def _faulty(cards: Sequence[Card]) -> list[Card]:
    """The cards whose counter disagrees with their own reading of power, or cannot be checked against one."""
    if not cards:
        return []
    before = [(attempt(card.energy_j), time.monotonic()) for card in cards]
    time.sleep(_CHECK_S)
    faulty = []
    for card, (start_j, start_s) in zip(cards, before, strict=True):
        end_j, length_s = attempt(card.energy_j), time.monotonic() - start_s
        power_w = attempt(card.instant_power_w) or attempt(card.average_power_w)
        ratio = (end_j - start_j) / length_s / power_w if start_j and end_j and power_w else 0.0
        if not 1 / _CHECK_FACTOR < ratio < _CHECK_FACTOR:
            faulty.append(card)
    return faulty
