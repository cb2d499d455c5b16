"""Which NVIDIA cards a child process computes on."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mlflow_bench import Refusal, Trial, nvidia_cards

_POLL_S = 0.05
_OF_SRUN = ("SLURM_", "SLURMD_", "PMI_", "PMIX_")
_OF_THE_USER = ("PMIX_HOSTNAME", "PMIX_MCA_")


class Cards:
    """`device=cuda:N` names one. Otherwise they are those on which the warm-up opens a new process."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._all = [] if trial.device == "cpu" else nvidia_cards(visible_only=False)
        self._visible = nvidia_cards() if self._all else []
        self._used: dict[str, str] = {}
        kind, _, index = trial.device.partition(":")
        if kind == "mps" or (kind in ("gpu", "cuda") and not self._all):
            raise Refusal(
                f"device={trial.device} needs an NVIDIA GPU and nvidia-ml-py; the command picks its own device"
            )
        if kind in ("gpu", "cuda"):
            if not (named := self._visible[int(index or 0) :][:1]):
                raise Refusal(f"device={trial.device} is no card here; check nvidia-smi and CUDA_VISIBLE_DEVICES")
            self._use(named)
        elif self._all and not trial.n_warmup:
            trial.warn("with warmup=0 the command's GPU is not found, so it is not measured; add device=cuda:N")

    @property
    def present(self) -> bool:
        """Whether the child may use any card."""
        return bool(self._all) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")

    def only_chosen(self) -> dict[str, str]:
        """The variables that hide from a child the cards that `device` does not name."""
        if self._trial.device == "auto":
            return {}
        numbers = [str(at) for at, card in enumerate(self._all) if card.uuid() in self._used]
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(numbers)}

    @contextmanager
    def watch(self) -> Iterator[None]:
        if not self._all or self._trial.device != "auto":
            yield
            return
        before, ended = {card: _pids(card) for card in self._all}, threading.Event()
        used: set[Any] = set()

        def poll() -> None:
            while not ended.wait(_POLL_S):
                used.update(card for card in self._all if _pids(card) - before[card])

        thread = threading.Thread(target=poll)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
        if used:
            self._use([card for card in self._all if card in used])

    def _use(self, cards: list[Any]) -> None:
        self._used |= {card.uuid(): card.name() for card in cards}
        self._trial.use_external_gpus(self._used)


def of_srun(variable: str) -> bool:
    """With these variables, Open MPI takes a process for a rank that srun started, and aborts."""
    return variable.startswith(_OF_SRUN) and not variable.startswith(_OF_THE_USER)


def _pids(card: Any) -> set[int]:
    """Less those of another user. In a container, ours may be listed under the host's ids."""
    with suppress(Exception):
        return {pid for pid in card.process_bytes() if not _is_another_users(pid)}
    return set()


def _is_another_users(pid: int) -> bool:
    try:
        return os.stat(f"/proc/{pid}").st_uid != os.getuid()
    except OSError:
        return False
