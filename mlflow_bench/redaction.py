"""Keeping passwords and tokens out of everything that is stored or printed."""

import os
import re
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"
_WORDS = r"(?:secret|pass(?:word|wd|phrase)|credentials?|(?:api|access|secret|private)[_-]?key)"
# A parameter named `eos_token` holds no secret, but a variable named `HF_TOKEN` does.
_PARAMETER = rf"(?:(?:\w+[_-])*(?:{_WORDS}|(?:hf|hub|api|auth|access|tracking|github)[_-]token)|token)"
_VARIABLE = re.compile(
    rf"(?:{_WORDS}|token|connection_string)\d*(?:_|$)|(?:^|_)(?:pass|pat)\d*(?:_|$)|(?:^|_)key\d*$|_pwd$", re.IGNORECASE
)
# These only say something about a secret, or about a model's tokens.
_ABOUT_ONE = re.compile(
    r"_(?:file|path|dir|ur[il]|name|type|id|count|limit|budget)$|(?:^|_)(?:eos|bos|pad|unk|per)_token", re.IGNORECASE
)
# A password may hold a slash, but `host:5000/a@b` has none.
_URL_PASSWORD = re.compile(r"(?<=://)([^\s/:@\[]*:)([^\s/]+|(?!\d+/)[^\s@'\"]+)(?=@)")
_URL_USER = re.compile(r"(?:(?<=https://)|(?<=http://))[^\s/:@]+(?=(?::(?:x-oauth-basic)?)?@)")
_OPTION = re.compile(rf"((?:(?<![\w-])--|[?&]){_PARAMETER}(?:=|[ \t]+)['\"]?)[^\s&'\"]+", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"\b(([A-Z][A-Z0-9_]*)=['\"]?)([^\s,;&'\"]+)")
_HEADER = re.compile(r"(Authorization['\"]?[:=] ?['\"]?(?:Bearer|Basic|Token) )[\w.~+/=-]+", re.IGNORECASE)
_KNOWN_TOKEN = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|(?:github_pat_|glpat-|nvapi-|xox[abp]-)[\w-]{20,}"
    r"|sk-[\w-]{0,100}[A-Za-z0-9]{20}[\w-]*|dapi[0-9a-f]{32}|eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]+)"
)
_SHORTEST = 6  # Masking every `1` or `true` would destroy the text and protect nothing.
_COMMON_WORDS = {"mlflow", "postgres", "password", "secret", "default", "changeme", "enabled", "disabled"}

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
# Inside these, the keys are the user's, and say nothing about their values.
_USERS_OWN = ("params", "values", "rows")
_FACTS = ("facts", "provenance")
_remembered: set[str] = set()


def looks_secret(name: str, value: object) -> bool:
    return isinstance(value, str) and bool(value) and redact_value(name, value) != value


def remember(name: str, value: object) -> None:
    """Mask a secret parameter's value wherever it turns up later. That includes the NAME=value in an `env`."""
    for text in value if isinstance(value, list) else [value]:
        if isinstance(text, str):
            if re.fullmatch(_PARAMETER, name, re.IGNORECASE):
                _remembered.add(text)
            _remembered.update(each[3] for each in _ASSIGNMENT.finditer(text) if _is_secret(each[2], each[3]))


def redact(text: str) -> str:
    return _redact(text, _known_values())


def redact_value(name: str, value: Any) -> Any:
    """A user's parameter."""
    return _walk(value, name, _known_values(), "params")


def redact_all(value: Any) -> Any:
    """An event, or part of one, with its free text redacted."""
    return _walk(value, "", _known_values(), "")


def _walk(value: Any, name: str, known: list[str], within: str) -> Any:
    if not within and _NAMES.fullmatch(name):
        return value
    if isinstance(value, dict):
        within = within or (name if name in (*_USERS_OWN, *_FACTS) else "")
        return {key: _walk(each, str(key), known, within) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_walk(each, name, known, within) for each in value]
    if not isinstance(value, str) or not value:
        return value
    if re.fullmatch(_PARAMETER, name, re.IGNORECASE) or (name.isupper() and _is_secret(name, value)):
        return MASK
    is_place = within not in _USERS_OWN and _PLACES.fullmatch(name)
    return _redact(value.encode(errors="replace").decode(), [] if is_place else known)


def _is_secret(variable: str, value: str) -> bool:
    if len(value) < _SHORTEST or not _VARIABLE.search(variable) or _ABOUT_ONE.search(variable):
        return False
    # An AWS key may begin with a slash too.
    return not (value.startswith("/") and os.path.exists(value))


def _known_values() -> list[str]:
    values = set(_remembered)
    for name, value in os.environ.items():
        if _is_secret(name, value):
            values.add(value.strip())
        if "://" in value:
            for _, password in _URL_PASSWORD.findall(value):
                values |= {password, unquote(password)}
    values = {value for value in values - _COMMON_WORDS if len(value) >= _SHORTEST}
    # Also as Python prints them in a dictionary, and as they stand in a URL.
    spelled = {each for value in values for each in (value, repr(value)[1:-1], quote(os.fsencode(value), safe=""))}
    return sorted(spelled, key=len, reverse=True)


def _redact(text: str, known: list[str]) -> str:
    if "://" in text:
        text = _URL_USER.sub(MASK, text)
    for value in known:
        text = text.replace(value, MASK)
    if "://" in text:
        text = _URL_PASSWORD.sub(rf"\1{MASK}", text)
    text = _ASSIGNMENT.sub(lambda each: each[1] + MASK if _is_secret(each[2], each[3]) else each[0], text)
    return _KNOWN_TOKEN.sub(MASK, _HEADER.sub(rf"\1{MASK}", _OPTION.sub(rf"\1{MASK}", text)))
