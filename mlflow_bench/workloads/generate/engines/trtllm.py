"""TensorRT-LLM's LLM API: its pytorch backend, and the tensorrt backend of 1.2 and older."""

from __future__ import annotations

import importlib.util
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from mlflow_bench import Refusal, Trial, Variant
from mlflow_bench.workloads.generate import checkpoint
from mlflow_bench.workloads.generate.config import Config
from mlflow_bench.workloads.generate.engines import Arrived, Sampling, Unsupported, require
from mlflow_bench.workloads.generate.engines.trtllm_build import (
    Calibration,
    Installation,
    Limits,
    Recipe,
    build,
    saved_engine,
)
from mlflow_bench.workloads.generate.prompts import Batch
from mlflow_bench.workloads.shared.gpus import of_srun
from mlflow_bench.workloads.shared.models import ModelFiles, explain

T = TypeVar("T")

_INSTALL = "install it as projects/generate/README.md says, and give its interpreter as --trtllm.python PATH"
_ENGINE_TOP_K = 1024


def check_machine(variant: Variant[Config]) -> None:
    require("tensorrt_llm", _INSTALL)
    if variant.device in ("cpu", "mps"):
        raise Refusal(f"TensorRT-LLM needs an NVIDIA GPU, and device={variant.device}; use --trtllm.device cuda")


def prepare(variant: Variant[Config], model: ModelFiles, longest_prompt: int, cache: Path) -> None:
    config = variant.config
    if config.weights == "random":
        raise Unsupported("weights=random is for transformers and mlx; use engine=transformers,mlx")
    calibration = Calibration.find(config.calibration_dataset) if config.calibration_dataset else None
    installed = _in_new_process(variant.device, _survey)
    dtype = checkpoint.choose_dtype(config, model, on_gpu=True)
    _check(config, model, installed, dtype)
    limits = Limits.fit(config, longest_prompt, checkpoint.context_length(model))
    variant.share(limits=asdict(limits), dtype=dtype, gpus={installed.gpu_uuid: installed.gpu_name})
    variant.effective(dtype=dtype, kv_cache_tokens=limits.kv_cache_tokens, max_seq_len=limits.max_seq_len)
    variant.describe(tensorrt_llm=installed.version)
    _record_parameters(variant, model)
    if config.backend == "pytorch":
        return

    recipe = Recipe.of(config, model, dtype, calibration, limits, installed)
    folder = saved_engine(config.engine_dir or cache / "trtllm-engines", recipe)
    if not folder.exists():
        if config.build_mode == "never":
            raise Refusal(
                f"{folder.parent} has no engine for this model, these settings, TensorRT-LLM {installed.version} "
                f"and {installed.gpu_name}; build it with the same options and --build"
            )
        if (build_s := _in_new_process(variant.device, build, recipe, model.path, folder)) is not None:
            variant.record(build_s=build_s)
    variant.share(engine=str(folder))
    variant.describe(trtllm_engine=folder)
    if config.build_mode == "only":
        variant.finish()


@contextmanager
def start(config: Config, trial: Trial, model: ModelFiles) -> Iterator[TrtllmEngine]:
    _set_environment(trial.device)
    limits = Limits(**trial.prepared["limits"])
    if config.backend == "tensorrt":
        from tensorrt_llm._tensorrt_engine import LLM

        arguments = {"model": trial.prepared["engine"]}
    else:
        from tensorrt_llm import LLM

        arguments = {"model": model.path, "dtype": trial.prepared["dtype"]}

    trial.use_external_gpus(trial.prepared["gpus"])
    with trial.timed("load"):
        llm = LLM(
            **arguments,
            # A saved engine needs them too: it would prefill 8,192 tokens at most, whatever it was built for.
            **limits.sizes(),
            skip_tokenizer_init=True,
            trust_remote_code=config.trust_remote_code,
            kv_cache_config=limits.kv_cache_config(),
        )
    with llm:
        _check_pool(llm, limits)
        yield TrtllmEngine(llm, trial.seed)


class TrtllmEngine:
    pads = False

    def __init__(self, llm: Any, seed: int) -> None:
        self._llm = llm
        self._seed = seed

    def logits(self, tokens: list[int]) -> Any:
        raise Refusal("the TensorRT-LLM engine gives only tokens here, and no logits")

    def generate(self, prompts: Batch, new_tokens: int, sampling: Sampling, arrived: Arrived) -> None:
        streams = [
            self._llm.generate_async(row, self._request(new_tokens, sampling), streaming=True) for row in prompts
        ]
        # Each stream queues its responses. Reading them in turn sees a position when its last sequence has it.
        for position in range(new_tokens):
            for stream in streams:
                while len(stream.outputs[0].token_ids) <= position:
                    if next(stream, None) is None:
                        return
            arrived([stream.outputs[0].token_ids[position] for stream in streams])
        for stream in streams:
            stream.result()

    def _request(self, new_tokens: int, sampling: Sampling) -> Any:
        from tensorrt_llm import SamplingParams

        # One seed for all would make equal prompts give equal text.
        self._seed += 1
        return SamplingParams(
            max_tokens=new_tokens,
            ignore_eos=True,
            # Left unset, the end token needs a tokenizer, and the checkpoint's others can become stop words.
            end_id=-1,
            pad_id=-1,
            detokenize=False,
            seed=self._seed,
            repetition_penalty=1.0,
            **({"top_k": 1} if sampling.greedy else vars(sampling)),
        )


def _check_pool(llm: Any, limits: Limits) -> None:
    """A card with too little memory gets a smaller pool and no error. Only newer versions tell its size."""
    pool = llm.get_kv_cache_capacity() if hasattr(llm, "get_kv_cache_capacity") else {}
    if not (pool.get("maxNumBlocks") and pool.get("tokensPerBlock")):
        return
    sequences = pool["maxNumBlocks"] // math.ceil(limits.longest_sequence / pool["tokensPerBlock"])
    if sequences < limits.max_batch_size:
        raise Refusal(
            f"TensorRT-LLM's KV pool holds {sequences} of the batch's {limits.max_batch_size} sequences, so the rest "
            "would wait; free some GPU memory, or lower batch_size or new_tokens"
        )


def _check(config: Config, model: ModelFiles, installed: Installation, dtype: str) -> None:
    if config.backend == "pytorch" and installed.release < (1, 2):
        raise Unsupported(
            f"the pytorch backend of TensorRT-LLM {installed.version} may ignore temperature, top_k and top_p; "
            "install 1.2 or newer, or use --trtllm.backend tensorrt"
        )
    if config.backend == "tensorrt" and not installed.builds_engines:
        raise Unsupported(
            f"TensorRT-LLM {installed.version} builds no engines; install 1.2 or older, or use its pytorch backend: "
            "leave out --build, --benchmark and backend=tensorrt"
        )
    if dtype == "bfloat16" and installed.capability < (8, 0):
        raise Unsupported(f"{installed.gpu_name} has no bfloat16; use dtype=float16")
    if config.quantize == "fp8" and installed.capability < (8, 9):
        raise Unsupported(f"fp8 needs compute capability 8.9, which {installed.gpu_name} lacks; use int8 or int4_awq")
    if config.quantize in ("int8", "int4_awq") and (10, 0) <= installed.capability < (12, 0):
        raise Unsupported(f"TensorRT-LLM builds no {config.quantize} engine for {installed.gpu_name}; use fp8")
    sampling = Sampling.of(config, checkpoint.vocab_size(model))
    if config.backend == "tensorrt" and not sampling.greedy and sampling.top_k > _ENGINE_TOP_K:
        raise Unsupported(
            f"an engine would cut top_k={config.top_k} to {_ENGINE_TOP_K}; use that or less, or 0 for all"
        )
    if config.quantization and dtype == "float32":
        raise Unsupported(f"TensorRT-LLM cannot quantize to {config.quantize} from float32; use dtype=float16")
    # The pytorch backend accepts any dtype, and then computes in the one in config.json.
    if config.backend == "pytorch" and dtype != (stored := checkpoint.stored_dtype(model)):
        raise Unsupported(
            f"TensorRT-LLM's pytorch backend computes in the dtype in the checkpoint's config.json ({stored}), and not "
            f"in {dtype}; save the checkpoint in {dtype}, or on 1.2 and older use --trtllm.backend tensorrt"
        )
    # Older versions pass trust_remote_code=True to transformers, whatever they were given.
    if "auto_map" in model.config and not config.trust_remote_code:
        raise Unsupported(
            f"TensorRT-LLM may run the code that comes with {config.model}; read it, then add --trust-remote-code"
        )


def _record_parameters(variant: Variant[Config], model: ModelFiles) -> None:
    """TensorRT-LLM does not tell, so they are counted on a copy with no storage."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    trust = {"trust_remote_code": variant.config.trust_remote_code}
    try:
        with torch.device("meta"):
            network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model.path, **trust), **trust)
    except Exception as error:
        variant.warn(f"the parameters were not counted: {explain(error)}")
    else:
        variant.record(parameters=network.num_parameters())


def _survey() -> Installation:
    try:
        import tensorrt_llm
        import torch
    except Exception as error:
        raise Unsupported(f"tensorrt_llm cannot be imported ({explain(error)}); {_INSTALL}") from None
    if not torch.cuda.device_count():
        raise Unsupported("TensorRT-LLM finds no such NVIDIA GPU; check device, CUDA_VISIBLE_DEVICES and nvidia-smi")
    card = torch.cuda.get_device_properties(0)
    builds_engines = importlib.util.find_spec("tensorrt_llm._tensorrt_engine") is not None
    return Installation(tensorrt_llm.__version__, builds_engines, card.name, str(card.uuid), (card.major, card.minor))


def _set_environment(device: str) -> None:
    """TensorRT-LLM takes the first card that it sees, so this must come before CUDA and MPI start."""
    os.environ.setdefault("TRTLLM_NO_USAGE_STATS", "1")
    for name in list(filter(of_srun, os.environ)):
        del os.environ[name]
    if index := device.partition(":")[2]:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = index if visible is None else "".join(visible.split(",")[int(index) :][:1])


def _in_new_process(device: str, function: Callable[..., T], *arguments: Any) -> T:
    """Importing tensorrt_llm starts MPI and fixes the card for the life of a process, and variants may differ."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_environment, (device,)) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise Refusal("TensorRT-LLM crashed or ran out of memory before any trial; see its output") from None
