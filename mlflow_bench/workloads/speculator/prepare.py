"""Once per case: settle every flag, refuse what cannot train, and write any data."""

from __future__ import annotations

from argparse import Namespace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mlflow_bench import Case, Refusal, Variant
from mlflow_bench.workloads.shared.models import fetch_model
from mlflow_bench.workloads.speculator.adapter import TESTED_VERSION, build_draft, choose_device
from mlflow_bench.workloads.speculator.config import Config
from mlflow_bench.workloads.speculator.dataset import check_dataset
from mlflow_bench.workloads.speculator.flags import Flags, idle_flags, refuse_idle_flags, resolve
from mlflow_bench.workloads.speculator.from_text import write_dataset

_PATHS = ("data_path", "hidden_states_path", "token_freq_path", "d2t_path", "t2d_path")
_PATHS_OR_HUB_IDS = ("verifier_name_or_path", "from_pretrained", "draft_config")
_FROM_THE_MODEL = (
    "target_layer_ids",
    "draft_vocab_size",
    "mask_token_id",
    "sample_from_anchor",
    "num_speculative_steps",
)


def prepare(case: Case[Config]) -> None:
    devices = [choose_device(variant) for variant in case.variants]
    resolved = [
        (variant, resolve(variant, on_cpu=device == "cpu"))
        for variant, device in zip(case.variants, devices, strict=True)
    ]
    refuse_idle_flags(resolved)
    for (variant, flags), device in zip(resolved, devices, strict=True):
        _prepare_variant(variant, flags, device, case.folder)


def _prepare_variant(variant: Variant[Config], flags: Flags, device: str, scratch: Path) -> None:
    if (installed := version("speculators")) != TESTED_VERSION:
        variant.warn(f"speculators is {installed}, and this workload relies on private parts of {TESTED_VERSION}")
    idle, config = idle_flags(flags), variant.config
    args = _with_absolute_paths(flags.values)
    if "data_path" in idle or (config.text and "data_path" not in flags.given):
        args.data_path = None
    logged = flags.values | {"data_path": args.data_path and flags.values["data_path"]}

    # The library downloads only the shards that it needs, which matters for a large verifier.
    is_folder = Path(args.verifier_name_or_path).is_dir()
    verifier = fetch_model(args.verifier_name_or_path, weights=is_folder)
    variant.describe(model_revision=verifier.revision)
    try:
        if config.text:
            args.data_path = write_dataset(variant, args, scratch, device)
        built = Namespace(**vars(args))
        model = build_draft(built, synthetic=flags.synthetic)
    except (ValueError, OSError, KeyError, IndexError, RuntimeError) as error:
        raise Refusal(
            f"speculators cannot build {args.speculator_type} on {args.verifier_name_or_path} with these flags: {error}"
        ) from error
    if not flags.synthetic:
        digest = check_dataset(args, model, world_size=variant.world_size)
        variant.describe(data_digest=digest, data_source=config.text or args.data_path)

    logged |= {name: getattr(built, name) for name in _FROM_THE_MODEL}
    active = {name: value for name, value in logged.items() if name not in idle and value not in (None, "")}
    del active["seed"]
    variant.effective(
        **dict.fromkeys(config.flags) | active,
        synthetic=flags.synthetic,
        hidden_size=model.config.transformer_layer_config.hidden_size,
        num_target_layers=len(model.target_layer_ids),
    )
    variant.record(trainable_parameters=sum(each.numel() for each in model.parameters() if each.requires_grad))
    # Looking for a mask token loads the tokenizer, which no trial needs to do again.
    args.mask_token_id = built.mask_token_id
    if not args.from_pretrained:
        # The shards are in this folder now, so every trial reads the logged revision, and needs no network.
        args.verifier_name_or_path = verifier.path
    variant.share(args=vars(args), synthetic=flags.synthetic, served_as=flags.values["verifier_name_or_path"])


def _with_absolute_paths(values: dict[str, Any]) -> Namespace:
    paths = {name: Path(values[name]).expanduser() for name in _PATHS + _PATHS_OR_HUB_IDS if values.get(name)}
    local = {name: str(path.absolute()) for name, path in paths.items() if name in _PATHS or path.exists()}
    return Namespace(**values | local)
