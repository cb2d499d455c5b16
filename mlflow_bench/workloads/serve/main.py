"""The benchmark: each trial starts a server, keeps it under load, and times every request."""

from __future__ import annotations

import asyncio
import gc
import resource
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from time import perf_counter
from typing import Any

from mlflow_bench import Asked, Finished, Load, Metric, Step, Trial, workload
from mlflow_bench.limits import parse_within
from mlflow_bench.record.metrics import samples_needed
from mlflow_bench.workloads.serve.config import GPU_DEFAULTS, MAX_CONNECTIONS, Config, translate
from mlflow_bench.workloads.serve.launching import find_model, send_alone, start
from mlflow_bench.workloads.serve.measures import CUT_PROMPTS, Measures
from mlflow_bench.workloads.serve.prepare import prepare
from mlflow_bench.workloads.serve.server_metrics import ServerMetrics
from mlflow_bench.workloads.serve.servers import Requests, kind_of
from mlflow_bench.workloads.serve.sessions import Exchange, Sessions, plan_load
from mlflow_bench.workloads.serve.traffic import Traffic

_SLO_REQUESTS = 100
_SWITCH_S = 0.001
METRICS = {
    # A step is only a slice of the load.
    "step_ms": Metric(headline=False),
    "energy_j_per_step": Metric(headline=False),
    "ttft_ms": Metric(headline=True),
    "tpot_ms": Metric(headline=True),
    "itl_ms": Metric(headline=False),
    "latency_ms": Metric(headline=False),
    "latency_per_token_ms": Metric(headline=False),
    "first_turn_ttft_ms": Metric(headline=False),
    "later_turn_ttft_ms": Metric(headline=False),
    "requests_per_s": Metric(),
    "goodput_per_s": Metric(),
    "slo_percent": Metric(better="higher"),
    "error_percent": Metric(better="lower"),
    "cached_percent": Metric(better="higher", explains=True),
    "kv_cache_percent": Metric(better="lower", explains=True),
    "queued_requests": Metric(better="lower", explains=True),
    "preemptions_per_s": Metric(better="lower", explains=True),
    "draft_acceptance_percent": Metric(better="higher", merge="rate", explains=True),
    "client_lag_ms": Metric(better="neither", headline=False),
}


def adapt(config: Config, asked: Asked) -> dict[str, Any]:
    """Rank by what the user limits. Under an open load throughput is only what was offered, so latency decides."""
    metrics = {each.metric: replace(METRICS[each.metric], headline=True, limit=each.bound) for each in config.limits()}
    settings = {}
    if config.slo:
        metrics |= {name: replace(METRICS[name], headline=True) for name in ("goodput_per_s", "slo_percent")}
        settings["rank_by"] = "goodput_per_s"
        if asked.largest and not asked.judged_metrics:
            settings["within"] = "slo_percent>=99"
    if config.is_open_loop and asked.largest not in ("rate", "replay"):
        metrics["tokens_per_s"] = Metric(headline=False)
        metrics["latency_per_token_ms"] = Metric(headline=True, breaks_ties=True)
        settings.setdefault("rank_by", "latency_per_token_ms")
    return {"metrics": metrics, **settings}


@workload(
    gpu_defaults=GPU_DEFAULTS,
    prepare=prepare,
    adapt=adapt,
    requires=["aiohttp", "prometheus_client", "uvloop"],
    install="pip install 'mlflow-bench[serve]'",
    aliases={"max_tokens": "new_tokens", "max_new_tokens": "new_tokens", "request_rate": "rate"},
    translate=translate,
    passthrough="server_args",
    placeholders=("server_args", "server_cmd", "env"),
    metrics=METRICS,
    schedule="sequential",
    steps=3,
    warmup=1,
)
def serve(config: Config, trial: Trial) -> None:
    """An inference server under load: time to first token and per token, throughput and goodput."""
    import uvloop

    from mlflow_bench.workloads.serve.client import Client

    _allow_connections()
    traffic = Traffic.load(trial.prepared["traffic"])
    least = _least_requests(trial, traffic)
    # Each round goes on through the sample, from a place that is the same for every variant.
    step_calls = plan_load(config, traffic, trial.n_steps, least).step_calls
    first = 0 if config.replay else trial.round * (trial.n_warmup + trial.n_steps) * step_calls
    with ExitStack() as stack:
        rows = stack.enter_context(open(traffic.path, "rb"))
        with ExitStack() as starting:
            start_s, server = perf_counter(), None
            if not config.url:
                server = stack.enter_context(start(config, trial, starting, shares_prompts=traffic.shares))
            url = f"{server.url}/v1" if server else config.api_urls[0]
            client = Client(url, config.endpoint, config.request_timeout)
            model = asyncio.run(find_model(config, trial, client, server))
            requests = Requests(config, model, trial.prepared.get("end_tokens", ()))
            sessions = Sessions(config, traffic, rows, requests, client, first)
            reply = asyncio.run(send_alone(config, client, sessions, -1, server))
        if server:
            trial.record(startup_s=reply.first_s - start_s)
        else:
            trial.use_remote_server()
        if not config.starts_known_server:
            trial.describe(server_version=reply.fingerprint)

        # The first request may have compiled or loaded something, so a second one says how long a request takes.
        start_s = perf_counter()
        sessions.retry_s = asyncio.run(send_alone(config, client, sessions, -2, server)).last_s - start_s
        load = plan_load(config, traffic, trial.n_steps, least, latency_s=sessions.retry_s)
        measures = Measures(config, _offered_per_s(config, load, traffic), has_turns=traffic.mean_turns > 1)
        of_server = ServerMetrics(client, model)
        with _without_stalls():
            steps: Iterator[tuple[Step, Finished[Exchange]]]
            steps = trial.overlap(sessions.send, load, within=of_server, loop_factory=uvloop.new_event_loop)
            for step, finished in steps:
                if server:
                    server.check_alive()
                measures.log(step, finished, of_server.take())
        # The other kinds refuse a prompt that is too long.
        if kind_of(config) in (None, "ollama") and asyncio.run(sessions.is_cutting()):
            trial.doubt(CUT_PROMPTS)
    measures.record(trial)


def _least_requests(trial: Trial, traffic: Traffic) -> int:
    """Count the requests that the percentiles in the user's limits need."""
    shares = [each.bound for each in parse_within(trial.within) if each.metric == "slo_percent" and each.bound < 100]
    needs = [0.0, *(100 / (100 - share) for share in shares)]
    for name in trial.judged_metrics:
        # Each session has one first turn, and at least one later turn or none.
        turns = 2 * traffic.mean_turns if "_turn_" in name else 1
        needs.append(_SLO_REQUESTS if name == "slo_percent" else turns * samples_needed(name))
    return round(max(needs))


def _offered_per_s(config: Config, load: Load, traffic: Traffic) -> float | None:
    if load.times_s and load.times_s[-1]:
        return (len(load.times_s) - 1) * traffic.mean_turns / load.times_s[-1]
    return config.rate


@contextmanager
def _without_stalls() -> Iterator[None]:
    """A full collection would stall every stream, as would this thread while it sums up a step."""
    switch_s = sys.getswitchinterval()
    gc.freeze()
    sys.setswitchinterval(_SWITCH_S)
    try:
        yield
    finally:
        sys.setswitchinterval(switch_s)
        gc.unfreeze()


def _allow_connections() -> None:
    """macOS allows 256 open files unless it is asked for more. A server that is started from here gets as many."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS + 1024
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard >= 0 else wanted, hard))
