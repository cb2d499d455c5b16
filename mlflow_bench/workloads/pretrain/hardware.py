"""What a device can do, and the precision and the attention that follow."""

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
_MODEL_FLAGS = {
    "sdpa": "_supports_sdpa",
    "flex_attention": "_supports_flex_attn",
    "flash_attention_2": "_supports_flash_attn",
    "flash_attention_3": "_supports_flash_attn",
}
_INSTALL = {
    "flash_attention_2": "pip install flash-attn --no-build-isolation",
    "flash_attention_3": "build it from the hopper folder of the flash-attention repository",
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


def choose_attention(wanted: str, model: Any, hardware: Hardware, compute_dtype: str) -> str:
    if wanted != "auto":
        if problem := _problem(wanted, model, hardware, compute_dtype):
            raise Refusal(f"attention={wanted} cannot run here: {problem}")
        return wanted
    # Version 3 runs on Ampere too, but is only the faster one on Hopper.
    best_first = ["flash_attention_3"] * (hardware.major == 9) + ["flash_attention_2", "sdpa", "eager"]
    return next(name for name in best_first if not _problem(name, model, hardware, compute_dtype))


def is_installed(name: str) -> bool:
    from transformers import utils

    return getattr(utils, f"is_flash_attn_{name[-1]}_available")()


def _problem(name: str, model: Any, hardware: Hardware, compute_dtype: str) -> str | None:
    if name == "eager":
        return None
    if name == "flex_attention" and not hardware.is_card:
        return f"torch has no backward pass for it on the {hardware.name}; use sdpa or eager"
    unsupported = not getattr(model, _MODEL_FLAGS[name], False)
    if name in _INSTALL:
        if name == "flash_attention_2" and not hardware.has_bfloat16_units:
            return f"it needs an NVIDIA GPU (Ampere or newer) or an AMD one, and this is the {hardware.name}; use sdpa"
        if name == "flash_attention_3" and hardware.major not in (8, 9):
            return f"it needs an NVIDIA GPU (Ampere to Hopper), and this is the {hardware.name}; use sdpa"
        if compute_dtype == "float32":
            return "it has no float32 kernels; use dtype=bfloat16 or autocast=bfloat16"
        if not is_installed(name):
            return f"its package is not installed; {_INSTALL[name]}"
        unsupported |= name not in (getattr(model, "_compatible_flash_implementations", None) or [name])
    return f"{type(model).__name__} does not support it; use attention=auto" if unsupported else None
