"""Keeping passwords and tokens out of everything that is stored or printed."""

import os
import re
from typing import Any
from urllib.parse import unquote

MASK = "***"
_WORDS = r"(?:secret|passw(?:or)?d|credentials?|(?:api|access|secret|private)[_-]?key)"
# A parameter named `eos_token` holds no secret, but a variable named `HF_TOKEN` does.
_PARAMETER = rf"(?:(?:\w+[_-])*(?:{_WORDS}|(?:hf|hub|api|auth|access|tracking|github)[_-]token)|token)"
_VARIABLE = re.compile(rf"(^|_)({_WORDS}|token|key)$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(?<=://)([^\s/:@]*:)([^\s/]+)(?=@)")
_URL_USER = re.compile(r"(?:(?<=https://)|(?<=http://))[^\s/:@]+(?=(?::(?:x-oauth-basic)?)?@)")
_ASSIGNMENT = re.compile(rf"((?:(?<![\w-])--|[?&]){_PARAMETER}(?:=|[ \t]+)['\"]?)[^\s&'\"]+", re.IGNORECASE)
_KNOWN_TOKEN = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|(?:github_pat_|glpat-)[\w-]{20,}|sk-[\w-]{20,}|dapi[0-9a-f]{32})"
)
_SHORTEST = 6  # Masking every `1` or `true` would destroy the text and protect nothing.
_COMMON_WORDS = {"mlflow", "postgres", "password", "secret", "default", "changeme"}
_PLACES = ("uri", "folder")
_remembered: set[str] = set()


def looks_secret(name: str, value: object) -> bool:
    if not isinstance(value, str) or not value:
        return False
    return bool(re.fullmatch(_PARAMETER, name, re.IGNORECASE)) or redact(value) != value


def remember(name: str, value: object) -> None:
    """Mask a secret parameter's value wherever it turns up later."""
    if isinstance(value, str) and re.fullmatch(_PARAMETER, name, re.IGNORECASE):
        _remembered.add(value)


def redact(text: str) -> str:
    return _redact(text, _known_values())


def redact_all(value: Any) -> Any:
    """A JSON value with every text in it redacted."""
    known = _known_values()

    def walk(each: Any, name: str = "") -> Any:
        if isinstance(each, dict):
            return {key: walk(item, str(key)) for key, item in each.items()}
        if isinstance(each, (list, tuple)):
            return [walk(item) for item in each]
        if isinstance(each, str):
            if each and re.fullmatch(_PARAMETER, name, re.IGNORECASE):
                return MASK
            # A place must still be found later, even if a password happens to be part of its name.
            return _redact(each.encode(errors="replace").decode(), [] if name in _PLACES else known)
        return each

    return walk(value)


def _known_values() -> list[str]:
    values = set(_remembered)
    for name, value in os.environ.items():
        if _VARIABLE.search(name) and not value.startswith("/"):
            values.add(value)
        elif "://" in value:
            for _, password in _URL_PASSWORD.findall(value):
                values |= {password, unquote(password)}
    return sorted((value for value in values - _COMMON_WORDS if len(value) >= _SHORTEST), key=len, reverse=True)


def _redact(text: str, known: list[str]) -> str:
    if "://" in text:
        text = _URL_USER.sub(MASK, text)
    for value in known:
        text = text.replace(value, MASK)
    if "://" in text:
        text = _URL_PASSWORD.sub(rf"\1{MASK}", text)
    return _KNOWN_TOKEN.sub(MASK, _ASSIGNMENT.sub(rf"\1{MASK}", text))
