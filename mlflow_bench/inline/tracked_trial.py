"""What `track` gives: a workload's Trial, for a loop that we neither own nor may break."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat, TypeVar

from mlflow_bench import redaction
from mlflow_bench.inline.guard import explain
from mlflow_bench.inline.loop import OpenLoop
from mlflow_bench.record.settings import Settings, logged
from mlflow_bench.worker.step import Step
from mlflow_bench.worker.trial import Trial

if TYPE_CHECKING:
    from mlflow_bench.api import BenchmarkResult

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., None])
_END: Any = object()
# What a loop has of a trial's settings, until it has run.
LOOP_SETTINGS = {"steps": 0, "warmup": 0, "device": "auto", "threads": None, "nproc": 1, "python": None}
_OUR_PARAMS = logged(LOOP_SETTINGS | vars(Settings()))


def _forgiving(method: F) -> F:
    """For a method that only puts something on record, so that its failure spoils no figure."""

    @wraps(method)
    def call(self: "TrackedTrial", /, *args: Any, **kwargs: Any) -> None:
        try:
            method(self, *args, **kwargs)
        except Exception as error:
            self._loop.guard.warn(f"trial.{method.__name__}: {explain(error)}")

    return call  # type: ignore[return-value]


class TrackedTrial(Trial):
    """A `Trial` in the user's own process. A mistake in using it is a warning, and never an exception."""

    _loop: OpenLoop
    _benchmark: Path | None = None

    @property
    def result(self) -> "BenchmarkResult | None":
        """Once the block has ended. None on ranks other than 0, and where nothing could be written."""
        from mlflow_bench.api import BenchmarkResult

        return BenchmarkResult.load(self._benchmark) if self._benchmark else None

    def steps(self) -> Iterator[Step]:
        """Warm-up and measured steps; without `track(steps=...)`, steps until you break."""
        while self.more():
            step = self._loop.begin()
            try:
                yield step
                step.end()
            finally:
                self._loop.drop(step)

    def over(self, batches: Iterable[T]) -> Iterator[tuple[Step, T]]:
        """Every batch, with its step. Getting the batch is the stage `fetch`. Call it again for each epoch.

        A step that is left by `break` or an exception is not measured, since its body may not have run.
        """
        source = iter(batches)
        while True:
            step = self._loop.begin()
            try:
                with step.stage("fetch"):
                    batch = next(source, _END)
                if batch is _END:
                    self._loop.take_back(step)
                    return
                yield step, batch
                step.end()
            finally:
                self._loop.drop(step)

    def use_torch(self, *, process_group: bool = True) -> Any:
        device = super().use_torch(process_group=process_group)
        self.effective(seed=self.seed)
        return device

    def use_mlx(self) -> bool:
        on_gpu = super().use_mlx()
        self.effective(seed=self.seed)
        return on_gpu

    def effective(self, /, **settings: object) -> None:
        """Log params, which join the fingerprint. A name that the harness uses, such as `steps`, gets `own_` first."""
        for name, value in settings.items():
            redaction.remember(name, value)
            plain = re.sub(r"[-./ ]", "_", name)
            _forgiving(Trial.effective)(self, **{f"own_{plain}" if plain in _OUR_PARAMS else plain: value})

    def record(self, **values: SupportsFloat) -> None:
        for name, value in values.items():
            _forgiving(Trial.record)(self, **{name: value})

    def _synchronize(self) -> None:
        with self._loop.guard:
            super()._synchronize()

    describe = _forgiving(Trial.describe)
    artifact = _forgiving(Trial.artifact)
    output = _forgiving(Trial.output)
    table = _forgiving(Trial.table)
    loss_tolerance = _forgiving(Trial.loss_tolerance)
    repeat = _forgiving(Trial.repeat)
