"""What the `prepare` hook is given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from mlflow_bench.worker.channel import Channel
from mlflow_bench.worker.recorder import Recorder

C = TypeVar("C")


class Variant(Recorder, Generic[C]):
    """One variant of the case that is being prepared.

    Attributes:
        name: The variant's name.
        config: Its parameters.
        named: The user asked for it, so refuse it if it cannot run, and do not skip it.
    """

    def __init__(self, channel: Channel, job: Mapping[str, Any], config: C) -> None:
        super().__init__(partial(channel.emit, variant=job["id"]), job["settings"], job["artifacts"])
        self.name: str = job["name"]
        self.named: bool = job["named"]
        self.config = config

    def share(self, **values: Any) -> None:
        """Hand JSON values to this variant's trials, which find them in `trial.prepared`."""
        self._emit("share", values=values)

    def skip(self, reason: str) -> None:
        """Run no trial of this variant, and list it as skipped."""
        self._emit("skip", reason=str(reason))

    def finish(self) -> None:
        """Run no trial of this variant, because preparing it (a build, say) was all that was asked."""
        self._emit("finish")


@dataclass(frozen=True)
class Case(Generic[C]):
    """Attributes:
    variants: Those that run under this interpreter. With several, the hook runs once under each.
    folder: Shared by all variants of the case, whatever their interpreter; removed at the end.
    cache: Kept between benchmarks, for what is slow to build.
    """

    variants: tuple[Variant[C], ...]
    folder: Path
    cache: Path
