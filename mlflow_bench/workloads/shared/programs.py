"""What `script`, `command` and `serve` share: a user's arguments and variables."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from typing import Any

from mlflow_bench import Refusal, Trial, Variant

_NAME = re.compile(r"[A-Za-z_]\w*")


def split_words(text: str | None, name: str) -> list[str]:
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise Refusal(f"cannot split {name} into words ({error}); quote them as for a shell") from None


def variables(text: str | None) -> dict[str, str]:
    """The parameter `env`."""
    found = {}
    for word in split_words(text, "env"):
        name, equals, value = word.partition("=")
        if not (equals and _NAME.fullmatch(name)):
            raise Refusal(f"env got {name!r}; write it as NAME=VALUE, with spaces between variables")
        found[name] = value
    return found


def at_commit(place: Trial | Variant[Any], words: list[str]) -> list[str]:
    """Point the words that name a file by its absolute path, also as --flag=FILE, to the commit's version."""

    def moved(word: str) -> str:
        flag, equals, path = word.partition("=") if not word.startswith("/") else ("", "", word)
        if path.startswith("/") and os.path.isfile(theirs := place.at_commit(path)) and theirs != Path(path):
            return f"{flag}{equals}{theirs}"
        return word

    return [moved(word) for word in words]


def check_threads(variant: Variant[Any], env: str | None) -> None:
    if variant.threads and (named := [name for name in variables(env) if name.endswith("_NUM_THREADS")]):
        raise Refusal(f"threads={variant.threads} and {named[0]} in env set the same thing; keep one")


def isolate_mlflow(trial: Trial, env: str | None) -> None:
    """The program's own MLflow logging goes to a scratch store, unless `env` says where."""
    given = variables(env)
    for name in {"MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME"} - given.keys():
        os.environ.pop(name, None)
    if "MLFLOW_TRACKING_URI" not in given:
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{trial.folder / f'mlflow-{trial.rank}.db'}"
