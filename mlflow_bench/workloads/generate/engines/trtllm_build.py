"""The sizes that TensorRT-LLM is started with, and the engines that versions up to 1.2 build and save."""

from __future__ import annotations

import fcntl
import hashlib
import json
import re
import shutil
import tempfile
import time
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mlflow_bench import Refusal
from mlflow_bench.workloads.generate.config import Config
from mlflow_bench.workloads.shared.models import ModelFiles, explain

_ALGORITHMS = {"int8": "W8A16", "int4_awq": "W4A16_AWQ", "fp8": "FP8"}
# A multiple of the KV block size (32 or 64 tokens). Rounding also lets prompts of about one length share an engine.
_BLOCK = 128


@dataclass(frozen=True)
class Installation:
    version: str
    builds_engines: bool
    gpu_name: str
    gpu_uuid: str
    capability: tuple[int, int]

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    max_seq_len: int
    max_num_tokens: int
    kv_cache_tokens: int
    longest_sequence: int

    @classmethod
    def fit(cls, config: Config, longest_prompt: int, context: int | None) -> Limits:
        """Room for the whole batch in one prefill and in the KV pool. With less, sequences would wait in a queue."""
        length = longest_prompt + config.new_tokens
        max_seq_len = min(_round_up(length), context or _round_up(length))
        # The overlap scheduler holds one token more, and a CUDA graph's padding one block.
        needed = config.batch_size * _round_up(max_seq_len + 1) + _BLOCK
        if config.kv_cache_tokens and config.kv_cache_tokens < needed:
            raise Refusal(f"kv_cache_tokens={config.kv_cache_tokens} cannot hold the batch; give {needed} or more")
        max_num_tokens = config.batch_size * min(_round_up(longest_prompt), max_seq_len)
        return cls(config.batch_size, max_seq_len, max_num_tokens, config.kv_cache_tokens or needed, length)

    def sizes(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("max_batch_size", "max_seq_len", "max_num_tokens")}

    def kv_cache_config(self) -> Any:
        from tensorrt_llm.llmapi import KvCacheConfig

        # By default a repeated prompt skips its prefill, and the pool takes 90% of the free memory.
        return KvCacheConfig(enable_block_reuse=False, max_tokens=self.kv_cache_tokens)


@dataclass(frozen=True)
class Calibration:
    dataset: str
    digest: str | None = None

    @classmethod
    def find(cls, dataset: str) -> Calibration:
        """TensorRT-LLM would reject any other hub id, but only after it has loaded the model."""
        folder = Path(dataset).expanduser().absolute()
        if folder.is_dir():
            digest = hashlib.sha256()
            for path in sorted(path for path in folder.rglob("*") if path.is_file()):
                digest.update(f"{path.relative_to(folder)}\0".encode())
                with path.open("rb") as file:
                    while chunk := file.read(2**20):
                        digest.update(chunk)
            return cls(str(folder), digest.hexdigest())
        if "cnn_dailymail" not in dataset:
            raise Refusal(
                f"calibration_dataset={dataset} is no folder, and TensorRT-LLM takes only cnn_dailymail from the hub; "
                "give the full path of a folder whose train split has a column named text"
            )
        return cls(dataset)


@dataclass(frozen=True)
class Recipe:
    """Everything that a saved engine depends on."""

    model_revision: str
    dtype: str
    algorithm: str | None
    calibration: Calibration | None
    trust_remote_code: bool
    limits: Limits
    version: str
    gpu_name: str
    capability: tuple[int, int]

    @classmethod
    def of(
        cls,
        config: Config,
        model: ModelFiles,
        dtype: str,
        calibration: Calibration | None,
        limits: Limits,
        installed: Installation,
    ) -> Recipe:
        return cls(
            model.revision,
            dtype,
            _ALGORITHMS.get(config.quantize),
            calibration,
            config.trust_remote_code,
            limits,
            installed.version,
            installed.gpu_name,
            installed.capability,
        )

    def as_json(self) -> str:
        """The KV pool is chosen when an engine is loaded, so it is left out."""
        return json.dumps(asdict(self) | {"limits": self.limits.sizes()}, indent=2, sort_keys=True)


def saved_engine(parent: Path, recipe: Recipe) -> Path:
    """Where the engine belongs. The folder exists only once its build is complete and checked."""
    return parent.absolute() / hashlib.sha256(recipe.as_json().encode()).hexdigest()[:24]


def build(recipe: Recipe, model_path: str, folder: Path) -> float | None:
    """The seconds that it took, or None if another benchmark built the engine while this one waited."""
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = folder.with_suffix(".lock").open("w")
    except OSError as error:
        raise Refusal(f"cannot save engines in {folder.parent}: {error.strerror}; choose another engine_dir") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if folder.exists():
            return None
        shutil.rmtree(partial, ignore_errors=True)
        try:
            build_s = _build_into(partial, recipe, model_path)
            _check_built(partial, recipe)
            (partial / "recipe.json").write_text(recipe.as_json())
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return build_s


def _build_into(folder: Path, recipe: Recipe, model_path: str) -> float:
    from tensorrt_llm._tensorrt_engine import LLM
    from tensorrt_llm.llmapi import BuildConfig, CalibConfig, QuantAlgo, QuantConfig

    limits = recipe.limits
    options = {}
    if recipe.algorithm:
        options["quant_config"] = QuantConfig(quant_algo=QuantAlgo[recipe.algorithm])
    if recipe.calibration:
        options["calib_config"] = CalibConfig(calib_dataset=recipe.calibration.dataset)
    start_s = time.perf_counter()
    try:
        with (
            tempfile.TemporaryDirectory() as scratch,
            LLM(
                model=model_path,
                dtype=recipe.dtype,
                skip_tokenizer_init=True,
                trust_remote_code=recipe.trust_remote_code,
                build_config=BuildConfig(
                    max_input_len=limits.max_num_tokens // limits.max_batch_size,
                    # By default it goes in the working directory, and the finished build fails if that is read-only.
                    output_timing_cache=str(Path(scratch, "model.cache")),
                    **limits.sizes(),
                ),
                kv_cache_config=limits.kv_cache_config(),
                **options,
            ) as llm,
        ):
            llm.save(str(folder))
            return time.perf_counter() - start_s
    except Exception as error:
        traceback.print_exc()
        raise Refusal(f"TensorRT-LLM could not build the engine: {explain(error)}; see its output") from None


def _check_built(folder: Path, recipe: Recipe) -> None:
    built = json.loads((folder / "config.json").read_text())["pretrained_config"]
    algorithm = (built.get("quantization") or {}).get("quant_algo")
    if built["dtype"] != recipe.dtype or recipe.algorithm not in (None, algorithm):
        raise Refusal(
            f"TensorRT-LLM built a {built['dtype']} engine with quantization {algorithm}, where {recipe.dtype} with "
            f"{recipe.algorithm} was asked for; choose another dtype or quantize for this model"
        )


def _round_up(tokens: int) -> int:
    return -(-tokens // _BLOCK) * _BLOCK
