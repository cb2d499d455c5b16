"""How a parameter's value is written in params, labels and fingerprints."""

import hashlib
from collections.abc import Mapping

_LONG_LABEL = 40
# In provenance, it is followed by the path of a file that a trial read.
FILE_FACT = "file."


def normalize(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def spell(value: object) -> str:
    """A parameter's one canonical spelling."""
    if isinstance(value, (list, tuple)):
        return ",".join(map(spell, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def file_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def case_label(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={spell(value)}" for name, value in values.items())


def shorten_pair(first: str, second: str) -> tuple[str, str]:
    """Two long labels, such as command lines, without the words at both ends that they share."""
    a, b = first.split(" "), second.split(" ")
    if a == b or max(len(first), len(second)) <= _LONG_LABEL:
        return first, second
    start = _shared_words(a, b)
    # A value makes no sense without its flag, and a label that only lacks words still needs one.
    if start and (a[start - 1].startswith("-") or start == min(len(a), len(b))):
        start -= 1
    end = _shared_words(a[start + 1 :][::-1], b[start + 1 :][::-1])
    first, second = (" ".join(["..."] * bool(start) + w[start : len(w) - end] + ["..."] * bool(end)) for w in (a, b))
    return first, second


def _shared_words(a: list[str], b: list[str]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
