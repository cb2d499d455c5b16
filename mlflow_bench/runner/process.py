"""One worker (or one torchrun and its ranks) from start to end: its events, its time limit, its process tree."""

import json
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from mlflow_bench.errors import DiskFull, full_disk_interrupts
from mlflow_bench.home import home
from mlflow_bench.plan.model import VariantPlan
from mlflow_bench.probes.tree import descendants
from mlflow_bench.programs import last_lines, read_ends
from mlflow_bench.record.events import STEP_PREFIX, Beat, Event, Exit, Shared, from_record
from mlflow_bench.record.worker_jobs import PrepareJob, TrialJob
from mlflow_bench.redaction import copy_redacted, redact, secrets_known
from mlflow_bench.runner import checkouts, diagnosis, forking, guardian
from mlflow_bench.runner.context import Context
from mlflow_bench.runner.diagnosis import Ending
from mlflow_bench.temporary import usual_parent
from mlflow_bench.worker.channel import Link

TICK_S = 0.05
_COLLECT_EVERY_S = 0.25
_GRACE_S = 5.0  # From a worker's last word to its exit; a stray thread must not hold the benchmark up.
_SIGNAL_SPREAD_S = 0.2
_FLUSH_S = 2.0
_KEPT_BYTES = 2 * 2**20  # Of each end of a log.


class WorkerProcess:
    def __init__(self, context: Context, variant: VariantPlan, job: TrialJob | PrepareJob, output: Path) -> None:
        common, settings = context.plan.settings, variant.settings
        env = checkouts.environment_for(variant.commit)
        self._context = context
        self._output = output
        self._world_size = job.variant.settings.world_size if isinstance(job, TrialJob) else 1
        local_ranks = settings.nproc if self._world_size > 1 else 1
        first = common.node_rank * local_ranks if self._world_size > 1 else 0
        self._ranks = range(first, first + local_ranks)
        self._counts_output = isinstance(job, PrepareJob)
        self._mark = guardian.new_mark(context.mark)
        self._artifacts = Path(job.variant.artifacts) if isinstance(job, TrialJob) else None
        with full_disk_interrupts(usual_parent()):
            self.link = Link(job)
        self.events: list[Event] = []
        self.steps_done = 0
        self.ending: Ending | None = None
        self._offsets = dict.fromkeys(self._ranks, 0)
        self._passes = dict.fromkeys(self._ranks, 0)
        self._exits: dict[int, Exit] = {}
        self._output_bytes = 0
        self._last_read: tuple[list[int], str] = [], ""
        self._strays: set[psutil.Process] | None = None
        self._paused: set[psutil.Process] = set()
        self._progress_s = self._collected_s = time.monotonic()
        self._last_word_s: float | None = None
        self._process = context.forker.fork(self.link.folder, self._mark) or forking.spawn(
            forking.command(settings, common, self.link.folder, self._world_size),
            forking.environment(variant, common, self._world_size) | env,
            self.link,
            self._mark,
        )

    def advance(self, tick: Callable[[], None]) -> list[dict[str, Any]] | None:
        """Run until every rank has asked something, and return that; or until the end, and return None.

        Only time spent in here counts toward the time limit.
        """
        self._progress_s = time.monotonic()
        while self.ending is None:
            self.link.wait(TICK_S)
            if len(self.link.questions) == len(self._ranks):
                self._collect()
                return list(self.link.questions.values())
            self._context.check()
            tick()
            self._watch()
        return None

    def started(self) -> set[psutil.Process]:
        return guardian.marked(self._mark)

    def pause(self) -> None:
        """Stop the whole tree: a worker that merely waits still has threads that spin."""
        if self._strays is None:
            self._strays = self.started()
        self._signal_group(signal.SIGSTOP)
        self._paused = {*self._strays, *descendants(self._process.pid)}
        self._signal_paused(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal_paused(signal.SIGCONT)
        self._signal_group(signal.SIGCONT)

    def end(self, ending: Ending) -> None:
        """Leave no process, and keep what was reported and printed."""
        if self.ending is not None:
            return
        self.ending = ending
        try:
            self._end_processes(ending)
            self._collect()
            self._keep_output(ending)
        finally:
            self.link.close()

    def _end_processes(self, ending: Ending) -> None:
        tree = set(descendants(self._process.pid)) if self._process.returncode is None else set()
        try:
            if ending.status != "finished":
                # The workers get no say: a script might save a checkpoint, and `command` would start its next run.
                programs = tree | guardian.marked(self._mark)
                workers = {each for each in programs if each.pid in (self._process.pid, *self.link.pids.values())}
                guardian.ask_to_end(workers, signal.SIGKILL)
                if ending.cause == "timeout":  # At this, Python writes out what it has buffered, and where it hung.
                    guardian.ask_to_end(programs - workers, signal.SIGINT, _FLUSH_S)
                guardian.ask_to_end(programs - workers)
        finally:
            self._signal_group(signal.SIGKILL)
            guardian.ask_to_end(tree, signal.SIGKILL, 0)
            guardian.end_marked(self._mark)
            self._process.wait()

    def _keep_output(self, ending: Ending) -> None:
        """What the output gives away may also be in an artifact, where the worker did not know it for a secret."""
        try:
            with full_disk_interrupts(self._output.parent):
                self._output.parent.mkdir(parents=True, exist_ok=True)
                self._output.write_text(self._read_output(), encoding="utf-8")
                for path in self._artifacts.glob("*") if self._artifacts and secrets_known() else ():
                    if path.is_file():
                        copy_redacted(path, path)
        except DiskFull:
            if ending.status != "interrupted":
                raise

    def _conclude(self, ending: Ending) -> None:
        """A full disk is no fault of the variant's, so it interrupts the benchmark."""
        said = f"{ending.reason}\n{last_lines(self._read_output()[-4096:], 1)}"
        places = [self.link.folder.parent, home(), Path.cwd()]
        for _ in range(2):  # A worker that ended at once has yet to be accepted, and then heard.
            self.link.wait(0)
        disk = self.link.folder.parent if self.link.had_no_room else diagnosis.full_disk(said, places)
        if ending.status == "failed" and disk:
            self.end(Ending("interrupted"))
            raise DiskFull(disk)
        self.end(ending)

    def _watch(self) -> None:
        now_s = time.monotonic()
        code = self._process.poll()
        if code and code < 0:
            # A scheduler signals a job's processes one by one. That is an interruption, and no failure.
            time.sleep(_SIGNAL_SPREAD_S)
            self._context.check()
        if code is not None or self.link.closed or now_s - self._collected_s >= _COLLECT_EVERY_S:
            self._collect()
        leaving = len(self._exits) == len(self._ranks) or any(e.status != "finished" for e in self._exits.values())
        if leaving and self._last_word_s is None:
            self._last_word_s = now_s
        if code is not None or (self._last_word_s is not None and now_s - self._last_word_s > _GRACE_S):
            self._conclude(
                diagnosis.of_exit(
                    code, self._exits, self.link.closed, self._ranks, self._world_size, self._read_output()
                )
            )
        elif not leaving and now_s - self._progress_s > self._context.plan.settings.timeout:
            self._collect()
            if now_s > self._progress_s:
                self._end_hung()

    def _end_hung(self) -> None:
        stopped = set()
        for rank, pid in self.link.pids.items():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.status() == psutil.STATUS_STOPPED:
                    stopped.add(rank)
                process.send_signal(signal.SIGUSR2)
        time.sleep(0.3)
        stacks = {rank: (self.link.folder / f"stack-{rank}").read_text(errors="replace") for rank in self.link.pids}
        with suppress(OSError), (self.link.folder / "output").open("a", encoding="utf-8") as file:
            file.writelines(f"\nWhere rank {rank} was at the time limit:\n{stack}" for rank, stack in stacks.items())
        timeout_s = self._context.plan.settings.timeout
        self._conclude(diagnosis.of_hang(timeout_s, self._passes, stacks, stopped, self._world_size))

    def _collect(self) -> None:
        """Move new events to the journal. Steps are copied unparsed, as this may overlap a timed one."""
        self._collected_s = time.monotonic()
        for rank, offset in self._offsets.items():
            try:
                with open(f"{self.link.folder}/events-{rank}", "rb") as file:
                    file.seek(offset)
                    data = file.read()
            except FileNotFoundError:
                continue
            if data := data[: data.rfind(b"\n") + 1]:
                self._offsets[rank] += len(data)
                self._progress_s = self._collected_s
                self._take(rank, data.splitlines(keepends=True))
        if self._counts_output and (size := (self.link.folder / "output").stat().st_size) > self._output_bytes:
            self._output_bytes, self._progress_s = size, self._collected_s

    def _take(self, rank: int, lines: list[bytes]) -> None:
        steps = [line for line in lines if line.startswith(STEP_PREFIX)]
        self._context.journal.append_lines(b"".join(steps))
        self._passes[rank] += len(steps)
        if rank == self._ranks[0]:
            self.steps_done += len(steps)
        for line in lines:
            match event := None if line.startswith(STEP_PREFIX) else from_record(json.loads(line)):
                case Beat():
                    self._passes[rank] += event.at_barrier
                case Exit():
                    self._exits[rank] = event
                case Shared():
                    self.events.append(event)
                case Event():
                    self.events.append(event)
                    self._context.journal.append(event)

    def _read_output(self) -> str:
        """Read what the trial's programs printed, and then what it printed itself."""
        paths = (*sorted(self.link.folder.glob("log-*")), self.link.folder / "output")
        sizes = [path.stat().st_size for path in paths]
        if sizes != self._last_read[0]:  # Masking a long log takes a second.
            texts = []
            for path in paths:
                with path.open("rb") as file:
                    texts.append(read_ends(file, _KEPT_BYTES, _KEPT_BYTES))
            self._last_read = sizes, redact("\n".join(filter(None, texts)))
        return self._last_read[1]

    def _signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def _signal_paused(self, number: int) -> None:
        for process in self._paused:
            with suppress(psutil.Error):
                process.send_signal(number)
