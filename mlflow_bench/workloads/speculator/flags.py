"""From parameters and passed-through flags to the library's configuration, and which flags do nothing in it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from mlflow_bench import Refusal, Variant
from mlflow_bench.workloads.shared.parameters import DEFAULT_MODEL
from mlflow_bench.workloads.shared.text import read_text_file
from mlflow_bench.workloads.speculator.config import Config

# FlexAttention has no backward pass on a CPU and the fused loss needs Triton; the rest is too slow there.
CPU_DEFAULTS = {
    "draft_attn_impl": "sdpa",
    "loss_implementation": "eager",
    "hidden_states_dtype": "float32",
    "optimizer": "adamw",
    "total_seq_len": 128,
    "max_anchors": 16,
    "num_workers": 0,
}
_GPU_ONLY = {"draft_attn_impl": "simple_flex_attention", "loss_implementation": "fused"}
_AT_LEAST = {
    **dict.fromkeys(["total_seq_len", "num_layers", "ttt_steps", "max_anchors", "draft_vocab_size", "epochs"], 1),
    **dict.fromkeys(["prefetch_factor", "block_size", "num_depths", "num_speculative_steps", "sliding_window"], 1),
    **dict.fromkeys(["num_workers", "lr", "weight_decay", "mask_token_id"], 0),
}
_EAGLES = {"eagle3", "peagle"}
_DFLASH = {"dflash", "dflash2", "dspark", "xpress"}
_KNOWN_TYPES = {*_EAGLES, *_DFLASH, "mtp"}

_NORMS = ["norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"]
_DECODER = ["num_layers", "draft_arch", "draft_hidden_act", "sliding_window", "full_attention_indices"]
_VOCABULARY = ["draft_vocab_size", "token_freq_path", "d2t_path", "t2d_path"]
# Beyond the library's own table of flag groups, which leaves these out.
_TYPES_USING = [
    (["ttt_steps", "ttt_step_loss_decay", "norm_output"], {"eagle3"}),
    ([*_NORMS, "draft_arch"], _EAGLES),
    (["max_anchors", "mask_token_id"], {"peagle", *_DFLASH}),
    (["sliding_window_non_causal"], _DFLASH),
    (["loss_fn", "loss_implementation", "draft_attn_impl", "target_layer_ids", "draft_config"], _EAGLES | _DFLASH),
    (_DECODER + _VOCABULARY, _EAGLES | _DFLASH),
]
_IN_A_CHECKPOINT = [
    *_DECODER,
    *_NORMS,
    *["draft_config", "mask_token_id", "target_layer_ids", "sliding_window_non_causal"],
    *["block_size", "sample_from_anchor", "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"],
    *["markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"],
    *["xpress_rank", "xpress_mlp_ratio", "num_speculative_steps"],
]
_LOADER = ["hidden_states_backend", "train_data_ratio", "num_workers", "prefetch_factor", "epochs", "on_missing"]


@dataclass(frozen=True)
class Flags:
    """Attributes:
    values: Every training flag, resolved.
    given: Those that the user set.
    """

    values: dict[str, Any]
    given: dict[str, Any]
    synthetic: bool
    on_cpu: bool


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def resolve(variant: Variant[Config], *, on_cpu: bool) -> Flags:
    config = variant.config
    given = _parse(config.words)
    for name, value in config.flags.items():
        if value is not None and given.setdefault(name, value) != value:
            raise Refusal(f"{name}={value} contradicts the training flag {spelled(name)} {given[name]}; give only one")
    if "config" in given:
        given = _read_file(given.pop("config")) | given

    fixed = {
        "seed": (variant.seed, "the setting seed"),
        "max_steps": (variant.n_warmup + variant.n_steps, "the settings warmup + steps"),
        "log_freq": (1, "timing every step"),
        "no_resume_from_checkpoint": (True, "starting every trial afresh"),
        "max_consecutive_generation_failures": (1, "failing at the first lost record"),
    }
    for name, (value, owner) in fixed.items():
        if given.pop(name, value) != value:
            raise Refusal(f"the training flag {spelled(name)} contradicts {owner}, which makes it {value}; remove it")

    defaults = {
        "verifier_name_or_path": DEFAULT_MODEL,
        "epochs": 1,
        # The library's own default would call whatever listens on localhost.
        "on_missing": "generate" if "vllm_endpoint" in given else "raise",
        **(CPU_DEFAULTS if on_cpu else {}),
    }
    values = _validate(defaults | {name: value for name, (value, _) in fixed.items()} | given)
    synthetic = not (config.text or "data_path" in given) if config.synthetic is None else config.synthetic
    flags = Flags(values, given, synthetic, on_cpu)
    _check_values(flags, variant)
    if not synthetic:
        _check_source(flags, config)
    return flags


def _parse(words: list[str]) -> dict[str, Any]:
    from speculators.train.config.resolution import build_parser

    def refuse(message: str = "--help starts no benchmark") -> NoReturn:
        raise Refusal(f"training flags: {message}; `python -m speculators.train --help` lists them")

    parser = build_parser()
    parser.error = parser.print_help = refuse
    given = vars(parser.parse_args(words))
    if given.pop("dump_config"):
        raise Refusal("the training flag --dump-config starts no benchmark; remove it: every flag is logged anyway")
    return {name: value for name, value in given.items() if value is not None}


def _read_file(path: str) -> dict[str, Any]:
    """The flags in a `--config` file. The library would only warn of a key that it does not know."""
    import yaml
    from speculators.train.config.resolution import _partition_yaml_keys, _unwrap_stage

    try:
        content = yaml.safe_load(read_text_file(path))
    except yaml.YAMLError as error:
        raise Refusal(f"--config {path} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise Refusal(f"--config {path} must hold a mapping, like the run.yaml that speculators saves")
    groups = _unwrap_stage(content)
    if unknown := _partition_yaml_keys(groups)[1]:
        raise Refusal(f"--config {path} has unknown or misplaced keys: {', '.join(sorted(map(str, unknown)))}")
    flat: dict[str, Any] = {}
    for key, value in groups.items():
        flat |= value if isinstance(value, dict) else {key: value}
    return {name: value for name, value in flat.items() if value is not None}


def _validate(flags: dict[str, Any]) -> dict[str, Any]:
    from pydantic import ValidationError
    from speculators.train.config import TrainConfig
    from speculators.train.config.schema import CONFIG_DESTS

    own = {name: value for name, value in flags.items() if name in CONFIG_DESTS}
    backend = {name: value for name, value in flags.items() if name not in own}
    try:
        # It warns of flags that it ignores; those are refused later.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return TrainConfig.from_sources(cli=own, backend_cli=backend, argv=[]).flatten()
    except ValidationError as error:
        faults = [
            " ".join([*(spelled(str(name)) for name in fault["loc"][-1:]), fault["msg"].removeprefix("Value error, ")])
            for fault in error.errors()
        ]
        raise Refusal(f"training flags: {'; '.join(faults)}") from None
    except ValueError as error:
        raise Refusal(f"training flags: {error}") from None


def _check_values(flags: Flags, variant: Variant[Config]) -> None:
    from speculators.model import SpeculatorModel

    values = flags.values
    if (kind := values["speculator_type"]) not in SpeculatorModel.registry:
        raise Refusal(f"unknown speculator_type {kind!r}; choose from {', '.join(sorted(SpeculatorModel.registry))}")
    for name, least in _AT_LEAST.items():
        if values[name] is not None and not values[name] >= least:
            raise Refusal(f"{spelled(name)} must be {least} or more, not {values[name]}")
    if values["hidden_states_dtype"] not in ("bfloat16", "float32"):
        raise Refusal(f"--hidden-states-dtype must be bfloat16 or float32, not {values['hidden_states_dtype']}")
    if values["fsdp_shard"] and variant.world_size == 1:
        raise Refusal("fsdp_shard with one rank would shard nothing; set nproc to 2 or more, or leave it out")
    for name, value in _GPU_ONLY.items():
        if flags.on_cpu and values[name] == value:
            raise Refusal(f"{name}={value} needs a CUDA GPU; on a CPU use {CPU_DEFAULTS[name]}")
    length, documents = values["total_seq_len"], variant.config.documents
    if length % documents or length // documents < 2:
        raise Refusal(f"total_seq_len={length} must divide into documents={documents} of 2 or more tokens each")


def _check_source(flags: Flags, config: Config) -> None:
    """Real data. No server is contacted unless the user named it."""
    from hs_connectors import HiddenStatesBackend

    values, given = flags.values, flags.given
    backend = values["hidden_states_backend"]
    if backend not in HiddenStatesBackend.registry:
        raise Refusal(f"unknown --hidden-states-backend {backend!r}; choose from {list(HiddenStatesBackend.registry)}")
    if not 0 < values["train_data_ratio"] < 1:
        raise Refusal(f"--train-data-ratio must be between 0 and 1, not {values['train_data_ratio']}")
    if values["on_missing"] == "generate" and "vllm_endpoint" not in given:
        raise Refusal("--on-missing generate needs a server; name it with --vllm-endpoint")
    if backend == "mooncake" and not ("mooncake_master" in given and values["on_missing"] == "generate"):
        raise Refusal("the mooncake backend needs its servers; name them with --mooncake-master and --vllm-endpoint")
    if config.text and (backend != "file" or given.keys() & {"vllm_endpoint", "hidden_states_path"}):
        raise Refusal("text writes its own hidden-state files; leave out the backend, endpoint and hidden-states path")
    if not config.text and config.documents != 1:
        raise Refusal("documents has no effect on a dataset, which the library's loader packs; leave it out")


def idle_flags(flags: Flags) -> dict[str, str]:
    """The flags that have no effect, each with the words that finish "it has no effect ..."."""
    from speculators.train.config.resolution import _ALGORITHM_GROUP_USERS, _BACKEND_ACTIONS, _BACKEND_DESTS
    from speculators.train.config.schema import _GROUPS

    values = flags.values
    idle: dict[str, str] = {}

    def rule(names: Iterable[str], when: object, reason: str) -> None:
        for name in names if when else ():
            idle.setdefault(name, reason)

    def group(name: str) -> list[str]:
        return list(_GROUPS[name].model_fields)

    rule(["save_path", "checkpoint_freq", "save_best", "dry_run"], True, "in a benchmark, which saves no checkpoint")
    rule(group("logging"), True, "in a benchmark, which logs to MLflow itself")
    rule(["on_generate", "embed_requires_grad", "num_jacobi_passes"], True, "on this library's training steps")
    rule(["deterministic_cuda"], flags.on_cpu, "on a CPU")

    kind = values["speculator_type"]
    for names, users in _TYPES_USING + [(group(name), users) for name, users in _ALGORITHM_GROUP_USERS.items()]:
        rule(names, kind in _KNOWN_TYPES and kind not in users, f"on {kind}")
    rule(_IN_A_CHECKPOINT, values["from_pretrained"], "with --from-pretrained, whose own configuration decides")
    rule(_DECODER, values["draft_config"], "with --draft-config")
    dpace = values["per_position_loss_weight"] == "dpace"
    rule(["dpace_alpha"], not dpace, "without --per-position-loss-weight dpace")
    # DSpark's confidence head decays by position whatever the main loss does.
    rule(["dflash_decay_gamma"], dpace and kind != "dspark", "with --per-position-loss-weight dpace")
    rule(["token_freq_path"], values["d2t_path"], "with --d2t-path")
    rule(["token_freq_path"], not values["draft_vocab_size"], "without --draft-vocab-size")

    muon = [name for name in group("optimizer") if name.startswith("muon_")]
    rule(muon, values["optimizer"] != "muon", "without --optimizer muon")
    scheduler = values["scheduler_type"]
    rule(set(group("scheduler")) - {"scheduler_type"}, scheduler == "none", "with --scheduler-type none")
    rule(["scheduler_num_cosine_cycles"], scheduler != "cosine", "without --scheduler-type cosine")
    rule(["scheduler_warmup_ratio"], values["scheduler_warmup_steps"] is not None, "with --scheduler-warmup-steps")

    rule([*_LOADER, *group("generation"), *_BACKEND_DESTS], flags.synthetic, "on synthetic data")
    has_vocabulary = "data_path" in flags.given and values["draft_vocab_size"] and "draft_vocab_size" not in idle
    reads_vocabulary = has_vocabulary and not (values["d2t_path"] or values["token_freq_path"])
    rule(["data_path"], flags.synthetic and not reads_vocabulary, "on synthetic data")
    rule(["prefetch_factor"], values["num_workers"] == 0, "with --num-workers 0")
    on_missing, backend = values["on_missing"], values["hidden_states_backend"]
    rule(set(group("generation")) - {"on_missing"}, on_missing != "generate", f"with --on-missing {on_missing}")
    own = {action.dest for action in _BACKEND_ACTIONS.get(backend, [])}
    rule(_BACKEND_DESTS - own, True, f"with the {backend} backend")
    return idle


def refuse_idle_flags(resolved: Sequence[tuple[Variant[Config], Flags]]) -> None:
    """A flag that all variants are given may suit only some, as `--muon-lr` does when the optimizer is varied."""
    idle = [idle_flags(flags) for _, flags in resolved]
    for (variant, flags), reasons in zip(resolved, idle, strict=True):
        for name in sorted(flags.given.keys() & reasons.keys()):
            fault = f"the training flag {spelled(name)} has no effect {reasons[name]}"
            if not any(
                name not in unused and other.given.get(name) == flags.given[name]
                for (_, other), unused in zip(resolved, idle, strict=True)
            ):
                raise Refusal(f"{fault}; remove it")
            variant.warn(f"{fault}, so {variant.name} runs without it")
