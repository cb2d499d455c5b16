"""What the server under test says of itself at /metrics, under the names of vLLM, SGLang or llama-server."""

from __future__ import annotations

import asyncio
from collections import defaultdict, deque
from contextlib import suppress
from statistics import fmean
from time import perf_counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlflow_bench.workloads.serve.client import Client

_EVERY_S = 1 / 3
_NAMES = {
    "vllm:kv_cache_usage_perc": "kv_cache_percent",
    "vllm:gpu_cache_usage_perc": "kv_cache_percent",
    "sglang:token_usage": "kv_cache_percent",
    "vllm:num_requests_waiting": "queued_requests",
    "sglang:num_queue_reqs": "queued_requests",
    "llamacpp:requests_deferred": "queued_requests",
    "vllm:num_preemptions_total": "preemptions",
    "sglang:num_retracted_requests_total": "preemptions",
    "vllm:spec_decode_num_draft_tokens_total": "drafted",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted",
    "sglang:spec_accept_rate": "draft_acceptance_percent",
}
_GAUGES = ("kv_cache_percent", "queued_requests", "draft_acceptance_percent")
Reading = dict[str, float]


def parse(page: bytes, model: str) -> Reading:
    """Counts add up over engines, and shares are their mean. Another model's series are left out."""
    from prometheus_client.parser import text_string_to_metric_families

    series = defaultdict(list)
    # The parser would hold up the streams for the histograms, which are most of a page.
    for line in page.decode(errors="replace").split("\n"):
        if line.startswith(tuple(_NAMES)):
            with suppress(ValueError, IndexError):
                for family in text_string_to_metric_families(line):
                    for sample in family.samples:
                        # The ranks of one engine repeat each other.
                        repeats = any(sample.labels.get(each, "0") != "0" for each in ("tp_rank", "pp_rank"))
                        if sample.name in _NAMES and not repeats and 0 <= sample.value < float("inf"):
                            series[_NAMES[sample.name]].append((sample.labels.get("model_name"), sample.value))
    models = {name for listed in series.values() for name, _ in listed} - {None}
    reading = {}
    for key, listed in series.items():
        if values := [value for name, value in listed if len(models) < 2 or name in (None, model)]:
            reading[key] = 100 * fmean(values) if key.endswith("_percent") else sum(values)
    # SGLang reports a rate of 0 where it has no draft.
    return {key: value for key, value in reading.items() if value or key != "draft_acceptance_percent"}


class ServerMetrics:
    """Opens the client and polls, as `async with` on the load's event loop. `take` is for another thread."""

    def __init__(self, client: Client, model: str) -> None:
        self._client = client
        self._model = model
        self._readings: deque[tuple[float, Reading]] = deque()
        self._last: tuple[float, Reading] | None = None

    async def __aenter__(self) -> None:
        await self._client.__aenter__()
        # A server that has none of the names is asked once.
        self._task = asyncio.create_task(self._poll() if await self._read() else asyncio.sleep(0))

    async def __aexit__(self, *exception: object) -> None:
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)
        await self._client.__aexit__()

    def take(self) -> Reading:
        """Sum up the readings since the last call."""
        new = [self._readings.popleft() for _ in range(len(self._readings))]
        if not new:
            return {}
        found = {key: fmean(seen) for key in _GAUGES if (seen := [each[key] for _, each in new if key in each])}
        (start_s, before), (end_s, after) = self._last or new[0], new[-1]
        self._last = new[-1]
        # A counter falls if the server restarts, or if a balancer gave the page of another.
        grown = {key: after[key] - before[key] for key in after.keys() & before.keys() if after[key] >= before[key]}
        if "preemptions" in grown and end_s > start_s:
            found["preemptions_per_s"] = grown["preemptions"] / (end_s - start_s)
        if grown.get("drafted") and "accepted" in grown:
            found["draft_acceptance_percent"] = 100 * grown["accepted"] / grown["drafted"]
        return found

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(_EVERY_S)
            await self._read()

    async def _read(self) -> bool:
        status, page = await self._client.beside_api("/metrics")
        if reading := parse(page, self._model) if status == 200 else {}:
            self._readings.append((perf_counter(), reading))
        return bool(reading)
