"""The commit of the code under test."""

import hashlib
import json
import os
import re
import subprocess
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

# Unlike a compiled program, these are not built from what is committed.
_SOURCES = (".py", ".sh")


def facts(file: str) -> dict[str, str]:
    """Of the repository that holds this file or folder. Empty where there is none.

    `git_path` is its place under `git_root`, and `git_folder` that of the current folder.
    """
    path = Path(file).resolve()
    for folder in path.parents:
        # A virtual environment often lies inside a repository that has nothing to do with it.
        if folder.name in ("site-packages", "dist-packages"):
            return _installed_from(folder, path.relative_to(folder))
    root = repository_of(path)
    if root is None:
        return {}
    commit, changes = git(root, "rev-parse", "HEAD"), git(root, "status", "--porcelain", "--untracked-files=all")
    if not commit or changes is None:
        return {}
    inside, given = str(path.relative_to(root)), os.path.abspath(file)
    is_loose = path.suffix in _SOURCES and not git(root, "ls-files", "--", f":(literal){inside}")
    # Untracked results and logs change nothing that runs; untracked code may.
    dirty = is_loose or any(not line.startswith("??") or line.endswith(".py") for line in changes.splitlines())
    found = {
        "git_commit": commit,
        "git_dirty": str(dirty).lower(),
        "git_branch": git(root, "branch", "--show-current"),
        "git_remote": _without_log_in(git(root, "remote", "get-url", "origin") or ""),
        "git_root": given.removesuffix(f"/{inside}") if given.endswith(f"/{inside}") else str(root),
        "git_path": inside,
        "git_folder": os.path.relpath(Path.cwd(), root),
    }
    return {name: value for name, value in found.items() if value}


def uncommitted(root: Path) -> dict[str, str]:
    """Name the tracked files that differ from the commit, and give a digest of how they differ."""
    if not (names := git(root, "diff", "-z", "--name-only", "--no-renames", "HEAD", "--")):
        return {}
    names_listed = list(filter(None, names.split("\0")))
    contents = hashlib.sha256()
    for name in names_listed:
        with suppress(OSError), (root / name).open("rb") as file:
            contents.update(hashlib.file_digest(file, "sha256").digest())
    return {"git_changes": ", ".join(names_listed), "git_changes_digest": contents.hexdigest()[:12]}


def repository_of(path: Path) -> Path | None:
    """The top of the working tree that holds a file or folder, which need not exist."""
    path = path.resolve()
    if {"site-packages", "dist-packages"} & set(path.parts):
        return None
    top = git(next(each for each in (path, *path.parents) if each.is_dir()), "rev-parse", "--show-toplevel")
    return Path(top).resolve() if top else None


def code_name(file: str) -> str:
    """Name a file or folder so that it is the same in every clone, and differs between projects."""
    path = Path(file).resolve()
    root = repository_of(path)
    return f"{_project(root)}:{path.relative_to(root)}" if root else str(path)


def _project(root: Path, hops: int = 5) -> str:
    """Its remote, alike over SSH and HTTPS. Only without one its first commit, which a shallow clone lacks."""
    url = _without_log_in(git(root, "remote", "get-url", "origin") or "")
    if url and hops and (cloned := root / url.removeprefix("file://")).is_dir():
        return _project(cloned, hops - 1)
    if address := re.fullmatch(r"(?:\w+://)?(?:[^@/]+@)?([^:/]+)(?::\d+(?=/))?[:/]+(.+?)(?:\.git)?/*", url):
        return f"{address[1]}/{address[2]}".lower()
    return (git(root, "rev-list", "--first-parent", "--max-parents=0", "HEAD") or "")[:12] or str(root)


def code_digest(file: str) -> str:
    """Changes with the repository of a file or folder; outside git, with the modules and packages there."""
    path = Path(file).resolve()
    digest = hashlib.sha256()
    if root := repository_of(path):
        digest.update(f"{git(root, 'rev-parse', 'HEAD')}{git(root, 'diff', '--no-ext-diff', 'HEAD')}".encode())
        names = git(root, "ls-files", "-z", "--others", "--exclude-standard", "*.py") or ""
        sources = {Path(root, name) for name in names.split("\0") if name and "site-packages" not in name}
    else:
        folder = path if path.is_dir() else path.parent
        packages = [each.parent for each in folder.glob("*/__init__.py")]
        sources = {*folder.glob("*.py"), *(each for package in packages for each in package.rglob("*.py"))}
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
