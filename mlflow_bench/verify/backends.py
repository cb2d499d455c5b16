"""A tiny run of each built-in workload on each backend that is installed."""

import importlib.util
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mlflow_bench.verify.runs import Finding, Runs, Skipped, attempt, judged

# For each line: the modules that it needs, the workload, and its options.
_RUNS: dict[str, tuple[list[str], str, dict[str, object]]] = {
    "mlx_cce": (["mlx_lm"], "mlx_cce", {"seq_len": 32, "compile": False, "chunk_size": 128}),
    "speculator": (["speculators"], "speculator", {"total_seq_len": 128}),
    "pretrain": (["torch", "transformers"], "pretrain", {"seq_len": 32}),
    "generate, transformers": (["torch", "transformers"], "generate", {"variants": "transformers"}),
    "generate, mlx": (["mlx_lm"], "generate", {"variants": "mlx"}),
    "generate, trtllm": (["tensorrt_llm"], "generate", {"variants": "trtllm"}),
    "moe_optimizer": (["torch"], "moe_optimizer", {"experts": 2, "hidden": 64, "intermediate": 32}),
}
# Nothing here is a measurement, so the runs share the machine.
_BRIEF = {"steps": 2, "warmup": 1, "rounds": 1, "sensors": "none", "exclusive": False}
_writing = threading.Lock()
_HIDDEN, _INNER, _LAYERS, _HEADS = 128, 256, 8, 2
_SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
_VOCAB = 320


def check_backends(runs: Runs) -> list[Finding]:
    with ThreadPoolExecutor(min(len(_RUNS), os.cpu_count() or 1)) as pool:
        found = pool.map(lambda name: attempt(_check_backend, runs, name), _RUNS)
        return [finding for findings in found for finding in findings]


def _check_backend(runs: Runs, name: str) -> list[Finding]:
    modules, workload, options = _RUNS[name]
    if missing := [each for each in modules if importlib.util.find_spec(each) is None]:
        raise Skipped(f"{missing[0]} is not installed")
    if workload != "moe_optimizer":
        options = options | {"model": (model := runs.folder / "model")}
        with _writing:
            if not model.exists():
                write_tiny_model(model)
    result = runs.run(workload, **_BRIEF, **options)
    ran = [each for each in result.variants if each.status == "finished"]
    if not ran:
        raise Skipped(str(result.variants[0].reason))
    problems = [f"{each.output}: {each.detail}" for each in result.agreements if not each.agree]
    problems += [f"the loss of {each.name} is not finite" for each in ran if each.metrics.get("nan_count")]
    agreed = ", and its variants agree" if result.agreements else ""
    return [judged(name, not problems, "; ".join(problems) or f"ran on {ran[0].params['device']}{agreed}")]


def write_tiny_model(folder: Path) -> None:
    """Write a tiny random Llama without a framework. It needs tokenizers and safetensors, as transformers does."""
    import numpy as np
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder.mkdir()
    words = [*_SPECIAL.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [f"<unused{number}>" for number in range(_VOCAB - len(words))]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"} | _SPECIAL))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": _VOCAB,
        "hidden_size": _HIDDEN,
        "intermediate_size": _INNER,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _HEADS,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        **{f"{name}_id": number for number, name in enumerate(_SPECIAL)},
    }
    (folder / "config.json").write_text(json.dumps(config))

    layer = {f"self_attn.{name}_proj": (_HIDDEN, _HIDDEN) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (_INNER, _HIDDEN), "mlp.up_proj": (_INNER, _HIDDEN), "mlp.down_proj": (_HIDDEN, _INNER)}
    matrices = {"model.embed_tokens": (_VOCAB, _HIDDEN), "lm_head": (_VOCAB, _HIDDEN)}
    norms = ["model.norm"]
    for number in range(_LAYERS):
        matrices |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
        norms += [f"model.layers.{number}.{name}_layernorm" for name in ("input", "post_attention")]
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.02, shape) for name, shape in matrices.items()}
    weights |= {name: np.ones(_HIDDEN) for name in norms}
    weights = {f"{name}.weight": each.astype(np.float32) for name, each in weights.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
