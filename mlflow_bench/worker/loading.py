"""Finding the workload that a target names: `package.module:name` or `/path/file.py[:name]`."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import shlex
import sys
from pathlib import Path
from types import ModuleType

from mlflow_bench.errors import Refusal, suggest
from mlflow_bench.worker import checkout
from mlflow_bench.worker.definition import Workload

_NOT_USERS = (os.path.dirname(os.__file__) + os.sep, str(Path(__file__).parents[1]) + os.sep)


def split_target(target: str) -> tuple[str, str]:
    """The file or module, and the workload's name in it (empty if none is given)."""
    source, colon, name = target.rpartition(":")
    return (source, name) if colon and not target.lower().endswith(".py") else (target, "")


def search_path(target: str) -> list[str]:
    """What loading it puts in front of `sys.path`."""
    source = split_target(target)[0]
    return [str(Path(source).parent)] if source.lower().endswith(".py") else []


@functools.cache
def is_users(file: str) -> bool:
    """Whether Python code is the user's own: not the standard library, an installed package or this one."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    # Compilers write modules into caches of their own.
    return not (is_installed or file.startswith((*_NOT_USERS, "<")) or "/torchinductor_" in file)


def no_workload_fixes(source: str) -> str:
    as_it_is = f"mlflow-bench run script --script {shlex.quote(source)}"
    return f"put @mlflow_bench.workload on a function, or time the file as it is with `{as_it_is}`"


def load(target: str) -> Workload:
    source, name = split_target(target)
    module = _import_file(Path(source)) if source.lower().endswith(".py") else importlib.import_module(source)
    found = {key: value for key, value in vars(module).items() if isinstance(value, Workload)}
    if not found:
        raise Refusal(f"{source} has no workload; {no_workload_fixes(source)}")
    if name:
        by_name = {each.name: each for each in found.values()} | found
        if name not in by_name:
            raise Refusal(f"{source} has no workload {name!r}; {suggest(name, by_name)}")
        return by_name[name]
    own = [each for each in found.values() if each.function.__module__ == module.__name__] or list(found.values())
    if len(own) > 1:
        names = ", ".join(each.name for each in own)
        raise Refusal(f"{source} has several workloads ({names}); name one, as {Path(source).name}:{own[0].name}")
    return own[0]


def _import_file(path: Path) -> ModuleType:
    """Import a file as `python file.py` would see it: with its neighbours importable."""
    name = path.stem if path.stem not in sys.modules else f"_workload_{path.stem}"
    # A benchmark that is newer than the commit still measures that commit's code.
    theirs = commit.counterpart(path) if (commit := checkout.active()) else None
    spec = importlib.util.spec_from_file_location(name, theirs if theirs and theirs.is_file() else path)
    if spec is None or spec.loader is None:
        raise Refusal(f"{path} cannot be imported; a workload's file name must end in .py")
    module = importlib.util.module_from_spec(spec)
    sys.path[:0] = search_path(str(path))
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module
