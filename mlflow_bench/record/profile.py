"""Where a step's time and memory go, as the profiler's trial found it. Times are in ms per step."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Site:
    """A line of Python. Only the user's `own` lines have a number and their text; a library's are whole functions."""

    file: str
    function: str
    line: int = 0
    text: str = ""

    @property
    def is_own(self) -> bool:
        return self.line > 0


@dataclass(frozen=True)
class Stack:
    """`sites` are indexes into the profile's, the outermost first."""

    sites: tuple[int, ...]
    time_ms: float


@dataclass(frozen=True)
class Profile:
    """Attributes:
    stacks: Together they are the whole step.
    modules: The time of each torch module's own operators, and its calls. Its backward pass is an entry of its own.
    operator_calls: Per step. Their times are the variant's `operators_ms`.
    stages_mib: The peak of memory in each stage, in their order.
    held_mib: What each site allocated during the steps, and still held at the peak.
    """

    sites: list[Site]
    stacks: list[Stack]
    modules: dict[str, tuple[float, float]] = field(default_factory=dict)
    operator_calls: dict[str, float] = field(default_factory=dict)
    stages_mib: dict[str, float] = field(default_factory=dict)
    held_mib: list[tuple[int, float]] = field(default_factory=list)
