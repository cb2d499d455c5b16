"""`mlflow-bench clean`: how much the home folder holds, and removing what is old and not needed again."""

import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import click
from rich.filesize import decimal

from mlflow_bench import temporary
from mlflow_bench.commands import Exit
from mlflow_bench.errors import Refusal
from mlflow_bench.home import home
from mlflow_bench.report import terminal
from mlflow_bench.report.document import Heading, Line, Table
from mlflow_bench.results.journal import Busy, Journal
from mlflow_bench.results.layout import Layout
from mlflow_bench.store.destination import is_pending

_DAYS = {"": 1, "d": 1, "h": 1 / 24, "w": 7}
DELIVERED, PENDING, RUNNING, CACHES = "delivered benchmarks", "pending benchmarks", "running benchmarks", "caches"
_DAY_S = 86_400
_HEADER_BYTES = 2**16  # The command and the settings come first.


@click.command("clean")
@click.option(
    "--older-than", "--older_than", "age", metavar="AGE", help="Remove what is older than this: 30d, 12h or 2w."
)
@click.option("--dry-run", "--dry_run", is_flag=True, help="List what would be removed, and remove nothing.")
def command(age: str | None, dry_run: bool) -> int:
    """Show or free the disk space that mlflow-bench uses.

    Without options, it shows the size of ~/.mlflow-bench. With --older-than, it removes old caches, and the local
    copies of benchmarks that are in MLflow. A benchmark that is running, or not yet in MLflow, is never removed.

    \b
    Example:
        mlflow-bench clean --older-than 30d --dry-run
    """

    entries = clean(None if age is None else _days(age), dry_run=dry_run)
    rows = []
    for kind in (DELIVERED, PENDING, RUNNING, CACHES):
        own = [each for each in entries if each.kind == kind and not each.is_removed]
        rows.append([kind, str(len(own)), decimal(sum(each.size_bytes for each in own))])
    removed = [each for each in entries if each.is_removed]
    lines = [Line(f"would remove {each.path} ({decimal(each.size_bytes)})") for each in removed if dry_run]
    lines += [Line(f"error: cannot remove {each.path}: {each.problem}", "warning") for each in entries if each.problem]
    if age is None:
        lines.append(Line("To remove old caches and delivered benchmarks: mlflow-bench clean --older-than 30d"))
    else:
        freed = decimal(sum(each.size_bytes for each in removed))
        lines.append(Line(f"{'Would remove' if dry_run else 'Removed'} {len(removed)} of {len(entries)}: {freed}."))
    if any(each.kind == PENDING for each in entries):
        lines.append(Line("Pending benchmarks are not in MLflow yet, and are kept. To deliver them: mlflow-bench sync"))
    terminal.show([Heading(str(home())), Table(["kept", "count", "size"], rows, numeric=(1, 2)), *lines])
    return Exit.BAD_INPUT if any(each.problem for each in entries) else Exit.DONE


def _days(age: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,4}(?:\.\d+)?) ?([dhw]?)", age.strip().lower())):
        raise click.UsageError(f"--older-than must be an age such as 30d, 12h or 2w, not {age!r}")
    return float(match[1]) * _DAYS[match[2]]


@dataclass(frozen=True)
class Entry:
    """`is_removed` also in a dry run. `problem` says why it could not be."""

    path: Path
    kind: str
    size_bytes: int
    is_removed: bool
    problem: str | None = None


def clean(older_than_days: float | None, *, dry_run: bool = False) -> list[Entry]:
    """With no age, nothing is removed."""
    before_s = 0.0 if older_than_days is None else time.time() - older_than_days * _DAY_S
    entries = [_benchmark(Layout(path), before_s, dry_run) for path in _children("benchmarks") if path.is_dir()]
    kept = [each for each in entries if not each.is_removed]
    headers = b"".join(_beginning(Layout(each.path).journal) for each in kept)
    is_running = any(each.kind == RUNNING for each in kept)
    # Jobs in Slurm run without their submitter, from a clone under projects/.
    may_have_jobs = any((each.path / "jobs").is_dir() for each in kept)
    for folder in ("cache", "projects", "slurm", "suites"):
        for path in _children(folder):
            is_needed = is_running or (may_have_jobs and folder in ("cache", "projects"))
            is_needed |= folder in ("slurm", "suites") and os.fsencode(path.name) in headers  # For `resume`.
            entries.append(_settle(path, CACHES, 0.0 if is_needed else before_s, dry_run))
    if before_s and not dry_run:
        temporary.sweep()
    return entries


def _benchmark(layout: Layout, before_s: float, dry_run: bool) -> Entry:
    """Its journal stays locked meanwhile, so that no resume begins in it."""
    with ExitStack() as stack:
        try:
            if layout.journal.is_file():
                stack.enter_context(closing(Journal(layout.journal)))
        except Busy:
            return _settle(layout.folder, RUNNING, 0.0, dry_run)
        except Refusal:  # It cannot be written, so it cannot be removed.
            before_s = 0.0
        # One that was killed before its first line holds nothing to deliver.
        if is_pending(layout) and any(each.st_size for each in _files(layout.folder)):
            return _settle(layout.folder, PENDING, 0.0, dry_run)
        return _settle(layout.folder, DELIVERED, before_s, dry_run)


def _settle(path: Path, kind: str, before_s: float, dry_run: bool) -> Entry:
    files = list(_files(path))
    size = sum(each.st_size for each in files)
    # A cache is in use while it is read. A benchmark is read by every search for a run's id.
    times = [each.st_mtime for each in files]
    times += [each.st_atime for each in files if kind == CACHES and stat.S_ISREG(each.st_mode)]
    if not before_s or max(times or [path.lstat().st_mtime]) >= before_s:
        return Entry(path, kind, size, is_removed=False)
    try:
        if not dry_run:
            (shutil.rmtree if _is_folder(path) else os.unlink)(path)
    except OSError as error:
        return Entry(path, kind, size, is_removed=False, problem=error.strerror)
    return Entry(path, kind, size, is_removed=True)


def _children(folder: str) -> list[Path]:
    return sorted((home() / folder).glob("*"))


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _files(path: Path) -> Iterator[os.stat_result]:
    """Links are not followed."""
    for each in [Path(top, name) for top, _, names in os.walk(path) for name in names] if _is_folder(path) else [path]:
        with suppress(FileNotFoundError):
            yield each.lstat()


def _beginning(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(_HEADER_BYTES)
    return b""
