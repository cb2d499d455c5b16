"""Where a benchmark's files are on local disk, and writing a file whole or not at all."""

import os
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from mlflow_bench.errors import Refusal
from mlflow_bench.home import home


@dataclass(frozen=True)
class Layout:
    """Variants are numbered in the order of the result file, since their names need not suit a file system."""

    folder: Path

    @property
    def journal(self) -> Path:
        return self.folder / "journal.jsonl"

    @property
    def derived(self) -> Path:
        """Holds the files that are made from the journal."""
        return self.folder

    @property
    def result(self) -> Path:
        return self.derived / "result.json"

    @property
    def report(self) -> Path:
        return self.derived / "report.html"

    @property
    def receipt(self) -> Path:
        """Says how much of the journal has reached MLflow."""
        return self.derived / ".delivered"

    @property
    def scaling(self) -> Path:
        return self.derived / "scaling.png"

    @property
    def along_commits(self) -> Path:
        return self.derived / "bisect.png"

    @property
    def outputs(self) -> Path:
        return self.folder / "output"

    def attachments(self) -> list[Path]:
        """What goes on the parent run."""
        files = (self.result, self.report, self.scaling, self.along_commits, self.journal, self.outputs)
        return [each for each in files if each.exists()]

    def output(self, variant: int, round: int) -> Path:
        return self.outputs / f"variant-{variant}" / f"round-{round}.txt"

    def search_output(self, variant: int, value: float, part: str) -> Path:
        """What a try that failed in the search for the largest value printed."""
        return self.outputs / f"variant-{variant}" / f"try-{value}-{part}.txt"

    def preparation_output(self, first_variant: int) -> Path:
        return self.outputs / f"prepare-{first_variant}.txt"

    def artifacts(self, variant: int) -> Path:
        return self.folder / "artifacts" / f"variant-{variant}"


def new_layout() -> Layout:
    return Layout(home() / "benchmarks" / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}")


def write_text(path: Path, text: str) -> Path:
    try:
        if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
            path.write_text(text, encoding="utf-8", newline="")
            return path
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            partial.write_text(text, encoding="utf-8", newline="")
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror}; choose another place, or free some space") from None
    return path
