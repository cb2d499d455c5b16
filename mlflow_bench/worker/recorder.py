"""What the `prepare` hook is given, and what both it and a trial can put on record about a variant."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, SupportsFloat, TypeVar

from mlflow_bench.errors import Refusal
from mlflow_bench.record.events import Annotation, Effective, Event, Facts, OnlyPrepared, Shared, Skip, Values, Warned
from mlflow_bench.record.worker_jobs import VariantJob, VisibleSettings
from mlflow_bench.redaction import copy_redacted
from mlflow_bench.worker import checkout, devices
from mlflow_bench.worker.step import check_name, number

C = TypeVar("C")


class Recorder:
    """Attributes:
    device, threads, seed, nproc, nnodes, schedule, within: The settings of these names.
    n_warmup, n_steps: The settings `warmup` and `steps`.
    world_size: Ranks over all nodes.
    judged_metrics: The metrics that the settings `within`, `gate` and `rank_by` name.
    """

    def __init__(self, annotate: Callable[[Annotation], None], settings: VisibleSettings, artifacts: Path) -> None:
        self._annotate = annotate
        self._artifacts = artifacts
        self._timed_s: dict[str, float] = {}
        self.device = settings.device
        self.threads = settings.threads
        self.seed = settings.seed
        self.nproc = settings.nproc
        self.nnodes = settings.nnodes
        self.schedule = settings.schedule
        self.within = settings.within
        self.n_warmup = settings.warmup
        self.n_steps = settings.steps
        self.world_size = settings.world_size
        self.judged_metrics = tuple(settings.judged_metrics)

    def resolve_torch_device(self) -> str:
        """What `device` means to torch here: `cpu`, `mps` or `cuda:N`. One that is missing is refused."""
        return devices.resolve_torch(self.device, self.nproc)

    def at_commit(self, path: str | Path) -> Path:
        """A file of your repository as `git_ref` has it, or else as the working tree has it."""
        commit = checkout.active()
        return commit.take(Path(path)) if commit else Path(path)

    def record(self, **values: SupportsFloat) -> None:
        """Log one-off numbers, such as a parameter count. `peak_tflops`, per device, gives `mfu`."""
        self._annotate(Values({name: number(name, value) for name, value in values.items()}))

    def record_external(self, metrics: Mapping[str, float]) -> None:
        """As `record`, for figures that another tool derived. They may be named `tokens_per_s` or `ttft_ms_p99`."""
        for name in metrics:
            check_name(name, "external")
        self._annotate(Values({name: float(value) for name, value in metrics.items()}))

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Log how long a block outside the steps takes, as `<name>_s`. A name used twice adds up, as a stage's does."""
        self._synchronize()
        earlier_s, start_s = self._timed_s.get(name, 0.0), time.perf_counter()
        try:
            yield
        finally:
            self._synchronize()
            self._timed_s[name] = earlier_s + time.perf_counter() - start_s
            self.record(**{f"{name}_s": self._timed_s[name]})

    def effective(self, **settings: object) -> None:
        """Log what took effect, such as what `auto` became. These are params, and part of the fingerprint."""
        for name in settings:
            check_name(name)
        self._annotate(Effective({name: _plain(value) for name, value in settings.items()}))

    def describe(self, **facts: object) -> None:
        """Add provenance, as tags `bench.<name>`. `model_revision` and `data_digest` join the fingerprint.

        `data_digest` also makes an input of the MLflow run, which `data_source` names.
        """
        for name in facts:
            check_name(name, "fact")
        self._annotate(Facts({name: str(value) for name, value in facts.items() if value is not None}))

    def warn(self, message: str) -> None:
        """Show a warning on the terminal and on the run."""
        self._annotate(Warned(str(message)))

    def artifact(self, path: str | Path) -> None:
        """Attach a file, as it is now. Secrets in a text file are masked."""
        source = Path(path)
        if not source.is_file():
            raise Refusal(f"the artifact {source} is not a file; write it before attaching it")
        self._artifacts.mkdir(parents=True, exist_ok=True)
        copy_redacted(source, self._artifacts / source.name)

    def _synchronize(self) -> None:
        pass


def _plain(value: object) -> object:
    if isinstance(value, (list, tuple)):
        return [_plain(each) for each in value]
    return value if value is None or isinstance(value, (bool, int, float, str)) else str(value)


class Variant(Recorder, Generic[C]):
    """One variant of the case that is being prepared.

    Attributes:
        name: The variant's name.
        config: Its parameters.
        named: The user asked for it, so refuse it if it cannot run, and do not skip it.
    """

    def __init__(self, emit: Callable[[Event], None], job: VariantJob, config: C) -> None:
        super().__init__(lambda event: emit(replace(event, variant=job.id)), job.settings, Path(job.artifacts))
        self._emit = emit
        self._id = job.id
        self.name = job.name
        self.named = job.named
        self.config = config

    def share(self, **values: Any) -> None:
        """Hand JSON values to this variant's trials, which find them in `trial.prepared`."""
        self._emit(Shared(values, variant=self._id))

    def build(self, command: str | None) -> None:
        """Run a shell command once for this variant's commit, in a clean checkout; without one, in the working tree."""
        checkout.build(command)

    def skip(self, reason: str) -> None:
        """Run no trial of this variant, and list it as skipped."""
        self._emit(Skip(str(reason), variant=self._id))

    def finish(self) -> None:
        """Run no trial of this variant, because preparing it (a build, say) was all that was asked."""
        self._emit(OnlyPrepared(variant=self._id))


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
