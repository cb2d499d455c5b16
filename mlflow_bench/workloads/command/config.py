"""The workload's parameters."""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass
from typing import Literal

from mlflow_bench import Refusal, param
from mlflow_bench.workloads.shared.programs import split_words, variables

_SHELL_OPERATORS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1", "&>"}
_SCRIPTS = (".py", ".sh", ".js", ".jl")


@dataclass(frozen=True)
class Config:
    cmd: str = param("", "the program and its arguments, quoted as for a shell; you can also give it after --")
    env: str | None = param(None, "environment variables, such as 'OMP_NUM_THREADS=4 MALLOC_ARENA_MAX=1'")
    reads: Literal["none", "json", "llama-bench", "vllm", "sglang", "aiperf"] = param(
        "none", "also log the program's own numbers, from JSON in this format"
    )
    result_file: str | None = param(
        None, "the JSON file with those numbers, if cmd does not name it; * matches any text"
    )
    fresh_prompts: bool = param(
        False, "say that no run of a load tool can meet a warm prefix cache", fingerprint="unless_default"
    )
    build: str | None = param(
        None, "a shell command that builds the program, once for each git_ref", fingerprint="unless_default"
    )

    def __post_init__(self) -> None:
        if not self.words():
            raise Refusal("give a command, as --cmd './program --fast', or several with --vary 'cmd=./old,./new'")
        if found := _SHELL_OPERATORS & set(self._words_as_written()):
            raise Refusal(f"cmd has {min(found)!r}, and no shell runs it; write it as sh -c '...', or quote that word")
        if self.result_file and self.reads == "none":
            raise Refusal("result_file has no effect without reads; add reads=json, or leave it out")
        variables(self.env)

    def words(self) -> list[str]:
        words = split_words(self.cmd, "cmd")
        return [*map(os.path.expanduser, words[:1]), *words[1:]]

    def code(self) -> str:
        """The script that the command runs, or a program that was built here, or else the current folder."""
        program, *arguments = self.words()
        scripts = [each for each in (program, *arguments) if each.endswith(_SCRIPTS) and os.path.isfile(each)]
        is_local = os.sep in program and not (os.path.isabs(program) or os.path.islink(program))
        return scripts[0] if scripts else program if is_local else "."

    def _words_as_written(self) -> list[str]:
        try:
            return shlex.split(self.cmd, posix=False)
        except ValueError:  # Escaped quotes confuse this mode.
            return []
