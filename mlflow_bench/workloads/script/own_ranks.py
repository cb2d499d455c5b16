"""Refusing a script that starts its own ranks. Their steps would go unseen, and it would train to its end."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlflow_bench import Refusal, Trial
from mlflow_bench.workloads.script.imports import ImportWatch, wrap
from mlflow_bench.workloads.script.stepper import Stepper

# How torch names the threads of a process group.
_GROUP_THREADS = ("pt_gloo", "gloo_tcp", "pt_nccl")
_LOOK_EVERY_S = 1.0


class OwnRanks:
    def __init__(self, imports: ImportWatch, trial: Trial, stepper: Stepper) -> None:
        self._trial = trial
        self._stepper = stepper
        self._trains_here = threading.Event()
        imports.after("torch", self._watch_torch)

    def watch_children(self) -> None:
        """Find ranks however they were started, until this process trains itself. It needs Linux."""

        def watch() -> None:
            while not self._trains_here.wait(_LOOK_EVERY_S):
                if (count := sum(map(_is_rank, _descendants("self")))) > 1:
                    self._refuse(count)

        threading.Thread(target=watch, daemon=True).start()

    def stop_watching(self) -> None:
        self._trains_here.set()

    def _watch_torch(self, torch: Any) -> None:
        def start_processes(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not self._stepper.done:
                self._refuse(args[2] if len(args) > 2 else kwargs.get("nprocs", 1))
            return original(*args, **kwargs)

        def join_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if (count := torch.distributed.get_world_size()) > self._trial.world_size:
                self._refuse(count)

        for name in ("spawn", "start_processes"):
            wrap(torch.multiprocessing, name, start_processes)
        if torch.distributed.is_available():
            wrap(torch.distributed, "init_process_group", join_group)

    def _refuse(self, count: int) -> None:
        self._stepper.leave(
            Refusal(
                f"the script starts its own ranks, whose steps cannot be timed; give --nproc {count}, and let it take "
                "RANK and WORLD_SIZE from the environment, as under torchrun"
            )
        )


def _descendants(pid: str) -> Iterator[str]:
    with suppress(OSError):
        for listing in Path("/proc", pid, "task").glob("*/children"):
            for child in listing.read_text().split():
                yield child
                yield from _descendants(child)


def _is_rank(pid: str) -> bool:
    with suppress(OSError):
        return any(each.read_text().startswith(_GROUP_THREADS) for each in Path("/proc", pid, "task").glob("*/comm"))
    return False
