"""What every vendor's card can be asked, and how a trial's accelerators are found among the cards."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")
MIB = 2**20
POWER_CAP = "its power limit"


class Unavailable(Exception):
    """A library, device or value cannot be read. The message says why, and the fix if there is one."""


def attempt(query: Callable[[], T]) -> T | None:
    """None where a query fails: any one may be unsupported, and each binding has errors of its own."""
    try:
        return query()
    except Exception:
        return None


class Card(ABC):
    """One GPU. Every query may raise.

    Attributes:
        kind: As a worker names it: `cuda` or `rocm`.
        library: The first part of the card's name as a sensor.
        index: The library's own number, which is not CUDA's or HIP's.
        counter_is_reliable: False where some cards' energy counters give impossible values.
    """

    kind: str
    library: str
    index: int
    counter_is_reliable = True

    @property
    def sensor(self) -> str:
        return f"{self.library}:{self.index}"

    @abstractmethod
    def is_accelerator(self, identity: Mapping[str, str]) -> bool:
        """Whether this is the card that a worker described."""

    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def uuid(self) -> str:
        """In the library's own spelling."""

    @abstractmethod
    def driver(self) -> str: ...

    @abstractmethod
    def energy_j(self) -> float:
        """Since an arbitrary moment."""

    @abstractmethod
    def instant_power_w(self) -> float: ...

    @abstractmethod
    def average_power_w(self) -> float:
        """Over as much as the last second."""

    @abstractmethod
    def power_limit_w(self) -> float: ...

    @abstractmethod
    def utilization_percent(self) -> float: ...

    @abstractmethod
    def memory_bytes(self) -> tuple[int, int]:
        """Used, by anybody, and total."""

    @abstractmethod
    def temperature_c(self) -> float: ...

    @abstractmethod
    def core_clock_mhz(self) -> float: ...

    @abstractmethod
    def memory_clock_mhz(self) -> float: ...

    @abstractmethod
    def process_bytes(self) -> dict[int, int | None]:
        """Memory by process id. In a container the ids may be the host's."""

    def slowed_by(self) -> set[str]:
        """What holds the clocks down now, as far as the library tells."""
        return set()

    def is_partitioned(self) -> bool:
        return False


def visible(cards: Sequence[Card]) -> list[Card]:
    """The cards that a child process may use, in the order of `device=cuda:N`. They are named by number or UUID."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", os.environ.get("HIP_VISIBLE_DEVICES"))
    if listed is None:
        return list(cards)
    found = []
    for name in map(str.strip, listed.split(",")):
        if name.isdecimal():
            named = list(cards[int(name) :])
        else:
            named = [card for card in cards if name and (attempt(card.uuid) or "").startswith(name)]
        if not named:  # As CUDA does, at -1 for example.
            break
        found.append(named[0])
    return found


def match(accelerators: Iterable[Mapping[str, str]], cards: Sequence[Card]) -> tuple[list[Card], list[str]]:
    """The cards that a trial uses, each once, and the names of its GPUs that are not among `cards`."""
    used: dict[str, Card] = {}
    missing = []
    for identity in accelerators:
        if identity["kind"] == "apple":
            continue
        found = [card for card in cards if card.kind == identity["kind"]]
        # A GPU with no address can only be told when the host has no other.
        if identity.get("uuid") or identity.get("pci"):
            found = [card for card in found if _is(card, identity)]
        if len(found) == 1:
            used[found[0].sensor] = found[0]
        else:
            missing.append(identity["name"])
    return list(used.values()), missing


def _is(card: Card, identity: Mapping[str, str]) -> bool:
    return bool(attempt(lambda: card.is_accelerator(identity)))
