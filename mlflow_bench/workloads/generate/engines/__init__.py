"""The interface of an engine. Each is a module here, which imports its framework only when it is called."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, cast

from mlflow_bench import Refusal, Trial, Variant
from mlflow_bench.workloads.generate.config import Config
from mlflow_bench.workloads.generate.prompts import Batch
from mlflow_bench.workloads.shared.models import ModelFiles

NAMES = ("transformers", "trtllm", "mlx")

Arrived = Callable[[list[int]], None]


class Unsupported(Refusal):
    """This engine cannot run this model here, though another may."""


@dataclass(frozen=True)
class Sampling:
    """Applied in this order, and with nothing else: temperature, then top-k (0 is all), then top-p."""

    temperature: float
    top_k: int = 0
    top_p: float = 1.0

    @classmethod
    def of(cls, config: Config, vocab_size: int | None) -> Sampling:
        keeps_all = vocab_size is not None and config.top_k >= vocab_size
        return cls(config.temperature, 0 if keeps_all else config.top_k, config.top_p)

    @property
    def greedy(self) -> bool:
        return self.temperature == 0


GREEDY = Sampling(0.0)


class Engine(Protocol):
    """`pads` is whether it pads prompts of unlike lengths, and so prefills more positions than there are tokens."""

    pads: bool

    def generate(self, prompts: Batch, new_tokens: int, sampling: Sampling, arrived: Arrived) -> None:
        """Make exactly `new_tokens` tokens per prompt, from an empty cache. The end token is a token like any other.

        Call `arrived` with each position's tokens, one per prompt, as Python integers. An engine that works
        ahead must report the first position before it starts on the second, and start nothing after the last.
        """

    def logits(self, tokens: list[int]) -> Any:
        """A float32 NumPy array with a row for each position. An engine that has none raises `Refusal`."""


class EngineModule(Protocol):
    def check_machine(self, variant: Variant[Config]) -> None:
        """Raise `Refusal` if the engine cannot run here, whatever the model."""

    def prepare(self, variant: Variant[Config], model: ModelFiles, longest_prompt: int, cache: Path) -> None:
        """Raise `Unsupported` if it cannot run this model, and build whatever its trials share."""

    def start(self, config: Config, trial: Trial, model: ModelFiles) -> AbstractContextManager[Engine]:
        """Load the model, and put `load_s` and what took effect on record."""


def find(name: str) -> EngineModule:
    return cast(EngineModule, importlib.import_module(f"{__name__}.{name}"))


def require(module: str, fix: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise Refusal(f"{module} is not installed for this interpreter; {fix}")


def pad_left(prompts: Batch) -> tuple[Batch, list[int]]:
    """Rows of one length, and how much of each is padding. Padding is masked, so any id will do."""
    longest = max(map(len, prompts))
    padding = [longest - len(prompt) for prompt in prompts]
    return [[0] * count + prompt for count, prompt in zip(padding, prompts, strict=True)], padding
