"""One energy sensor, whatever its vendor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from mlflow_bench.probes.cards.card import Card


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
