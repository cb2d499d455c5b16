"""One benchmark at a time on a machine, unless they use different GPUs."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mlflow_bench.plan.model import Plan
from mlflow_bench.probes import gpu
from mlflow_bench.probes.cards.card import visible
from mlflow_bench.record.worker_jobs import MARK

_WAITING = (
    "another benchmark is running on this machine, and the two would spoil each other; "
    "waiting for it (--exclusive false does not wait)"
)


@contextmanager
def alone(plan: Plan, check: Callable[[], None], say: Callable[[str], None]) -> Iterator[None]:
    """The kernel drops the locks when we end, however we end. All take them in one order, so none deadlocks."""
    wanted: dict[str, int] = {}
    # A benchmark inside a trial would wait for ever for the one around it.
    if plan.settings.exclusive and MARK not in os.environ:
        gpus = _gpus(plan)
        wanted = {"host": fcntl.LOCK_SH if gpus else fcntl.LOCK_EX} | {f"gpu-{n}": fcntl.LOCK_EX for n in sorted(gpus)}
    said = False
    with ExitStack() as stack:
        for name, kind in wanted.items():
            try:
                file = _open(name)
                stack.callback(os.close, file)
                while not _try(file, kind):
                    if not said:
                        say(_WAITING)
                        said = True
                    check()
                    time.sleep(0.2)
            except OSError as error:
                say(f"warning: cannot tell whether another benchmark is running ({error}); set MLFLOW_BENCH_LOCKS")
        yield


def _try(file: int, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _open(name: str) -> int:
    """In a place that is the same for all users, which the temporary folder need not be."""
    path = Path(os.environ.get("MLFLOW_BENCH_LOCKS") or "/tmp", f"mlflow-bench-{name}.lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    # In a sticky folder, Linux refuses O_CREAT on another user's file.
    with suppress(FileExistsError):
        created = os.open(path, os.O_CREAT | os.O_EXCL)
        os.fchmod(created, 0o444)
        os.close(created)
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)


def _gpus(plan: Plan) -> set[str]:
    """The cards of a benchmark that runs on nothing else; empty if it may compute on the CPU."""
    cards = gpu.all_cards()
    shown, picked = visible(cards), {"CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"} & os.environ.keys()
    used = set()
    for settings in (variant.settings for case in plan.cases for variant in case.variants):
        kind, _, index = settings.device.partition(":")
        own = shown[int(index or 0) :][: settings.nproc]
        # `auto` may mean the CPU, unless the user has picked cards.
        if not (own and (kind in ("cuda", "gpu") or (kind == "auto" and picked))):
            return set()
        used |= {str(cards.index(card)) for card in own}
    return used
