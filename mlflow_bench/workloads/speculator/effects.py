"""Which training flags do nothing in a given configuration. The library accepts those in silence."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mlflow_bench import Refusal, Variant
from mlflow_bench.workloads.speculator.config import Config
from mlflow_bench.workloads.speculator.flags import Flags, spelled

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
