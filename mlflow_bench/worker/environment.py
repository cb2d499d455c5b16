"""Provenance that only the measured process knows: its interpreter, packages, threads, BLAS and files."""

from __future__ import annotations

import os
import platform
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlflow_bench.record.params import FILE_FACT, file_digest
from mlflow_bench.worker import checkout
from mlflow_bench.worker.loading import is_users

_BLAS = re.compile(r"(lib)?(scipy_)?(openblas|mkl_rt|blis|c?blas|flexiblas|nvpl_blas|armpl)", re.IGNORECASE)
# Variables that can change speed or memory. Those of torchrun and of rendezvous only differ from trial to trial.
_VARIABLE = re.compile(
    r"(?!TORCHELASTIC_|NCCL_COMM_ID)"
    r"(G?OMP_|KMP_|MKL_|OPENBLAS_|BLIS_|VECLIB_|NUMEXPR_|RAYON_|(ONE)?DNNL?_|ATEN_|(PY)?TORCH|TRITON_|MLX_|MTL_|XLA_|JAX_"
    r"|CUDA_|CUBLAS|CUDNN_|NVIDIA_TF32|NVTE_|[NR]CCL_|GLOO_|HIP_|HSA_|ROCR_|MIOPEN_|VLLM_|SGLANG_|GGML_|(TC)?MALLOC_"
    r"|GLIBC_TUNABLES$|LD_PRELOAD$|TOKENIZERS_PARALLELISM$|PYTHON(MALLOC|OPTIMIZE|_GIL|_JIT)$)[A-Za-z0-9_]*",
    re.ASCII,
)
_CODE_AND_CONFIG = (".py", ".sh", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet")
_LARGEST_FILE = 2**20  # A larger one is data.
_MOST_FILES = 200


def packages() -> dict[str, str]:
    """Versions by name, from the names of metadata folders: opening each would take a second."""
    found: dict[str, str] = {}
    for folder in sys.path:
        try:
            entries = os.listdir(folder or ".")
        except OSError:
            continue
        for entry in entries:
            if match := re.fullmatch(r"([^-]+)-([^-]+)(-py[\d.]+)?\.(dist|egg)-info", entry):
                found.setdefault(match[1].lower().replace("_", "-"), match[2])
    return dict(sorted(found.items()))


def facts() -> dict[str, str]:
    """Read after the workload has run, when its libraries are loaded."""
    found = {"python": platform.python_version(), "python_executable": sys.executable}
    if hasattr(os, "sched_getaffinity"):
        found["cpu_affinity"] = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    found |= {f"env.{name}": value for name, value in sorted(os.environ.items()) if _VARIABLE.fullmatch(name)}
    if threads := os.environ.get("OMP_NUM_THREADS") or _usable_cpus():
        found["threads"] = str(threads)
    if blas := _loaded_blas():
        found["blas"] = blas
    if (torch := sys.modules.get("torch")) is not None:
        found["threads"] = str(torch.get_num_threads())
        if built_with := re.search(r"BLAS_INFO=(\w+)", torch.__config__.show()):
            found["blas"] = f"{built_with[1]} (torch)"
        for name in ("cuda", "hip"):
            if version := getattr(torch.version, name, None):
                found[name] = str(version)
    return found


def _usable_cpus() -> int | None:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def _loaded_blas() -> str:
    try:
        with open("/proc/self/maps", errors="replace") as file:
            names = {os.path.basename(line.rstrip()) for line in file}
    except OSError:
        return ""
    return ", ".join(sorted(name for name in names if _BLAS.match(name)))


class FileWatch:
    """Notes the user's code and config files that this process reads, and those that its parameters name.

    Files count if they lie in the project, or beside one that is named. Those that the process writes are output.
    """

    def __init__(self, params: Iterable[Any]) -> None:
        self._start = Path.cwd()
        self._project = next(
            (each for each in (self._start, *self._start.parents) if (each / ".git").exists()), self._start
        )
        words = [word for each in params if isinstance(each, str) for word in (each, *re.split(r"""[\s='"]+""", each))]
        named = (os.path.abspath(os.path.expanduser(word)) for word in words if word.endswith(_CODE_AND_CONFIG))
        self._named = set(filter(os.path.isfile, named))
        self._read: set[str] = set()
        self._written: set[str] = set()
        sys.addaudithook(self._note)

    def facts(self) -> dict[str, str]:
        """Their digests, by their paths from the folder in which the trial began."""
        # A module is read from its cached bytecode, so its source is never seen to be opened.
        modules = {file for file in checkout.of_modules("__file__") if isinstance(file, str) and file.endswith(".py")}
        places = {self._project, *(Path(each).parent for each in self._named)}
        found: dict[str, str] = {}
        for path in map(Path, sorted(filter(is_users, (self._named | self._read | modules) - self._written))):
            inside = [path.relative_to(place).parts[:-1] for place in places if path.is_relative_to(place)]
            if len(found) < _MOST_FILES and any(not any(part.startswith(".") for part in each) for each in inside):
                name, path = self._name_and_version(path)
                with suppress(OSError):
                    if path.is_file() and path.stat().st_size <= _LARGEST_FILE:
                        found[FILE_FACT + name] = file_digest(path.read_bytes())
        return found

    def _name_and_version(self, path: Path) -> tuple[str, Path]:
        """A checkout's file has the name that it would have in the working tree."""
        commit = checkout.active()
        path = commit.take(path) if commit and not path.is_relative_to(self._project) else path
        if path.is_relative_to(self._project):
            return os.path.relpath(path, self._start), path
        return str(commit.original(path) if commit else path), path

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            with suppress(OSError, TypeError, ValueError):
                if (name := os.fsdecode(arguments[0])).endswith(_CODE_AND_CONFIG):
                    writes = (arguments[2] or 0) & (os.O_WRONLY | os.O_RDWR)
                    (self._written if writes else self._read).add(os.path.abspath(name))
