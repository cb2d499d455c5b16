"""A card as an energy sensor: its counter, or else its power, integrated."""

from __future__ import annotations

import time
from collections.abc import Sequence

from mlflow_bench.probes.cards.card import Card, attempt
from mlflow_bench.probes.energy.source import Source

_MAX_W = 5000.0
_CHECK_S = 0.5
# Wide, as the check is short and the card's load may change during it. Faulty counters are off by far more.
_CHECK_FACTOR = 3


def card_sources(cards: Sequence[Card]) -> list[Source]:
    """A source for each card that has one."""
    counting = [card for card in cards if attempt(card.energy_j)]
    faulty = _faulty([card for card in counting if not card.counter_is_reliable])
    sources = []
    for card in cards:
        name = card.sensor
        if card in counting and card not in faulty:
            sources.append(Source(name, "counter", card.energy_j, _MAX_W, card=card))
        elif attempt(card.average_power_w):
            read = card.average_power_w
            sources.append(Source(name, "integrated average power", read, _MAX_W, is_counter=False, lag_s=1, card=card))
        # The last choice: unlike an average, it misses whatever happens between two readings.
        elif attempt(card.instant_power_w):
            sources.append(Source(name, "integrated power", card.instant_power_w, _MAX_W, is_counter=False, card=card))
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
