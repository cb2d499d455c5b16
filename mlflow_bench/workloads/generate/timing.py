"""One clock for every engine: a position arrives when each sequence's token for it is on the host."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from time import perf_counter_ns

from mlflow_bench import Refusal, Step
from mlflow_bench.workloads.generate.engines import Engine, Sampling
from mlflow_bench.workloads.generate.prompts import Batch


@dataclass(frozen=True)
class Generation:
    """Attributes:
    tokens: The new tokens of each sequence.
    arrivals_ms: When each position arrived, counted from the request.
    padded: Whether the engine padded the prompts to the longest.
    """

    prompts: Batch
    tokens: Batch
    arrivals_ms: list[float]
    padded: bool

    def log(self, step: Step) -> None:
        sequences, gaps_ms = len(self.tokens), [later - earlier for earlier, later in pairwise(self.arrivals_ms)]
        lengths = [len(prompt) for prompt in self.prompts]
        step.record_stage("prefill", self.arrivals_ms[0])
        step.log(
            ttft_ms=self.arrivals_ms[0],
            prefill_tokens=sum(lengths),
            tokens=sum(map(len, self.tokens)),
            samples=sequences,
            padding_percent=100 * (1 - sum(lengths) / (sequences * max(lengths))) if self.padded else 0,
        )
        # The first token comes out of the prefill, so one token alone has no decoding to report.
        if gaps_ms:
            step.record_stage("decode", sum(gaps_ms))
            step.log(tpot_ms=sum(gaps_ms) / len(gaps_ms), decode_tokens=sequences * len(gaps_ms))
            step.observe("token_gap_ms", gaps_ms)


def run(engine: Engine, prompts: Batch, new_tokens: int, sampling: Sampling) -> Generation:
    positions: list[list[int]] = []
    arrivals_ns: list[int] = []

    def arrived(tokens: list[int]) -> None:
        arrivals_ns.append(perf_counter_ns())
        positions.append(tokens)

    start_ns = perf_counter_ns()
    engine.generate(prompts, new_tokens, sampling, arrived)
    made = sum(map(len, positions))
    if len(positions) != new_tokens or made != new_tokens * len(prompts):
        raise Refusal(
            f"the engine made {made} tokens where {len(prompts)} x {new_tokens} were asked for, so its times cannot "
            "be compared; see its output for the cause, or lower new_tokens"
        )
    tokens = [list(sequence) for sequence in zip(*positions, strict=True)]
    return Generation(prompts, tokens, [(arrival_ns - start_ns) / 1e6 for arrival_ns in arrivals_ns], engine.pads)
