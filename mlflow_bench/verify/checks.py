"""Which checks there are, and their findings with the machine, as a file to attach to a report."""

import importlib.util
import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import datetime, timezone
from importlib.metadata import distributions
from pathlib import Path

from mlflow_bench import __version__
from mlflow_bench.probes import machine
from mlflow_bench.redaction import redact_all
from mlflow_bench.report import markdown
from mlflow_bench.report.document import Heading, Line, Table
from mlflow_bench.verify.accuracy import check_memory, check_noise, check_probes, check_times
from mlflow_bench.verify.backends import check_backends
from mlflow_bench.verify.energy import check_energy
from mlflow_bench.verify.runs import Finding, Runs, attempt

_PACKAGES = ("torch", "transformers", "mlx", "mlx-lm", "speculators", "tensorrt_llm", "nvidia-ml-py", "psutil")
# The file is for strangers' eyes.
_PRIVATE = ("host", "user", "uuid")


def verify(checks: Sequence[str], device: str = "auto") -> Iterator[Finding]:
    """Times and memory are read through each framework; the rest is done on the first."""
    frameworks = [name for name in ("torch", "mlx") if importlib.util.find_spec(name)] or ["python"]
    main = frameworks[0]
    with tempfile.TemporaryDirectory(prefix="bench-verify-", ignore_cleanup_errors=True) as folder:
        runs = Runs(Path(folder), device)
        for framework in frameworks:
            if "time" in checks:
                yield from attempt(check_times, runs, f"time, {framework}", framework)
            if "memory" in checks:
                yield from attempt(check_memory, runs, f"memory, {framework}", framework)
        if "energy" in checks:
            yield from attempt(check_energy, runs, "energy", main)
        if "probes" in checks:
            yield from attempt(check_probes, runs, "probes, sensors off", main, "none")
            yield from attempt(check_probes, runs, "probes, sensors on", main, "auto")
        if "noise" in checks:
            for schedule in ("sequential", "lockstep"):
                yield from attempt(check_noise, runs, f"noise, {schedule}", main, schedule)
        # Last, as a cold compiler may take whatever time is left.
        if "backends" in checks:
            yield from check_backends(runs)


def summary(findings: Sequence[Finding]) -> str:
    return ", ".join(f"{sum(f.status == each for f in findings)} {each}" for each in ("passed", "failed", "skipped"))


def as_json(findings: Sequence[Finding]) -> str:
    return json.dumps({"machine": _machine(), "findings": redact_all([asdict(f) for f in findings])}, indent=2) + "\n"


def as_markdown(findings: Sequence[Finding]) -> str:
    rows = redact_all([[each.name, each.status, each.detail] for each in findings])
    return markdown.render(
        [
            Heading("mlflow-bench doctor --verify"),
            Line(f"{summary(findings)}."),
            Table(["check", "result", "detail"], rows),
            Table(["machine", ""], list(_machine().items())),
        ]
    )


def _machine() -> dict[str, str]:
    facts = {name: value for name, value in machine.facts().items() if name.rpartition(".")[2] not in _PRIVATE}
    versions = {name: each.version for name in _PACKAGES for each in distributions(name=name)}
    return {"date": f"{datetime.now(timezone.utc):%Y-%m-%d}", "mlflow-bench": __version__} | facts | versions
