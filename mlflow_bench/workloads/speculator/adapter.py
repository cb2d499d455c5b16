"""Building the draft as `speculators train` does, and placing the library's Trainer on a trial's device and ranks."""

from __future__ import annotations

import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mlflow_bench import Refusal, Trial, Variant
from mlflow_bench.workloads.shared.models import auto_tokenizer

TESTED_VERSION = "0.9.0"


def choose_device(run: Trial | Variant[Any]) -> str:
    """`cpu` or `cuda:N`. On a Mac, `auto` is the CPU."""
    if run.resolve_torch_device() == "mps":
        if run.device != "auto":
            raise Refusal("speculators does not train on an Apple GPU; use device=cpu")
        run.device = "cpu"
    return run.resolve_torch_device()


def start_torch(trial: Trial) -> Any:
    if trial.device == "cpu":
        # The library compiles its models whenever it sees a GPU.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    choose_device(trial)
    return trial.use_torch()


@contextmanager
def library_placed(device: Any, *, rank: int, world_size: int) -> Iterator[None]:
    """Tell the library of the process group that the harness made, and let it run without an accelerator."""
    import torch
    from speculators.train import distributed, trainer

    with ExitStack() as stack:

        def replace(owner: Any, **attributes: Any) -> None:
            for name, value in attributes.items():
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

        # Its progress bar redraws from a thread, inside the timed steps.
        replace(trainer, tqdm=lambda batches, **_: batches)
        replace(distributed, _local_rank=device.index or 0, _rank=rank)
        replace(distributed, _world_size=world_size, _is_distributed=world_size > 1)
        if world_size > 1:
            distributed._init_sp_process_groups(rank, world_size, 1)
        if device.type == "cpu":
            replace(torch.accelerator, synchronize=lambda *_: None, is_available=lambda: False)
            if world_size > 1:
                mesh = torch.distributed.init_device_mesh("cpu", (world_size,))
                replace(distributed, fully_shard=partial(distributed.fully_shard, mesh=mesh))
        yield


def make_trainer(args: Namespace, model: Any, loader: Any, device: Any, scratch: Path) -> Any:
    import torch
    from speculators.train.trainer import Trainer, TrainerConfig

    class CpuTrainer(Trainer):
        def setup_model(self) -> None:
            self.local_rank, self.device_type = device, "cpu"
            super().setup_model()

    # By name, so that no flag that the trainer reads can be forgotten.
    options = {name: value for name, value in vars(args).items() if name in TrainerConfig._fields}
    options |= {
        "num_epochs": 1,
        "save_path": str(scratch / "no-checkpoints"),
        "hidden_states_dtype": getattr(torch, args.hidden_states_dtype),
        "train_call_kwargs": type(model).get_trainer_kwargs(**vars(args))[0],
        # The loader decides when to stop.
        "max_steps": None,
    }
    return (CpuTrainer if device.type == "cpu" else Trainer)(model, TrainerConfig(**options), loader)


def train_epoch(trainer: Any) -> None:
    import torch

    try:
        trainer.train_epoch(0)
    except AssertionError as error:
        # The two kernels of the fused loss share a list of tunings, which the compiler of torch 2.11 cannot trace.
        if "is already tracked for mutation" not in str(error):
            raise
        raise Refusal(
            f"torch {torch.__version__} cannot compile the library's fused loss; install torch 2.13, "
            "or set TORCHDYNAMO_DISABLE=1 to train without compiling"
        ) from error


def parallelism(trainer: Any) -> str:
    """How the Trainer has spread its model over the ranks: `none`, `ddp` or `fsdp`."""
    from torch.distributed.fsdp import FSDPModule
    from torch.nn.parallel import DistributedDataParallel

    if isinstance(trainer.model, FSDPModule):
        return "fsdp"
    return "ddp" if isinstance(trainer.model, DistributedDataParallel) else "none"


def build_draft(args: Namespace, *, synthetic: bool) -> Any:
    """It also settles, in `args`, the flags that the library works out from the model."""
    from speculators.model import SpeculatorModel
    from speculators.models.eagle3.rotary_partial import install_partial_neox_rotary
    from speculators.train.cli import build_draft_model, set_seed

    set_seed(args.seed, args.deterministic_cuda)
    if not args.draft_mrope_full_head_hack:
        install_partial_neox_rotary()
    is_mtp = args.speculator_type == "mtp"
    d2t, t2d, vocabulary_size = (None, None, None) if is_mtp else _vocabulary(args, synthetic)
    with _tokenizer_for_a_missing_processor():
        model = build_draft_model(args, SpeculatorModel.registry[args.speculator_type], t2d, d2t, vocabulary_size)

    # A saved draft loads the verifier that it names, whatever the flag says.
    verifier = model.config.speculators_config.verifier.name_or_path
    if Path(verifier).resolve() != Path(args.verifier_name_or_path).resolve():
        raise Refusal(
            f"the draft {args.from_pretrained} uses the verifier {verifier}, not {args.verifier_name_or_path}; "
            f"give --verifier-name-or-path {verifier}"
        )
    if args.gradient_checkpointing and not model.supports_gradient_checkpointing:
        raise Refusal(f"{args.speculator_type} does not support gradient_checkpointing; leave it out")
    args.target_layer_ids = list(model.target_layer_ids)
    args.sample_from_anchor = getattr(model.config, "sample_from_anchor", None)
    if is_mtp:
        args.num_speculative_steps = model.config.num_speculative_steps
    else:
        args.draft_vocab_size = model.draft_vocab_size
    return model


@contextmanager
def _tokenizer_for_a_missing_processor() -> Iterator[None]:
    """The library loads a multimodal verifier's processor only for its tokenizer, and a processor needs torchvision."""
    from speculators.train import utils

    load_processor = utils.load_processor

    def load(path: str, *, trust_remote_code: bool = False) -> Any:
        try:
            return load_processor(path, trust_remote_code=trust_remote_code)
        except ImportError:
            return auto_tokenizer(path, path, trust_remote_code=trust_remote_code)

    utils.load_processor = load
    try:
        yield
    finally:
        utils.load_processor = load_processor


def _vocabulary(args: Namespace, synthetic: bool) -> Any:
    """Without token counts the library would fall back to the whole vocabulary, and it caches into the dataset."""
    import torch
    from speculators.train.cli import parse_vocab_mappings

    size, data = args.draft_vocab_size, Path(args.data_path or "")
    mapped = args.data_path and all((data / f"{way}-{size}.npy").exists() for way in ("d2t", "t2d"))
    if size is None or args.d2t_path or args.t2d_path or (mapped and not args.token_freq_path):
        return parse_vocab_mappings(Namespace(**vars(args) | {"data_path": data}))
    with tempfile.TemporaryDirectory() as scratch:
        counts = Path(args.token_freq_path or data / "token_freq.pt")
        if synthetic and not (args.token_freq_path or args.data_path):
            # Random tokens are all as frequent as each other.
            counts = Path(scratch, "token_freq.pt")
            torch.save({}, counts)
        if not counts.is_file():
            raise Refusal(f"draft_vocab_size needs token counts, and {counts} is missing; give --token-freq-path")
        return parse_vocab_mappings(Namespace(**vars(args) | {"data_path": scratch, "token_freq_path": counts}))
