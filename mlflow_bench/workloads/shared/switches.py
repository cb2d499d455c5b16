"""Reading an on-or-off option in a workload's `translate`, where values are still text."""

from __future__ import annotations

from mlflow_bench import Refusal

_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def is_on(name: str, text: str, hint: str = "") -> bool:
    if (word := text.strip().lower()) not in _WORDS:
        raise Refusal(f"{name} must be true or false, not {text!r}{hint}")
    return _WORDS[word]
