"""Charging what torch's profiler recorded to the Python lines and the modules that were running at the time.

The profiler itself knows only functions, and the user's script may be one long loop.
"""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from time import time_ns
from types import CodeType, FrameType
from typing import Any, Generic, TypeVar

T = TypeVar("T")
# A frame of the user's: the one that called it, its code and its line.
Node = tuple[Any, CodeType, int] | None
Event = dict[str, Any]

# After so many moments only the longer ones are kept, which include all that call torch.
_MOST_MOMENTS = 1_000_000
_BRIEF_NS = 5_000
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_BACKWARD = "autograd::engine::evaluate_function"
_WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Timeline(Generic[T]):
    """A value that changes at given times, in ns since the epoch."""

    def __init__(self) -> None:
        self.times_ns: list[int] = []
        self.values: list[T | None] = []

    def change(self, value: T | None, at_ns: int) -> None:
        self.times_ns.append(at_ns)
        self.values.append(value)

    def forget_last(self) -> None:
        self.values[-1] = None
        if self.values[-2] is None:
            del self.values[-1], self.times_ns[-1]

    def at(self, at_ns: float) -> T | None:
        place = bisect_right(self.times_ns, at_ns)
        return self.values[place - 1] if place else None

    def between(self, start_ns: int, end_ns: int) -> Iterator[tuple[T | None, int]]:
        """Each value, and for how long it held."""
        place = bisect_right(self.times_ns, start_ns)
        while start_ns < end_ns:
            until_ns = min(self.times_ns[place], end_ns) if place < len(self.times_ns) else end_ns
            yield self.values[place - 1] if place else None, until_ns - start_ns
            start_ns, place = until_ns, place + 1


class Follower:
    """Notes when this thread changes its line of the user's code, or its torch module.

    It uses no module hook, which would make compiled code compile again.
    """

    def __init__(self, torch: Any, is_own: Callable[[str], bool]) -> None:
        self.lines: Timeline[Node] = Timeline()
        self.modules: Timeline[str] = Timeline()
        self.calls: Counter[str] = Counter()
        self._is_own = is_own
        self._module_call = torch and torch.nn.Module._call_impl.__code__
        self._names: dict[int, str] = {}
        self._node: Node = None
        self._module: str | None = None

    def start(self) -> None:
        frames: list[FrameType] = []
        frame: FrameType | None = sys._getframe()
        while frame:
            frames += [frame] if self._is_own(frame.f_code.co_filename) else []
            frame = frame.f_back
        for frame in reversed(frames):
            frame.f_trace = self._follow_lines(frame)
        sys.settrace(self._called)

    def stop(self) -> None:
        sys.settrace(None)

    def _called(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if code is self._module_call:
            return self._follow_module(frame)
        return self._follow_lines(frame) if self._is_own(code.co_filename) else None

    def _follow_lines(self, frame: FrameType) -> Any:
        caller, code, lines = self._node, frame.f_code, self.lines

        def moved(frame: FrameType, event: str, argument: Any) -> Any:
            self._node = caller if event == "return" else (caller, code, frame.f_lineno)
            now_ns = time_ns()
            if len(lines.values) > _MOST_MOMENTS and now_ns - lines.times_ns[-1] < _BRIEF_NS:
                lines.forget_last()
            lines.change(self._node, now_ns)
            return moved

        return moved(frame, "line", None)

    def _follow_module(self, frame: FrameType) -> Any:
        caller, module = self._module, frame.f_locals["self"]
        if id(module) not in self._names:
            self._names |= {key: name for key, name in _names(module) if key not in self._names}
        name = self._module = self._names[id(module)]
        self.calls[name] += 1
        self.modules.change(name, time_ns())
        frame.f_trace_lines = False

        def returned(frame: FrameType, event: str, argument: Any) -> Any:
            if event == "return":
                self._module = caller
                self.modules.change(caller, time_ns())
            return returned

        return returned


def _names(root: Any) -> Iterator[tuple[int, str]]:
    """The layers of a list of like layers share a name, as in `blocks.*.mlp`."""
    for path, module in root.named_modules():
        parts = ["*" if part.isdigit() else part for part in path.split(".") if part and part not in _WRAPPERS]
        kind = type(module).__name__
        yield id(module), f"{'.'.join(parts)} ({kind})" if parts else kind


@dataclass
class Charges:
    """Over all traced steps. On a GPU the times are its own.

    Attributes:
        forward_ns, backward_ns: By module.
        gradients_ns: By the line that ran a backward pass, and then by the line whose gradient was computed.
        busy_ns, idle_ns: By the line that launched the GPU's work, and by the one that ran while it had none.
    """

    operators_ns: Counter[str] = field(default_factory=Counter)
    operator_calls: Counter[str] = field(default_factory=Counter)
    forward_ns: Counter[str] = field(default_factory=Counter)
    backward_ns: Counter[str] = field(default_factory=Counter)
    gradients_ns: dict[Node, Counter[Node]] = field(default_factory=lambda: defaultdict(Counter))
    busy_ns: Counter[Node] = field(default_factory=Counter)
    idle_ns: Counter[Node] = field(default_factory=Counter)
    held_bytes: Counter[Node] = field(default_factory=Counter)


@dataclass
class _Operator:
    """`backward_of` is the sequence number of the forward operator whose gradient it helps to compute."""

    name: str
    start_ns: int
    end_ns: int
    own_ns: int
    backward_of: int | None
    sequence: int | None


def charge(trace: dict[str, Any], follower: Follower, timed: Timeline[bool], *, on_gpu: bool) -> Charges:
    """`trace` is a Chrome trace from torch. Only what happened while `timed` was true counts."""
    by_kind: dict[str, list[Event]] = defaultdict(list)
    for event in trace["traceEvents"]:
        if "ts" in event and event.get("ph") in ("X", "i"):
            start_ns = trace.get("baseTimeNanoseconds", 0) + round(1000 * float(event["ts"]))
            event |= {"start_ns": start_ns, "end_ns": start_ns + round(1000 * event.get("dur", 0))}
            by_kind["memory" if event["name"] == "[memory]" else event.get("cat", "")].append(event)
    charges = Charges(held_bytes=_held_at_peak(by_kind["memory"], follower.lines, on_gpu))
    operators = {key: each for key, each in _operators(by_kind["cpu_op"]) if timed.at(each.start_ns)}
    # An operator that needs no gradient has the number of the next one that does, so the last one holds.
    made_ns = {
        each.sequence: (each.start_ns + each.end_ns) // 2
        for each in sorted(operators.values(), key=lambda each: each.start_ns)
        if each.sequence is not None and each.backward_of is None
    }

    def add(name: str, operator: _Operator | None, at_ns: int, length_ns: int) -> Node:
        """Charge the time, and return the line that caused it."""
        charges.operators_ns[name] += length_ns
        line = follower.lines.at(at_ns)
        if operator is None or operator.backward_of is None:
            charges.forward_ns[follower.modules.at(at_ns) or ""] += length_ns
            return line
        then_ns = made_ns.get(operator.backward_of, 0)
        charges.backward_ns[follower.modules.at(then_ns) or ""] += length_ns
        maker = follower.lines.at(then_ns)
        cause = (line, *maker[1:]) if maker and maker != line else line
        charges.gradients_ns[line][cause] += length_ns
        return cause

    for each in operators.values():
        charges.operator_calls[each.name] += 1
        if not on_gpu:
            add(each.name, each, (each.start_ns + each.end_ns) // 2, each.own_ns)
    if on_gpu:
        launches = {each["args"].get("correlation"): each for each in by_kind["cuda_runtime"] + by_kind["cuda_driver"]}
        busy: Timeline[bool] = Timeline()
        until_ns = 0
        for kernel in sorted((each for kind in _ON_GPU for each in by_kind[kind]), key=lambda each: each["start_ns"]):
            launched_ns = launches.get(kernel["args"].get("correlation"), kernel)["start_ns"]
            if timed.at(launched_ns):
                operator = operators.get(kernel["args"].get("External id"))
                charges.operator_calls[kernel["name"]] += operator is None
                name = operator.name if operator else kernel["name"]
                line = add(name, operator, launched_ns, kernel["end_ns"] - kernel["start_ns"])
                # Kernels on several streams overlap, and that time passes only once.
                if kernel["end_ns"] > (from_ns := max(kernel["start_ns"], until_ns)):
                    until_ns = kernel["end_ns"]
                    charges.busy_ns[line] += until_ns - from_ns
                    busy.change(True, from_ns)
                    busy.change(False, until_ns)
        charges.idle_ns = time_by_line(follower.lines, timed, busy)
    return charges


def _operators(events: list[Event]) -> Iterator[tuple[Any, _Operator]]:
    """Each by its id, with its time less that of the operators that it called."""
    running: dict[Any, list[_Operator]] = defaultdict(list)
    for place, event in enumerate(sorted(events, key=lambda each: (each["start_ns"], -each["end_ns"]))):
        callers, start_ns, end_ns = running[event["tid"]], event["start_ns"], event["end_ns"]
        while callers and callers[-1].end_ns <= start_ns:
            callers.pop()
        sequence, backward_of = event["args"].get("Sequence number"), None
        if callers:
            callers[-1].own_ns -= min(end_ns, callers[-1].end_ns) - start_ns
            backward_of = callers[-1].backward_of
        if event["name"].startswith(_BACKWARD):
            backward_of = -1 if sequence is None else sequence
        name = event["name"].removeprefix(f"{_BACKWARD}: ")
        callers.append(_Operator(name, start_ns, end_ns, end_ns - start_ns, backward_of, sequence))
        yield event["args"].get("External id", -place), callers[-1]


def time_by_line(lines: Timeline[Node], timed: Timeline[bool], busy: Timeline[bool]) -> Counter[Node]:
    """How long each line ran, in ns, while `timed` was true and `busy` was not."""
    found: Counter[Node] = Counter()
    for is_timed, at_ns, end_ns in zip(timed.values, timed.times_ns, timed.times_ns[1:], strict=False):
        for is_busy, length_ns in busy.between(at_ns, end_ns) if is_timed else ():
            for node, spent_ns in () if is_busy else lines.between(at_ns, at_ns + length_ns):
                found[node] += spent_ns
            at_ns += length_ns
    return found


def _held_at_peak(events: list[Event], lines: Timeline[Node], on_gpu: bool) -> Counter[Node]:
    events = sorted(
        (each for each in events if bool(each["args"]["Device Type"]) == on_gpu), key=lambda e: e["start_ns"]
    )
    totals = list(accumulate(each["args"]["Bytes"] for each in events))
    # Of equal peaks the last, by when all that a step keeps for the next has been seen being allocated.
    peak = max(range(len(totals)), key=lambda place: (totals[place], place), default=-1)
    live: dict[int, Event] = {}
    for event in events[: peak + 1]:
        if event["args"]["Bytes"] > 0:
            live[event["args"]["Addr"]] = event
        else:
            live.pop(event["args"]["Addr"], None)
    held: Counter[Node] = Counter()
    for event in live.values():
        held[lines.at(event["start_ns"])] += event["args"]["Bytes"]
    return held
