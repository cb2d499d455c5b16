"""The parameters of mlx_cce, and the other spellings that they have."""

from __future__ import annotations

import importlib.metadata
from dataclasses import dataclass
from typing import Literal

from mlflow_bench import Gpu, GpuDefaults, Refusal, param
from mlflow_bench.workloads.shared.parameters import check_shared, is_on, shared_param

NO_FAST_KERNEL = (
    "fast_cce needs mx.fast.cce_loss, which this MLX lacks; on macOS `pip install mlx-cce` provides it, "
    "and elsewhere use variants=baseline,cce"
)
ALIASES = {
    "model_name": "model",
    "display_name": "run_name",
    "use_lora": "lora",
    "rank": "lora_rank",
    "alpha": "lora_alpha",
    "layers": "lora_layers",
    "num_layers": "lora_layers",
    "lr": "learning_rate",
    "warmup_steps": "warmup",
    "measure_steps": "steps",
    "grad_checkpoint": "gradient_checkpointing",
}
_VARIANT_OF_LOSS = {"stock": "baseline", "cce": "cce", "fast_cce": "fast_cce"}


@dataclass(frozen=True)
class Config:
    model: str = shared_param("model")
    revision: str = shared_param("revision", default="")
    weights: Literal["pretrained", "random"] = shared_param("weights", fingerprint="unless_default")
    dtype: Literal["auto", "checkpoint", "float32", "bfloat16", "float16"] = param(
        "auto", "the dtype of unquantized weights; auto is the checkpoint's on a GPU, and float32 on a CPU"
    )
    loss: Literal["stock", "cce", "fast_cce"] = param(
        "stock", "stock is mlx-lm's loss, cce is cut cross-entropy, and fast_cce is mx.fast.cce_loss"
    )
    chunk_size: int = param(0, "cce holds this many logits for each token; 0 picks it from the shape", minimum=0)
    queue_mb: int | None = param(
        None,
        "on CUDA, MLX_MAX_MB_PER_BUFFER for every variant; by default a short queue, and 0 keeps MLX's long one",
        minimum=0,
        maximum=1_000_000,
        fingerprint="unless_default",
    )

    batch_size: int = param(2, "sequences per step", minimum=1)
    seq_len: int = param(192, "predicted tokens per sequence", minimum=1)
    dataset: str = param("", "the text: a file, a folder or a hub dataset; by default Python's manual")
    dataset_config: str = shared_param("dataset_config", default="")
    split: str = shared_param("split")
    text_column: str = shared_param("text_column", default="")

    lora: bool = shared_param("lora", default=True)
    lora_rank: int = shared_param("lora_rank")
    lora_alpha: float = shared_param("lora_alpha")
    lora_layers: int = shared_param("lora_layers", default=4)
    lora_modules: str = shared_param("lora_modules")
    learning_rate: float = param(1e-5, "Adafactor's learning rate", minimum=0)
    gradient_checkpointing: bool = shared_param("gradient_checkpointing", default=True)
    compile: bool = param(True, "run the whole step under mx.compile")

    def __post_init__(self) -> None:
        check_shared(self)


def default_variants() -> dict[str, dict[str, str]]:
    """`fast_cce` is among them where the package that brings its kernel is installed."""
    variants = {variant: {"loss": loss} for loss, variant in _VARIANT_OF_LOSS.items()}
    try:
        importlib.metadata.distribution("mlx-cce")
    except importlib.metadata.PackageNotFoundError:
        del variants["fast_cce"]
    return variants


def translate(options: dict[str, str]) -> dict[str, str]:
    """Every variant sets `loss`, so an option that chooses a loss must choose a variant."""
    options = dict(options)
    if "project" in options:
        raise Refusal("project names a Weights & Biases project; runs go to MLflow, so set MLFLOW_EXPERIMENT_NAME")
    # Every trial has a process of its own already.
    options.pop("worker", None)
    for name in ("use_cce", "loss"):
        if (value := options.pop(name, None)) is None:
            continue
        loss = value.strip().lower() if name == "loss" else "cce" if is_on(name, value) else "stock"
        if (variant := _VARIANT_OF_LOSS.get(loss)) is None:
            raise Refusal(f"loss must be one of {', '.join(_VARIANT_OF_LOSS)}, not {value!r}")
        if options.setdefault("variants", variant) != variant:
            raise Refusal(f"{name}={value} chooses the variant {variant}, and others are chosen too; give only one")
    if "fast_cce" in options.get("variants", "") and "fast_cce" not in default_variants():
        raise Refusal(NO_FAST_KERNEL)
    return options


def _for_gpu(gpu: Gpu) -> dict[str, int]:
    if gpu.kind == "mps":
        return {"batch_size": 2, "seq_len": 1024, "steps": 12, "warmup": 2}
    return {"batch_size": gpu.fits(2, most=16), "seq_len": 1024, "steps": 20, "warmup": 3, "energy_window": 2}


GPU_DEFAULTS = GpuDefaults(_for_gpu, unless=("model", "dataset"), framework="mlx")
