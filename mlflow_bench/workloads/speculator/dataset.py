"""Checking, before any trial, that a hidden-states dataset can feed every step."""

from __future__ import annotations

import hashlib
import itertools
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from mlflow_bench import Refusal

_COLUMNS = {"input_ids", "loss_mask", "seq_len"}


def check_dataset(args: Namespace, model: Any, *, world_size: int) -> str:
    """Refuse what is too short or of another shape, and return a digest of the rows that the steps will read."""
    data = _open(args.data_path)
    rows = _rows_read(args, data, world_size)
    digest = hashlib.sha256()
    for row in data.select_columns(["input_ids", "loss_mask"]).with_format(None).select(rows):
        digest.update(repr((row["input_ids"], [int(counts) for counts in row["loss_mask"]])).encode())
    if args.hidden_states_backend in ("file", "fp8"):
        folder = Path(args.hidden_states_path or Path(args.data_path, "hidden_states"))
        for row in rows:
            path = folder / f"hs_{row}.safetensors"
            # Reading a row's states from a file and asking a server for them are different work.
            digest.update(str(path.stat().st_size if path.exists() else None).encode())
            if path.exists():
                _check_file(path, args, model)
            elif args.on_missing != "generate":
                raise Refusal(f"{path} is missing; write it, or name a server to generate it with --vllm-endpoint")
    return f"sha256:{digest.hexdigest()[:32]}"


def _open(path: str) -> Any:
    import datasets

    fix = "give a folder that speculators prepared, or write one with the parameter text"
    if not Path(path).is_dir():
        raise Refusal(f"the dataset folder {path} does not exist; {fix}")
    try:
        data = datasets.load_from_disk(path)
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise Refusal(f"cannot read the dataset {path} ({error}); {fix}") from None
    if missing := _COLUMNS - set(data.column_names):
        raise Refusal(f"the dataset {path} lacks the columns {', '.join(sorted(missing))}; {fix}")
    if data.format["type"] != "torch":
        raise Refusal(f'the dataset {path} is not in torch format; call set_format("torch") before saving it')
    return data


def _rows_read(args: Namespace, data: Any, world_size: int) -> list[int]:
    """By the library's own sampler, over all ranks."""
    from speculators.train.distributed_batch_sampler import MultipackDistributedBatchSamplerV2 as Sampler

    lengths = list(data.with_format(None)["seq_len"])[: int(len(data) * args.train_data_ratio)]
    rows: set[int] = set()
    for rank in range(world_size):
        batches: list[Any] = []
        # The trial's own sampler warns of rows that it cuts short.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            sampler = Sampler(args.total_seq_len, lengths, world_size, rank, seed=args.seed)
        for epoch in range(min(args.epochs, args.max_steps) if lengths else 0):
            sampler.set_epoch(epoch)
            batches += itertools.islice(sampler, args.max_steps - len(batches))
            if len(batches) == args.max_steps:
                break
        else:
            raise Refusal(
                f"the {len(lengths)} training rows of {args.data_path} give a rank {len(batches)} batches of "
                f"{args.total_seq_len} tokens, and warmup + steps is {args.max_steps}; "
                "give more data, lower steps, or repeat the data with --epochs"
            )
        rows.update(int(row) for batch in batches for row in batch)
    return sorted(rows)


def _check_file(path: Path, args: Namespace, model: Any) -> None:
    """Only the header is read."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            states = file.get_slice("hidden_states")
            shape, dtype = states.get_shape(), states.get_dtype()
    except (OSError, SafetensorError) as error:
        raise Refusal(f"cannot read hidden states from {path} ({error}); write it again") from None
    if dtype.startswith("F8") and args.hidden_states_backend != "fp8":
        raise Refusal(f"{path} is quantized; add --hidden-states-backend fp8")
    layers, width = model.target_layer_ids, model.config.transformer_layer_config.hidden_size
    # MTP reads only the last slot.
    if len(shape) != 3 or shape[2] != width or (args.speculator_type != "mtp" and shape[1] != len(layers) + 1):
        raise Refusal(
            f"{path} holds states of shape {shape}, and this draft needs [tokens, {len(layers) + 1}, {width}]: "
            f"layers {layers} and the last; give the verifier and --target-layer-ids that the data was made with"
        )
