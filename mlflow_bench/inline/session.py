"""`track`: one block of the user's code as a benchmark of one round."""

import inspect
import os
import socket
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import TracebackType
from typing import Any

from mlflow_bench.errors import Refusal
from mlflow_bench.inline import exchange
from mlflow_bench.inline.exchange import Exchange, Place, RankReport, find_place
from mlflow_bench.inline.guard import Guard, GuardedWriter, explain, say
from mlflow_bench.inline.handover import destination, hand_over
from mlflow_bench.inline.loop import OpenLoop
from mlflow_bench.inline.sampling import Sampler
from mlflow_bench.inline.tracked_trial import LOOP_SETTINGS, TrackedTrial
from mlflow_bench.plan.options import RawValue, coerce
from mlflow_bench.plan.vocabulary import SETTINGS, TRIAL_SETTINGS
from mlflow_bench.record.events import (
    End,
    Environment,
    Header,
    PlannedVariant,
    RoundEnd,
    Status,
    Tracked,
    TrialEnd,
    TrialStart,
    Warned,
)
from mlflow_bench.record.settings import Settings
from mlflow_bench.record.worker_jobs import VisibleSettings
from mlflow_bench.results.journal import read_journal
from mlflow_bench.results.layout import Layout, new_layout
from mlflow_bench.runner.header import build_header
from mlflow_bench.temporary import TemporaryFolder
from mlflow_bench.worker import environment
from mlflow_bench.worker.trial import Skipped

DEFAULT_STEPS = 10_000
# How long rank 0 waits for the other ranks. After an exception they may be waiting for it in turn.
_FOR_RANKS_S = 60.0
_FOR_RANKS_AFTER_ERROR_S = 3.0
_LONGEST_NAME = 200


@dataclass(frozen=True)
class TrackOptions:
    """`steps` is None where the user gave none. `caller` is the file whose commit is recorded."""

    name: str
    variant: str
    warmup: int
    steps: int | None
    params: Mapping[str, object]
    settings: Settings
    wait_s: float
    caller: str


def check(
    name: str, variant: str, warmup: int, steps: int | None, params: Any, wait: float, **settings: Any
) -> TrackOptions:
    for what, text in (("name", name), ("variant", variant)):
        if not (isinstance(text, str) and text.strip() and len(text) <= _LONGEST_NAME):
            raise Refusal(f"track's {what} must be text of 1 to {_LONGEST_NAME} characters, not {text!r:.80}")
    if params is not None and not isinstance(params, Mapping):
        raise Refusal(f"track's params must be a mapping, not {type(params).__name__}; try params=vars(...)")
    if not (isinstance(wait, (int, float)) and 0 <= wait <= 86_400):
        raise Refusal(f"track's wait must be 0 to 86,400 seconds, not {wait!r}")

    def typed(setting: str, value: object) -> Any:
        return coerce((SETTINGS | TRIAL_SETTINGS)[setting], RawValue(value, "track"))

    return TrackOptions(
        name=name.strip(),
        variant=variant.strip(),
        warmup=typed("warmup", warmup),
        steps=None if steps is None else typed("steps", steps),
        params={str(key): value for key, value in (params or {}).items()},
        settings=Settings(rounds=1, **{setting: typed(setting, value) for setting, value in settings.items()}),
        wait_s=wait,
        caller=_caller(),
    )


def _caller() -> str:
    """A notebook's cell has no file, so it stands for an uncommitted one in the current folder."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("mlflow_bench.inline."):
        frame = frame.f_back
    return str((frame and frame.f_globals.get("__file__")) or Path("notebook").absolute())


def track(
    name: str,
    *,
    warmup: int = 3,
    steps: int | None = None,
    params: Mapping[str, object] | None = None,
    variant: str = "default",
    sensors: str = "auto",
    energy_window: float = 5.0,
    watts_per_core: float | None = None,
    run_name: str | None = None,
    offline: bool = False,
    wait: float = 300,
) -> "Session":
    """Measure a loop of your own, and log it under the active MLflow run, or as a new one.

        with mlflow_bench.track("my-training", warmup=2) as trial:
            for step, batch in trial.over(loader):
                ...

    Only this call raises, for a wrong argument. Inside the block, a problem of ours is a warning.

    Args:
        name: What `history` knows these runs by.
        warmup: The first steps, which are left out of every figure.
        steps: The most steps to measure; by default 10,000. Later ones run as if we were not there.
        params: What makes runs comparable, such as the batch size. They join the fingerprint.
        variant: The child run's name.
        sensors, energy_window, watts_per_core, run_name, offline: As for `mlflow-bench run`.
        wait: The most seconds that the end of the block waits for the upload, which then goes on by itself.
    """
    settings = {"sensors": sensors, "energy_window": energy_window, "watts_per_core": watts_per_core}
    return Session(check(name, variant, warmup, steps, params, wait, run_name=run_name, offline=offline, **settings))


class Session:
    """What `track` returns: a context manager, for one use, that gives the trial."""

    def __init__(self, options: TrackOptions) -> None:
        self.options = options
        self.guard = Guard()
        self._place = Place()
        with self.guard:
            self._place = find_place()
        self._writer = GuardedWriter(self.guard, self._place.rank)
        self._layout = new_layout()
        self._scratch: TemporaryFolder | None = None
        self._sampler: Sampler | None = None
        self._exchange: Exchange | None = None
        self._destination = Tracked(uri=None)
        self._pid: int | None = None
        self._closed = False
        steps = options.steps or DEFAULT_STEPS
        self.loop = OpenLoop(self._writer.emit, self.guard, options.warmup, steps, endless=options.steps is None)
        self.trial = TrackedTrial(
            self.loop,
            options.variant,
            VisibleSettings(steps=steps, warmup=options.warmup, schedule="tracked"),
            artifacts=self._layout.artifacts(0) / "round-0",
            folder=Path(),
            rank=self._place.rank,
            local_rank=self._place.local_rank,
        )
        self.trial.world_size = self._place.world_size

    def __enter__(self) -> TrackedTrial:
        if self._pid is not None:
            raise Refusal("what track() returns serves one block; call track() again for the next")
        self._pid = os.getpid()
        with self.guard:
            try:
                self._open()
            except Refusal as refusal:
                self.guard.fail(refusal)
        return self.trial

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> bool:
        self.close(error)
        return isinstance(error, Skipped)

    def close(self, error: BaseException | None) -> None:
        """A forked process that leaves the block must not end its parent's journal."""
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        try:
            self._conclude(error)
        except Exception as problem:
            say(f"warning: {self.options.name} could not be stored: {explain(problem)}")
        finally:
            self._writer.close()
            if self._scratch:
                self._scratch.close()

    def _open(self) -> None:
        options, writer, rank = self.options, self._writer, self._place.rank
        self._exchange = Exchange(options.name, self._place, self.guard)
        self._scratch = TemporaryFolder()
        self.trial.folder = self._scratch.path
        if rank:
            self._layout = Layout(self._scratch.path / ".rank")
            self.trial._artifacts = self._layout.artifacts(0)
            writer.open(self._layout.journal)
        else:
            header = self._header()
            writer.open(self._layout.journal)
            writer.append(header)
            writer.append(TrialStart(variant=0, round=0, host=socket.gethostname(), at=time.time()))
            # Nothing can repeat this round, so `sync` is to send its steps even if the process is killed.
            writer.append(RoundEnd(trials=[0]))
            writer.emit(Environment(environment.facts(), environment.packages()))
        self.guard.record = lambda message: writer.emit(Warned(message))
        self.trial.effective(**options.params)
        self._sampler = Sampler(self.loop, rank, options.settings.sensors, options.settings.energy_window)
        self.loop.on_first_step, self.loop.on_measuring = self._look_around, self._sampler.start
        self._look_around()

    def _header(self) -> Header:
        """One case, one variant and one round. The steps and ranks that there were in the end replace these."""
        options = self.options
        planned = LOOP_SETTINGS | {"warmup": options.warmup}
        variant = PlannedVariant(id=0, name=options.variant, named=True, params={}, settings=planned)
        header = build_header(
            self._layout,
            options.name,
            Settings.from_stored(vars(options.settings) | {"schedule": "tracked", "timeout": None}),
            [{"label": "", "values": {}, "variants": [variant]}],
            # How long a loop runs is seldom the same twice, and changes no figure per step.
            fingerprint_ignores=["steps"],
            file=options.caller,
            command=sys.orig_argv,
        )
        return replace(header, tracked=True, provenance=header.provenance | {"tracked": "true"})

    def _look_around(self) -> None:
        """The user's run and process group may begin before the block or inside it, and end inside it too."""
        if self._exchange:
            self._exchange.announce()
        if self._place.rank:
            return
        now = destination()
        settled = self._destination.joined and (self.loop.done or not now.joined)
        if not settled and now != self._destination:
            self._destination = now
            self._writer.append(now)

    def _conclude(self, error: BaseException | None) -> None:
        self.loop.close()
        if self._sampler is None or self._exchange is None:
            return
        with self.guard:
            self._look_around()
        probes = None
        with self.guard:
            probes = self._sampler.close()
        status, reason = self._ending(error)
        own = RankReport(self._place.rank, socket.gethostname(), self.loop.measured, status, reason, probes)
        if self._place.rank:
            self._exchange.send(replace(own, events=list(read_journal(self._layout.journal))).to_json())
            return
        others = self._exchange.collect(_FOR_RANKS_S if status == "finished" else _FOR_RANKS_AFTER_ERROR_S)
        self._end_journal([own, *map(RankReport.from_json, others)])
        options = self.options
        if options.settings.offline:
            say("it is not in MLflow; `mlflow-bench sync` delivers it")
        else:
            say(hand_over(self._layout, self._destination, options.wait_s))

    def _ending(self, error: BaseException | None) -> tuple[Status, str | None]:
        left_in_order = isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
        if isinstance(error, Skipped):
            return "skipped", str(error)
        if isinstance(error, KeyboardInterrupt):
            return "interrupted", f"interrupted after {self.loop.measured} measured steps"
        if error is not None and not left_in_order:
            return "failed", explain(error)
        if self.guard.fault:
            return "failed", self.guard.fault
        if not self.loop.measured and not self._place.rank:
            return "failed", (
                f"no step was measured: {self.loop.done} ended, and warmup is {self.options.warmup}; "
                "lower warmup, or take more steps with trial.over(...)"
            )
        return "finished", None

    def _end_journal(self, reports: list[RankReport]) -> None:
        writer, options = self._writer, self.options
        if options.steps is None and self.loop.passes > self.loop.done and self.loop.measured == DEFAULT_STEPS:
            self.guard.warn(f"only the first {DEFAULT_STEPS:,} steps were measured; track(steps=...) sets that")
        for event in exchange.merge(reports, self._place.world_size):
            if isinstance(event, Warned) and event.rank == 0:
                self.guard.warn(event.message)
            else:
                writer.append(event)
        with self.guard:
            writer.emit(Environment(environment.facts()))
        status, reason = exchange.ending(reports)
        writer.append(TrialEnd(status, reason, time.time()))
        writer.append(End("interrupted" if status == "interrupted" else "finished", time.time()))
        writer.close()
        self.trial._benchmark = self._layout.folder
        how = f"{status}: {reason}" if reason else f"measured {self.loop.measured:,} steps"
        say(f"{options.name} {how}; its journal is in {self._layout.folder}")
