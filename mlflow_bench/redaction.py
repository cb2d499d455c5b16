"""Keeping passwords and tokens out of everything that is stored or printed.

`is_secret` is the one rule, for a variable, a parameter, an option, a header or a field alike. A value that has been
recognised once is remembered, and masked wherever it turns up. Workers use this, so it needs only the standard library.
"""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from mlflow_bench.programs import without_escapes

MASK = "***"

# A name's words are joined by `_` for these: `hubToken`, `--hub-token` and `hub.token` are all `hub_token`.
_CERTAIN = re.compile(
    r"(secret|pass(word|wd|phrase)|_pwd|credentials?|authorization|cookie|connection_string"
    r"|(^|_)(api|access|secret|private|account|license|master|subscription|hf|hub|auth|bearer|refresh|tracking|db"
    r"|amz|goog|github|gitlab|wandb|comet|neptune|openai|anthropic|ngc|databricks)_?(keys?|token|pass|pat|signature))\d*$"
)
_POSSIBLE = re.compile(
    r"(secret|password|credentials?|token|apikey|(^|_)(pass|pat))\d*(_|$)|(^|_)(key|auth|sig|signature)\d*$"
)
# These only say something about a secret, or about a model's tokens.
_HARMLESS = re.compile(
    r"_(file|path|dir|ur[il]|name|d?type|mode|ids?|count|limit|budget|env|var)$|(^|_)(cache|public)_key"
    r"|(^|_)(eos|bos|eot|pad|unk|sep|cls|mask|stop|start|end|image|special|per|first|next)_token"
)
# A value that stands for no secret, such as `None`, `$HF_TOKEN` or `<|end|>`, and one that looks drawn at random.
_NO_VALUE = re.compile(r"\W*|(?i:none|null|true|false|empty)|\$[A-Z_]+|\$[{(].*|\{\w*\}|<.*>|\[[A-Z]+\]")
_RANDOM = re.compile(r"(?<![a-zA-Z0-9])(?=[a-zA-Z]*(?:\d|[a-z][A-Z]{2}[a-z]))(?=\d*[a-zA-Z])[a-zA-Z0-9]{12}")
_NUMBERS = re.compile(r"[\d.,]+(e-?\d+|m?s)?")

# `name=`, `"name": ` or, for an option, `--name ` and `'--name', `.
_NAME = re.compile(
    r"""(?<![\w.-])(?:(?=([\w.-]{1,100}))\1(?:\\?["']\]?)?[ \t]*[=:][ \t]*"""
    r"""|(--?\w[\w.-]{0,100})(?:["'],\s*(?=["'])|(?:[ \t]|\\\n)+))"""
)
_SCHEME = r"(?:(?:Bearer|Basic|Token|(?:Api-?)?Key|Negotiate)[ ]+)?"
_VALUE = re.compile(
    rf"""(?:\[(?=\\?["'])|b(?=["']))?
    (?:(?P<quote>\\?["']){_SCHEME}(?P<quoted>(?:\\.|[^\\\n])*?)(?P=quote)
    |\\?["']?{_SCHEME}(?!--)(?P<bare>(?:[^\s"'\\,;&]|[,;&](?![\w.-]+=|[-\s"']|$))+))""",
    re.VERBOSE | re.IGNORECASE,
)
# vLLM's `--api-key` takes several keys, and a list or a header of cookies holds several too.
_NEXT_VALUE = re.compile(r"""(?:["']?[ ,]+["']?|; [\w.-]+=)(?!-)([\w+-]{12,200}=*)(?![^\s"',;\]])""")
# Secrets that are known by their form or their place. The last group is the secret.
_FORMS = [
    re.compile(each)
    for each in (
        r"https?://([^\s/:@]+)(?::(?:x-oauth-basic)?)?@",
        # A password may hold a slash, but `host:5000/a@b` has none.
        r"://[^\s/:@\[]*:([^\s/]{1,256}|(?!\d+/)[^\s@'\"]{1,256})@",
        r"(?<!\S)(?:-u|--user)[ =]['\"]?[a-zA-Z][\w.@-]*:([^\s/'\"][^\s'\"]*)",
        r"Bearer ([\w.~+/=-]{16,})",
        r"login ([0-9a-f]{40})\b",
        r";\s?(?i:pwd)=([^\s;'\"/][^\s;'\"]*)",
        r"hooks\.slack\.com/services/([\w/]+)",
        r"-----BEGIN [A-Z ]*PRIVATE KEY-----([\w\s+/=\\:,]+)",
        r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|dapi[0-9a-f]{32}|AIza[\w-]{35}"
        r"|(?:github_pat_|glpat-|nvapi-|xox[abp]-|wandb_v1_|gsk_)[\w-]{20,}"
        r"|sk-[\w-]{0,100}[A-Za-z0-9]{20}[\w-]*|eyJ[\w-]{10,1000}\.eyJ[\w-]{10,}\.[\w-]+)",
    )
]
_SHORTEST = 6  # Masking every `1` or `abc` would destroy the text and protect nothing.
_COMMON_WORDS = {"mlflow", "postgres", "password", "secret", "default", "changeme", "enabled", "disabled"}
_MOST_LEARNED = 200  # From a program's output, which may have a new key on every line.
_BLOCK_BYTES = 4 * 2**20

# The fields of a journal's events that tell things apart, or are its own words. They are never masked.
_NAMES = re.compile(
    r"event|name|preset|label|minus|workload|id|run_id|adopt|experiment_\w+|workspace|status|state|clock|memory_source"
    r"|chosen|left_at_default|fingerprint_ignores|code_digest|packages|metrics"
)
# These must still mean the same later, even if a password happens to be part of them.
_PLACES = re.compile(
    r"uri|folder|repository|output|host|user|cpu|version|git_commit|model_revision|data_digest"
    r"|schedule|device|sensors|margin|gate|run_name"
)
_SENTENCES = ("reason", "message", "problem", "limit", "warnings")
# Inside these, the keys are the user's, and say nothing about their values.
_USERS_OWN = ("params", "values", "rows")
_FACTS = ("facts", "provenance")
_remembered: set[str] = set()


def is_secret(name: str, value: str, *, given: bool = True) -> bool:
    """`given` says that the user named the value, where a program's output may also have a `token` of text."""
    words = _words(name)
    if words is None or _NO_VALUE.fullmatch(value) or MASK in value:
        return False
    if value.startswith(("/", "./", "~/")) and os.path.exists(os.path.expanduser(value)):
        return False  # An AWS key may begin with a slash too.
    if _CERTAIN.search(words) or (given and words in ("token", "sig", "signature")):
        return True
    return bool(_RANDOM.search(value)) or (name.isupper() and len(value) >= _SHORTEST and not _NUMBERS.fullmatch(value))


def remember(name: str, value: object) -> None:
    """Mask the secrets in what the user gave, a parameter or a command line, wherever they turn up later."""
    if isinstance(value, dict):
        for key, each in value.items():
            remember(str(key), each)
    elif isinstance(value, (list, tuple)):
        for own_name, each in _named_items(name, value):
            remember(own_name, each)
    elif isinstance(value, str):
        _remembered.update([value] if is_secret(name, value) else [value[start:end] for start, end in _in_text(value)])


def secrets_known() -> bool:
    return bool(_remembered)


def looks_secret(name: str, value: object) -> bool:
    return isinstance(value, str) and bool(value) and redact_value(name, value) != value


def redact(text: str) -> str:
    """Free text, such as a message or a program's output. It loses its escape codes too."""
    return _masked(without_escapes(text))


def redact_value(name: str, value: Any) -> Any:
    """A user's parameter."""
    remember(name, value)
    return _walk(value, name, "params", _known_values())


def redact_all(value: Any) -> Any:
    """An event, or part of one, with its free text redacted."""
    count = len(_remembered)
    redacted = _walk(value, "", "", _known_values())
    # A later field may have shown that an earlier one holds a secret.
    return redacted if len(_remembered) == count else _walk(value, "", "", _known_values())


def copy_redacted(source: Path, target: Path) -> None:
    """Copy a file. If it is text, its secrets are masked, and every other byte stays."""
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        with source.open("rb") as original, partial.open("wb") as copy:
            is_text = b"\0" not in original.peek(1)
            while block := original.read(_BLOCK_BYTES) + original.readline(_BLOCK_BYTES):
                copy.write(os.fsencode(_masked(os.fsdecode(block))) if is_text else block)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@lru_cache(maxsize=4096)
def _words(name: str) -> str | None:
    """None if no value under this name is a secret."""
    if name.startswith("file."):  # The provenance of a file, such as `token_utils.py`, is its digest.
        return None
    words = re.sub(r"[\W_]+|(?<=[a-z0-9])(?=[A-Z])", "_", name).strip("_").lower()
    return words if (_CERTAIN.search(words) or _POSSIBLE.search(words)) and not _HARMLESS.search(words) else None


def _named_items(name: str, items: Any) -> Iterator[tuple[str, Any]]:
    """In a command line, a word is named by the option before it."""
    option = None
    for each in items:
        is_option = isinstance(each, str) and each.startswith("--")
        yield option if option and not is_option else name, each
        option = each if isinstance(each, str) and re.fullmatch(r"--?\w[\w.-]*", each) else None


def _in_text(text: str) -> list[tuple[int, int]]:
    """The start and end of each secret that the text itself gives away."""
    spans = [found.span(1) for form in _FORMS for found in form.finditer(text)]
    end = 0
    for named in _NAME.finditer(text):
        name = named[1] or named[2]
        if named.start() < end or _words(name) is None:
            continue
        given = name.startswith("-") or text[named.start() - 1 : named.start()] in ("?", "&")
        # Its beginning decides, or a long line of names would be read again for each.
        if is_secret(name, text[slice(*_value_at(text, named.end(), named.end() + 200))], given=given):
            start, end = _value_at(text, named.end(), len(text))
            spans.append((start, end))
            while (more := _NEXT_VALUE.match(text, end)) and _RANDOM.search(more[1]):
                spans.append(more.span(1))
                end = more.end()
    return spans


def _value_at(text: str, start: int, end: int) -> tuple[int, int]:
    if not (found := _VALUE.match(text, start, end)):
        return start, start
    if (bare := found["bare"]) is None:
        return found.span("quoted")
    # It may be the last thing in a bracket or a sentence.
    return found.start("bare"), found.start("bare") + len(bare if bare[0] in "{[$" else bare.rstrip(")]}."))


def _keep(value: str, *, given: bool) -> None:
    # In `password: incorrect`, a program may only be talking.
    is_word = value.isalpha() and value[1:].islower()
    if given or (not is_word and len(_remembered) < _MOST_LEARNED):
        _remembered.add(value)


def _known_values() -> list[str]:
    values = set(_remembered)
    for name, value in os.environ.items():
        if is_secret(name, value):
            values.add(value.strip())
        elif "://" in value:
            values.update(value[start:end] for start, end in _in_text(value))
    return _spellings(frozenset(values))


@lru_cache(maxsize=8)
def _spellings(values: frozenset[str]) -> list[str]:
    """Also as they stand in Python's output, in JSON, in a shell's quotes and in a URL. The longest come first."""
    plain = {each for value in values for each in (value, unquote(value))} - _COMMON_WORDS
    spelled = {
        each
        for value in plain
        if len(value) >= _SHORTEST
        for each in (
            value,
            repr(value)[1:-1],
            json.dumps(value)[1:-1],
            shlex.quote(f" {value}")[2:-1],
            quote(value.encode(errors="replace"), safe=""),
        )
    }
    return sorted(spelled, key=len, reverse=True)


def _masked(text: str, known: list[str] | None = None) -> str:
    """With `known`, what this text gives away is masked only where it does."""
    spans = _in_text(text)
    for start, end in spans:
        _keep(text[start:end], given=False)
    for value in _known_values() if known is None else known:
        spans += [found.span() for found in re.finditer(re.escape(value), text)] if value in text else []
    parts, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            parts += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*parts, text[done:]])


def _walk(value: Any, name: str, within: str, known: list[str]) -> Any:
    if not within and _NAMES.fullmatch(name):
        return value
    if isinstance(value, dict):
        within = within or (name if name in (*_USERS_OWN, *_FACTS) else "")
        return {key: _walk(each, str(key), within, known) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_walk(each, own_name, within, known) for own_name, each in _named_items(name, value)]
    if not isinstance(value, str) or not value:
        return value
    if is_secret(name, value, given=within != "rows"):
        _keep(value, given=within != "rows")
        return MASK
    text = value.encode(errors="replace").decode()
    if not within and name in _SENTENCES:
        text = without_escapes(text)
    return _masked(text, [] if within not in _USERS_OWN and _PLACES.fullmatch(name) else known)
