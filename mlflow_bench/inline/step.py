"""A step whose methods never raise into the user's loop."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, SupportsFloat

from mlflow_bench.errors import Refusal
from mlflow_bench.worker.names import check_name
from mlflow_bench.worker.step import Step, number

if TYPE_CHECKING:
    from mlflow_bench.inline.loop import OpenLoop


class TrackedStep(Step):
    """Its `phase` is `unmeasured` once enough steps have been measured, or measuring has stopped."""

    def __init__(self, loop: "OpenLoop", index: int, phase: str) -> None:
        self._guard = loop.guard
        self.timing = phase != "unmeasured"
        super().__init__(loop, index, phase)

    def stage(self, name: str, *, memory: bool = False) -> AbstractContextManager[None]:  # type: ignore[override]
        return self._shielded(super().stage(name, memory=memory)) if self.timing else nullcontext()

    def untimed(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self._shielded(super().untimed()) if self.timing else nullcontext()

    def record_stage(self, name: str, time_ms: float) -> None:
        with self._guard:
            self._require_open()
            super().record_stage(name, number("stage_time", time_ms))

    def log(self, **values: SupportsFloat) -> None:
        with self._guard:
            super().log(**values)

    def observe(self, name: str, values: Iterable[SupportsFloat]) -> None:
        with self._guard:
            check_name(name)
            if not isinstance(values, Iterable):
                raise Refusal(f"observe takes several values for {name}; give a list, or use step.log")
            super().observe(name, values)

    def end(self) -> None:
        if self.timing:
            self.timing = False
            with self._guard:
                super().end()

    def _numbers(self) -> tuple[dict[str, float], dict[str, list[float]]]:
        """One bad value costs only itself."""
        values, samples = {}, {}
        for name, value in self._values.items():
            with self._guard:
                values[name] = self._value(name, value)
        for name, listed in self._samples.items():
            with self._guard:
                samples[name] = [number(name, each) for each in listed]
        return values, samples

    @contextmanager
    def _shielded(self, block: AbstractContextManager[None]) -> Iterator[None]:
        """The user's body always runs, and only what it raises gets out."""
        entered = False
        with self._guard:
            block.__enter__()
            entered = True
        try:
            yield
        except BaseException as error:
            if entered:
                with suppress(Exception):
                    block.__exit__(type(error), error, error.__traceback__)
            raise
        if entered:
            with self._guard:
                block.__exit__(None, None, None)
