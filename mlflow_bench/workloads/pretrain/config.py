"""The workload's parameters, their other spellings, and what they come to on this machine."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Literal

from mlflow_bench import Gpu, GpuDefaults, Refusal, param
from mlflow_bench.workloads.shared.parameters import check_shared, shared_param

SYNTHETIC = "synthetic"
BUILT_IN_TEXT = "builtin"

ALIASES = {
    "model_name": "model",
    "attn_implementation": "attention",
    "sequence_length": "seq_len",
    "num_steps": "steps",
    "warmup_steps": "warmup",
    "lr": "learning_rate",
    "use_lora": "lora",
}


@dataclass(frozen=True)
class Config:
    model: str = shared_param("model")
    revision: str | None = shared_param("revision")
    weights: Literal["pretrained", "random"] = shared_param("weights")
    trust_remote_code: bool = shared_param("trust_remote_code")
    cache_dir: str | None = param(None, "the folder that hub models are downloaded to", fingerprint=False)

    dataset: str = param(SYNTHETIC, "synthetic, builtin (Python's manual), a file, a folder or a hub dataset")
    dataset_config: str | None = shared_param("dataset_config")
    split: str = shared_param("split")
    text_column: str | None = shared_param("text_column")
    batch_size: int = param(1, "sequences in one rank's forward pass", minimum=1)
    seq_len: int = param(64, "tokens in a sequence", minimum=2)
    grad_accum: int = param(1, "forward and backward passes in a step", minimum=1)

    attention: Literal["auto", "eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3"] = param(
        "auto", "the attention implementation; auto picks the best one that can run here"
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = param(
        "auto", "the dtype of weights, gradients and AdamW's state; auto is bfloat16 if the GPU has it, else float32"
    )
    autocast: Literal["off", "bfloat16", "float16"] = param(
        "off", "use mixed precision in this dtype, with float32 weights"
    )
    tf32: bool = param(False, "allow TF32 in float32 matrix products (NVIDIA, Ampere and newer)")
    gradient_checkpointing: bool = shared_param("gradient_checkpointing")
    compile: bool = param(False, "compile the model with torch.compile")
    parallel: Literal["auto", "ddp", "fsdp"] = param("auto", "how to train on several ranks; auto is ddp")
    adamw: Literal["auto", "foreach", "fused", "loop"] = param(
        "auto", "AdamW's implementation; auto is foreach on an NVIDIA or AMD GPU, and fused elsewhere"
    )
    learning_rate: float = param(1e-4, "AdamW's learning rate", minimum=0)

    loss: Literal["stock", "chunked", "liger", "cce"] = param(
        "stock", "stock is the model's own loss; the others never hold all logits at once", fingerprint="unless_default"
    )
    chunk_size: int = param(
        0, "tokens per chunk of loss=chunked; 0 picks it for the device", minimum=0, fingerprint="unless_default"
    )
    lora: bool = shared_param("lora", fingerprint="unless_default")
    lora_rank: int = shared_param("lora_rank", fingerprint="unless_default")
    lora_alpha: float = shared_param("lora_alpha", fingerprint="unless_default")
    lora_layers: int = shared_param("lora_layers", fingerprint="unless_default")
    lora_modules: str = shared_param("lora_modules", fingerprint="unless_default")

    stages: bool = param(True, "time forward, backward and optimizer separately; on a GPU they then cannot overlap")
    peak_tflops: float | None = param(
        None, "one device's peak TFLOP/s, to compute mfu; some GPUs are known already", fingerprint=False
    )

    def __post_init__(self) -> None:
        if self.dtype == "float16":
            raise Refusal("AdamW's state underflows in float16 and gives NaN; use autocast=float16, or dtype=bfloat16")
        if self.autocast != "off" and self.dtype == "bfloat16":
            raise Refusal(f"autocast={self.autocast} is for float32 weights; leave out dtype, or autocast")
        check_shared(self)
        if self.peak_tflops is not None and not self.peak_tflops > 0:
            raise Refusal(f"peak_tflops must be above 0, not {self.peak_tflops:g}")
        if not self.dataset.strip():
            raise Refusal(f"dataset is empty; give {SYNTHETIC}, {BUILT_IN_TEXT}, a text file or a hub dataset")
        if self.dataset.lower() in (SYNTHETIC, BUILT_IN_TEXT) and (
            self.dataset_config or self.text_column or self.split != "train"
        ):
            raise Refusal(f"dataset={self.dataset} has no subset, split or column; name a file or a hub dataset")


@dataclass(frozen=True)
class Prepared:
    """What `prepare` settled for a variant's trials. No choice is `auto` any more.

    Attributes:
        path: The model's folder.
        exact: Everything is computed in float32.
        flops_per_token, peak_tflops: None where unknown.
        tokens_path: The packed text, or None for synthetic tokens.
    """

    path: str
    attention: str
    dtype: str
    parallel: str
    adamw: str
    exact: bool
    vocab_size: int
    flops_per_token: float | None = None
    peak_tflops: float | None = None
    tokens_path: str | None = None
    chunk_size: int = 0


def translate(options: dict[str, str]) -> dict[str, str]:
    options = dict(options)

    def rename(old: str, new: str, value: str) -> None:
        if new in options:
            raise Refusal(f"{old} and {new} set the same thing; give only one of them")
        del options[old]
        options[new] = value

    if "device_id" in options:
        index = options["device_id"].strip()
        if not index.isdecimal():
            raise Refusal(f"device_id must be a GPU's number, not {index!r}")
        rename("device_id", "device", f"cuda:{int(index)}")
    if "model_path" in options:
        # It stands for HF_HOME, which keeps its models one level down.
        rename("model_path", "cache_dir", os.path.join(options["model_path"], "hub"))
    if "output_dir" in options:
        rename("output_dir", "output", os.path.join(options["output_dir"], ""))
    for name in {"attention", "vary", "matrix"} & set(options):
        options[name] = options[name].replace("flash_attention_3_hopper", "flash_attention_3")
    return options


def _for_gpu(gpu: Gpu) -> dict[str, int]:
    if gpu.kind == "mps":
        return {"batch_size": 1, "seq_len": 1024, "steps": 12, "warmup": 2}
    # A sequence takes about 4 GiB with eager attention, which is often compared.
    return {"batch_size": gpu.fits(4.8, most=16), "seq_len": 1024, "steps": 30, "warmup": 3, "energy_window": 2}


GPU_DEFAULTS = GpuDefaults(_for_gpu, unless=("model", "dataset", "grad_accum"))
