"""Finding a server's program, and running it for the length of one trial."""

from __future__ import annotations

import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from mlflow_bench import ProgramError, Refusal
from mlflow_bench.workloads.serve.config import Config
from mlflow_bench.workloads.serve.servers import HOST, SERVERS, Launch
from mlflow_bench.workloads.shared.gpus import of_srun
from mlflow_bench.workloads.shared.programs import split_words, variables

_GRACE_S = 10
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
            time.sleep(0.05)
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


def known_command(kind: str, launch: Launch) -> list[str]:
    return [launch.program, *SERVERS[kind].arguments(launch), *SERVERS[kind].address]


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
