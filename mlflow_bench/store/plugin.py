"""The plugin that MLflow loads in every process that imports it. It must be quick, and disturb no program."""

import argparse
import functools
import inspect
import json
import logging
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

_OFF = "MLFLOW_BENCH_DISABLE_TAGS"
_PATIENCE_S = 0.035
_BACKEND = "mlflow.projects.backend.local"
_EXAMPLE = '{"partition": "gpu", "time": 60}'


class ProjectContext:
    """A run context provider, which tags every `mlflow.start_run()` with the machine.

    It also tells an entry point which interpreter and folder `mlflow run` was started with, since MLflow
    starts it in the project's folder, with whatever `python` is on PATH.
    """

    def __init__(self) -> None:
        self._found: dict[str, str] = {}
        self._reader: threading.Thread | None = None
        if _BACKEND not in sys.modules:  # We are loaded in the middle of `import mlflow`, before it has that module.
            sys.meta_path.insert(0, _OnceImported())
        with suppress(Exception):
            if "run" in sys.argv[1:] and "mlflow" in sys.argv[0]:
                os.environ["MLFLOW_BENCH_PYTHON"] = sys.executable
                os.environ["MLFLOW_BENCH_CWD"] = os.path.abspath(os.curdir)
                if any("bench-slurm" in each for each in sys.argv) and (problem := _backend_problem(sys.argv[1:])):
                    print(f"error: {problem}", file=sys.stderr)
                    sys.exit(2)

    def in_context(self) -> bool:
        return os.environ.get(_OFF, "").strip().lower() in ("", "0", "false", "no", "off")

    def tags(self) -> dict[str, str]:
        """What is known in time. The facts are read once, on a thread, as a network file system may stall."""
        with suppress(RuntimeError):  # The process may be unable to start a thread.
            if self._reader is None:
                self._reader = threading.Thread(target=self._read, name="mlflow-bench-tags", daemon=True)
                self._reader.start()
            self._reader.join(_PATIENCE_S)
        return {f"bench.{name}": value for name, value in self._found.copy().items()}

    def _read(self) -> None:
        for source in (_interpreter, _packages, _host, _nvidia_cards):
            with suppress(Exception):
                self._found.update(source())


class _OnceImported:
    """A finder that hands MLflow's local backend to `_hide_secrets`, and leaves."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name == _BACKEND else None
        if spec is not None:
            sys.meta_path.remove(self)
            execute = spec.loader.exec_module

            def execute_and_hide(module: Any) -> None:
                execute(module)
                _hide_secrets(module)

            spec.loader.exec_module = execute_and_hide
        return spec


def _hide_secrets(backend: Any) -> None:
    """`mlflow run` stores and prints an entry point's parameters before it starts. For ours, it gets them masked.

    MLflow has no hook for this, so the function that makes the run is wrapped. The entry point gets the real values.
    """
    if (create := getattr(backend, "get_or_create_run", None)) is None:
        return

    @functools.wraps(create)
    def create_masked(*args: Any, **kwargs: Any) -> Any:
        from mlflow_bench.redaction import redact_value

        call = inspect.signature(create).bind(*args, **kwargs).arguments
        entry = backend.load_project(call["work_dir"]).get_entry_point(call["entry_point"])
        if entry and "mlflow_bench/project.py" in entry.command:
            call["parameters"] = redact_value("", call["parameters"])
            logging.getLogger(backend.__name__).addFilter(_mask_record)
        return create(**call)

    backend.get_or_create_run = create_masked


def _mask_record(record: logging.LogRecord) -> bool:
    from mlflow_bench.redaction import redact

    record.msg, record.args = redact(record.getMessage()), ()
    return True


def _interpreter() -> dict[str, str]:
    import platform

    return {"python": platform.python_version()}


def _packages() -> dict[str, str]:
    from mlflow_bench.store.defaults import TAGGED_PACKAGES
    from mlflow_bench.worker.environment import packages

    return {f"package.{name}": version for name, version in packages().items() if name in TAGGED_PACKAGES}


def _host() -> dict[str, str]:
    from mlflow_bench.probes import host

    return {name: value for name, value in host.facts().items() if name != "user"}


def _nvidia_cards(folder: str = "/proc/driver/nvidia") -> dict[str, str]:
    """From the driver's files. Starting NVML can take seconds, and would leave it open in a process that may fork."""
    import re

    version = re.search(r"Kernel Module.*?\s(\d+\.[\d.]+)", Path(folder, "version").read_text())
    found = {}
    for index, path in enumerate(sorted(Path(folder).glob("gpus/*/information"))):
        if model := re.search(r"^Model:\s*(.+)", path.read_text(), re.MULTILINE):
            found[f"accelerator.{index}.name"] = model[1].strip()
        if version:
            found[f"accelerator.{index}.driver"] = version[1]
    return found


def _backend_problem(arguments: Sequence[str]) -> str | None:
    """MLflow reads `--backend-config` before it loads any backend, and shows a traceback for a bad one."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-b", "--backend")
    parser.add_argument("-c", "--backend-config")
    options, _ = parser.parse_known_args(arguments)
    given = options.backend_config
    if options.backend != "bench-slurm" or given is None:
        return None
    try:
        config = json.loads(Path(given).read_text(encoding="utf-8") if given.endswith(".json") else given)
    except OSError as error:
        return f"cannot read {given}: {error.strerror}; check the path"
    except ValueError as error:
        if not given.endswith(".json"):
            return f"--backend-config must be a file that ends in .json, or JSON such as '{_EXAMPLE}'"
        if isinstance(error, UnicodeError) or "BOM" in str(error):
            return f"MLflow reads {given} only as UTF-8 without a BOM; give it as -P slurm={given} instead"
        return f"{given} is not valid JSON ({error}); write it as {_EXAMPLE}"
    return None if isinstance(config, dict) else f"--backend-config must hold one object, such as {_EXAMPLE}"
