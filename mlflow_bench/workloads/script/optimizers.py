"""Where a step ends in a script with any number of optimizers."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

# An optimizer that has worked before is waited for this long: a GAN's generator may step once to its critic's five.
_PATIENCE = 16


@dataclass
class _Use:
    """Attributes:
    counts: How often each of its parts has stepped in this turn. A part goes by the id of its first parameter.
    passes: The backward passes before its last step, or None if it has taken none.
    """

    counts: dict[int, int] = field(default_factory=dict)
    passes: int | None = None
    is_awaited: bool = True


class Optimizers:
    """A step ends when each optimizer has stepped. One that is never used, or only through a wrapper, is not awaited.

    ZeRO calls one optimizer several times, each with other parameters. Each such part counts as an optimizer.
    """

    def __init__(self) -> None:
        self._uses: dict[int, _Use] = {}
        self._outer = 0
        self._most = 0
        self._has_turned = False

    def expect(self, optimizer: Any) -> _Use:
        if (key := id(optimizer)) not in self._uses:
            self._uses[key] = _Use()
            weakref.finalize(optimizer, self._uses.pop, key, None)
        return self._uses[key]

    def stepped(self, optimizer: Any, passes: int) -> bool:
        """Whether it is new to a loop that has already taken steps. `passes` counts the backward passes so far."""
        use, part = self.expect(optimizer), 0
        for group in getattr(optimizer, "param_groups", ()):
            if len(group["params"]):
                part = id(group["params"][0])
                break
        if is_new := use.passes is None and self._has_turned:
            self.start_afresh()
        if not use.is_awaited or (part not in use.counts and use.passes != passes):  # Its parameters were replaced.
            use.counts.clear()
        use.counts[part] = use.counts.get(part, 0) + 1
        use.passes, use.is_awaited = passes, True
        self._outer, self._most = id(optimizer), max(self._most, use.counts[part])
        return is_new

    def stepped_inside(self, optimizer: Any) -> None:
        if id(optimizer) != self._outer:
            self.expect(optimizer).is_awaited = False

    def start_afresh(self) -> None:
        """Await those that have worked only once they work again."""
        for use in list(self._uses.values()):
            use.is_awaited &= use.passes is None

    def take_full_turn(self) -> bool:
        """Whether the step is over. If so, the next one is counted from here."""
        uses = list(self._uses.values())
        for use in uses:
            is_missing = use.is_awaited and not (use.counts and all(use.counts.values()))
            if is_missing and self._most <= (_PATIENCE if use.counts else 1):
                return False
        for use in uses:
            use.is_awaited &= bool(use.counts) and all(use.counts.values())
            use.counts = dict.fromkeys(use.counts, 0)
        self._most, self._has_turned = 0, True
        return True
