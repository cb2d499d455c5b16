"""Lending a checkout the files that git does not track: data, models, and whatever lies around the repository.

A checkout lies at its repository's own path under a root of its own, so that `../data` leads to a link as well.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# A larger folder gets one link. Smaller ones get a link for each file, since `os.walk` follows none to a folder.
_MOST_FILES = 5000
_SELF_CONTAINED = ("pyvenv.cfg", "conda-meta", ".git")
_LIBRARY = re.compile(r"\.(so|dylib|a|o)(\.\d+)*$")


def is_compiled(path: Path) -> bool:
    """Whether it is a native library or program."""
    if _LIBRARY.search(path.name):
        return True
    with suppress(OSError):
        if path.is_file() and os.access(path, os.X_OK):
            with path.open("rb") as file:
                return file.read(4) in (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
    return False


class Lender:
    """`compiled` says whether what was compiled in the working tree also holds for the commit."""

    def __init__(self, root: Path, repository: Path, *, compiled: bool) -> None:
        self._root = root
        self._repository = repository
        self._compiled = compiled
        self._ledger = root.with_name("lent")
        self._made: list[Path] = []

    def lend_surroundings(self, cwd: Path) -> None:
        """Link to the neighbours of each folder on the way to the repository and to `cwd`."""
        self._mirrored(cwd).mkdir(parents=True, exist_ok=True)
        for folder in {*self._repository.parents, cwd, *cwd.parents}:
            if not folder.is_relative_to(self._repository):
                for source in _children(folder):
                    with suppress(FileExistsError):
                        self._mirrored(source).symlink_to(source)

    def lend(self, names: Iterable[str]) -> None:
        """Add these untracked files and folders of the repository, where the checkout has none of its own."""
        for name in names:
            source = self._repository / name
            with suppress(FileExistsError, NotADirectoryError):  # The commit has a file where this has a folder.
                self._make_folder(self._mirrored(source).parent)
                self._add(source)
        self._ledger.write_bytes(b"\0".join(map(os.fsencode, self._made)))

    def take_back(self) -> None:
        """Remove what was lent, so that nothing can be written through a link."""
        for name in reversed(self._ledger.read_bytes().split(b"\0")):
            with suppress(OSError):
                (os.rmdir if os.path.isdir(name) and not os.path.islink(name) else os.unlink)(name)

    def _add(self, source: Path) -> None:
        target = self._mirrored(source)
        if source.name == "__pycache__" or self._root.is_relative_to(source):
            return
        is_folder = source.is_dir() and not source.is_symlink()
        if is_folder and not target.is_symlink() and (target.is_dir() or _is_small(source)):
            self._make_folder(target)
            for child in _children(source):
                self._add(child)
        elif not os.path.lexists(target) and (self._compiled or not is_compiled(source)):
            # Python would follow a link to a script, and then import the working tree's modules beside it.
            if source.suffix == ".py" and source.is_file():
                shutil.copy2(source, target)
            else:
                target.symlink_to(source)
            self._made.append(target)

    def _make_folder(self, folder: Path) -> None:
        if not folder.is_dir():
            self._make_folder(folder.parent)
            folder.mkdir()
            self._made.append(folder)

    def _mirrored(self, path: Path) -> Path:
        return self._root / path.relative_to("/")


def _children(folder: Path) -> list[Path]:
    with suppress(OSError):
        return list(folder.iterdir())
    return []


def _is_small(folder: Path) -> bool:
    if any(os.path.lexists(folder / name) for name in _SELF_CONTAINED):
        return False
    count = 0
    for _, folders, files in os.walk(folder):
        count += len(folders) + len(files)
        if count > _MOST_FILES:
            return False
    return True
