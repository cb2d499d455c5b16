"""Temporary checkouts of the user's commits. Their working tree, index and refs are not touched."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from mlflow_bench.errors import Refusal
from mlflow_bench.plan.model import Commit
from mlflow_bench.probes.git import git
from mlflow_bench.worker.checkout import VARIABLE

_GENERATED = ("_version.py", "version.py")


def environment_for(commit: Commit | None, scratch: Path) -> dict[str, str]:
    """Make the checkout unless it is there, and say what a worker's environment needs to use it."""
    if commit is None:
        return {}
    folder = scratch.resolve() / commit.id
    if not folder.exists():
        _check_out(commit, folder)
    return {VARIABLE: json.dumps({"repository": commit.repository, "folder": str(folder), "commit": commit.id})}


def _check_out(commit: Commit, folder: Path) -> None:
    folder.mkdir()
    env = os.environ | {"GIT_INDEX_FILE": f"{folder}.index"}
    options = ["-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false"]
    for arguments in (["read-tree", commit.id], ["checkout-index", "--all", f"--prefix={folder}/"]):
        done = subprocess.run(
            ["git", *options, *arguments], cwd=commit.repository, env=env, capture_output=True, errors="replace"
        )
        if done.returncode:
            raise Refusal(
                f"cannot check out {commit.id[:10]}: {done.stderr.strip()[-300:]}; fetch it, or free some space"
            )
    changed = git(Path(commit.repository), "diff", "-z", "--name-only", "--no-renames", "--diff-filter=M", commit.id)
    Path(f"{folder}.changed").write_text(changed or "", encoding="utf-8")
    # Installing a package writes its version file, which git ignores and the package imports.
    for package in (each.parent for each in folder.rglob("__init__.py")):
        for name in _GENERATED:
            generated = Path(commit.repository, package.relative_to(folder), name)
            if generated.is_file() and not (package / name).exists():
                shutil.copyfile(generated, package / name)
