"""The parameters, their other spellings, and the combinations of them that no engine can honour."""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

from mlflow_bench import Gpu, GpuDefaults, Refusal, param
from mlflow_bench.workloads.shared.parameters import MAX_TOKENS, check_shared, is_on, shared_param

MAX_BATCH_SIZE = 4096
MAX_QUALITY_TOKENS = 65_536
PROMPT_SOURCES = ("prompt", "prompt_file", "prompt_tokens")

_PRECISIONS = {"bf16": "bfloat16", "fp16": "float16"}
_QUANTIZERS = {"int8": ("trtllm", "mlx"), "int4": ("mlx",), "int4_awq": ("trtllm",), "fp8": ("trtllm",)}
_OWNERS = {
    "static_cache": "transformers",
    "compile": "transformers",
    "backend": "trtllm",
    "build_mode": "trtllm",
    "kv_cache_tokens": "trtllm",
    "calibration_dataset": "trtllm",
}
ALIASES = {"max_tokens": "new_tokens", "max_new_tokens": "new_tokens", "engines": "engine"}

# Those of the stand-alone TensorRT-LLM script.
_SWITCHES = ("build", "benchmark", "pytorch_only", "trtllm_only")


@dataclass(frozen=True)
class Config:
    engine: Literal["transformers", "trtllm", "mlx"] = param("transformers", "the library that generates the text")
    model: str = shared_param("model")
    revision: str | None = shared_param("revision")
    trust_remote_code: bool = shared_param("trust_remote_code")
    weights: Literal["pretrained", "random"] = shared_param("weights", fingerprint="unless_default")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = param(
        "auto", "the model's dtype; auto is float32 on a CPU, and the checkpoint's on a GPU"
    )
    quantize: Literal["none", "bf16", "fp16", "int8", "int4", "int4_awq", "fp8"] = param(
        "none", "mlx takes int8 or int4; trtllm takes int8, int4_awq or fp8; bf16 and fp16 only set dtype"
    )

    prompt: str | None = shared_param("prompt")
    prompt_file: Path | None = param(
        None, "a text file with one prompt; JSON, CSV or Parquet with one per row; or a folder", fingerprint=False
    )
    text_column: str | None = shared_param("text_column", fingerprint=False)
    prompt_tokens: int | None = param(
        None, "use a built-in prompt of exactly this many tokens", minimum=1, maximum=MAX_TOKENS
    )
    chat_template: bool = param(False, "put plain prompts in the model's chat template; conversations always get it")
    batch_size: int = param(1, "sequences generated together", minimum=1, maximum=MAX_BATCH_SIZE)
    new_tokens: int = shared_param("new_tokens")
    temperature: float = shared_param("temperature")
    top_k: int = shared_param("top_k")
    top_p: float = shared_param("top_p")

    quality_tokens: int = param(
        512,
        "tokens of real text that an untimed pass scores, for perplexity and KL divergence; 0 skips the pass",
        minimum=0,
        maximum=MAX_QUALITY_TOKENS,
        fingerprint="unless_default",
    )

    static_cache: bool = param(False, "transformers: allocate the KV cache once, at its full length")
    compile: bool = param(False, "transformers: compile the decode step with torch.compile, using a static cache")

    backend: Literal["pytorch", "tensorrt"] = param(
        "pytorch", "trtllm: the backend; tensorrt builds and saves an engine, and needs version 1.2 or older"
    )
    build_mode: Literal["auto", "only", "never"] = param(
        "auto",
        "trtllm: auto builds an engine if none is saved; only builds it and stops; never needs a saved one",
        fingerprint=False,
    )
    engine_dir: Path | None = param(
        None, "trtllm: the folder for saved engines; by default in mlflow-bench's cache", fingerprint=False
    )
    kv_cache_tokens: int | None = param(
        None, "trtllm: the size of the KV cache; by default what the batch needs", minimum=1
    )
    calibration_dataset: str | None = param(None, "trtllm: the dataset that calibrates int4_awq and fp8")

    def __post_init__(self) -> None:
        self._check_prompt()
        self._check_precision()
        check_shared(self)
        defaults = {field.name: field.default for field in fields(self)}
        for name, owner in _OWNERS.items():
            if self.engine != owner and getattr(self, name) != defaults[name]:
                raise Refusal(f"{name} is for {owner}, and not {self.engine}; set it as --{owner}.{name}")
        if self.backend == "pytorch" and self.build_mode != "auto":
            raise Refusal(f"build_mode={self.build_mode} is about saved engines; add --trtllm.backend tensorrt")
        if self.calibration_dataset and self.quantize not in ("int4_awq", "fp8"):
            raise Refusal("calibration_dataset is used by quantize=int4_awq and fp8 alone; remove it")

    @property
    def quantization(self) -> str | None:
        """What is to be done to the weights, where that is more than a choice of dtype."""
        return self.quantize if self.quantize in _QUANTIZERS else None

    @property
    def asked_dtype(self) -> str | None:
        return _PRECISIONS.get(self.quantize, None if self.dtype == "auto" else self.dtype)

    def _check_prompt(self) -> None:
        given = [name for name in PROMPT_SOURCES if getattr(self, name) is not None]
        if len(given) > 1:
            raise Refusal(f"{' and '.join(given)} each give the prompt; keep one, or set the rest to none")
        if self.prompt is not None and not self.prompt.strip():
            raise Refusal("the prompt is empty; give some text, or leave prompt out for the default")
        if self.text_column and self.prompt_file is None:
            raise Refusal("text_column has no effect without prompt_file; give prompt_file too, or leave it out")
        if self.prompt_tokens and self.chat_template:
            raise Refusal("chat_template would add to the exact length that prompt_tokens asks for; keep one")

    def _check_precision(self) -> None:
        if self.dtype not in ("auto", self.asked_dtype):
            raise Refusal(f"quantize={self.quantize} contradicts dtype={self.dtype}; keep one")
        if not self.quantization:
            return
        engines = _QUANTIZERS[self.quantize]
        if self.engine not in engines:
            fixes = " or ".join(f"--{engine}.quantize {self.quantize}" for engine in engines)
            raise Refusal(f"{self.engine} cannot quantize to {self.quantize}; set it for one engine, as {fixes}")
        if self.engine == "trtllm" and self.backend == "pytorch":
            raise Refusal(
                f"TensorRT-LLM's pytorch backend cannot quantize to {self.quantize}; give it a checkpoint that is "
                "quantized already (--trtllm.model), or on version 1.2 and older add --trtllm.backend tensorrt"
            )


def _for_gpu(gpu: Gpu) -> dict[str, int]:
    shared = {"new_tokens": 32, "steps": 10}
    if gpu.kind == "mps":
        return {"batch_size": 4, "prompt_tokens": 256} | shared
    return {"batch_size": gpu.fits(0.5, most=128), "prompt_tokens": 1024, "energy_window": 2} | shared


GPU_DEFAULTS = GpuDefaults(
    _for_gpu,
    unless=("model", *PROMPT_SOURCES, "chat_template"),
    framework=lambda config: "mlx" if config.engine == "mlx" else "torch",
)


def translate(options: dict[str, str]) -> dict[str, str]:
    options = dict(options)
    for name in ("prompt", "prompt_file"):
        # Blank text would otherwise mean "not set", and the default prompt would be measured in its place.
        if blank := [key for key, text in options.items() if key.rpartition(".")[2] == name and not text.strip()]:
            raise Refusal(f"{blank[0]} is empty; give it a value, or leave it out for the default prompt")
    # A prompt on the command line replaces a suite's, whichever way each is given.
    if any(options.get(name, "none").lower() != "none" for name in PROMPT_SOURCES):
        options = dict.fromkeys(PROMPT_SOURCES, "none") | options
    switches = {name for name in _SWITCHES if is_on(name, options.pop(name, "false"))}
    if "engine" in options and "variants" not in options:
        options["variants"] = options.pop("engine")
    return _apply_switches(options, switches) if switches else options


def _apply_switches(options: dict[str, str], switches: set[str]) -> dict[str, str]:
    if {"pytorch_only", "trtllm_only"} <= switches:
        raise Refusal("pytorch_only and trtllm_only leave nothing to run; keep one")
    if "variants" in options and switches & {"pytorch_only", "trtllm_only"}:
        raise Refusal("pytorch_only and trtllm_only choose the engine, and so do engine and variants; keep one")
    build, benchmark = "build" in switches, "benchmark" in switches
    if (build and not benchmark) or "trtllm_only" in switches:
        engines = "trtllm"
    else:
        engines = "transformers" if "pytorch_only" in switches and not build else "transformers,trtllm"
    implied = {"variants": engines}
    if "trtllm" in engines:
        # With these switches, `quantize` is for TensorRT-LLM's engine and never for its baseline.
        if "quantize" in options:
            implied["trtllm.quantize"] = options.pop("quantize")
        backend = options.pop("backend", "tensorrt" if build or benchmark else None)
        if backend:
            implied["trtllm.backend"] = backend
        if build and (not benchmark or "pytorch_only" in switches):
            implied["trtllm.build_mode"] = "only"
        elif benchmark and not build and (implied | options)["trtllm.backend"] == "tensorrt":
            implied["trtllm.build_mode"] = "never"
    return implied | options
