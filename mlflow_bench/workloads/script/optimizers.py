"""Where a step ends in a script with any number of optimizers."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

# An optimizer that has worked before is waited for this long: a GAN's generator may step once to its critic's five.
_PATIENCE = 16


class Optimizers:
    """A step ends when each optimizer has stepped. One that is never used, or only through a wrapper, is not awaited.

    ZeRO calls one optimizer several times, each with other parameters. Each such part counts as an optimizer.
    """

    def __init__(self) -> None:
        self._awaited: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()
        self._passes_at_last_use: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._counts: dict[tuple[int, int], int] = {}
        self._outer = 0
        self._has_turned = False

    def expect(self, optimizer: Any) -> None:
        self._awaited[optimizer] = set()

    def stepped(self, optimizer: Any, passes: int) -> bool:
        """Whether it is new to a loop that has already taken steps. `passes` counts the backward passes so far."""
        groups = getattr(optimizer, "param_groups", ())
        part = next((id(group["params"][0]) for group in groups if len(group["params"])), 0)
        last = self._passes_at_last_use.get(optimizer)
        if is_new := last is None and self._has_turned:
            self.start_afresh()
        parts = self._awaited.setdefault(optimizer, set())
        if part not in parts and last != passes:  # Its parameters were replaced.
            parts.clear()
        parts.add(part)
        self._passes_at_last_use[optimizer], self._outer = passes, id(optimizer)
        self._counts[self._outer, part] = self._counts.get((self._outer, part), 0) + 1
        return is_new

    def stepped_inside(self, optimizer: Any) -> None:
        if id(optimizer) != self._outer:
            self._awaited.pop(optimizer, None)

    def start_afresh(self) -> None:
        """Await those that have worked only once they work again."""
        for optimizer in self._passes_at_last_use:
            self._awaited.pop(optimizer, None)

    def take_full_turn(self) -> bool:
        """Whether the step is over. If so, the next one is counted from here."""
        missing = [
            (optimizer, parts)
            for optimizer, parts in self._awaited.items()
            if not parts or any((id(optimizer), part) not in self._counts for part in parts)
        ]
        if any(max(self._counts.values()) <= (_PATIENCE if parts else 1) for _, parts in missing):
            return False
        for optimizer, _ in missing:
            del self._awaited[optimizer]
        self._counts.clear()
        self._has_turned = True
        return True
