"""From replies to figures, and to the reasons not to believe them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

from mlflow_bench import Call, Finished, Refusal, Step, Trial
from mlflow_bench.limits import Budget, broken
from mlflow_bench.workloads.serve.config import REQUEST_TIMES, Config
from mlflow_bench.workloads.serve.prompts import TAG_WORDS

if TYPE_CHECKING:
    from mlflow_bench.workloads.serve.client import Reply

_TABLE_ROWS = 2000
# The client is behind if it is this busy, or if it keeps a chunk waiting both this long and this much of the TTFT.
_BUSY_SHARE = 0.9
_LAG_MS = 5.0
_LAG_SHARE = 0.05
# The share of the prompts' own tokens that may come from a cache.
_CACHED_SHARE = 0.1
# With fewer tokens, one chunk may hold them all though the server streams.
_STREAMED_TOKENS = 8


@dataclass(frozen=True)
class Request:
    """`times_ms` count from when it was due. A request that failed has none."""

    call: Call[Reply]
    times_ms: dict[str, float]

    @classmethod
    def of(cls, call: Call[Reply]) -> Request:
        reply = call.value
        if reply.error:
            return cls(call, {})
        times_ms = {"ttft_ms": 1000 * (reply.first_s - call.due_s), "latency_ms": 1000 * (reply.last_s - call.due_s)}
        if reply.tokens > 1 and reply.chunks > 1:
            times_ms["tpot_ms"] = 1000 * (reply.last_s - reply.first_s) / (reply.tokens - 1)
        return cls(call, times_ms)

    def keeps(self, limits: tuple[Budget, ...]) -> bool:
        return bool(self.times_ms) and not broken(limits, self.times_ms)


class Measures:
    """One trial's. `own_tokens` gives the least number of tokens that were new in a request's prompt."""

    def __init__(self, config: Config, own_tokens: Callable[[int], int]) -> None:
        self._config = config
        self._limits = config.limits()
        self._own_tokens = own_tokens
        self._steps: list[Finished[Reply]] = []
        self._requests: list[Request] = []
        self._in_flight_before = 0

    def log(self, step: Step, finished: Finished[Reply]) -> None:
        requests = [Request.of(call) for call in finished.calls]
        served = [each for each in requests if each.times_ms]
        step.log(
            tokens=sum(each.call.value.tokens for each in served),
            requests_per_s=len(served) / finished.time_s,
            goodput_per_s=sum(each.keeps(self._limits) for each in served) / finished.time_s,
        )
        for name in REQUEST_TIMES:
            step.observe(name, [each.times_ms[name] for each in served if name in each.times_ms])
        if step.measured:
            self._steps.append(finished)
            self._requests += requests
        elif step.phase == "warmup":
            self._in_flight_before = finished.in_flight

    def record(self, trial: Trial) -> None:
        served = [each for each in self._requests if each.times_ms]
        errors = Counter(each.call.value.error for each in self._requests if not each.times_ms)
        if not served:
            raise Refusal(f"all {errors.total():,} measured requests failed: {errors.most_common(1)[0][0]}")
        replies = [each.call.value for each in served]
        time_s = sum(each.time_s for each in self._steps)
        lag_ms = sum(each.lag_ms * each.time_s for each in self._steps) / time_s
        busy = sum(each.cpu_s for each in self._steps) / time_s
        trial.record(
            request_count=len(self._requests),
            error_percent=100 * errors.total() / len(self._requests),
            client_lag_ms=lag_ms,
            client_cpu_percent=100 * busy,
        )
        if prompt_tokens := [each.prompt_tokens for each in replies if each.prompt_tokens]:
            trial.record(prompt_tokens_per_request=fmean(prompt_tokens))
            # vLLM leaves the count out where it is 0.
            if any(each.cached_tokens is not None for each in replies):
                trial.record(cached_percent=100 * sum(each.cached_tokens or 0 for each in replies) / sum(prompt_tokens))

        # No figure is in these sentences, so that the rounds say each of them once.
        if errors:
            trial.doubt(f"requests failed (see error_percent), most often with: {errors.most_common(1)[0][0]}")
        for reason in self._doubts(served, lag_ms, busy):
            trial.doubt(reason)
        if self._config.rate and self._steps[-1].in_flight - self._in_flight_before > max(10, len(self._requests) / 4):
            trial.warn("the rate is beyond the server's capacity, so the latency grows with a trial's length")
        trial.table("requests", self._rows())

    def _doubts(self, served: list[Request], lag_ms: float, busy: float) -> Iterator[str]:
        replies, asked = [each.call.value for each in served], self._config.new_tokens
        if any(each.tokens != asked for each in replies):
            yield (
                f"some outputs did not have the {asked:,} tokens that were asked for (see the table of requests); "
                "check the server's context length, and with url or server_cmd name its kind with server"
            )
        if sum(each.chunks < 2 and each.tokens >= _STREAMED_TOKENS for each in replies) > len(replies) / 2:
            yield "most outputs came in one piece, so ttft_ms is their whole time; turn off buffering in any proxy"
        own = [self._own_tokens(each.call.index) for each in served]
        if sum(map(_cached_of_own, replies, own)) > _CACHED_SHARE * sum(own):
            yield "a cache served parts of prompts that were new (see cached_percent); turn it off in the server"
        ttft_ms = fmean(each.times_ms["ttft_ms"] for each in served)
        if busy > _BUSY_SHARE or lag_ms > max(_LAG_MS, _LAG_SHARE * ttft_ms):
            yield (
                "the client fell behind (see client_lag_ms and client_cpu_percent), so the times include its delay; "
                "leave it a free core, or lower the load"
            )

    def _rows(self) -> Iterator[dict[str, Any]]:
        """Where there are too many, those that went wrong are kept first."""
        asked = self._config.new_tokens
        kept = sorted(self._requests, key=lambda each: bool(each.times_ms) and each.call.value.tokens == asked)
        start_s = min(each.call.due_s for each in kept)
        for each in sorted(kept[:_TABLE_ROWS], key=lambda each: each.call.index):
            reply, times_ms = each.call.value, each.times_ms
            yield {
                "request": each.call.index,
                "due_s": round(each.call.due_s - start_s, 4),
                **{name: times_ms.get(name) and round(times_ms[name], 3) for name in REQUEST_TIMES},
                "prompt_tokens": reply.prompt_tokens,
                "cached_tokens": reply.cached_tokens,
                "new_tokens": reply.tokens or None,
                "good": each.keeps(self._limits),
                "error": reply.error,
                "text": reply.text,
            }


def _cached_of_own(reply: Reply, own_tokens: int) -> int:
    """The chat template and a shared prefix come first and may be cached, as may the first words of a tag."""
    cached = reply.cached_tokens or 0
    computed = (reply.prompt_tokens or 0) - cached
    return max(0, min(cached, own_tokens - TAG_WORDS - computed))
