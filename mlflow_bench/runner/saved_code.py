"""`save_code`: the uncommitted changes as a patch, and that patch as a commit again. No index or ref is touched."""

import os
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mlflow_bench.errors import Refusal
from mlflow_bench.programs import last_lines
from mlflow_bench.redaction import redact
from mlflow_bench.temporary import TemporaryFolder

PATCH = "code.patch"
_LARGEST_FILE = 2**20
# So that the same patch gives the same commit.
_AUTHOR = {
    f"GIT_{who}_{what}": value
    for who in ("AUTHOR", "COMMITTER")
    for what, value in (("NAME", "mlflow-bench"), ("EMAIL", "none"), ("DATE", "2000-01-01T00:00:00Z"))
}


def save_patch(root: Path, read: Iterable[Path], target: Path) -> list[str]:
    """Write the changes to tracked files, and the new files among those `read`. Return the names that were left out."""
    with TemporaryFolder() as folder:
        _git(root, folder, "read-tree", "HEAD")
        others = _names(_git(root, folder, "ls-files", "-z", "--others", "--exclude-standard"))
        wanted = {each.resolve() for each in read}
        if new := [name for name in others if root / name in wanted]:
            _git(root, folder, "add", "--intent-to-add", "--", *new)
        changed = _names(_git(root, folder, "diff", "-z", "--name-only", "--no-renames", "HEAD", "--"))
        options = ["--binary", "--no-ext-diff", "--no-textconv", "--no-color", "--src-prefix=a/", "--dst-prefix=b/"]
        patches = {
            name: _git(root, folder, "diff", *options, "HEAD", "--", name) for name in changed if _is_small(root / name)
        }
    kept = {name: patch for name, patch in patches.items() if redact(text := os.fsdecode(patch)) == text}
    if kept:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(b"".join(kept.values()))
    return [name for name in changed if name not in kept]


def commit_with_patch(root: Path, commit: str, patch: Path) -> str:
    """Make a commit that no branch leads to, which git removes by itself in time."""
    with TemporaryFolder() as folder:
        _git(root, folder, "read-tree", commit)
        _git(root, folder, "apply", "--cached", "--whitespace=nowarn", str(patch))
        tree = _git(root, folder, "write-tree").decode().strip()
        made = _git(root, folder, "commit-tree", "--no-gpg-sign", "-p", commit, "-m", "Saved changes", tree)
    return made.decode().strip()


def _is_small(path: Path) -> bool:
    with suppress(OSError):
        return path.lstat().st_size <= _LARGEST_FILE
    return True  # It was deleted.


def _names(listed: bytes) -> list[str]:
    return list(filter(None, os.fsdecode(listed).split("\0")))


def _git(root: Path, scratch: Path, *arguments: str) -> bytes:
    env = os.environ | _AUTHOR | {"GIT_INDEX_FILE": str(scratch / "index"), "GIT_LITERAL_PATHSPECS": "1"}
    done = subprocess.run(["git", "-c", "core.splitIndex=false", *arguments], cwd=root, env=env, capture_output=True)
    if done.returncode:
        raise Refusal(f"git {arguments[0]} failed on the saved code: {last_lines(os.fsdecode(done.stderr))}")
    return done.stdout
