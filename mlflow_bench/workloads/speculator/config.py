"""The workload's parameters."""

from __future__ import annotations

import argparse
import dataclasses
import shlex
from dataclasses import dataclass
from typing import Any, Literal

from mlflow_bench import Gpu, GpuDefaults, Refusal, param
from mlflow_bench.workloads.shared.parameters import DEFAULT_MODEL, shared_param

BUILT_IN_TEXT = "builtin"

_OWN = {"synthetic", "text", "text_column", "documents", "train_args", "extra_args"}


@dataclass(frozen=True)
class Config:
    """The training flags that are most often varied are parameters too, under the library's names.

    None leaves one to `train_args` or to its default. The value that took effect is what is logged.
    """

    speculator_type: str | None = param(
        None, "the kind of draft: eagle3 (default), peagle, dflash, dflash2, dspark, xpress or mtp"
    )
    verifier_name_or_path: str | None = param(None, f"the verifier's hub id or folder; default {DEFAULT_MODEL}")
    total_seq_len: int | None = param(None, "tokens in a rank's batch; default 8192, on a CPU 128", minimum=1)
    optimizer: Literal["adamw", "muon"] | None = param(None, "the optimizer; default muon, on a CPU adamw")
    lr: float | None = param(None, "the learning rate; default 0.001", minimum=0)
    hidden_states_dtype: Literal["bfloat16", "float32"] | None = param(
        None, "the dtype of the hidden states; default bfloat16, on a CPU float32"
    )
    draft_attn_impl: Literal["simple_flex_attention", "sdpa", "eager"] | None = param(
        None, "the draft's attention; default simple_flex_attention, on a CPU sdpa"
    )
    loss_implementation: Literal["fused", "eager"] | None = param(
        None, "the loss's implementation; default fused, on a CPU eager"
    )
    num_layers: int | None = param(None, "the draft's layers; default 1, for the DFlash family 5", minimum=1)
    draft_vocab_size: int | None = param(None, "the size of the draft's vocabulary; default the verifier's", minimum=1)
    ttt_steps: int | None = param(None, "the steps that eagle3 unrolls in training; default 3", minimum=1)
    max_anchors: int | None = param(
        None, "the most anchors in a batch, for peagle and the DFlash family; default 512, on a CPU 16", minimum=1
    )
    gradient_checkpointing: bool | None = param(
        None, "recompute activations, for peagle and the DFlash family; default false"
    )
    fsdp_shard: bool | None = param(None, "use FSDP instead of DDP; it needs nproc of 2 or more")
    data_path: str | None = param(None, "a folder with a hidden-states dataset; with text, a new folder to keep one in")
    num_workers: int | None = param(None, "the data loader's processes; default 12, on a CPU 0", minimum=0)

    synthetic: bool | None = param(None, "use one random batch in every step; the default without data_path or text")
    text: str | None = param(
        None, f"compute real hidden states from this text: a file, a hub dataset or `{BUILT_IN_TEXT}`"
    )
    text_column: str | None = shared_param("text_column")
    documents: int = param(1, "documents packed into a batch, for synthetic data or text", minimum=1)
    # The flags are logged one by one, so how they were spelled must not make runs incomparable.
    train_args: str = param("", "any flags of `speculators train`; you can also give them after --", fingerprint=False)
    extra_args: str = param(
        "", "more training flags for one variant or case; they override train_args", fingerprint=False
    )

    def __post_init__(self) -> None:
        if self.synthetic and self.text:
            raise Refusal("synthetic and text ask for different data; give only one of them")
        if self.text_column and not self.text:
            raise Refusal("text_column has no effect without text; give text too, or leave it out")

    @property
    def words(self) -> list[str]:
        return _split(self.train_args) + _split(self.extra_args)

    @property
    def flags(self) -> dict[str, Any]:
        """The parameters that are training flags, given or not."""
        return {name: value for name, value in dataclasses.asdict(self).items() if name not in _OWN}


def translate(options: dict[str, str]) -> dict[str, str]:
    """A seed among the training flags is the benchmark's seed, unless that is given too."""
    if "no_per_step" in options:
        raise Refusal("--no-per-step is not offered: reports and comparisons are made from the steps; leave it out")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--seed", nargs="?")
    seed = parser.parse_known_args(_split(options.get("train_args", "")))[0].seed
    return options if seed is None else {"seed": seed} | options


def _split(flags: str) -> list[str]:
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise Refusal(f"cannot split the training flags into words ({error}); quote them as for a shell") from None


def _for_gpu(gpu: Gpu) -> dict[str, int]:
    if gpu.kind == "mps":  # The library has no path for it, and trains on the CPU.
        return {}
    # Without compiling, 8,192 tokens take 48 GiB.
    return {"total_seq_len": 1024 * gpu.fits(6.5, most=8), "steps": 40, "warmup": 5, "energy_window": 2}


GPU_DEFAULTS = GpuDefaults(_for_gpu, unless=("verifier_name_or_path", "data_path", "text", "train_args", "extra_args"))
