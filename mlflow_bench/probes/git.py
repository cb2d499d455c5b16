"""The commit of the code under test."""

import hashlib
import json
import re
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
        "git_remote": _without_log_in(git(path.parent, "remote", "get-url", "origin") or ""),
    }
    return {name: value for name, value in found.items() if value}


def code_digest(file: str) -> str:
    """Changes with the workload's repository; outside git, with the modules and packages beside its file."""
    path = Path(file).resolve()
    digest = hashlib.sha256()
    root = (
        None
        if {"site-packages", "dist-packages"} & set(path.parts)
        else git(path.parent, "rev-parse", "--show-toplevel")
    )
    if root:
        digest.update(
            f"{git(Path(root), 'rev-parse', 'HEAD')}{git(Path(root), 'diff', '--no-ext-diff', 'HEAD')}".encode()
        )
        names = git(Path(root), "ls-files", "-z", "--others", "--exclude-standard", "*.py") or ""
        sources = {Path(root, name) for name in names.split("\0") if name and "site-packages" not in name}
    else:
        packages = [each.parent for each in path.parent.glob("*/__init__.py")]
        sources = {*path.parent.glob("*.py"), *(each for package in packages for each in package.rglob("*.py"))}
    for each in sorted({path, *sources}):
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


def _without_log_in(url: str) -> str:
    """A token may stand in the place of the user as well as of the password."""
    return re.sub(r"(?<=://)[^/]*@", "", url)


def _installed_from(site: Path, relative: Path) -> dict[str, str]:
    """pip records the commit of a package that it installed from a git URL."""
    for distribution in distributions(path=[str(site)]):
        with suppress(KeyError, ValueError):
            origin = json.loads(distribution.read_text("direct_url.json") or "{}")
            commit = origin["vcs_info"]["commit_id"]
            if any(Path(each) == relative for each in distribution.files or ()):
                return {"git_commit": commit, "git_remote": _without_log_in(origin["url"])}
    return {}
