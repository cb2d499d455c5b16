"""One adapter per kind of device: how to wait for it, and how to read its allocator's peak."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from mlflow_bench.errors import Refusal
from mlflow_bench.record.events import UNSEEN
from mlflow_bench.worker.host_memory import MIB


class Device:
    """The CPU: nothing to wait for and no allocator. Other devices override what they have."""

    name = "cpu"
    memory_source = "rss"

    def synchronize(self) -> None:
        pass

    def reset_peak(self) -> None:
        pass

    def peaks_mib(self) -> dict[str, float]:
        """`allocated` and `reserved` since the last reset, as far as they are known."""
        return {}

    def identify(self) -> list[dict[str, str]]:
        """The accelerators in use: `kind` (cuda, rocm or apple), `name`, and `uuid` and `pci` where known."""
        return []


class TorchCuda(Device):
    name = "cuda"
    memory_source = "torch allocator"

    def __init__(self, torch: Any, indexes: Sequence[int]) -> None:
        self._torch = torch
        self._cuda = torch.cuda
        self._indexes = indexes

    def synchronize(self) -> None:
        for index in self._indexes:
            self._cuda.synchronize(index)

    def reset_peak(self) -> None:
        for index in self._indexes:
            self._cuda.reset_peak_memory_stats(index)

    def peaks_mib(self) -> dict[str, float]:
        return {
            "allocated": sum(map(self._cuda.max_memory_allocated, self._indexes)) / MIB,
            "reserved": sum(map(self._cuda.max_memory_reserved, self._indexes)) / MIB,
        }

    def identify(self) -> list[dict[str, str]]:
        found = []
        for index in self._indexes:
            card = self._cuda.get_device_properties(index)
            identity = {"kind": "rocm" if self._torch.version.hip else "cuda", "name": card.name}
            if hasattr(card, "uuid"):
                identity["uuid"] = str(card.uuid)
            if hasattr(card, "pci_bus_id"):
                identity["pci"] = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}"
            found.append(identity)
        return found


class TorchMps(Device):
    """MPS keeps no peak, so this is the largest reading at a step or stage boundary."""

    name = "mps"
    memory_source = "mps driver, at boundaries"

    def __init__(self, torch: Any) -> None:
        self._mps = torch.mps
        self._peak = 0

    def synchronize(self) -> None:
        self._mps.synchronize()
        self._peak = max(self._peak, self._mps.driver_allocated_memory())

    def reset_peak(self) -> None:
        self._peak = self._mps.driver_allocated_memory()

    def peaks_mib(self) -> dict[str, float]:
        return {"allocated": self._peak / MIB}

    def identify(self) -> list[dict[str, str]]:
        return [{"kind": "apple", "name": "Apple GPU"}]


class Mlx(Device):
    memory_source = "mlx allocator"

    def __init__(self, mx: Any) -> None:
        self._mx = mx
        if mx.default_device() == mx.gpu:
            self.name = "mps" if mx.metal.is_available() else "cuda"

    def synchronize(self) -> None:
        self._mx.synchronize()

    def reset_peak(self) -> None:
        self._mx.reset_peak_memory()

    def peaks_mib(self) -> dict[str, float]:
        # After a reset the peak is 0 until the next allocation, whatever is still held.
        return {"allocated": max(self._mx.get_peak_memory(), self._mx.get_active_memory()) / MIB}

    def identify(self) -> list[dict[str, str]]:
        if self.name == "cpu":
            return []
        info = self._mx.device_info()
        identity = {"kind": "apple" if self.name == "mps" else "cuda", "name": str(info.get("device_name", "GPU"))}
        return [identity | ({"uuid": str(info["uuid"])} if "uuid" in info else {})]


class JaxGpu(Device):
    """JAX cannot reset its peak, and has no way to wait but for given arrays."""

    name = "cuda"
    memory_source = "jax allocator, since the start"

    def __init__(self, cards: Sequence[Any]) -> None:
        self._cards = cards

    def peaks_mib(self) -> dict[str, float]:
        peak = sum((card.memory_stats() or {}).get("peak_bytes_in_use", 0) for card in self._cards)
        return {"allocated": peak / MIB} if peak else {}

    def identify(self) -> list[dict[str, str]]:
        return [{"kind": "cuda", "name": card.device_kind} for card in self._cards]


class ExternalGpus(Device):
    """NVIDIA cards that child processes compute on. The runner reads their memory through NVML."""

    name = "cuda"
    memory_source = "nvml"

    def __init__(self, names_by_uuid: dict[str, str]) -> None:
        self._names_by_uuid = names_by_uuid

    def identify(self) -> list[dict[str, str]]:
        return [{"kind": "cuda", "name": name, "uuid": uuid} for uuid, name in self._names_by_uuid.items()]


class ExternalAppleGpu(Device):
    """A child process computes on it. Its memory is the host's."""

    name = "mps"

    def identify(self) -> list[dict[str, str]]:
        return [{"kind": "apple", "name": "Apple GPU"}]


class Remote(Device):
    """The work is done by something that this trial did not start, and cannot see."""

    name = "remote"
    memory_source = UNSEEN


def detect() -> Device:
    """The device of a workload that chose its own. Being imported is not being used."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        used = [index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index)]
        if used:
            return TorchCuda(torch, used)
    mx = sys.modules.get("mlx.core")
    if mx is not None and (mx.get_peak_memory() or mx.get_active_memory()):
        return Mlx(mx)
    if torch is not None and torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        return TorchMps(torch)
    # Asking JAX for its devices would start them.
    if "cuda" in getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", ()):
        cards = sys.modules["jax"].local_devices(backend="cuda")
        if used := [card for card in cards if (card.memory_stats() or {}).get("peak_bytes_in_use", 1)]:
            return JaxGpu(used)
    return Device()


def resolve_torch(wanted: str, local_ranks: int = 1) -> str:
    """The torch device that the `device` setting means here. It creates no context on a card."""
    import torch

    kind, _, index = wanted.partition(":")
    if kind in ("auto", "gpu"):
        if torch.cuda.is_available():
            kind = "cuda"
        elif local_ranks == 1 and mps_works():
            kind = "mps"
        elif kind == "auto":
            kind = "cpu"
    if kind == "cuda" and torch.cuda.is_available():
        needed, count = int(index or 0) + local_ranks, torch.cuda.device_count()
        if needed > count:
            raise Refusal(
                f"device={wanted} with nproc={local_ranks} needs {needed} GPUs, and torch sees {count}; "
                "lower one of them, or check CUDA_VISIBLE_DEVICES"
            )
        return f"cuda:{index or 0}"
    if kind == "cpu" or (kind == "mps" and local_ranks == 1 and mps_works()):
        return kind
    raise Refusal(f"device={wanted}, but torch {torch.__version__} finds no such device here; use device=cpu or auto")


def mps_works() -> bool:
    """A virtual Mac, such as a hosted CI runner, says that MPS is available and then cannot allocate on it."""
    import torch

    try:
        return torch.backends.mps.is_available() and torch.ones(1, device="mps").item() == 1
    except RuntimeError:
        return False


def select_mlx(wanted: str) -> Mlx:
    """Make the `device` setting MLX's default device."""
    import mlx.core as mx

    kind, _, index = wanted.partition(":")
    has = {"mps": mx.metal.is_available(), "cuda": mx.cuda.is_available()}
    if kind == "cpu":
        mx.set_default_device(mx.Device(mx.cpu))
    elif has.get(kind, any(has.values())):
        mx.set_default_device(mx.Device(mx.gpu, int(index or 0)))
    elif kind != "auto":
        raise Refusal(f"device={wanted}, but this build of MLX finds no such device here; use device=cpu or auto")
    return Mlx(mx)
