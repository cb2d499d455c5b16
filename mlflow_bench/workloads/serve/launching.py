"""From no server to one that has answered: finding its program, running it, and finding its API and its model."""

from __future__ import annotations

import asyncio
import importlib.util
import os
import platform
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING

from mlflow_bench import ProgramError, Refusal, Trial
from mlflow_bench.workloads.serve.config import KEY_VARIABLE, Config
from mlflow_bench.workloads.serve.servers import HOST, SERVERS, Launch, kind_of
from mlflow_bench.workloads.serve.sessions import Sessions
from mlflow_bench.workloads.shared.gpus import Cards, of_srun
from mlflow_bench.workloads.shared.programs import split_words, variables

if TYPE_CHECKING:
    from mlflow_bench.workloads.serve.client import Client, Reply

_GRACE_S = 10
_POLL_S = 0.05
_WATCH_S = 0.5
_QUIET = dict.fromkeys(
    ("HF_HUB_DISABLE_UPDATE_CHECK", "HF_HUB_DISABLE_TELEMETRY", "VLLM_NO_USAGE_STATS", "TRTLLM_NO_USAGE_STATS"), "1"
)
# Below those that the system gives to connections. Some versions of SGLang exit on a port above 55535.
_PORTS = range(20_000, 32_000)


@dataclass(frozen=True)
class Running:
    port: int
    process: subprocess.Popen[bytes]
    output: IO[bytes]

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def check_alive(self) -> None:
        if (status := self.process.poll()) is not None:
            raise ProgramError("the server", self.output, status)

    def wait_for_port(self, timeout_s: float) -> None:
        deadline_s = time.monotonic() + timeout_s
        while time.monotonic() < deadline_s:
            self.check_alive()
            with socket.socket() as probe:
                if not probe.connect_ex((HOST, self.port)):
                    return
            time.sleep(_POLL_S)
        raise ProgramError(f"the server did not listen after {timeout_s:g} s; raise startup_timeout", self.output)


def environment(config: Config, defaults: Mapping[str, str] | None = None) -> dict[str, str]:
    """As if the server's own environment were active: servers start its tools by name. `defaults` yield to the user."""
    inherited = dict(os.environ)
    if config.server == "trtllm":
        inherited = {name: value for name, value in inherited.items() if not of_srun(name)}
    own = SERVERS[config.server].env if config.server else {}
    env = {**_QUIET, **own, **(defaults or {}), **inherited, **variables(config.env)}
    if config.server == "ollama":
        env["OLLAMA_HOST"] = f"{HOST}:{{port}}"
    path = env.get("PATH", os.defpath)
    folders = [_folder(config), path] if config.server_bin else [path, _folder(config)]
    return env | {"PATH": os.pathsep.join(folders)}


def find(config: Config, kind: str) -> tuple[str, str]:
    """A known server's program, and its version."""
    server, env = SERVERS[kind], environment(config)
    # Python is never taken from PATH: it would be another environment than was meant.
    program = shutil.which(server.program or "python", path=_folder(config))
    if not config.server_bin:
        program = (program or shutil.which(server.program, path=env["PATH"])) if server.program else sys.executable
    where = f"in {config.server_bin}" if config.server_bin else "here"
    missing = f"{kind} is not installed {where}; install it ({server.install}), or name its folder with server_bin"
    if program is None:
        raise Refusal(missing)
    ask = [program, "--version"]
    env["OLLAMA_HOST"] = f"{HOST}:{_free_port()}"  # Ollama would give the version of a server that is running.
    if server.package:
        python = shutil.which("python", path=os.path.dirname(program)) or sys.executable
        ask = [python, "-c", f"from importlib.metadata import version; print('version:', version({server.package!r}))"]
    answer = subprocess.run(ask, env=env, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    if answer.returncode and not server.program:
        raise Refusal(missing)
    version = re.search(r"(?:^version:|\bversion is) *(.+)", answer.stdout + answer.stderr, re.MULTILINE)
    return program, version[1].strip() if version else ""


def own_command(config: Config) -> list[str]:
    program, *words = split_words(config.server_cmd, "server_cmd")
    if not (found := shutil.which(os.path.expanduser(program), path=environment(config)["PATH"])):
        raise Refusal(f"server_cmd begins with {program}, which is no program; check its path. Set variables with env")
    return [found, *words]


@contextmanager
def run_server(command: list[str], config: Config, env: dict[str, str], output: IO[bytes]) -> Iterator[Running]:
    """Start the server on a free port. At the end its processes are gone."""
    port = _free_port()
    env = {name: value.replace("{port}", str(port)) for name, value in env.items()}
    words = [word.replace("{port}", str(port)) for word in (*command, *split_words(config.server_args, "server_args"))]
    print("The server's command:", *words, flush=True)
    try:
        process = subprocess.Popen(
            words, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    except OSError as error:
        raise Refusal(f"cannot start {words[0]}: {error.strerror}; check that it runs from a shell") from None
    try:
        yield Running(port, process, output)
    finally:
        _stop(process)


@contextmanager
def start(config: Config, trial: Trial, starting: ExitStack, *, shares_prompts: bool) -> Iterator[Running]:
    """Run the server. Its GPUs are those that it opens before `starting` is closed."""
    kind, prepared, only_cpu = kind_of(config), trial.prepared, trial.device == "cpu"
    defaults = {}
    if kind == "llama_cpp" and not shares_prompts:
        defaults["LLAMA_ARG_CACHE_RAM"] = "0"  # It would keep up to 8 GiB of prompts that never come again.
    if kind == "ollama" and only_cpu:
        defaults["OLLAMA_LLM_LIBRARY"] = "cpu"
    env = environment(config, defaults) | prepared.get("env", {})
    on_mac = sys.platform == "darwin" and platform.machine() == "arm64"
    on_gpu = on_mac and trial.device in ("auto", "gpu", "mps")
    trial.use_child_server(apple_gpu=on_gpu)
    if not on_gpu:
        cards = Cards(trial)
        starting.enter_context(cards.watch())
        on_gpu, env = cards.present, env | cards.only_chosen()
    if kind and SERVERS[kind].needs_gpu and not (on_gpu or config.server_cmd):
        raise Refusal(f"{kind} needs an NVIDIA GPU, and there is none to use; choose another server")
    if not (on_gpu or only_cpu) and kind != "mlx" and _has_amd_card():
        on_gpu = True
        trial.warn(
            "the server may compute on the AMD card, whose memory is not measured: peak_memory_mib is the host's"
        )
    command = prepared.get("command")
    if kind and not command:
        launch = Launch(
            prepared["program"], prepared["model"], on_gpu, only_cpu, trial.threads, config.trust_remote_code
        )
        command = [launch.program, *SERVERS[kind].arguments(launch), *SERVERS[kind].address]
    with trial.open_log("server") as log, run_server(command or [], config, env, log) as server:
        yield server


async def find_model(config: Config, trial: Trial, client: Client, server: Running | None) -> str:
    """Wait until the server is healthy, point the client at its API, and return the name that it has for its model."""
    deadline_s = time.monotonic() + config.startup_timeout
    async with client:
        # A server with no /health is asked for its models, and its first request decides.
        while server and not await _is_healthy(config, client, server):
            if time.monotonic() > deadline_s:
                late = f"the server was not healthy after {config.startup_timeout:g} s; raise startup_timeout"
                raise ProgramError(late, server.output)
            await asyncio.sleep(_POLL_S)
        name, kind = trial.prepared.get("model") or config.model, kind_of(config)
        if kind == "mlx" and (config.starts_known_server or not name or "--adapter-path" in _arguments(config)):
            name = "default_model"  # Under any other name, it loads the model again without its adapter.
        is_renamed = server and "served-model-name" in _arguments(config).replace("_", "-")
        urls = [client.url] if server else config.api_urls
        if name and not is_renamed and len(urls) == 1:
            return name
        status, names = await _list_models(client, urls)
    if is_renamed and names:
        return name if name in names else names[0]
    if name:
        return name
    if names and len(names) == 1:
        trial.effective(model=names[0])
        return names[0]
    if names is not None:
        raise Refusal(f"the server lists {len(names)} models ({', '.join(names[:5])}); name one with model")
    if status is None:
        raise Refusal(f"nothing answers at {client.url}; start the server, or correct url")
    raise Refusal(f"{client.url}/models gave HTTP {status} and no model; {_fix(status, 'name it with model')}")


async def send_alone(config: Config, client: Client, sessions: Sessions, index: int, server: Running | None) -> Reply:
    """Send one request before the load. It also waits out what an earlier trial left in a running server's queue."""
    async with client:
        sending = asyncio.create_task(sessions.send(index))
        while server and not (await asyncio.wait([sending], timeout=_WATCH_S))[0]:
            await _is_healthy(config, client, server)
        reply = (await sending).value.reply
        if not reply.error:
            return reply
        if server:
            await _is_healthy(config, client, server)
        _, names = await client.models() if reply.status == 404 else (None, None)
    fix = _fix(reply.status, "check model and endpoint" if reply.status else "check that the server is up")
    fix += f". The server lists {', '.join(names[:5])}" if names else ""
    if config.server == "ollama" and reply.status == 404:
        fix += ". Fetch the model with `ollama pull`, or name its store with OLLAMA_MODELS in env"
    raise ProgramError(f"the first request failed ({reply.error}); {fix}", server.output if server else None)


async def _is_healthy(config: Config, client: Client, server: Running) -> bool:
    """Raise if the server never will be."""
    server.check_alive()
    status, _ = await client.beside_api("/health")
    if config.server == "mlx" and status == 503:  # It lives on after its model has failed.
        raise ProgramError("the server could not run its model", server.output)
    return status is not None and status < 500


async def _list_models(client: Client, urls: list[str]) -> tuple[int | None, list[str] | None]:
    """Leave the client at the first address that lists models, or else at the first."""
    answers = []
    for client.url in urls:
        answers.append(await client.models())
        if answers[-1][1] is not None:
            return answers[-1]
    client.url = urls[0]
    return answers[0]


def _arguments(config: Config) -> str:
    return f"{config.server_cmd} {config.server_args}"


def _has_amd_card() -> bool:
    return os.path.exists("/dev/kfd") or importlib.util.find_spec("amdsmi") is not None


def _fix(status: int | None, otherwise: str) -> str:
    if status in (401, 403):
        return f"put the server's key in {KEY_VARIABLE}"
    if status in (400, 422):
        return 'if a field is unknown to it, name its kind with server, or remove the field: extra_body={"top_k": null}'
    return otherwise


def _free_port() -> int:
    for port in random.SystemRandom().sample(_PORTS, 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, port))
            return port
    raise Refusal(f"no port from {_PORTS.start} to {_PORTS.stop} is free on {HOST}; free one, or give url")


def _folder(config: Config) -> str:
    if config.server_bin is None:
        return os.path.dirname(sys.executable)
    folder = config.server_bin.expanduser().absolute()
    return str(folder / "bin" if (folder / "bin").is_dir() else folder)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Politely at first, so that it frees its GPU and its shared memory."""
    for number, wait_s in ((signal.SIGTERM, _GRACE_S), (signal.SIGKILL, None)):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)
        with suppress(subprocess.TimeoutExpired):
            process.wait(wait_s)
