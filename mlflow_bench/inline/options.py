"""What `track` was told, checked."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow_bench.errors import Refusal
from mlflow_bench.plan import values
from mlflow_bench.plan.options import RawValue
from mlflow_bench.plan.vocabulary import SETTINGS, TRIAL_SETTINGS
from mlflow_bench.record.settings import Settings

_LONGEST_NAME = 200


@dataclass(frozen=True)
class TrackOptions:
    """`steps` is None where the user gave none. `caller` is the file whose commit is recorded."""

    name: str
    variant: str
    warmup: int
    steps: int | None
    params: Mapping[str, object]
    settings: Settings
    wait_s: float
    caller: str


def check(
    name: str, variant: str, warmup: int, steps: int | None, params: Any, wait: float, **settings: Any
) -> TrackOptions:
    for what, text in (("name", name), ("variant", variant)):
        if not (isinstance(text, str) and text.strip() and len(text) <= _LONGEST_NAME):
            raise Refusal(f"track's {what} must be text of 1 to {_LONGEST_NAME} characters, not {text!r:.80}")
    if params is not None and not isinstance(params, Mapping):
        raise Refusal(f"track's params must be a mapping, not {type(params).__name__}; try params=vars(...)")
    if not (isinstance(wait, (int, float)) and 0 <= wait <= 86_400):
        raise Refusal(f"track's wait must be 0 to 86,400 seconds, not {wait!r}")

    def typed(setting: str, value: object) -> Any:
        return values.coerce((SETTINGS | TRIAL_SETTINGS)[setting], RawValue(value, "track"))

    return TrackOptions(
        name=name.strip(),
        variant=variant.strip(),
        warmup=typed("warmup", warmup),
        steps=None if steps is None else typed("steps", steps),
        params={str(key): value for key, value in (params or {}).items()},
        settings=Settings(rounds=1, **{setting: typed(setting, value) for setting, value in settings.items()}),
        wait_s=wait,
        caller=_caller(),
    )


def _caller() -> str:
    """A notebook's cell has no file, so it stands for an uncommitted one in the current folder."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("mlflow_bench.inline."):
        frame = frame.f_back
    return str((frame and frame.f_globals.get("__file__")) or Path("notebook").absolute())
