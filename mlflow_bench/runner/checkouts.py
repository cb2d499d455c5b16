"""Temporary checkouts of the user's commits. Their working tree, index and refs are not touched."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlflow_bench.errors import Refusal
from mlflow_bench.plan.model import Commit
from mlflow_bench.programs import last_lines
from mlflow_bench.temporary import TemporaryFolder
from mlflow_bench.worker.checkout import VARIABLE, Checkout

_SUBMODULE = "160000"
_kept: list[Path] = []


@contextmanager
def kept() -> Iterator[None]:
    """Check out and build each commit once, for all benchmarks inside the outermost of these blocks."""
    with TemporaryFolder() as folder:
        _kept.append(folder.resolve())
        try:
            yield
        finally:
            _kept.pop()


def environment_for(commit: Commit | None) -> dict[str, str]:
    """Make the checkout unless it is there, and say what a worker's environment needs to use it."""
    if commit is None:
        return {}
    place = _kept[0] / commit.id[:12]
    manifest = place / "checkout.json"
    if not manifest.exists():
        shutil.rmtree(place, ignore_errors=True)
        repository, root = Path(commit.repository), place / "root"
        files = _check_out(repository, commit.id, root / repository.relative_to("/"))
        arguments: dict[str, Any] = {"repository": commit.repository, "root": str(root), "commit": commit.id, **files}
        (place / "probe").write_text("Reading this shows whether the file system notes when a file is read.")
        Checkout(**arguments).furnish(Path.cwd())
        manifest.write_text(json.dumps(arguments))
    return {VARIABLE: str(manifest)}


def _check_out(repository: Path, commit: str, folder: Path) -> dict[str, list[str]]:
    """Write a commit's files and its submodules', and list them as `Checkout` needs."""

    def git(cwd: Path, *arguments: str) -> list[str]:
        options = ["--no-optional-locks", "-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false"]
        options += ["-c", "submodule.recurse=false", "-c", "core.fsmonitor=false"]
        # In a hook, git's variables name the user's own index and working tree.
        env = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")}
        done = subprocess.run(["git", *options, *arguments], cwd=cwd, env=env, capture_output=True)
        if done.returncode:
            said = last_lines(os.fsdecode(done.stderr))
            raise Refusal(f"cannot check out {commit[:10]} of {repository}: {said}; fetch it, or free some space")
        return list(filter(None, os.fsdecode(done.stdout).removesuffix("\n").split("\0")))

    # This is a linked working tree that the repository does not list. So a build or a script can ask git its version.
    (folder / ".git").mkdir(parents=True)
    (folder / ".git/HEAD").write_text(f"{commit}\n")
    [common] = git(repository, "rev-parse", "--git-common-dir")
    (folder / ".git/commondir").write_bytes(os.fsencode(repository / common) + b"\n")
    git(folder, f"--git-dir={folder}/.git", f"--work-tree={folder}", "read-tree", "--reset", "-u", commit)
    files = {
        "tracked": [],
        "changed": git(repository, "diff", "-z", "--name-only", "--no-renames", "--ignore-submodules", commit, "--"),
        "untracked": git(repository, "ls-files", "-z", "--others", "--directory"),
    }
    for entry in git(repository, "ls-tree", "-rz", commit):
        facts, _, name = entry.partition("\t")
        mode, _, content = facts.split()
        if mode != _SUBMODULE:
            files["tracked"].append(name)
        elif (repository / name / ".git").exists():
            for kind, names in _check_out(repository / name, content, folder / name).items():
                files[kind] += [f"{name}/{each}" for each in names]
    return files
