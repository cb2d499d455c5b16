"""Which names a workload may give to stages and values, so that MLflow takes them and no key collides."""

from __future__ import annotations

import re
from functools import cache

from mlflow_bench.errors import Refusal

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_STAGES = {"step", "time", "ttft", "tpot", "untimed", "rank_spread", "energy", "peak", "idle", "estimated"}
_TAGS = {"schema", "id", "role", "workload", "variant", "case", "status", "reason", "verdict", "gate", "warnings"}
_TAGS |= {"fingerprint", "memory", "energy", "uploaded"}
_VALUES = re.compile(
    r"(step|time|rank_spread)_ms|(.+_)?tokens_per_s|(.+_)?peak_(memory|rss|reserved)_mib|final_loss|nan_count|mfu"
    r"|tflops_per_s|cpu_s(_per_step)?|(.+_)?energy_j(_per_(step|token))?|(.+_)?power_w|.+_(sd|median|min|max|p\d\d)"
)


def is_work(name: str) -> bool:
    """Whether a logged value adds up, within a step and over ranks."""
    return name in ("tokens", "flops") or name.endswith("_tokens")


def check_fact(name: str) -> None:
    check_name(name)
    if name in _TAGS:
        raise Refusal(f"a fact named {name!r} would replace the harness's own tag bench.{name}; rename it")


@cache
def check_name(name: str) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise Refusal(f"{name!r} cannot be logged; use a letter, then up to 63 letters, digits or underscores")


@cache
def check_stage(name: str) -> None:
    check_name(name)
    if name.lower() in _STAGES:
        raise Refusal(f"a stage named {name!r} would collide with the harness's own keys; rename it")


@cache
def check_value(name: str) -> None:
    check_name(name)
    if _VALUES.fullmatch(name.lower()):
        raise Refusal(f"a value named {name!r} would collide with a key that the harness derives; rename it")
