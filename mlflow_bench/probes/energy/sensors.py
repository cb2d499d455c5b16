"""Finds this host's energy sensors, chooses those that count for a trial, and reports their mean power in it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from mlflow_bench.errors import Refusal, suggest
from mlflow_bench.probes.cards import amd, nvidia
from mlflow_bench.probes.cards.card import Card, Unavailable, attempt, match
from mlflow_bench.probes.energy import apple, rapl
from mlflow_bench.probes.energy.source import Source, card_sources
from mlflow_bench.probes.energy.trace import Trace, gauge_mean

POLL_S = 0.05
_IDLE_S = 1.5
# How long a slow rail is waited for. Apple's may publish only every 2.1 s, and three updates show a pace.
_LONGEST_IDLE_S = 8.0
_GPU_LIBRARIES = {"nvml": nvidia.find_cards, "amd": amd.find_cards}
_HOST_SENSORS = {"apple": apple.open_source, "rapl": rapl.open_source}
_FAMILIES = (*_GPU_LIBRARIES, *_HOST_SENSORS)
_FAMILY_OF_KIND = {"cuda": "nvml", "rocm": "amd", "apple": "apple"}
# Drivers average utilisation over as much as a second, so asking often adds nothing.
_UTILIZATION_LAG_S = 1.0
_UTILIZATION_PERIOD_S = 0.2
_RECENT_S = 1.0


def open_sensors(spec: str) -> Sensors:
    """`spec` is `auto`, `none`, or a list such as `nvml:0,rapl`, where `nvml` alone is every NVIDIA card."""
    names = list(dict.fromkeys("".join(name.split()).lower() for name in spec.split(",") if name.strip()))
    if names == ["auto"]:
        return Sensors(_FAMILIES)
    if names == ["none"]:
        return Sensors(())
    if not names or {"auto", "none"} & set(names):
        raise Refusal(f"sensors={spec!r} must be auto, none, or a list such as nvml:0,rapl")
    families = [name.partition(":")[0] for name in names]
    for name, family in zip(names, families, strict=True):
        if family not in _FAMILIES:
            raise Refusal(f"unknown sensor {name!r}; {suggest(family, ('auto', 'none', *_FAMILIES))}")
    return Sensors([family for family in _FAMILIES if family in families], names)


class Sensors:
    def __init__(self, families: Sequence[str], names: Sequence[str] = ()) -> None:
        self._families = families
        self._cards: list[Card] = []
        self._sources: dict[str, Source] = {}
        self._problems: dict[str, str] = {}
        self._idle_w: dict[str, float] = {}
        self._shortest_window_s: dict[Source, float] = {}
        for family in families:
            try:
                self._open(family)
            except Unavailable as error:
                self._problems[family] = str(error)
        self._named = sorted({each for name in names for each in self._resolve(name)})

    @property
    def sources(self) -> list[Source]:
        return list(self._sources.values())

    def status(self) -> list[tuple[str, bool, str]]:
        """Each sensor's name, whether it can be read, and what it is or else the fix."""
        readable = [(name, True, _describe(source)) for name, source in self._sources.items()]
        return readable + [(name, False, problem) for name, problem in self._problems.items()]

    def measure_idle(self) -> None:
        """Read each sensor's power while nothing of ours runs, and learn how long a window it needs."""
        traces = [Trace(self._sources[name]) for name in self._named or self._sources]
        if not traces:
            return
        start_s = time.monotonic()
        while time.monotonic() - start_s < (
            _IDLE_S if all(trace.shortest_window_s() is not None for trace in traces) else _LONGEST_IDLE_S
        ):
            time.sleep(POLL_S)
            for trace in traces:
                trace.sample(time.monotonic)
        end_s = time.monotonic()
        for trace in traces:
            trace.leave_out_frozen()
            self._sources[trace.source.name] = trace.source
            self._shortest_window_s[trace.source] = trace.shortest_window_s() or 0.0
            with suppress(Unavailable):
                self._idle_w[trace.source.name] = trace.power_w(start_s, end_s, lag_s=0)

    def meter(self, accelerators: Sequence[Mapping[str, str]], *, remote: bool = False) -> Meter:
        """A meter for a trial on these accelerators; with none, it is on the CPU. `remote` work may be anywhere."""
        on_gpu = any(identity["kind"] == "apple" for identity in accelerators)
        try:
            if remote and not self._named:
                raise Unavailable("the work is done by a server that was running already; if it is here, name sensors")
            selection = self._select(accelerators)
            for source in selection.counted:
                if source.without_cpu and not on_gpu:
                    raise Unavailable(source.without_cpu)
        except Unavailable as error:
            selection = Selection(reason=str(error))
        window_s = max((self._shortest_window_s.get(source, 0.0) for source in selection.counted), default=0.0)
        return Meter(replace(selection, on_gpu=on_gpu, shortest_window_s=window_s), self._idle_w)

    def _open(self, family: str) -> None:
        if family in _HOST_SENSORS:
            self._sources[family] = _HOST_SENSORS[family]()
            return
        cards = _GPU_LIBRARIES[family]()
        self._cards += cards
        self._sources |= {source.name: source for source in card_sources(cards)}
        for card in cards:
            if card.sensor not in self._sources:
                self._problems[card.sensor] = "this card reports neither energy nor power"

    def _resolve(self, name: str) -> list[str]:
        family = name.partition(":")[0]
        known = [each for each in (*self._sources, *self._problems) if each.partition(":")[0] == family]
        meant = known if name == family or family in self._problems else [name]
        for each in meant:
            if each in self._problems:
                raise Refusal(f"the sensor {name} cannot be read: {self._problems[each]}")
            if each not in self._sources:
                raise Refusal(f"there is no sensor {name}; this host has {', '.join(known)}")
        return meant

    def _select(self, accelerators: Sequence[Mapping[str, str]]) -> Selection:
        if not self._families:
            raise Unavailable("sensors=none")
        cards, missing = match(accelerators, self._cards)
        if self._named:
            counted = [self._sources[name] for name in self._named]
            followed = cards or [source.card for source in counted if source.card]
            return Selection(counted, cards=followed, labels=[source.label for source in counted])
        families = {_FAMILY_OF_KIND[identity["kind"]] for identity in accelerators}
        for family in sorted(families & set(self._problems)):
            raise Unavailable(f"no sensor for the trial's GPU: {self._problems[family]}")
        if missing:
            raise Unavailable(
                f"the trial's {missing[0]} matches none of this host's cards (a MIG slice has no sensor of its own); "
                "name a card with sensors="
            )
        hosts = [source for source in self._sources.values() if source.card is None]
        if cards:
            counted = [self._card_source(card) for card in cards]
            # Neither index nor count is in the label: energy on other cards, or on more, is still comparable.
            labels = {f"{source.name.partition(':')[0]} {source.method} (the trial's GPUs)" for source in counted}
            return Selection(counted, extra=hosts, cards=cards, labels=sorted(labels))
        if not hosts:
            raise Unavailable("no sensor for the CPU can be read; mlflow-bench doctor says how to get one")
        return Selection(hosts[:1], labels=[hosts[0].label])

    def _card_source(self, card: Card) -> Source:
        if card.sensor in self._problems:
            raise Unavailable(f"no sensor for {card.sensor}: {self._problems[card.sensor]}")
        if attempt(card.is_partitioned):
            raise Unavailable(
                f"{card.sensor} is split by MIG, and its sensor covers every slice; "
                f"sensors={card.sensor} counts the whole card"
            )
        return self._sources[card.sensor]


def _describe(source: Source) -> str:
    if source.without_cpu:
        return f"the GPU alone, since {source.without_cpu}"
    covered = (attempt(source.card.name) or "one GPU") if source.card else "the whole host"
    return f"{covered}, {source.method}"


@dataclass(frozen=True)
class Selection:
    """Attributes:
    counted: The sources whose sum is the trial's energy. If there is none, `reason` says why.
    extra: Sources that are only logged by themselves.
    cards: Those whose utilisation is followed.
    labels: The parts of the `bench.energy` tag.
    on_gpu: Whether the trial uses a GPU that a sensor of the whole host covers.
    shortest_window_s: What the slowest of the counted sources needs.
    """

    counted: Sequence[Source] = ()
    extra: Sequence[Source] = ()
    cards: Sequence[Card] = ()
    labels: Sequence[str] = ()
    reason: str | None = None
    on_gpu: bool = False
    shortest_window_s: float = 0.0


class Meter:
    def __init__(
        self, selection: Selection, idle_w: Mapping[str, float], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.active = bool(selection.counted)
        self.shortest_window_s = selection.shortest_window_s
        self._selection = selection
        self._idle_w = idle_w
        self._clock = clock
        self._traces = [Trace(source, selection.on_gpu) for source in (*selection.counted, *selection.extra)]
        self._utilization: dict[Card, list[tuple[float, float]]] = {card: [] for card in selection.cards}
        self._utilization_due_s = float("-inf")

    def sample(self) -> None:
        """Read every source once. A source that fails is dropped, and the report says so."""
        for trace in self._traces:
            trace.sample(self._clock)
        if (now_s := self._clock()) >= self._utilization_due_s:
            self._utilization_due_s = now_s + _UTILIZATION_PERIOD_S
            for card, readings in self._utilization.items():
                if (percent := attempt(card.utilization_percent)) is not None:
                    readings.append((now_s, percent))

    def recent_power_w(self) -> dict[str, float]:
        """Each whole-host source's latest power, where known. Cards have a series of their own."""
        now_s, found = self._clock(), {}
        start_s = now_s - max(_RECENT_S, self.shortest_window_s)
        for trace in self._traces:
            if trace.source.card is None:
                with suppress(Unavailable):
                    found[f"{trace.source.key}_power_w"] = trace.power_w(start_s, now_s, lag_s=0)
        return found

    def report(self, windows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """What `results.energy` needs of this node, as JSON. With a `reason`, the trial has no total."""
        selection = self._selection
        reason = selection.reason
        reported = []
        for window in windows if self.active else ():
            start_s, end_s = window["start_s"], window["end_s"]
            power_w = {}
            for trace in self._traces:
                try:
                    power_w[trace.source.key] = trace.power_w(start_s, end_s, trace.source.lag_s)
                except Unavailable as error:
                    if trace.source in selection.counted:
                        reason = reason or str(error)
            reported.append(
                {
                    "label": window["label"],
                    "minus": window.get("minus"),
                    "count": window["count"],
                    "length_s": end_s - start_s,
                    "power_w": power_w,
                    "utilization_percent": self._mean_utilization(start_s, end_s),
                    "gpus": len(self._utilization),
                }
            )
        sources = [trace.source for trace in self._traces]
        return {
            "labels": list(selection.labels),
            "counted": [source.key for source in selection.counted],
            "idle_w": {source.key: self._idle_w[source.name] for source in sources if source.name in self._idle_w},
            "windows": reported,
            "reason": reason,
        }

    def _mean_utilization(self, start_s: float, end_s: float) -> float | None:
        means = [gauge_mean(readings, start_s, end_s, _UTILIZATION_LAG_S) for readings in self._utilization.values()]
        known = [mean for mean in means if mean is not None]
        return fmean(known) if known and len(known) == len(means) else None
