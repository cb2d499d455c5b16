"""The benchmark: each trial starts a server, keeps it under load, and times every request."""

from __future__ import annotations

import asyncio
import gc
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from time import perf_counter
from typing import TYPE_CHECKING

from mlflow_bench import Metric, ProgramError, Refusal, Trial, workload
from mlflow_bench.workloads.serve import launching
from mlflow_bench.workloads.serve.config import GPU_DEFAULTS, KEY_VARIABLE, MAX_CONNECTIONS, Config, translate
from mlflow_bench.workloads.serve.launching import Running
from mlflow_bench.workloads.serve.measures import Measures
from mlflow_bench.workloads.serve.prepare import prepare
from mlflow_bench.workloads.serve.prompts import Prompts, Requests
from mlflow_bench.workloads.serve.servers import SERVERS, Launch, kind_of, request_fields
from mlflow_bench.workloads.shared.gpus import Cards

if TYPE_CHECKING:
    from mlflow_bench.workloads.serve.client import Client, Reply

_POLL_S = 0.05


@workload(
    gpu_defaults=GPU_DEFAULTS,
    prepare=prepare,
    requires=["aiohttp", "uvloop"],
    install="pip install 'mlflow-bench[serve]'",
    aliases={"max_tokens": "new_tokens", "max_new_tokens": "new_tokens", "request_rate": "rate"},
    translate=translate,
    passthrough="server_args",
    metrics={
        # A step is only a slice of the load.
        "step_ms": Metric(headline=False),
        "energy_j_per_step": Metric(headline=False),
        "ttft_ms": Metric(headline=True),
        "tpot_ms": Metric(headline=True),
        "latency_ms": Metric(headline=False),
        "requests_per_s": Metric(),
        "goodput_per_s": Metric(headline=True),
        "error_percent": Metric(better="lower"),
        "cached_percent": Metric(),
        "client_lag_ms": Metric(better="neither", headline=False),
    },
    schedule="sequential",
    steps=3,
    warmup=1,
    rounds=3,
)
def serve(config: Config, trial: Trial) -> None:
    """An inference server under load: time to first token and per token, throughput and goodput."""
    import uvloop

    from mlflow_bench.workloads.serve.client import Client

    _allow_connections()
    prompts = Prompts.load(trial.prepared["prompts"])
    with ExitStack() as stack:
        with ExitStack() as starting:
            start_s = perf_counter()
            server = None if config.url else stack.enter_context(_start(config, trial, starting))
            client = Client(server.url if server else config.base_url, config.endpoint, config.request_timeout)
            model = asyncio.run(_wait_for_model(config, trial, client, server))
            load = config.load(trial.n_steps)
            first_row = trial.round * (trial.n_warmup + trial.n_steps) * load.step_calls
            fields = request_fields(config, model, trial.prepared.get("end_tokens", ()))
            requests = Requests(prompts, fields, config.endpoint, first_row)
            first = asyncio.run(_send_alone(client, requests, server))
        if server:
            trial.record(startup_s=first.first_s - start_s)
        else:
            trial.use_remote_server()
        if not config.starts_known_server:
            trial.describe(server_version=first.fingerprint)

        # The first request may have compiled or loaded something, so a second one says how long a request takes.
        start_s = perf_counter()
        load = config.load(trial.n_steps, ramp_s=asyncio.run(_send_alone(client, requests, server)).last_s - start_s)
        measures = Measures(config, lambda index: requests.row(index).tokens)
        gc.freeze()  # A full collection would stall every stream.
        stack.callback(gc.unfreeze)
        steps = trial.overlap(
            lambda index: client.send(requests.body(index)), load, within=client, loop_factory=uvloop.new_event_loop
        )
        for step, finished in steps:
            if server:
                server.check_alive()
            measures.log(step, finished)
    measures.record(trial)


@contextmanager
def _start(config: Config, trial: Trial, starting: ExitStack) -> Iterator[Running]:
    """The server's GPUs are those that it opens before `starting` is closed."""
    kind, env = kind_of(config), launching.environment(config)
    on_mac = sys.platform == "darwin" and platform.machine() == "arm64"
    on_gpu = on_mac and trial.device in ("auto", "gpu", "mps")
    trial.use_child_server(apple_gpu=on_gpu)
    if not on_gpu:
        cards = Cards(trial)
        starting.enter_context(cards.watch())
        on_gpu, env = cards.present, env | cards.only_chosen()
    command = trial.prepared.get("command")
    if kind and not command:
        if SERVERS[kind].needs_gpu and not on_gpu:
            raise Refusal(f"{kind} needs an NVIDIA GPU, and there is none to use; choose another server")
        prepared = trial.prepared
        launch = Launch(prepared["program"], prepared["model"], on_gpu, trial.threads, config.trust_remote_code)
        command = launching.known_command(kind, launch)
    with trial.open_log("server") as log, launching.run_server(command or [], config, env, log) as server:
        yield server


async def _wait_for_model(config: Config, trial: Trial, client: Client, server: Running | None) -> str:
    """The name under which the server knows its model, once it is healthy."""
    deadline_s = perf_counter() + config.startup_timeout
    async with client:
        # A server with no /health is asked for its models, and its first request decides.
        while server and ((status := (await client.get("/health"))[0]) is None or status >= 500):
            server.check_alive()
            if perf_counter() > deadline_s:
                late = f"the server was not healthy after {config.startup_timeout:g} s; raise startup_timeout"
                raise ProgramError(late, server.output)
            await asyncio.sleep(_POLL_S)
        if name := trial.prepared.get("model") or config.model:
            return name
        status, listed = await client.get("/v1/models")
    with suppress(TypeError, LookupError):
        if len(names := [str(each["id"]) for each in listed["data"]]) != 1:
            raise Refusal(f"the server lists {len(names)} models ({', '.join(names[:5])}); name one with model")
        trial.effective(model=names[0])
        return names[0]
    if status is None:
        raise Refusal(f"nothing answers at {client.url}; start the server, or correct url")
    raise Refusal(f"{client.url}/v1/models gave HTTP {status} and no model; {_fix(status, 'name it with model')}")


async def _send_alone(client: Client, requests: Requests, server: Running | None) -> Reply:
    """It also waits out what an earlier trial left in a running server's queue."""
    async with client:
        reply = await client.send(requests.body(0))
    if not reply.error:
        return reply
    if server:
        server.check_alive()
    fix = _fix(reply.status, "check model and endpoint" if reply.status else "check that the server is up")
    raise ProgramError(f"the first request failed ({reply.error}); {fix}", server.output if server else None)


def _fix(status: int | None, otherwise: str) -> str:
    if status in (401, 403):
        return f"put the server's key in {KEY_VARIABLE}"
    if status in (400, 422):
        return 'if a field is unknown to it, name its kind with server, or remove the field: extra_body={"top_k": null}'
    return otherwise


def _allow_connections() -> None:
    """macOS allows 256 open files unless it is asked for more. A server that is started from here gets as many."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS + 1024
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard >= 0 else wanted, hard))
