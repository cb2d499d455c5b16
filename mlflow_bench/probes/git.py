"""The commit of the code under test."""

import hashlib
import json
import subprocess
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path


def facts(file: str) -> dict[str, str]:
    """Of the repository that holds `file`. Empty where there is none."""
    path = Path(file).resolve()
    for folder in path.parents:
        # A virtual environment often lies inside a repository that has nothing to do with it.
        if folder.name in ("site-packages", "dist-packages"):
            return _installed_from(folder, path.relative_to(folder))
    commit = git(path.parent, "rev-parse", "HEAD")
    changes = git(path.parent, "status", "--porcelain", "--untracked-files=all")
    if not commit or changes is None:
        return {}
    tracked = git(path.parent, "ls-files", "--error-unmatch", "--", f":(literal){path.name}")
    # Untracked results and logs change nothing that runs; untracked code may.
    dirty = not tracked or any(not line.startswith("??") or line.endswith(".py") for line in changes.splitlines())
    found = {
        "git_commit": commit,
        "git_dirty": str(dirty).lower(),
        "git_branch": git(path.parent, "branch", "--show-current"),
        "git_remote": git(path.parent, "remote", "get-url", "origin"),
    }
    return {name: value for name, value in found.items() if value}


def code_digest(file: str) -> str:
    """Changes with the workload's file and its repository's tracked files; outside git, with its neighbours."""
    path = Path(file).resolve()
    digest = hashlib.sha256()
    if commit := facts(file).get("git_commit"):
        digest.update(f"{commit}{git(path.parent, 'diff', '--no-ext-diff', 'HEAD')}".encode())
    for each in [path] if commit else sorted({path, *path.parent.glob("*.py")}):
        with suppress(OSError):
            digest.update(each.read_bytes())
    return digest.hexdigest()[:16]


def git(folder: Path, *arguments: str) -> str | None:
    try:
        command = ["git", "--no-optional-locks", *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace", timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()


def _installed_from(site: Path, relative: Path) -> dict[str, str]:
    """pip records the commit of a package that it installed from a git URL."""
    for distribution in distributions(path=[str(site)]):
        with suppress(KeyError, ValueError):
            origin = json.loads(distribution.read_text("direct_url.json") or "{}")
            commit = origin["vcs_info"]["commit_id"]
            if any(Path(each) == relative for each in distribution.files or ()):
                return {"git_commit": commit, "git_remote": origin["url"]}
    return {}
