"""Discrete GPUs as their vendors' management libraries show them, one file per vendor."""

from __future__ import annotations

from mlflow_bench.probes.cards.card import Card, Unavailable, visible


def nvidia_cards(*, visible_only: bool = True) -> list[Card]:
    """This host's NVIDIA cards, in the order of `device=cuda:N`. There are none without a driver or nvidia-ml-py."""
    try:
        from mlflow_bench.probes.cards.nvidia import find_cards

        cards = find_cards()
    except (ImportError, Unavailable):
        return []
    return visible(cards) if visible_only else cards
