"""Reading slurm.json: what to ask Slurm for."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow_bench.errors import Refusal, suggest
from mlflow_bench.record.params import normalize

MAX_BYTES = 2**16
_TEXTS = ("partition", "account", "qos", "constraint", "reservation", "nodelist", "exclude", "gres", "mem")
_KEYS = (*_TEXTS, "time", "gpus_per_node", "setup", "sbatch")
_TIME = r"(\d+-)?\d+(:\d+){0,2}"
_OURS = {
    "nodes": "give the setting nnodes",
    **dict.fromkeys(("ntasks", "ntasks_per_node"), "a node gets one task; give the setting nproc for its ranks"),
    **dict.fromkeys(("exclusive", "oversubscribe"), "every job has its nodes to itself; remove it"),
    **dict.fromkeys(("requeue", "no_requeue"), "`mlflow-bench resume` resubmits jobs; remove it"),
    **dict.fromkeys(
        ("job_name", "output", "error", "array", "chdir", "signal", "export", "wrap", "wait", "clusters", "parsable"),
        "mlflow-bench could not follow its jobs; remove it",
    ),
}


@dataclass(frozen=True)
class SlurmConfig:
    """`options` are sbatch's, with True for a bare flag. `setup` are lines of shell, by the user's wish."""

    path: Path
    options: dict[str, str | bool]
    setup: list[str]


def read_config(name: str) -> SlurmConfig:
    path = Path(name).expanduser()
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}; give slurm the path of a JSON file") from None
    if len(data) > MAX_BYTES:
        raise Refusal(f"{path} is over 64 KiB, the limit for Slurm's options; check the path")
    try:
        return _check(path, json.loads(data, object_pairs_hook=_once_each))
    except json.JSONDecodeError as error:
        raise Refusal(
            f'{path}, line {error.lineno}: not valid JSON ({error.msg}); write it as {{"partition": "gpu"}}'
        ) from None
    except (ValueError, RecursionError):
        raise Refusal(f"{path} is not JSON text; save it as UTF-8") from None
    except Refusal as refusal:
        raise Refusal(f"{path}: {refusal}") from None


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for name, value in pairs:
        key = normalize(name).lstrip("_")
        if key in found:
            raise Refusal(f"{name!r} is set twice; remove one")
        found[key] = value
    return found


def _check(path: Path, given: Any) -> SlurmConfig:
    if not isinstance(given, dict):
        raise Refusal('it must hold one object, such as {"partition": "gpu", "time": 60}')
    for key in given:
        if key not in _KEYS and key not in _OURS:
            raise Refusal(f'unknown key {key!r}; {suggest(key, _KEYS)} (other options of sbatch go under "sbatch")')
    given = {key: value for key, value in given.items() if value is not None}
    setup, more = given.pop("setup", []), given.pop("sbatch", {})
    if not isinstance(setup, list) or not all(isinstance(line, str) for line in setup):
        raise Refusal('setup must be a list of shell commands, such as ["module load cuda"]')
    if not isinstance(more, dict):
        raise Refusal('sbatch must map options to values, such as {"mail-type": "END"}')
    if twice := sorted(given.keys() & more.keys()):
        raise Refusal(f"{twice[0]!r} is set twice; remove one")
    options = {key: _option(key, value) for key, value in (given | more).items() if value is not None}
    return SlurmConfig(path, options, setup)


def _option(key: str, value: Any) -> str | bool:
    if key in _OURS:
        raise Refusal(f"{key} cannot be set: {_OURS[key]}")
    if not re.fullmatch(r"[a-z][a-z_]+", key):
        raise Refusal(f"{key!r} is no option of sbatch; give its long name, such as mail-type")
    shown = json.dumps(value)
    if key in _TEXTS and not isinstance(value, str):
        raise Refusal(f"{key} must be text, and is {shown}; put one value in double quotes")
    if key == "time" and not re.fullmatch(_TIME, str(value)):
        raise Refusal(f'time must be minutes or [days-]hours:minutes:seconds, and is {shown}; write 90 or "1:30:00"')
    if key == "gpus_per_node" and not re.fullmatch(r"([\w.-]+:)?\d+", str(value)):
        raise Refusal(f'gpus_per_node must be a count, and is {shown}; write 8 or "h100:8"')
    if value is True:
        return True
    if type(value) not in (str, int):
        raise Refusal(f"{key} must be text, a whole number or true, and is {shown}; change or remove it")
    # A line break would end the #SBATCH comment and begin a command, and sbatch drops backslashes.
    if not (text := str(value).strip()) or not text.isprintable() or "\\" in text:
        raise Refusal(f"{key} must be one line of text without backslashes, and is {shown}; change or remove it")
    return text
