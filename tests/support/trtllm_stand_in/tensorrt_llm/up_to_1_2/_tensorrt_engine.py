import json
import os
import signal
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from .llmapi import BLOCK, BaseLLM, CalibConfig, QuantAlgo, QuantConfig, log


@dataclass(kw_only=True, slots=True)
class BuildConfig:
    max_input_len: int = 1024
    max_seq_len: int | None = None
    max_batch_size: int = 2048
    max_num_tokens: int = 8192
    output_timing_cache: str = "model.cache"


class LLM(BaseLLM):
    ARGUMENTS = BaseLLM.ARGUMENTS | {"build_config", "quant_config", "calib_config"}

    def _load(self, folder, dtype, arguments):
        from transformers import AutoModelForCausalLM

        self._config = json.loads((folder / "config.json").read_text())
        if "build_config" in self._config:
            self._source = (folder / "rank0.engine").read_text()
        else:
            self._source, self._config = str(folder), _build(dtype, arguments)
        dtype = getattr(torch, self._config["pretrained_config"]["dtype"])
        sizes = dict(self._config["build_config"])
        # The default of the argument holds for a saved engine too.
        sizes["max_num_tokens"] = min(sizes["max_num_tokens"], arguments.get("max_num_tokens", 8192))
        return AutoModelForCausalLM.from_pretrained(self._source, dtype=dtype), sizes

    def _count(self, prompt_length, max_tokens):
        if prompt_length + max_tokens > self._config["build_config"]["max_seq_len"]:
            raise ValueError("the prompt and max_tokens should not exceed max_seq_len")
        if prompt_length > self._config["build_config"]["max_input_len"]:
            raise ValueError("the prompt should not exceed max_input_len")
        return super()._count(prompt_length, max_tokens)

    def save(self, engine_dir):
        folder = Path(engine_dir)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self._config))
        if os.environ.get("STAND_IN_BUILD") == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if os.environ.get("STAND_IN_BUILD") == "fail":
            raise OSError("No space left on device")
        (folder / "rank0.engine").write_text(self._source)


def _build(dtype, arguments):
    sizes = arguments.get("build_config") or BuildConfig()
    algorithm = (arguments.get("quant_config") or QuantConfig()).quant_algo
    card = torch.cuda.get_device_properties(0)
    if not isinstance(sizes, BuildConfig) or not isinstance(algorithm, QuantAlgo | None):
        raise TypeError("build_config must be a BuildConfig, and quant_algo a QuantAlgo")
    if algorithm is QuantAlgo.FP8 and (card.major, card.minor) < (8, 9):
        raise RuntimeError("FP8 is not supported on this GPU")
    if algorithm in (QuantAlgo.W8A16, QuantAlgo.W4A16, QuantAlgo.W4A16_AWQ) and 10 <= card.major < 12:
        raise RuntimeError("this GPU has no integer quantization")
    dataset = (arguments.get("calib_config") or CalibConfig()).calib_dataset
    if "cnn_dailymail" not in dataset and not os.path.isdir(dataset):
        raise NotImplementedError(f"cannot calibrate on {dataset}")
    # Sizes that do not go together are changed, with only a warning.
    sizes = replace(
        sizes,
        max_input_len=min(sizes.max_input_len, sizes.max_seq_len),
        max_num_tokens=max(min(sizes.max_num_tokens, sizes.max_seq_len * sizes.max_batch_size), BLOCK),
    )
    Path(sizes.output_timing_cache).write_bytes(b"")
    if os.environ.get("STAND_IN_BUILD") == "unquantized":
        algorithm = None
    log("build", algorithm=algorithm, dtype=dtype, calib_dataset=dataset)
    return {
        "pretrained_config": {"dtype": dtype, "quantization": {"quant_algo": algorithm}},
        "build_config": asdict(sizes),
    }
