"""Reading prompts from a text file (one prompt) or from JSON (any number)."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlflow_bench import Refusal
from mlflow_bench.workloads.shared.text import read_text_file

Messages = list[dict[str, Any]]
Prompt = str | Messages

_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_TEXT_SUFFIXES = {".txt", ".text", ".md", ".prompt", ""}
_KEYS = ("messages", "prompt", "text")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_EXAMPLE = '{"prompt": "..."}'
# Files that were joined end to end keep a byte order mark at each seam.
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")


def read_prompts(path: Path) -> list[Prompt]:
    # Notepad saves prompts.jsonl as prompts.jsonl.txt.
    is_json = bool(_JSON_SUFFIXES & {suffix.lower() for suffix in path.suffixes[-2:]})
    if not is_json and path.suffix.lower() not in _TEXT_SUFFIXES:
        raise Refusal(f"cannot tell the format of {path}; give a .txt file (one prompt) or .jsonl (one a line)")
    text = read_text_file(path)
    if is_json:
        prompts = [_prompt(value, where) for value, where in _values(text, path)]
    else:
        # Editors add and drop blank lines at the ends, which would change the tokens.
        lines = text.rstrip().split("\n")
        first = next((number for number, line in enumerate(lines) if line.strip()), None)
        prompts = [] if first is None else ["\n".join(lines[first:])]
    if not prompts:
        raise Refusal(f"the prompt file {path} is empty; put a prompt in it")
    return prompts


def _values(text: str, path: Path) -> Iterator[tuple[Any, str]]:
    """JSON values one after another, however they are laid out. An array is a list of prompts."""
    decoder, position, line, counted = json.JSONDecoder(), 0, 1, 0
    while (gap := _BETWEEN_VALUES.match(text, position)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        where = f"{path}, line {line}"
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too large")
            raise Refusal(f"{where}: not JSON ({reason}); write each line as {_EXAMPLE}") from None
        if isinstance(value, list):
            yield from ((item, f"{where}, item {number}") for number, item in enumerate(value, 1))
        else:
            yield value, where


def _prompt(value: Any, where: str) -> Prompt:
    key = "prompt"
    if isinstance(value, dict):
        row = _tidy_keys(value)
        key = next((name for name in _KEYS if row.get(name) is not None), "")
        if not key:
            raise Refusal(f"{where}: there is no prompt, text or messages; write each line as {_EXAMPLE}")
        value = row[key]
    if key == "messages" or (isinstance(value, list) and value and isinstance(value[0], dict)):
        return _messages(value, where)
    if not isinstance(value, str):
        raise Refusal(f"{where}: the prompt must be text, not {json.dumps(value)[:40]}; write it as {_EXAMPLE}")
    if not value.strip():
        raise Refusal(f"{where}: the prompt is empty; fill it in, or remove the line")
    return _checked(value, where)


def _messages(value: Any, where: str) -> Messages:
    turns = [_tidy_keys(turn) if isinstance(turn, dict) else {} for turn in value] if isinstance(value, list) else [{}]
    if not all(isinstance(turn.get(key), str) for turn in turns for key in ("role", "content")):
        raise Refusal(f'{where}: messages must be a list of {{"role": "user", "content": "..."}}')
    if not _checked("".join(turn["content"] for turn in turns), where).strip():
        raise Refusal(f"{where}: the messages are empty; fill them in, or remove the line")
    turns = [turn | {"role": turn["role"].strip().lower()} for turn in turns]
    # Many templates drop a turn whose role they do not know, without a word.
    if unknown := [turn["role"] for turn in turns if turn["role"] not in _ROLES]:
        raise Refusal(f"{where}: the role {unknown[0][:40]!r} is unknown; choose from {', '.join(_ROLES)}")
    return turns


def _tidy_keys(row: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in row.items()}


def _checked(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise Refusal(f"{where}: the text has half of a surrogate pair (a lone \\ud...); remove it") from None
    return text
