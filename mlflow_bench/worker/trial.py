"""What a workload's function is given."""

from __future__ import annotations

import json
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NoReturn, TypeVar

from mlflow_bench.errors import Refusal
from mlflow_bench.record.events import Beat, Computed, Doubted, LossTolerance, Table
from mlflow_bench.record.worker_jobs import VisibleSettings
from mlflow_bench.worker import devices
from mlflow_bench.worker.loop import Loop
from mlflow_bench.worker.recorder import Recorder
from mlflow_bench.worker.step import Step, check_name

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from mlflow_bench.worker.overlap import Finished, Load, Outcome

T = TypeVar("T")
_END: Any = object()


class Skipped(BaseException):
    """Leaves the workload's function; a workload's `except Exception` must not catch it."""


class Trial(Recorder):
    """One variant of one case in one fresh process.

    Attributes:
        variant: The variant's name.
        variants: The names of the case's variants that run, the baseline first. In round 0 the baseline's
            function returns before any other gets past its steps.
        round: Counts from 0. Every round has the same seed.
        rank, local_rank: This process's place among the ranks.
        prepared: What the `prepare` hook shared with this variant.
        folder: The case's scratch folder, as `Case.folder`.
    """

    def __init__(
        self,
        loop: Loop,
        variant: str,
        settings: VisibleSettings,
        *,
        artifacts: Path,
        folder: Path,
        logs: Path | None = None,
        round: int = 0,
        prepared: Mapping[str, Any] | None = None,
        rank: int = 0,
        local_rank: int = 0,
        variants: Sequence[str] = (),
        leave: Callable[[Exception | None], NoReturn] = sys.exit,  # type: ignore[assignment]
    ) -> None:
        super().__init__(loop.emit, settings, artifacts)
        self.variant = variant
        self.variants = tuple(variants) or (variant,)
        self.round = round
        self.rank = rank
        self.local_rank = local_rank
        self.prepared: Mapping[str, Any] = prepared or {}
        self.folder = folder
        self._logs = logs or folder
        self._loop = loop
        self._leave = leave
        self._doubts: set[str] = set()

    def use_torch(self, *, process_group: bool = True) -> Any:
        """Apply `device`, `threads` and `seed` to torch, and return this rank's `torch.device`.

        With several ranks it also joins the process group: NCCL on GPUs, gloo on CPUs.
        """
        import torch

        device = torch.device(self.resolve_torch_device())
        if device.type == "cuda":
            device = torch.device("cuda", device.index + self.local_rank)
            torch.cuda.set_device(device)
            self._loop.pin(devices.TorchCuda(torch, [device.index]))
        else:
            self._loop.pin(devices.TorchMps(torch) if device.type == "mps" else devices.Device())
        if self.threads:
            torch.set_num_threads(self.threads)
        torch.manual_seed(self.seed)
        if process_group and self.world_size > 1 and not torch.distributed.is_initialized():
            if device.type == "cuda":
                torch.distributed.init_process_group("nccl", device_id=device)
            else:
                torch.distributed.init_process_group("gloo")
        return device

    def use_mlx(self) -> bool:
        """Apply `device` and `seed` to MLX, and return whether it computes on a GPU."""
        import mlx.core as mx

        self._loop.pin(devices.select_mlx(self.device))
        mx.random.seed(self.seed)
        return self._loop.device.name != "cpu"

    def use_external_gpus(self, names_by_uuid: Mapping[str, str]) -> None:
        """Say that child processes compute on these NVIDIA cards. Memory then comes from NVML."""
        self._loop.pin(devices.ExternalGpus(dict(names_by_uuid)))

    def use_child_server(self, *, apple_gpu: bool = False) -> None:
        """Say that this process is only a client. Memory and CPU time are then those of its children alone."""
        self._loop.only_children = True
        if apple_gpu:
            self._loop.pin(devices.ExternalAppleGpu())

    def use_remote_server(self) -> None:
        """Say that something else does the work. Memory is then absent, and so is energy unless `sensors` is set."""
        self._loop.only_children = True
        self._loop.pin(devices.Remote())

    def steps(self) -> Iterator[Step]:
        """Warm-up steps, measured steps, then any extra ones for energy. The loop body is what is timed."""
        while self.more():
            step = self.begin_step()
            yield step
            step.end()

    def over(self, batches: Iterable[T]) -> Iterator[tuple[Step, T]]:
        """As `steps`, with a batch for each. Getting the batch is the stage `fetch`."""
        source = iter(batches)
        while self.more():
            step = self.begin_step()
            with step.stage("fetch"):
                batch = next(source, _END)
                if batch is _END and step.phase == "energy":
                    source = iter(batches)
                    batch = next(source, _END)
            if batch is _END:
                if step.phase == "energy":
                    self._loop.take_back(step)
                    return
                raise Refusal(
                    f"the data ended after {step.index} batches, and {self.n_warmup} warm-up + {self.n_steps} "
                    "measured steps need one each; give more data, or lower steps"
                )
            yield step, batch
            step.end()

    def overlap(
        self,
        work: Callable[[int], Awaitable[T | Outcome[T]]],
        load: Load,
        *,
        within: AbstractAsyncContextManager[Any] | None = None,
        loop_factory: Callable[[], AbstractEventLoop] | None = None,
    ) -> Iterator[tuple[Step, Finished[T]]]:
        """Call `await work(index)` under an unbroken load, and give each step with the calls that finished in it.

        The calls run on an event loop in another thread, inside `async with within`. One that raises fails the trial.
        The steps follow each other without a gap, after the ramp-up. Calls that are left at the end are cancelled.
        `loop_factory` makes the event loop, as in `asyncio.run`.
        """
        from mlflow_bench.worker.overlap import running  # Importing asyncio would slow every trial's start.

        if self.schedule == "lockstep":
            raise Refusal("schedule=lockstep would stop calls that are in flight; use schedule=sequential")
        seed = f"{self.seed}/{self.round}/{self.rank}"
        beat = partial(self._loop.emit, Beat())
        with running(work, load, seed, self.n_warmup, self.n_steps, within, beat, loop_factory) as next_step:
            while self.more():
                step = self.begin_step()
                finished = next_step()
                yield step, finished
                step.end(1000 * finished.time_s)

    def more(self) -> bool:
        """Whether another step is wanted. With an energy sensor that can be so after the measured ones."""
        return self._loop.more()

    def begin_step(self) -> Step:
        """Wait for this trial's turn, then start the clock. End the step with `Step.end`."""
        return self._loop.begin()

    def extend_warmup(self, steps: int) -> None:
        """Warm up for this many more steps. Call it before the first measured step ends, which then is one of them.

        With several ranks, all call it at the same point, and the largest number holds.
        """
        self.n_warmup += self._loop.extend_warmup(steps)

    def repeat(self, stage: str, work: Callable[[], object], *, minus: str | None = None) -> None:
        """After the steps, loop `work` alone to get a stage's energy. With no sensor it is never called.

        A stage that cannot run alone (backward) runs with one that can (forward), named as `minus`.
        The stage `step` is the whole step, for a loop whose untimed work would count otherwise.
        """
        if stage != "step":
            check_name(stage, "stage")
        self._loop.repeat(stage, work, minus)

    def output(self, name: str, values: Sequence[Any], *, tolerance: float | None = None) -> None:
        """Record what was computed, to be checked against the baseline: numbers, or rows of numbers.

        Without a `tolerance` (relative) they must be equal, as token ids are.
        """
        check_name(name)
        listed = values.tolist() if hasattr(values, "tolist") else list(values)
        rows = listed if listed and isinstance(listed[0], (list, tuple)) else [listed]
        self._loop.emit(Computed(name, [[float(value) for value in row] for row in rows], tolerance))

    def loss_tolerance(self, tolerance: float) -> None:
        """How far, relatively, the logged loss may be from the baseline's. The default is 1e-3."""
        self._loop.emit(LossTolerance(float(tolerance)))

    def table(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Attach rows of text and numbers to the variant's run. The first round's are kept."""
        check_name(name)
        self._loop.emit(Table(name, json.loads(json.dumps([dict(row) for row in rows], default=str))))

    def open_log(self, name: str | None = None) -> IO[bytes]:
        """Open an empty file for a program's output, or with no `name` the trial's own output.

        What it holds when the trial ends, however it ends, is kept with the trial's output.
        """
        if name is None:
            return (self._logs / "output").open("a+b")
        check_name(name)
        log = (self._logs / f"log-{name.replace('/', '-')}-{self.rank}").open("a+b")
        log.truncate(0)
        return log

    def doubt(self, reason: str) -> None:
        """Say why this trial's figures should not be believed. Its variant is then never `better`, nor ranked."""
        self._doubts.add(reason)
        self._annotate(Doubted(str(reason)))
        self.record(doubt_count=len(self._doubts))

    def skip(self, reason: str) -> NoReturn:
        """End this trial, and list its variant as skipped."""
        raise Skipped(reason)

    def exit(self, problem: Exception | None = None) -> NoReturn:
        """End the process here, as if the workload had returned or raised `problem`. No `finally` or `atexit` runs."""
        self._leave(problem)

    def _synchronize(self) -> None:
        self._loop.synchronize()
