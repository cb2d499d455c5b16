"""A benchmark's jobs, as its journal and Slurm know them."""

import time
from collections import Counter
from collections.abc import Callable

from mlflow_bench.cluster import slurm
from mlflow_bench.cluster.config import SlurmConfig
from mlflow_bench.cluster.gathering import CaseLayout, Gatherer
from mlflow_bench.cluster.slurm import explain
from mlflow_bench.record.events import End, Header, JobEnd, JobSubmitted, Resumed
from mlflow_bench.results.completed import Completed, read_completed
from mlflow_bench.results.journal import Journal, read_journal
from mlflow_bench.results.layout import Layout


class JobTracker:
    """Whoever has the journal open may take them over.

    Attributes:
        open: By case, the name of each job that is not yet known to be over and gathered.
        failures: Why jobs failed, or were rejected, while we watched.
        new_rounds: How many rounds we gathered.
    """

    def __init__(self, layout: Layout, journal: Journal, say: Callable[[str], None]) -> None:
        self.open: dict[int, str] = {}
        self.failures: list[str] = []
        self.new_rounds = 0
        self._layout = layout
        self._journal = journal
        self._say = say
        self._gatherer = Gatherer(layout, journal)
        self._attempts: Counter[int] = Counter()
        self._shown: dict[int, slurm.Queued] = {}
        self._cancelled: set[str] = set()
        self._has_ended = False
        for event in read_journal(layout.journal, steps=False):
            match event:
                case Header():
                    self._header = event
                case JobSubmitted():
                    self.open[event.case] = event.name
                    self._attempts[event.case] += 1
                case JobEnd():
                    del self.open[event.case]
                case End() | Resumed():
                    self._has_ended = isinstance(event, End)

    def unfinished(self) -> list[int]:
        """The cases that lack rounds."""
        completed = read_completed(read_journal(self._layout.journal, steps=False))
        return [case for case in range(len(self._header.cases)) if not self._is_done(case, completed)]

    def submit(self, case: int, config: SlurmConfig) -> None:
        self._attempts[case] += 1
        name = self.open[case] = f"bench-{self._header.id}-case-{case}-try-{self._attempts[case]}"
        self._journal.append(JobSubmitted(case, name, variants=self._variants(case)))
        self._journal.sync()
        logs = CaseLayout(self._layout.folder, case).logs(name)
        try:
            slurm.submit(config, name, self._header.settings.nnodes, logs, [str(self._layout.folder), str(case)])
        except slurm.SlurmError as refusal:
            # A busy controller may take a job and still leave sbatch without an answer.
            try:
                if slurm.look_up([name]):
                    return
            except slurm.SlurmError:
                raise refusal from None
            self._close(case, "REJECTED", str(refusal))
            raise

    def poll(self, *, cancel: bool = False) -> None:
        """Gather what is new. Slurm is asked first, so that nothing is written after a job's last gathering."""
        queue = slurm.look_up(self.open.values())
        if cancel and (ids := {each.id for each in queue.values() if not each.is_over} - self._cancelled):
            slurm.cancel(ids)
            self._cancelled |= ids
        for case, name in list(self.open.items()):
            queued = queue.get(name)
            running = queued is not None and not queued.is_over
            if queued and running and queued.state != "COMPLETING" and self._shown.get(case) != queued:
                self._shown[case] = queued
                where = f"on {queued.where}" if queued.state == "RUNNING" else queued.where.removesuffix("(None)")
                self._tell(case, f"Slurm job {queued.id} is {queued.state.lower()} {where}".strip())
            new_rounds = self._gatherer.gather(case, self._variants(case), running=running)
            self.new_rounds += new_rounds
            if not running:
                self._settle(case, queued)
            elif new_rounds:
                done, wanted = max(self._completed(case).rounds_done.values()), self._header.settings.rounds
                self._tell(
                    case, f"{done} of {wanted} rounds done" if isinstance(wanted, int) else f"{done} rounds done"
                )

    def resumed(self) -> None:
        self._journal.append(Resumed(time.time()))
        self.failures, self.new_rounds, self._has_ended = [], 0, False

    def end(self, at: float) -> None:
        """Once no job is open."""
        if not self._has_ended:
            self._journal.append(End("interrupted" if self.unfinished() else "finished", at))
            self._has_ended = True

    def _settle(self, case: int, queued: slurm.Queued | None) -> None:
        if self._is_done(case, self._completed(case)):
            state, reason = "COMPLETED", None
        else:
            state, reason = explain(queued, CaseLayout(self._layout.folder, case).logs(self.open[case]))
        self._close(case, state, reason)
        self._tell(case, reason or "done")

    def _close(self, case: int, state: str, reason: str | None) -> None:
        self._journal.append(JobEnd(case, state, reason, variants=self._variants(case)))
        del self.open[case]
        if reason and state in ("FAILED", "REJECTED"):
            self.failures.append(reason)

    def _completed(self, case: int) -> Completed:
        path = CaseLayout(self._layout.folder, case).journal
        return read_completed(read_journal(path, steps=False) if path.exists() else ())

    def _is_done(self, case: int, completed: Completed) -> bool:
        return all(completed.is_done(n, self._header.settings) for n in self._variants(case))

    def _variants(self, case: int) -> list[int]:
        return [each["id"] for each in self._header.cases[case]["variants"]]

    def _tell(self, case: int, text: str) -> None:
        self._say(f"{self._header.cases[case]['label'] or self._header.workload}: {text}")
