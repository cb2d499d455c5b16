"""A stand-in for TensorRT-LLM that computes with transformers on the CPU. Put its parent folder on the path.

It has only the arguments that the real package is known to have, rejects what that rejects, and copies the
habits that would spoil a benchmark: prefix reuse, stop words, a shortened output, a shrunken KV pool,
and an ignored dtype.

    STAND_IN_VERSION      1.3.0 by default; below 1.3 it has the engine path
    STAND_IN_CAPABILITY   9.0 by default
    STAND_IN_KV_TOKENS    how many tokens of KV cache the card has memory for; no limit by default
    STAND_IN_BUILD        `die` or `fail` halfway through saving an engine, or `unquantized`
    STAND_IN_LOG          a file that gets one line of JSON per event
"""

import os
from pathlib import Path
from types import SimpleNamespace

import torch

from . import llmapi
from .llmapi import LLM, SamplingParams

__all__ = ["LLM", "SamplingParams"]
__version__ = os.environ.get("STAND_IN_VERSION", "1.3.0")

if tuple(map(int, __version__.split(".")[:2])) < (1, 3):
    __path__.append(str(Path(__file__).with_name("up_to_1_2")))
    from ._tensorrt_engine import BuildConfig

    llmapi.BuildConfig = BuildConfig
    del llmapi.BaseLLM.get_kv_cache_capacity

# A machine with two cards. As with CUDA, which of them are seen is settled once.
_major, _minor = map(int, os.environ.get("STAND_IN_CAPABILITY", "9.0").split("."))
_cards = [
    SimpleNamespace(name="Stand-in GPU", uuid=f"00000000-0000-0000-0000-00000000000{i}", major=_major, minor=_minor)
    for i in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    if i in ("0", "1")
]
torch.cuda.device_count = lambda: len(_cards)
torch.cuda.get_device_properties = _cards.__getitem__
