"""What all parts of a running benchmark share."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from mlflow_bench.plan.model import Plan, VariantPlan
from mlflow_bench.probes.energy.sensors import Sensors
from mlflow_bench.record.worker_jobs import VariantJob, VisibleSettings
from mlflow_bench.results.journal import Journal
from mlflow_bench.results.layout import Layout
from mlflow_bench.runner.forking import Forker
from mlflow_bench.runner.progress import Progress


@dataclass(frozen=True)
class Context:
    """`mark` is on all its processes. `check` raises when the benchmark is to stop. `scratch` is removed at the end."""

    plan: Plan
    mark: str
    layout: Layout
    scratch: Path
    journal: Journal
    sensors: Sensors
    progress: Progress
    forker: Forker
    check: Callable[[], None]
    began_s: float = field(default_factory=time.monotonic)

    def case_folder(self, variant: VariantPlan) -> Path:
        holders = (index for index, case in enumerate(self.plan.cases) if variant.id in (v.id for v in case.variants))
        folder = self.scratch / f"case-{next(holders)}"
        folder.mkdir(exist_ok=True)
        return folder

    def variant_job(self, variant: VariantPlan, artifacts: Path) -> VariantJob:
        """What a worker is told about a variant."""
        given = asdict(self.plan.settings) | asdict(variant.settings)
        given["judged_metrics"] = variant.judged_metrics
        if self.plan.settings.largest and given["schedule"] == "auto":
            given["schedule"] = "sequential"  # A `prepare` hook may refuse what would not fit in lockstep.
        settings = VisibleSettings(**{each.name: given[each.name] for each in fields(VisibleSettings)})
        return VariantJob(
            variant.id,
            variant.name,
            variant.named,
            settings,
            str(artifacts),
            variant.config_params,
            list(variant.chosen),
        )
