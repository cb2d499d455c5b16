"""Where the files of a case's jobs are."""

from dataclasses import dataclass
from pathlib import Path

from mlflow_bench.results.layout import Layout


@dataclass(frozen=True)
class CaseLayout(Layout):
    """Outputs and artifacts go where they always do. The journal is the case's own, and its jobs add to it in turn."""

    case: int

    @property
    def journal(self) -> Path:
        return self.folder / "jobs" / f"case-{self.case}" / "journal.jsonl"

    def logs(self, job_name: str) -> Path:
        return self.journal.parent / job_name
