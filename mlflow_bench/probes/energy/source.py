"""One energy sensor, whatever its vendor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from mlflow_bench.probes.cards.card import Card


@dataclass(frozen=True)
class Source:
    """Attributes:
    name: As in the `sensors` setting: `nvml:0`, `rapl`.
    method: How it measures, or which parts. Sources that differ here are not comparable.
    read: Joules since an arbitrary moment if `is_counter`, else watts. It may raise.
    max_w: A mean power above this is a fault of the sensor.
    lag_s: How far back a reading of watts may average.
    card: None for a sensor that covers the whole host.
    """

    name: str
    method: str
    read: Callable[[], float]
    max_w: float
    is_counter: bool = True
    lag_s: float = 0.0
    card: Card | None = None

    @property
    def label(self) -> str:
        return f"{self.name} {self.method}{'' if self.card else ' (whole host)'}"

    @property
    def key(self) -> str:
        """Its part of a metric's name."""
        return self.name.replace(":", "_") if self.card else f"{self.name}_host"
