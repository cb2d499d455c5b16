"""Finding a server's program, and running it for the length of one trial."""

from __future__ import annotations

import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from mlflow_bench import ProgramError, Refusal
from mlflow_bench.workloads.serve.config import Config
from mlflow_bench.workloads.serve.servers import HOST, SERVERS, Launch
from mlflow_bench.workloads.shared.programs import split_words, variables

_GRACE_S = 10
_QUIET = dict.fromkeys(
    ("HF_HUB_DISABLE_UPDATE_CHECK", "HF_HUB_DISABLE_TELEMETRY", "VLLM_NO_USAGE_STATS", "TRTLLM_NO_USAGE_STATS"), "1"
)
# Under srun, MPI takes a server for one rank of the job.
_OF_SRUN = ("SLURM_", "SLURMD_", "PMI_", "PMIX_")


@dataclass(frozen=True)
class Running:
    url: str
    process: subprocess.Popen[bytes]
    output: IO[bytes]

    def check_alive(self) -> None:
        if (status := self.process.poll()) is not None:
            raise ProgramError("the server", self.output, status)


def environment(config: Config) -> dict[str, str]:
    """As if the server's own environment were active: servers start its tools by name."""
    inherited = dict(os.environ)
    if config.server == "trtllm":
        inherited = {name: value for name, value in inherited.items() if not name.startswith(_OF_SRUN)}
    env = _QUIET | inherited | variables(config.env)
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
    if server.package:
        python = shutil.which("python", path=os.path.dirname(program)) or sys.executable
        ask = [python, "-c", f"from importlib.metadata import version; print('version:', version({server.package!r}))"]
    answer = subprocess.run(ask, env=env, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    if answer.returncode and not server.program:
        raise Refusal(missing)
    versions = [
        line[8:].strip() for line in (answer.stdout + answer.stderr).splitlines() if line.startswith("version:")
    ]
    return program, next(iter(versions), "")


def own_command(config: Config) -> list[str]:
    program, *words = split_words(config.server_cmd, "server_cmd")
    if not (found := shutil.which(os.path.expanduser(program), path=environment(config)["PATH"])):
        raise Refusal(f"server_cmd begins with {program}, which is no program; check its path. Set variables with env")
    return [found, *words]


def known_command(kind: str, launch: Launch) -> list[str]:
    return [launch.program, *SERVERS[kind].arguments(launch), "--host", HOST, "--port", "{port}"]


@contextmanager
def run_server(command: list[str], config: Config, env: dict[str, str], output: IO[bytes]) -> Iterator[Running]:
    """Start the server on a free port. At the end its processes are gone."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    words = [word.replace("{port}", str(port)) for word in (*command, *split_words(config.server_args, "server_args"))]
    print("The server's command:", *words, flush=True)
    try:
        process = subprocess.Popen(
            words, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    except OSError as error:
        raise Refusal(f"cannot start {words[0]}: {error.strerror}; check that it runs from a shell") from None
    try:
        yield Running(f"http://{HOST}:{port}", process, output)
    finally:
        _stop(process)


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
