"""From replies to figures, and to the reasons not to believe them."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean, median
from typing import TYPE_CHECKING, Any

from mlflow_bench import Call, Finished, Refusal, Step, Trial
from mlflow_bench.limits import Budget
from mlflow_bench.workloads.serve.config import REQUEST_TIMES, Config
from mlflow_bench.workloads.serve.rows import TAG_WORDS
from mlflow_bench.workloads.serve.sessions import Exchange

if TYPE_CHECKING:
    from mlflow_bench.workloads.serve.client import Reply

CUT_PROMPTS = "the server cut prompts short (see prompt_tokens in the table of requests); raise its context length"
_TABLE_ROWS = 2000
_GAPS_PER_STEP = 4000
# The client is behind if it is this busy, or if it keeps a chunk waiting both this long and this much of the TTFT.
_BUSY_SHARE = 0.9
_LAG_MS = 5.0
_LAG_SHARE = 0.05
# The share of the prompts' own tokens that may come from a cache.
_CACHED_SHARE = 0.1
# With fewer tokens, one chunk may hold them all though the server streams.
_STREAMED_TOKENS = 8
# The server's tokenizer may not be ours, so it may count this share of a prompt's tokens.
_COUNTED_SHARE = 0.75
# A backlog is a queue if each request in it delays the next by this share of the mean gap between arrivals.
_QUEUE_SLOPE = 0.75
_HEADROOM = 1.02
_FEWEST_IN_BACKLOG = 8


@dataclass(frozen=True, slots=True)
class Request:
    """Its times count from when it was due. A request that failed has none."""

    call: Call[Exchange]
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    latency_ms: float | None = None

    @classmethod
    def of(cls, call: Call[Exchange]) -> Request:
        reply = call.value.reply
        if reply.error:
            return cls(call)
        tpot_ms = 1000 * (reply.last_s - reply.first_s) / reply.later_tokens if reply.later_tokens else None
        return cls(call, 1000 * (reply.first_s - call.due_s), tpot_ms, 1000 * (reply.last_s - call.due_s))

    @property
    def reply(self) -> Reply:
        return self.call.value.reply

    @property
    def ended_early(self) -> bool:
        """Whether the model ended the answer itself, where nothing could make it go on."""
        sent = self.call.value
        return not sent.held and self.reply.tokens < sent.asked and self.reply.finish_reason != "length"

    @property
    def has_wrong_length(self) -> bool:
        return self.reply.tokens != self.call.value.asked and not self.ended_early

    def keeps(self, limits: tuple[Budget, ...]) -> bool:
        reply = self.reply
        if reply.error:
            return False
        times_ms = {name: getattr(self, name) for name in REQUEST_TIMES}
        if reply.tokens == 1:
            times_ms["tpot_ms"] = 0.0
        elif self.tpot_ms is None and reply.chunks > 1:  # No token took longer than a chunk.
            times_ms["tpot_ms"] = 1000 * (reply.last_s - reply.first_s) / (reply.chunks - 1)
        return all(times_ms[each.metric] is not None and each.keeps(times_ms[each.metric]) for each in limits)


class Measures:
    """One trial's. `offered_per_s` is the rate of an open load, and `has_turns` says that sessions go on."""

    def __init__(self, config: Config, offered_per_s: float | None, has_turns: bool) -> None:
        self._limits = config.limits()
        self._offered_per_s = offered_per_s
        self._has_turns = has_turns
        self._is_open_loop = config.is_open_loop
        self._steps: list[Finished[Exchange]] = []
        self._requests: list[Request] = []

    def log(self, step: Step, finished: Finished[Exchange], of_server: Mapping[str, float]) -> None:
        requests = [Request.of(call) for call in finished.calls]
        served = [each for each in requests if not each.reply.error]
        replies = [each.reply for each in served]
        tokens = sum(each.tokens for each in replies)
        # Shorter answers would give more requests a second, so one counts as the share of its tokens.
        good = [min(each.reply.tokens / each.call.value.asked, 1) for each in served if each.keeps(self._limits)]
        step.log(tokens=tokens, requests_per_s=len(served) / finished.time_s, goodput_per_s=sum(good) / finished.time_s)
        if drafted := sum(each.drafted for each in replies):
            of_server = {**of_server, "draft_acceptance_percent": 100 * sum(r.accepted for r in replies) / drafted}
        step.log(of_server)
        if served and self._is_open_loop:
            step.log(latency_per_token_ms=sum(each.latency_ms or 0 for each in served) / tokens)
        for name in REQUEST_TIMES:
            step.observe(name, [value for each in served if (value := getattr(each, name)) is not None])
        if self._has_turns:
            step.observe("first_turn_ttft_ms", [each.ttft_ms or 0 for each in served if not each.call.value.turn])
            step.observe("later_turn_ttft_ms", [each.ttft_ms or 0 for each in served if each.call.value.turn])
        _log_gaps(step, replies)
        if step.measured:
            self._steps.append(finished)
            self._requests += requests

    def record(self, trial: Trial) -> None:
        served = [each for each in self._requests if not each.reply.error]
        errors = Counter(each.reply.error for each in self._requests if each.reply.error)
        if not served:
            raise Refusal(f"all {errors.total():,} measured requests failed: {errors.most_common(1)[0][0]}")
        time_s = sum(each.time_s for each in self._steps)
        lag_ms = sum(each.lag_ms * each.time_s for each in self._steps) / time_s
        busy = sum(each.cpu_s for each in self._steps) / time_s
        trial.record(
            request_count=len(self._requests),
            error_percent=100 * errors.total() / len(self._requests),
            new_tokens_per_request=fmean(each.reply.tokens for each in served),
            client_lag_ms=lag_ms,
            client_cpu_percent=100 * busy,
        )
        if self._limits:
            trial.record(slo_percent=100 * sum(each.keeps(self._limits) for each in served) / len(self._requests))
        if prompt_tokens := [each.reply.prompt_tokens for each in served if each.reply.prompt_tokens]:
            trial.record(prompt_tokens_per_request=fmean(prompt_tokens))
            # vLLM leaves the count out where it is 0.
            if any(each.reply.cached_tokens is not None for each in served):
                cached = sum(each.reply.cached_tokens or 0 for each in served)
                trial.record(cached_percent=100 * cached / sum(prompt_tokens))

        # No figure is in these sentences, so that the rounds say each of them once.
        if errors:
            trial.doubt(f"requests failed (see error_percent), most often with: {errors.most_common(1)[0][0]}")
        for reason in self._doubts(served, lag_ms, busy):
            trial.doubt(reason)
        if any(each.ended_early for each in served):
            trial.warn("answers ended early (see new_tokens_per_request), so compare the figures that are per token")
        if any(each.tpot_ms is None and each.reply.chunks > 1 for each in served):
            trial.warn("tpot_ms leaves out answers whose tokens were hidden or came in batches of an unknown size")
        trial.table("requests", self._rows())

    def _doubts(self, served: list[Request], lag_ms: float, busy: float) -> Iterator[str]:
        sent = [each.call.value for each in served]
        if any(each.has_wrong_length for each in served):
            yield (
                "some outputs did not have the tokens that were asked for (see the table of requests); "
                "check the server's context length, and with url or server_cmd name its kind with server"
            )
        if any(0 < (each.reply.prompt_tokens or 0) < _COUNTED_SHARE * each.sent_tokens - TAG_WORDS for each in sent):
            yield CUT_PROMPTS
        whole = [each for each in served if each.reply.chunks < 2 and each.reply.tokens >= _STREAMED_TOKENS]
        # Some servers hold a tool call back until it is complete.
        if sum(each.reply.finish_reason != "tool_calls" for each in whole) > len(served) / 2:
            yield "most outputs came in one piece, so ttft_ms is their whole time; turn off buffering in any proxy"
        if sum(map(_cached_of_unseen, sent)) > _CACHED_SHARE * sum(each.unseen_tokens for each in sent):
            yield "a cache served parts of prompts that were new (see cached_percent); turn it off in the server"
        if self._offered_per_s and is_overloaded(served, self._offered_per_s):
            yield "the load is beyond the server's capacity, so its queue keeps growing; lower the load"
        ttft_ms = fmean(each.ttft_ms or 0 for each in served)
        if busy > _BUSY_SHARE or lag_ms > max(_LAG_MS, _LAG_SHARE * ttft_ms):
            yield (
                "the client fell behind (see client_lag_ms and client_cpu_percent), so the times include its delay; "
                "leave it a free core, or lower the load"
            )

    def _rows(self) -> Iterator[dict[str, Any]]:
        """Where there are too many, those that went wrong are kept first."""
        kept = sorted(self._requests, key=lambda each: not (each.reply.error or each.has_wrong_length))
        start_s = min(each.call.due_s for each in kept)
        for each in sorted(kept[:_TABLE_ROWS], key=lambda each: each.call.index):
            reply = each.reply
            yield {
                "request": each.call.index,
                **({"turn": each.call.value.turn + 1} if self._has_turns else {}),
                "due_s": round(each.call.due_s - start_s, 4),
                **{name: getattr(each, name) and round(getattr(each, name), 3) for name in REQUEST_TIMES},
                "prompt_tokens": reply.prompt_tokens,
                "cached_tokens": reply.cached_tokens,
                "new_tokens": reply.tokens or None,
                "good": each.keeps(self._limits),
                "error": reply.error,
                "text": reply.text,
            }


def is_overloaded(served: Sequence[Request], offered_per_s: float) -> bool:
    """Tell whether the server, at its busiest, finished no more than it was offered.

    Random arrivals make a queue come and go, so its growth in one trial says little. But a server with a backlog
    works at its capacity. So this takes the longest run of requests that met an above-average backlog, checks that
    they were delayed as in a queue, and compares the tokens a second of that time with those that were offered.
    """
    usual = median(each.call.ahead for each in served)
    in_order = sorted(served, key=lambda each: each.call.index)
    runs = [list(run) for is_high, run in groupby(in_order, lambda each: each.call.ahead >= usual) if is_high]
    busiest, idlest = max(runs, key=len), sorted(served, key=lambda each: each.call.ahead)[: len(served) // 4]
    start_s, end_s = busiest[0].call.end_s, busiest[-1].call.end_s
    done = sorted((each for each in served if start_s < each.call.end_s <= end_s), key=lambda each: each.call.end_s)
    if len(busiest) < len(served) / 8 or len(done) < _FEWEST_IN_BACKLOG:
        return False
    tokens = fmean(each.reply.tokens for each in served)

    def backlog(group: Sequence[Request]) -> float:
        return median(each.call.ahead for each in group)

    def delay_s(group: Sequence[Request]) -> float:
        """As if all answers had the same length."""
        return median((each.ttft_ms or 0) + (each.tpot_ms or 0) * tokens for each in group) / 1000

    more = backlog(busiest) - backlog(idlest)
    if more < 2 or (delay_s(busiest) - delay_s(idlest)) * offered_per_s < _QUEUE_SLOPE * more:
        return False
    offered = offered_per_s * tokens * (done[-1].call.end_s - done[0].call.end_s)
    return sum(each.reply.tokens for each in done[1:]) < _HEADROOM * offered


def _log_gaps(step: Step, replies: Sequence[Reply]) -> None:
    """The mean and the longest are exact. A step can have millions of gaps, so the percentiles are a sample's."""
    streams = [each.gaps_s for each in replies if each.gaps_s]
    for each in replies:
        each.gaps_s = ()
    if not (count := sum(map(len, streams))):
        return
    step.log(itl_ms=1000 * sum(map(sum, streams)) / count)
    places = sorted(random.Random(0).sample(range(count), min(count, _GAPS_PER_STEP)), reverse=True)
    gaps_s, start = [], 0
    for stream in streams:
        while places and places[-1] < start + len(stream):
            gaps_s.append(stream[places.pop() - start])
        start += len(stream)
    gaps_s[gaps_s.index(max(gaps_s))] = max(map(max, streams))
    step.observe("itl_ms", [round(1000 * each, 3) for each in gaps_s])


def _cached_of_unseen(sent: Exchange) -> int:
    """The chat template and a shared prefix come first and may be cached, as may the first words of a tag."""
    cached = sent.reply.cached_tokens or 0
    computed = (sent.reply.prompt_tokens or 0) - cached
    return max(0, min(cached, sent.unseen_tokens - TAG_WORDS - computed))
