"""Hugging Face transformers' own `generate`, on CUDA, MPS or the CPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlflow_bench import Refusal, Trial, Variant
from mlflow_bench.workloads.generate import checkpoint
from mlflow_bench.workloads.generate.config import Config
from mlflow_bench.workloads.generate.engines import Arrived, Sampling, Unsupported, pad_left, require
from mlflow_bench.workloads.generate.prompts import Batch
from mlflow_bench.workloads.shared.models import ModelFiles, explain


def check_machine(variant: Variant[Config]) -> None:
    require("torch", "run `pip install 'mlflow-bench[generate]'`")
    variant.resolve_torch_device()


def prepare(variant: Variant[Config], model: ModelFiles, longest_prompt: int, cache: Path) -> None:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    config = variant.config
    if config.compile and not variant.n_warmup:
        raise Refusal("compile with warmup=0 would time the compiler; set warmup to 1 or more")
    if "quantization" in model.config:
        raise Unsupported(f"{config.model} is quantized in MLX's format; give --transformers.model another checkpoint")
    if config.weights == "random" and model.config.get("quantization_config"):
        raise Unsupported(f"transformers cannot quantize random weights as {config.model} is; use weights=pretrained")
    try:
        settings = AutoConfig.from_pretrained(model.path, trust_remote_code=config.trust_remote_code)
    except (ValueError, OSError, ImportError) as error:
        raise Unsupported(f"transformers cannot load {config.model}: {explain(error)}") from None
    has_own_code = "AutoModelForCausalLM" in model.config.get("auto_map", {})
    if type(settings) not in MODEL_FOR_CAUSAL_LM_MAPPING and not has_own_code:
        raise Unsupported(f"{config.model} ({settings.model_type}) is not a causal language model; choose one that is")


@contextmanager
def start(config: Config, trial: Trial, model: ModelFiles) -> Iterator[TransformersEngine]:
    import torch
    import transformers

    device = trial.use_torch()
    dtype = checkpoint.choose_dtype(config, model, on_gpu=device.type != "cpu")
    # Naming a class imports it, which takes seconds that are no part of loading.
    loader, _ = transformers.AutoModelForCausalLM, transformers.PreTrainedModel
    options = {"dtype": getattr(torch, dtype), "trust_remote_code": config.trust_remote_code}
    with trial.timed("load"):
        if config.weights == "random":
            settings = transformers.AutoConfig.from_pretrained(model.path, trust_remote_code=config.trust_remote_code)
            with device:
                network, report = loader.from_config(settings, **options), None
        else:
            network, report = loader.from_pretrained(model.path, output_loading_info=True, **options)
        network.to(device).eval()
    if report and (missing := sorted(report["missing_keys"])):
        raise Refusal(f"{config.model} lacks {len(missing)} weights, such as {missing[0]}; choose a full checkpoint")
    trial.record(parameters=network.num_parameters())
    trial.effective(
        dtype=str(network.dtype).removeprefix("torch."),
        attention=network.config._attn_implementation,
        static_cache=config.static_cache or config.compile,
    )
    yield TransformersEngine(network, static_cache=config.static_cache, compile=config.compile)


class TransformersEngine:
    pads = True

    def __init__(self, network: Any, *, static_cache: bool = False, compile: bool = False) -> None:
        from transformers import CompileConfig, GenerationConfig

        # The checkpoint's own settings would fill in whatever is not given: a repetition penalty, end tokens.
        # With no end token none is banned either, as it is by min_new_tokens.
        network.generation_config = GenerationConfig()
        self._network = network
        self._compile = compile
        self._options: dict[str, Any] = {"use_cache": True, "disable_compile": not compile}
        if static_cache or compile:
            self._options["cache_implementation"] = "static"
        if compile:
            self._options["compile_config"] = CompileConfig()
            self._options["compile_config"]._compile_all_devices = True

    def generate(self, prompts: Batch, new_tokens: int, sampling: Sampling, arrived: Arrived) -> None:
        import torch

        rows, padding = pad_left(prompts)
        ids = torch.tensor(rows, device=self._network.device)
        mask = torch.arange(ids.shape[1], device=ids.device) >= torch.tensor(padding, device=ids.device)[:, None]
        watcher = _Watcher(arrived, torch.zeros(len(rows), dtype=torch.bool, device=ids.device))
        sample = {} if sampling.greedy else vars(sampling)
        self._network.generate(
            input_ids=ids,
            attention_mask=mask.long(),
            max_new_tokens=new_tokens,
            do_sample=not sampling.greedy,
            streamer=watcher,
            stopping_criteria=[watcher],
            **sample,
            **self._options,
        )
        # transformers only warns when it decides not to compile.
        if self._compile and not hasattr(getattr(self._network, "_compiled_call", None), "_torchdynamo_orig_callable"):
            raise Refusal("transformers does not compile this model; remove compile")

    def logits(self, tokens: list[int]) -> Any:
        import torch

        with torch.no_grad():
            ids = torch.tensor([tokens], device=self._network.device)
            logits = self._network(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        return logits[0].cpu().float().numpy()


class _Watcher:
    """A streamer, and a stopping criterion that never stops.

    On MPS a streamer is one step behind, which would put a decode step into the time to first token.
    A criterion sees each token at once, so the first comes from there. The rest are streamed, because
    waiting for each would undo the overlap that the delay is for.
    """

    def __init__(self, arrived: Arrived, never: Any) -> None:
        self._arrived = arrived
        self._never = never
        self._started = False
        self._puts = 0

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        if not self._started:
            self._started = True
            self._arrived(input_ids[:, -1].tolist())
        return self._never

    def put(self, tokens: Any) -> None:
        self._puts += 1
        # The prompt comes first, and then the token that has been reported.
        if self._puts > 2:
            self._arrived(tokens.tolist())

    def end(self) -> None:
        pass
