"""The workload's parameters."""

from __future__ import annotations

import importlib.util
import os
import re
from dataclasses import dataclass
from importlib.machinery import PathFinder

from mlflow_bench import Refusal, param
from mlflow_bench.workloads.shared.programs import split_words, variables


@dataclass(frozen=True)
class Config:
    # The fingerprint has the file's place in its repository, however the path was spelt.
    script: str | None = param(None, "the Python file to run, as in `python FILE`", fingerprint=False)
    module: str | None = param(None, "a module to run instead, as in `python -m MODULE`")
    args: str = param("", "the script's arguments, quoted as for a shell; you can also give them after --")
    extra_args: str | None = param(None, "more arguments, which come after args; use this one with vary")
    env: str | None = param(None, "environment variables, such as 'OMP_NUM_THREADS=4 MALLOC_ARENA_MAX=1'")
    step_at: str | None = param(
        None, "a function that is called once per step, as module:function; not needed with a torch optimizer"
    )
    tokens_per_step: int | None = param(
        None, "tokens in one step, over all ranks; by default counted from the model's input", minimum=1
    )
    stages: bool = param(
        True, "time fetch, forward, backward and optimizer separately; on a GPU they then cannot overlap"
    )

    def __post_init__(self) -> None:
        if bool(self.script) == bool(self.module):
            raise Refusal("give either --script train.py or --module package.train")
        if self.module and not all(part.isidentifier() for part in self.module.split(".")):
            raise Refusal(f"module must be a name such as package.train, not {self.module!r}; its arguments go in args")
        if self.step_at and not re.fullmatch(r"[^:]+:\w+(\.\w+)*", self.step_at):
            raise Refusal(f"step_at got {self.step_at!r}; write it as module:function, such as train:train_step")
        variables(self.env)
        self.arguments()

    def code(self) -> str:
        """The script's file. An installed module is no code of the user's, so the current folder stands for it."""
        if self.script:
            return os.path.expanduser(self.script)
        top = str(self.module).partition(".")[0]
        spec = PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top)
        found = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
        return found if found and not re.search(r"/(site|dist)-packages/", found) else "."

    def arguments(self) -> list[str]:
        return split_words(self.args, "args") + split_words(self.extra_args, "extra_args")
