"""Showing how far a benchmark is: a bar on a terminal, and plain lines elsewhere."""

import math
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from mlflow_bench.analysis.intervals import LOOKS
from mlflow_bench.plan.model import Plan, VariantPlan
from mlflow_bench.redaction import redact
from mlflow_bench.runner.diagnosis import Ending

_DRAW_EVERY_S = 1.0
_LINE_EVERY_S = 60.0


def say(text: str) -> None:
    with suppress(OSError):  # The terminal may be gone, and the results are still to be stored.
        print(redact(text), file=sys.stderr, flush=True)


class Progress:
    """Draws only when the runner calls it: a thread of its own would run during timed steps."""

    def __init__(self, plan: Plan) -> None:
        self._settings = plan.settings
        self._names = {v.id: ", ".join(filter(None, [c.label, v.name])) for c in plan.cases for v in c.variants}
        self._cases = {v.id: index for index, case in enumerate(plan.cases) for v in case.variants}
        self._rounds_done: dict[int, int] = {}
        self._until = 0
        self._most: int | None = None
        self._steps_share: dict[int, float] = {}
        # By case: the trials that have finished, and the seconds that they took.
        self._trials: Counter[int] = Counter()
        self._spent_s: dict[int, float] = {}
        self._since_s: float | None = None
        self._trying: str | None = None
        self._end_s = self._soft_end_s = math.inf
        self._shown_s = time.monotonic()
        self._live = None
        if sys.stderr.isatty():
            self._live = Live(console=Console(stderr=True), auto_refresh=False, transient=True)

    def begin(self, end_s: float = math.inf) -> None:
        """`end_s` is when the time limit is reached."""
        self._end_s = end_s
        if self._live:
            self._live.start()

    def close(self) -> None:
        if self._live:
            with suppress(OSError):
                self._live.stop()

    say = staticmethod(say)

    def expect(
        self, racing: Sequence[int], done: int, until: int, most: int | None, soft_end_s: float = math.inf
    ) -> None:
        """These variants go on after `done` rounds, up to the look at `until`, and to `most` rounds if that is known.

        The first look after the time `soft_end_s` is the last.
        """
        self._rounds_done = dict.fromkeys(racing, done)
        self._until, self._most, self._soft_end_s = until, most, soft_end_s

    def trying(self, variant: VariantPlan, value: str) -> None:
        """A trial of the search for the largest value, which is no round."""
        self._trying = f"trying {value}"
        if self._live:
            self._show(variant, 0, "starting")

    def tried(self, variant: VariantPlan, outcome: str) -> None:
        self.say(f"{self._trying}  {self._names[variant.id]}: {outcome}")
        self._trying = self._since_s = None
        self._steps_share.pop(variant.id, None)

    def starting(self, variant: VariantPlan, round: int, doing: str = "starting") -> None:
        if self._since_s is None:
            self._since_s = time.monotonic()
        self._show(variant, round, doing)

    def working(self, variant: VariantPlan, round: int, steps_done: int) -> None:
        warmup, steps = variant.settings.warmup, variant.settings.steps
        self._steps_share[variant.id] = min(steps_done / (warmup + steps), 1)
        if time.monotonic() - self._shown_s >= (_DRAW_EVERY_S if self._live else _LINE_EVERY_S):
            measuring = steps_done > warmup
            self._show(variant, round, f"step {min(steps_done - warmup, steps)}/{steps}" if measuring else "setting up")

    def ended(self, variant: VariantPlan, ending: Ending) -> None:
        self._steps_share.pop(variant.id, None)
        case, now_s = self._cases[variant.id], time.monotonic()
        if ending.status == "finished":
            self._trials[case] += 1
            self._spent_s[case] = (
                self._spent_s.get(case, 0.0) + now_s - (now_s if self._since_s is None else self._since_s)
            )
            if variant.id in self._rounds_done:
                self._rounds_done[variant.id] += 1
        elif ending.status in ("failed", "skipped"):
            self._rounds_done.pop(variant.id, None)
            self.say(f"{self._names[variant.id]} {ending.status}: {ending.reason}")
        self._since_s = now_s

    def _time_left(self, now_s: float, under_way: float) -> str | None:
        """Each case goes on at its own pace, and one that has not run yet at the mean of the others'."""
        running_s = now_s - (now_s if self._since_s is None else self._since_s)
        paces_s = {case: self._spent_s[case] / trials for case, trials in self._trials.items()}
        if not (self._rounds_done and (paces_s or under_way > 0.5)):
            return None
        usual_s = sum(paces_s.values()) / len(paces_s) if paces_s else running_s / under_way

        def left_s(rounds: int) -> float:
            own = ((rounds - done, paces_s.get(self._cases[n], usual_s)) for n, done in self._rounds_done.items())
            return sum((trials + self._settings.profile) * pace_s for trials, pace_s in own) - running_s

        if now_s + left_s(self._until) > self._end_s:
            return f"about {_duration(self._end_s - now_s)} left"
        if self._most is None:
            return f"about {_duration(left_s(self._until))} to the next look"
        if self._most == self._until:
            return f"about {_duration(left_s(self._most))} left"
        ahead = [left_s(rounds) for rounds in LOOKS if self._until <= rounds <= self._most]
        most_s = next((each for each in ahead if now_s + each >= self._soft_end_s), ahead[-1])
        return f"at most {_duration(min(most_s, self._end_s - now_s))} left"

    def _show(self, variant: VariantPlan, round: int, doing: str) -> None:
        self._shown_s = now_s = time.monotonic()
        under_way = 0.0 if self._trying else sum(self._steps_share.values())
        which = f"round {round + 1}"
        if self._until and round == self._until:
            which = "profile"
        elif self._until == self._settings.rounds or self._most == self._until < LOOKS[0]:
            which += f"/{self._until}"
        elif self._until:
            which += f", look at {self._until}"
            which += f", {len(self._rounds_done)} of {len(self._names)} in the race" if len(self._names) > 2 else ""
        line = f"{self._trying or which}  {self._names[variant.id]}: {doing}"
        if not self._trying and (left := self._time_left(now_s, under_way)):
            line += f"  ({left})"
        if self._live is None:
            self.say(line)
            return
        bar = ProgressBar(
            self._until * len(self._rounds_done) or 1, sum(self._rounds_done.values()) + under_way, width=24
        )
        row = Table.grid(padding=(0, 2))
        row.add_row(bar, Text(redact(line), no_wrap=True))
        with suppress(OSError):
            self._live.update(row, refresh=True)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
