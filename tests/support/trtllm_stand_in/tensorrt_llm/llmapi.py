import enum
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace

import torch

BLOCK = 32


def log(event, **fields):
    if path := os.environ.get("STAND_IN_LOG"):
        with open(path, "a") as file:
            print(json.dumps({"event": event, **fields}), file=file)


class QuantAlgo(str, enum.Enum):
    W8A16 = "W8A16"
    W4A16 = "W4A16"
    W4A16_AWQ = "W4A16_AWQ"
    FP8 = "FP8"


@dataclass(kw_only=True, slots=True)
class QuantConfig:
    quant_algo: QuantAlgo | None = None


@dataclass(kw_only=True, slots=True)
class CalibConfig:
    calib_dataset: str = "cnn_dailymail"


@dataclass(kw_only=True, slots=True)
class KvCacheConfig:
    enable_block_reuse: bool = True
    max_tokens: int | None = None
    free_gpu_memory_fraction: float = 0.9


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    end_id: int | None = None
    pad_id: int | None = None
    max_tokens: int = 32
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    temperature: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False
    detokenize: bool = True

    def __post_init__(self):
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top_p is out of range: {self.top_p}")
        for name in ("top_k", "temperature", "seed"):
            if (getattr(self, name) or 0) < 0:
                raise ValueError(f"{name} is negative")


class BaseLLM:
    ARGUMENTS = frozenset({"max_batch_size", "max_seq_len", "max_num_tokens", "kv_cache_config"})

    def __init__(self, model, skip_tokenizer_init=False, trust_remote_code=False, dtype="auto", **arguments):
        for name in arguments.keys() - self.ARGUMENTS:
            raise ValueError(f"{type(self).__name__} got invalid argument: {name}")
        card = torch.cuda.get_device_properties(0)
        if dtype == "bfloat16" and card.major < 8:
            raise RuntimeError("Pre SM 80 GPUs do not support bfloat16")
        self._has_tokenizer = not skip_tokenizer_init
        self._kv = arguments.get("kv_cache_config") or KvCacheConfig()
        self._seen, self._running = set(), []
        self._network, self._sizes = self._load(Path(model), dtype, arguments)
        self._pool = min(self._kv.max_tokens or 2**30, int(os.environ.get("STAND_IN_KV_TOKENS", 2**30)))
        # A pool that cannot hold one sequence lowers the longest sequence, with only a warning.
        self._sizes["max_seq_len"] = min(self._sizes["max_seq_len"], self._pool)
        log("start", gpu=card.uuid, kv=asdict(self._kv), dtype=str(self._network.dtype), **self._sizes)

    def generate_async(self, inputs, sampling_params=None, streaming=False):
        if self._network is None:
            raise RuntimeError("LLM is shutting down")
        if not (isinstance(inputs, list) and inputs and all(type(token) is int for token in inputs)):
            raise TypeError("inputs must be one prompt")
        if not isinstance(sampling_params, SamplingParams):
            raise TypeError("sampling_params must be SamplingParams")
        if sampling_params.end_id is None and not self._has_tokenizer:
            raise ValueError("tokenizer is required to reset end_id if it is None")
        if len(inputs) > self._sizes["max_num_tokens"]:
            raise ValueError("the prompt should not exceed max_num_tokens")
        count = self._count(len(inputs), sampling_params.max_tokens)
        self._running = [each for each in self._running if not each.finished]
        request = RequestOutput(self._network, inputs, sampling_params, count, streaming)
        self._running.append(request)
        pool = sum(-(-(len(each.prompt_token_ids) + count + 1) // BLOCK) * BLOCK for each in self._running)
        log(
            "request",
            params=asdict(sampling_params),
            prefill_skipped=self._kv.enable_block_reuse and tuple(inputs) in self._seen,
            queued=len(self._running) > self._sizes["max_batch_size"]
            or sum(len(each.prompt_token_ids) for each in self._running) > self._sizes["max_num_tokens"]
            or pool > self._pool,
        )
        self._seen.add(tuple(inputs))
        return request

    def get_kv_cache_capacity(self):
        blocks = self._pool // BLOCK
        return {"maxNumBlocks": blocks, "tokensPerBlock": BLOCK, "maxNumTokens": blocks * BLOCK}

    def _count(self, prompt_length, max_tokens):
        return min(max_tokens, self._sizes["max_seq_len"] - prompt_length)

    def shutdown(self):
        self._network = None
        log("shutdown")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.shutdown()
        return False


class LLM(BaseLLM):
    def _load(self, folder, dtype, arguments):
        from transformers import AutoModelForCausalLM

        network = AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
        sizes = {"max_batch_size": 2048, "max_seq_len": network.config.max_position_embeddings, "max_num_tokens": 8192}
        return network, {name: arguments.get(name) or default for name, default in sizes.items()}


class RequestOutput:
    """Iterating gives this same object each time, with the tokens so far."""

    def __init__(self, network, prompt, params, count, streaming):
        self.prompt_token_ids = prompt
        self.outputs = [SimpleNamespace(token_ids=[])]
        self.finished = False
        self._network, self._params, self._count, self._streaming = network, params, count, streaming
        self._random = torch.Generator().manual_seed(params.seed or 0)
        self._stops = set() if params.ignore_eos else {params.end_id}
        if params.end_id is None:
            self._stops.add(network.config.eos_token_id)

    def __iter__(self):
        return self

    def __next__(self):
        if self.finished:
            raise StopIteration
        self._advance()
        while not (self._streaming or self.finished):
            self._advance()
        return self

    def result(self, timeout=None):
        for _ in self:
            pass
        return self

    @torch.no_grad()
    def _advance(self):
        params, tokens = self._params, self.outputs[0].token_ids
        logits = self._network(torch.tensor([self.prompt_token_ids + tokens])).logits[0, -1].float()
        unset = params.temperature is None and params.top_k is None and params.top_p is None
        if unset or params.top_k == 1 or params.temperature == 0:
            tokens.append(int(logits.argmax()))
        else:
            kept, ids = (logits / (params.temperature or 1)).topk(params.top_k or len(logits))
            weights = kept.softmax(0)
            weights[weights.cumsum(0) - weights >= (params.top_p or 1)] = 0
            tokens.append(int(ids[torch.multinomial(weights, 1, generator=self._random)]))
        self.finished = len(tokens) >= self._count or tokens[-1] in self._stops
