"""Starting workers: from scratch, under torchrun, or by forking a template that has imported their framework."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from mlflow_bench.errors import Refusal
from mlflow_bench.plan.model import Plan, VariantPlan
from mlflow_bench.record.settings import Settings, TrialSettings
from mlflow_bench.record.worker_jobs import MARK, TemplateJob
from mlflow_bench.runner import guardian
from mlflow_bench.worker.channel import BOOT, Link
from mlflow_bench.worker.loading import search_path

_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_OURS = ("MLFLOW_RUN_ID", "MLFLOW_BENCH_PARENT", "MLFLOW_BENCH_PYTHON", "MLFLOW_BENCH_CWD", "MLFLOW_BENCH_CHECKOUT")
_SET_SUBREAPER, _GET_SUBREAPER = 36, 37  # Of prctl.
_POLL_S = 0.05


def spawn(command: list[str], env: dict[str, str], link: Link, mark: str) -> subprocess.Popen[bytes]:
    """If it cannot be started, the link is closed."""
    try:
        with (link.folder / "output").open("ab") as file:
            return subprocess.Popen(
                command,
                env=env | {MARK: mark},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
    except OSError as error:
        link.close()
        raise Refusal(f"cannot start a worker: {error}; check the python setting") from None


def command(trial: TrialSettings, common: Settings, folder: Path, world_size: int) -> list[str]:
    python = trial.python or sys.executable
    if world_size == 1:
        return [python, BOOT, str(folder)]
    where = ["--standalone", "--local-addr=127.0.0.1"]
    if common.nnodes > 1:
        where = [
            f"--nnodes={common.nnodes}",
            f"--node-rank={common.node_rank}",
            f"--master-addr={common.master_addr}",
            f"--master-port={common.master_port}",
        ]
    return [python, "-m", "torch.distributed.run", *where, f"--nproc-per-node={trial.nproc}", BOOT, str(folder)]


def environment(variant: VariantPlan, common: Settings, world_size: int) -> dict[str, str]:
    trial = variant.settings
    env = {name: value for name, value in os.environ.items() if name not in _OURS}
    env["PYTHONUNBUFFERED"] = "1"
    if trial.python:
        # As if that environment were active: libraries start its tools (ninja, mpirun) by name.
        env["PATH"] = os.pathsep.join([os.path.dirname(trial.python), env.get("PATH", os.defpath)])
    threads = trial.threads
    if world_size > 1:
        if common.nnodes == 1:
            env.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        if not threads and "OMP_NUM_THREADS" not in env | variant.variables:
            usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
            threads = max(1, usable // trial.nproc)
    return env | dict.fromkeys(_THREADS if threads else (), str(threads)) | variant.variables


class Fork:
    """A forked worker, with the part of `Popen` that the runner uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self) -> int | None:
        return self._reap(0)

    def _reap(self, flags: int) -> int | None:
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, flags)
            except ChildProcessError:  # The calling program ignores SIGCHLD.
                pid, status = self.pid, 0
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode


class Forker:
    """Keeps at most one template.

    Attributes:
        obstacle: Why the chosen variants are not forked, if they are not.
    """

    def __init__(self, plan: Plan, mark: str, check: Callable[[], None]) -> None:
        self.obstacle: str | None = "there are several ranks"
        self._plan = plan
        self._mark = mark
        self._check = check
        self._template: _Template | None = None
        self._kind: object = None

    def choose(self, variants: Sequence[VariantPlan]) -> None:
        """Workers from now on are for these. A new template imports in the background."""
        obstacle = self._obstacle(variants)
        kind = None if obstacle else self._kind_of(variants[0])
        if obstacle or kind != self._kind:
            self.close()
            self.obstacle, self._kind = obstacle, kind
            if not obstacle:
                self._template = _Template(self._plan, variants[0], guardian.new_mark(self._mark))

    def settle(self) -> None:
        """Wait until the template is idle."""
        if self._template and (obstacle := self._template.await_question(self._check).get("obstacle")):
            self.close()
            self.obstacle = obstacle

    def renew(self) -> None:
        """Import again if a module has been rewritten since, as by a `prepare` hook that builds it."""
        self.settle()
        if (old := self._template) and old.is_stale():
            self.close()
            self._template = _Template(self._plan, old.variant, guardian.new_mark(self._mark))
            self.settle()

    def fork(self, folder: Path, mark: str) -> Fork | None:
        """None if the worker has to be spawned."""
        self.settle()
        if self._template is None:
            return None
        shutil.copyfile(self._template.link.folder / "output", folder / "output")
        with _adopting():
            self._template.link.answer({"folder": str(folder), "variable": MARK, "mark": mark})
            reply = self._template.await_question(lambda: None)
        return Fork(reply["pid"]) if "pid" in reply else self.fork(folder, mark)

    def close(self) -> None:
        if self._template:
            self._template.close()
            self._template = None

    def _kind_of(self, variant: VariantPlan) -> object:
        variables = tuple(variant.variables.items())
        return variant.settings.python, variant.settings.threads, self._plan.preloads.get(variant.id), variables

    def _obstacle(self, variants: Sequence[VariantPlan]) -> str | None:
        if self._plan.settings.spawn:
            return "it was asked for"
        if sys.platform != "linux":
            return "forking needs Linux"
        if not _can_adopt():
            return "this system lets no process adopt another"
        if self._plan.settings.nnodes > 1 or any(each.settings.nproc > 1 for each in variants):
            return "there are several ranks"
        if any(each.commit for each in variants):
            return "it runs at a commit"
        if not any(each.id in self._plan.preloads for each in variants):
            return "the workload has nothing to preload"
        if self._plan.workload.sets_environment:
            return "importing the workload sets variables or sys.path, which the preloaded modules would miss"
        if any(each.environment != variants[0].environment for each in variants):
            return "the variants differ in their environment variables"
        # Forks keep their template's address layout. With a template each, its luck would pass for a difference.
        if len(set(map(self._kind_of, variants))) > 1:
            return "the variants differ in interpreter, threads or imports"
        return None


class _Template:
    def __init__(self, plan: Plan, variant: VariantPlan, mark: str) -> None:
        self.link = Link(TemplateJob(search_path(plan.workload.target), list(plan.preloads[variant.id])))
        self.variant = variant
        self._files: list[str] = []
        self._started_ns = time.time_ns()
        self._mark = mark
        self._timeout_s = plan.settings.timeout
        command = [variant.settings.python or sys.executable, BOOT, str(self.link.folder), "template"]
        self._process = spawn(command, environment(variant, plan.settings, 1), self.link, mark)

    def await_question(self, check: Callable[[], None]) -> dict[str, Any]:
        deadline_s = time.monotonic() + self._timeout_s
        while self._process.poll() is None and time.monotonic() < deadline_s:
            if self.link.questions:
                self._files = self.link.questions[0].get("files", self._files)
                return self.link.questions[0]
            self.link.wait(_POLL_S)
            check()
        return {"obstacle": "its imports failed, or their process was ended"}

    def is_stale(self) -> bool:
        return any(os.path.exists(file) and os.stat(file).st_ctime_ns > self._started_ns for file in self._files)

    def close(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        guardian.end_marked(self._mark)
        self._process.wait()
        self.link.close()


def _can_adopt() -> bool:
    return ctypes.CDLL(None).prctl(_GET_SUBREAPER, ctypes.byref(ctypes.c_int())) == 0


@contextmanager
def _adopting() -> Iterator[None]:
    """Meanwhile an orphan among our descendants becomes our child, so its exit status and CPU time come to us."""
    prctl, before = ctypes.CDLL(None).prctl, ctypes.c_int()
    prctl(_GET_SUBREAPER, ctypes.byref(before))
    prctl(_SET_SUBREAPER, ctypes.c_ulong(1))
    try:
        yield
    finally:
        prctl(_SET_SUBREAPER, ctypes.c_ulong(before.value))
