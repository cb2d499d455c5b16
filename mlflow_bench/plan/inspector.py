"""Asks a worker about a workload, so that the runner never imports one, or its framework."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from types import TracebackType
from typing import Any

from mlflow_bench.errors import Refusal
from mlflow_bench.plan.model import Parameter, WorkloadSpec
from mlflow_bench.programs import ProgramError
from mlflow_bench.record.worker_jobs import InspectJob
from mlflow_bench.worker.channel import BOOT, Link
from mlflow_bench.worker.definition import Asked

_PATIENCE_S = 300


class ImportFailure(Refusal):
    """The workload's file raised when it was imported; another interpreter may do better."""


def find_interpreter(python: str) -> str:
    """An absolute path. Links are not followed: a virtual environment's `python` is one."""
    path = os.path.expanduser(python)
    found = shutil.which(os.path.join(path, "bin", "python")) or shutil.which(path)
    if not found:
        raise Refusal(f"python={python} is no executable; give an interpreter's path, such as env/bin/python")
    return os.path.abspath(found)


class Inspector:
    def __init__(self, python: str | None = None, variables: Mapping[str, str] | None = None) -> None:
        self.python = python or sys.executable
        self._link = Link(InspectJob())
        self._output = self._link.folder / "output"
        try:
            with self._output.open("wb") as output:
                self._process = subprocess.Popen(
                    [self.python, BOOT, self._link.folder],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env={**os.environ, **(variables or {})},
                )
        except OSError as error:
            self._link.close()
            raise Refusal(f"cannot start {self.python}: {error.strerror}; give a Python interpreter") from None

    def __enter__(self) -> "Inspector":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._process.kill()
        self._process.wait()
        self._link.close()

    def describe(self, target: str) -> WorkloadSpec:
        found = self._ask(do="describe", target=target)
        found["parameters"] = {each["name"]: Parameter(**each) for each in found["parameters"]}
        return WorkloadSpec(target=target, **found)

    def translate(self, target: str, options: dict[str, str]) -> dict[str, str]:
        return dict(self._ask(do="translate", target=target, options=options))

    def check(self, target: str, params: dict[str, Any]) -> None:
        """Let the workload's config refuse these values."""
        self._ask(do="check", target=target, params=params)

    def preload(self, target: str, params: dict[str, Any]) -> tuple[str, ...]:
        return tuple(self._ask(do="preload", target=target, params=params))

    def gpu_defaults(self, target: str, params: dict[str, Any], device: str) -> dict[str, Any]:
        """Empty unless this variant would run on a GPU."""
        return dict(self._ask(do="gpu_defaults", target=target, params=params, device=device))

    def environment(self, target: str, params: dict[str, Any]) -> dict[str, str]:
        return dict(self._ask(do="environment", target=target, params=params) or {})

    def user_code(self, target: str, params: dict[str, Any]) -> str | None:
        found = self._ask(do="user_code", target=target, params=params)
        return os.path.abspath(found) if found else None

    def adapt(self, target: str, params: dict[str, Any], asked: Asked) -> dict[str, dict[str, Any]]:
        """The default `settings` and the `metrics` that go with these values."""
        return dict(self._ask(do="adapt", target=target, params=params, **vars(asked)))

    def missing(self, modules: list[str]) -> list[str]:
        return list(self._ask(do="missing", modules=modules))

    def packages(self) -> dict[str, str]:
        return dict(self._ask(do="packages"))

    def _ask(self, **question: Any) -> Any:
        self._await()
        self._link.answer(question)
        reply = self._await()
        if "error" not in reply:
            return reply["value"]
        if reply["refused"]:
            raise Refusal(reply["error"])
        if question["do"] == "describe":
            raise ImportFailure(f"cannot import {question['target']} under {self.python}: {reply['error']}")
        raise Refusal(f"the workload rejects its parameters: {reply['error']}")

    def _await(self) -> dict[str, Any]:
        deadline = time.monotonic() + _PATIENCE_S
        while not self._link.questions:
            self._link.wait(0.1)
            if self._process.poll() is not None:
                who = f"cannot read the workload (check that it is Python 3.10 or newer): {self.python}"
                with self._output.open("rb") as output:
                    raise ProgramError(who, output, self._process.returncode)
            if time.monotonic() > deadline:
                raise Refusal(f"importing the workload took over {_PATIENCE_S} s; move its work into the function")
        return self._link.questions[0]
