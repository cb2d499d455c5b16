"""What a device can do, and the precision that follows."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Any

from mlflow_bench import Refusal, free_host_bytes
from mlflow_bench.workloads.pretrain.config import Config

# Dense 16-bit TFLOP/s. Names match whole, as a near name (H200 NVL, a laptop's 4090, a MIG slice) has another peak.
_PEAK_TFLOPS = {
    r"A100[- ](SXM4|PCIE)-\d+GB|A100 80GB PCIe": 312,
    r"H100 80GB HBM3|H200": 989,
    r"H100 PCIe": 756,
    r"H100 NVL": 835,
    r"B200": 2250,
    r"L40S": 362,
    r"GeForce RTX 4090": 165,
    r"Instinct MI300X( OAM)?": 1307,
}


@dataclass(frozen=True)
class Hardware:
    """Attributes:
    kind: `cpu`, `mps`, `cuda` or `rocm`.
    major: An NVIDIA card's compute capability, before the point; 8 is Ampere.
    memory_bytes: The card's, or what the host can give.
    """

    kind: str
    name: str
    memory_bytes: int
    major: int = 0

    @property
    def is_card(self) -> bool:
        return self.kind in ("cuda", "rocm")

    @property
    def has_bfloat16_units(self) -> bool:
        return self.kind == "rocm" or self.major >= 8

    @property
    def peak_tflops(self) -> float | None:
        """In 16 bits."""
        name = re.sub(r"^(NVIDIA|AMD) ", "", self.name)
        return next((peak for known, peak in _PEAK_TFLOPS.items() if re.fullmatch(known, name, re.IGNORECASE)), None)


def look_at(device: str) -> Hardware:
    import torch

    if not device.startswith("cuda"):
        return Hardware(device, device.upper(), free_host_bytes())
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Hardware("rocm", card.name, card.total_memory)
    return Hardware("cuda", card.name, card.total_memory, card.major)


def choose_dtype(config: Config, hardware: Hardware) -> str:
    if config.tf32 and hardware.major < 8:
        raise Refusal(f"tf32 needs an NVIDIA GPU, Ampere or newer, and this is the {hardware.name}; leave it out")
    if config.tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        raise Refusal("NVIDIA_TF32_OVERRIDE=0 turns TF32 off in the driver; unset it, or leave out tf32")
    if config.dtype != "auto":
        return config.dtype
    return "bfloat16" if hardware.has_bfloat16_units and config.autocast == "off" and not config.tf32 else "float32"


def configure(config: Config, device: Any) -> dict[str, object]:
    """Apply `tf32`, and return it with the allocator's settings, as they took effect."""
    import torch

    if device.type != "cuda":
        return {}
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.tf32
    variables = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
    allocator = [torch.cuda.get_allocator_backend(), *filter(None, map(os.environ.get, variables))]
    return {"tf32": torch.backends.cuda.matmul.allow_tf32, "allocator": ",".join(allocator)}
