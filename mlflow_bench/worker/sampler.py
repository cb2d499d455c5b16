"""Finding which lines a thread spends its time on, by sampling its stack from another thread."""

from __future__ import annotations

import linecache
import os
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dis import opmap
from functools import cache
from itertools import groupby
from pathlib import Path
from types import CodeType, FrameType
from typing import TypeVar

from mlflow_bench.record.profile import Site
from mlflow_bench.worker.loading import is_users
from mlflow_bench.worker.torch_trace import Node

K = TypeVar("K")
Frames = tuple[tuple[CodeType, int], ...]
Stacks = dict[tuple[Site, ...], float]

_INTERVAL_S = 0.0005
_MOST_SAMPLES_KEPT = 200_000
_LONGEST_TEXT = 200
_NEARBY_LINES = 10
_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_FIRST_FOLDER = Path.cwd()  # A script may change it, as Hydra does.
# They stand between any two modules, and say nothing.
_PLUMBING = {"_call_impl", "_wrapped_call_impl", "inner", "wrapper", "_fn", "decorate_context", "decorate_autocast"}


class Sampler:
    """Its clock runs only while it is on. Each sample stands for the time on that clock since the last one."""

    def __init__(self) -> None:
        self.steps = 0
        self._times_ns: Counter[Frames] = Counter()
        self._steps_of: dict[tuple[CodeType, int], set[int]] = defaultdict(set)
        self.samples: list[tuple[int, Frames]] = []
        self._thread = threading.get_ident()
        self._on = threading.Event()
        self._counted_ns = self._before_ns = 0
        self._since_ns: int | None = None
        # Python code lets another thread run only this often.
        sys.setswitchinterval(_INTERVAL_S)
        threading.Thread(target=self._run, name="mlflow_bench sampler", daemon=True).start()

    def switch(self, on: bool) -> None:
        since_ns, self._since_ns = self._since_ns, None
        self._before_ns += time.perf_counter_ns() - since_ns if since_ns else 0
        (self._on.set if on else self._on.clear)()
        self._since_ns = time.perf_counter_ns() if on else None

    def forget(self) -> None:
        self._times_ns, self._steps_of, self.samples = Counter(), defaultdict(set), []
        self.steps = self._counted_ns = self._before_ns = 0

    def stacks(self, followed: Stacks) -> Stacks:
        """In ms per step. `followed` are the times of the user's lines in other steps, which are exact but inflated."""
        scale = self._before_ns / max(self._times_ns.total(), 1) / self.steps / 1e6
        stacks = summed((sites_of(frames), scale * ns) for frames, ns in self._times_ns.items())
        regular = {_site(*frame) for frame, steps in self._steps_of.items() if 2 * len(steps) > self.steps}
        return summed(_moved_back(stacks, _by_line(followed), regular))

    def _run(self) -> None:
        while self._on.wait():
            time.sleep(_INTERVAL_S)
            if since_ns := self._since_ns:
                frames = _frames(sys._current_frames()[self._thread])
                now_ns = self._before_ns + time.perf_counter_ns() - since_ns
                self._times_ns[frames] += now_ns - self._counted_ns
                self._steps_of[frames[-1]].add(self.steps)
                self._counted_ns = now_ns
                if len(self.samples) < _MOST_SAMPLES_KEPT:
                    self.samples.append((time.time_ns(), frames))


def _moved_back(
    stacks: Stacks, followed: dict[Site, float], regular: set[Site]
) -> Iterator[tuple[tuple[Site, ...], float]]:
    """Python lets a sample be taken only at a call or at the end of a loop, so `x in long_list` shows on a later line.

    A line that always gets samples, and takes far less time when it is followed, hands them to one before it.
    """
    sampled = _by_line(stacks)
    for sites, ms in stacks.items():
        if sites and (line := sites[-1]) in regular and line.is_own and sampled[line] > 3 * followed.get(line, 0.0):
            earlier = [
                each
                for each, exact_ms in followed.items()
                if (each.file, each.function) == (line.file, line.function)
                and 0 < line.line - each.line <= _NEARBY_LINES
                and exact_ms - sampled.get(each, 0.0) > sampled[line] / 3
            ]
            if earlier:
                own_ms = ms * followed.get(line, 0.0) / sampled[line]
                yield (*sites[:-1], max(earlier, key=lambda each: each.line)), ms - own_ms
                ms = own_ms
        yield sites, ms


def _by_line(stacks: Stacks) -> dict[Site, float]:
    own = (([each for each in sites if each.is_own], ms) for sites, ms in stacks.items())
    return summed((lines[-1], ms) for lines, ms in own if lines)


def _frames(innermost: FrameType) -> Frames:
    # A function that has only just been entered has done none of the work.
    is_entering = innermost.f_code.co_code[innermost.f_lasti] == opmap.get("RESUME")
    frame = innermost.f_back if is_entering and innermost.f_back else innermost
    found = [(frame.f_code, frame.f_lineno or _line_before(frame))]
    while frame.f_back:
        frame = frame.f_back
        found.append((frame.f_code, frame.f_lineno or _line_before(frame)))
    return tuple(reversed(found))


def _line_before(frame: FrameType) -> int:
    """The jump at the end of a loop may have no line."""
    lines = [line for start, _, line in frame.f_code.co_lines() if line and start <= frame.f_lasti]
    return lines[-1] if lines else frame.f_code.co_firstlineno


@cache
def is_own(file: str) -> bool:
    """A built-in workload's code counts as the user's, unless all it does is run theirs."""
    is_built_in = file.startswith(f"{_PACKAGE}workloads/") and not file.startswith(f"{_PACKAGE}workloads/script/")
    return is_built_in or is_users(file)


def sites_of(frames: Frames) -> tuple[Site, ...]:
    sites = (
        _site(code, line)
        for code, line in frames
        if is_own(code.co_filename) or not (code.co_filename.startswith(_PACKAGE) or code.co_name in _PLUMBING)
    )
    return tuple(site for site, _ in groupby(sites))


def node_sites(node: Node) -> tuple[Site, ...]:
    frames = []
    while node:
        frames.append((node[1], node[2] or node[1].co_firstlineno))
        node = node[0]
    return sites_of(tuple(reversed(frames)))


def _site(code: CodeType, line: int) -> Site:
    line = line if is_own(code.co_filename) else 0
    # A comprehension or a lambda is a function of its own, on a line of the function around it.
    function = getattr(code, "co_qualname", code.co_name).replace(".<locals>", "").partition(".<")[0]
    if function.startswith("<"):
        function = "<module>"
    text = linecache.getline(code.co_filename, line).strip()[:_LONGEST_TEXT] if line else ""
    return Site(_file_name(code.co_filename), function, line, text)


@cache
def _file_name(file: str) -> str:
    """The same name at every commit: the path in the repository, or else from the first folder."""
    for mark in ("/site-packages/", "/dist-packages/"):
        if mark in file:
            return file.rpartition(mark)[2]
    if not is_users(file):
        return file.removeprefix(_PACKAGE) if file.startswith(_PACKAGE) else os.path.basename(file)
    path = Path(_FIRST_FOLDER, file)
    top = next((each for each in path.parents if (each / ".git").exists()), _FIRST_FOLDER)
    return str(path.relative_to(top)) if path.is_relative_to(top) else os.path.join(*path.parts[-2:])


def summed(pairs: Iterable[tuple[K, float]]) -> dict[K, float]:
    sums: dict[K, float] = {}
    for key, value in pairs:
        sums[key] = sums.get(key, 0.0) + value
    return sums
