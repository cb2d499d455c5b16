"""Running in a checkout of one commit, in place of the user's working tree: its folder, its files and its modules."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from mlflow_bench.errors import Refusal
from mlflow_bench.programs import describe_failure, last_lines
from mlflow_bench.worker.untracked import Lender, is_compiled

# It names a file with `Checkout`'s arguments. As a variable, it also reaches the processes that a workload spawns.
VARIABLE = "MLFLOW_BENCH_CHECKOUT"
_INSTALLED = {"site-packages", "dist-packages"}
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
# What cannot change a compiled file, as far as a name tells.
_INTERPRETED = (".py", ".ipynb", ".md", ".rst", ".json", ".jsonl", ".yaml", ".yml", ".csv", ".gitignore")
_SEPARATORS = re.compile(r"""[\s=:;,&|<>()'"]+""")
_builds: list[str | None] = []


class BuildError(Exception):
    """Unlike a refusal, it fails only the variants of its commit."""


class Checkout:
    """A finder that asks the others first, and moves what they find in the repository to the checkout.

    So it works however the working tree is reached: the path, the current folder, or an editable install. It also puts
    those folders on `sys.path`, since that is all that a script's spawned workers inherit.

    Args:
        root: The checkout lies at the repository's own path under it.
        tracked: The commit's files, by their paths in the repository.
        changed: The files that the working tree has in another version, or that only one of the two has.
        untracked: The working tree's other files and folders.
    """

    def __init__(
        self, repository: str, root: str, commit: str, tracked: list[str], changed: list[str], untracked: list[str]
    ) -> None:
        self.commit = commit
        self._repository = Path(repository)
        self._root = Path(root)
        self.folder = self._root / self._repository.relative_to("/")
        self._tracked = set(tracked)
        self._untracked = untracked
        differing = [Path(name) for name in self._tracked.intersection(changed)]
        self._changed = {str(self._repository / each) for each in differing}
        self._changed_folders = {str(self._repository / folder) for each in differing for folder in each.parents}
        self._changed_names = set(map(os.path.basename, self._changed | self._changed_folders))
        self._compiles_alike = all(name.endswith(_INTERPRETED) and not name.endswith("setup.py") for name in changed)
        self._wrongly_used: str | None = None
        self._taken: set[str] = set()

    def furnish(self, cwd: Path) -> None:
        """Give a new checkout the untracked files, and mark its own as unread."""
        self._lender().lend_surroundings(cwd)
        self._lender().lend(self._untracked)
        for path in (self._root.with_name("probe"), *(self.folder / name for name in self._tracked)):
            with suppress(OSError):
                os.utime(path, ns=(0, path.lstat().st_mtime_ns), follow_symlinks=False)

    def enter(self) -> None:
        """Change to the checkout's counterpart of the current folder, and send other programs there too."""
        if Path.cwd().is_relative_to(self._root):
            return
        for name, value in os.environ.items():
            if name in _SEARCH_PATHS or (os.path.isabs(value) and os.path.realpath(value) in self._changed):
                os.environ[name] = os.pathsep.join(str(self._moved(each) or each) for each in value.split(os.pathsep))
        # Another Python has no finder of ours, and an installed copy of the project would be the working tree's.
        importable = [moved for each in sys.path if (moved := self._moved(each))]
        if self._tracked & {"pyproject.toml", "setup.py"}:
            importable.append(self.folder / "src" if (self.folder / "src").is_dir() else self.folder)
        if importable:
            given = filter(None, [os.environ.get("PYTHONPATH")])
            os.environ["PYTHONPATH"] = os.pathsep.join([*given, *map(str, importable)])
        cwd = self._root / Path.cwd().relative_to("/")
        cwd.mkdir(parents=True, exist_ok=True)
        os.chdir(cwd)
        os.environ["PWD"] = str(cwd)

    def build(self, command: str) -> str:
        """Run a shell command once, among the commit's own files alone, and say how it failed if it did."""
        outcome = self._root.with_name("built")
        if not outcome.exists():
            self._lender().take_back()
            outcome.write_text(_run_build(command), encoding="utf-8")
            self._lender().lend(self._untracked)
        return outcome.read_text(encoding="utf-8")

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Notice a file of the working tree being read or run where the commit has another version of it."""
        if event == "open" and not (isinstance(arguments[0], int) or (arguments[2] or 0) & os.O_WRONLY):
            self._notice(os.fsdecode(arguments[0]), self._changed)
        elif event in ("subprocess.Popen", "os.system", "os.posix_spawn"):
            given = [os.fsdecode(each) for each in (arguments[:1] if event == "os.system" else arguments[1])]
            words = [part for word in given for part in (word, *_SEPARATORS.split(word)) if part]
            for program in map(Path, words[:2]):
                if not self._compiles_alike and is_compiled(program) and self._is_in_working_tree(program.resolve()):
                    self._wrongly_used = f"{program} was compiled in the working tree; build it at each commit"
            # What another program opens is not seen, so it must not even be given such a folder.
            for word in words:
                self._notice(word.rstrip("/"), self._changed)
                self._notice(word.rstrip("/"), self._changed_folders)

    def _notice(self, path: str, differing: set[str]) -> None:
        if os.path.basename(path) in self._changed_names and os.path.realpath(path) in differing:
            self._wrongly_used = f"{path} was taken from the working tree; name it by a relative path"

    def check_files(self) -> None:
        if self._wrongly_used:
            raise Refusal(f"this would not measure the commit {self.commit[:10]}: {self._wrongly_used}")

    def check_used(self) -> None:
        """Refuse if no process has read a file of the commit. Only a file system that notes reading can tell."""
        probe = self._root.with_name("probe")
        probe.read_bytes()
        if probe.stat().st_atime_ns and not any(_was_read(self.folder / name) for name in self._tracked):
            raise Refusal(
                f"git_ref had no effect: the trial read no file that {self._repository} tracks; "
                "commit the code that it runs, and run from its repository"
            )

    def counterpart(self, path: str | Path) -> Path | None:
        """None for a path outside the repository, or in a Python environment that lies inside it."""
        real = Path(path).resolve()
        return self.folder / real.relative_to(self._repository) if self._is_in_working_tree(real) else None

    def original(self, path: Path) -> Path:
        """The user's own path, if this one is in the checkout."""
        path = Path(os.path.abspath(path))
        return "/" / path.relative_to(self._root) if path.is_relative_to(self._root) else path

    def take(self, path: Path) -> Path:
        """The commit's version of a file or folder. If there is none, the working tree's."""
        ours = self.original(path)
        theirs = self.counterpart(ours)
        if theirs is None or not theirs.exists():
            return ours
        if theirs.suffix == ".py" and self._is_tracked(theirs):
            self._taken.add(path.stem)
        return theirs

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] == "mlflow_bench" and not name.startswith("mlflow_bench.workloads"):
            return None
        if path is None and name not in sys.stdlib_module_names:
            # The commit may have a module that the working tree has lost.
            for at, each in reversed(list(enumerate(sys.path))):
                if (moved := self._moved(each)) and str(moved) not in sys.path[:at]:
                    sys.path.insert(at, str(moved))
        others: list[Any] = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        location = spec and next(
            iter(spec.submodule_search_locations or ()), spec.origin if spec.has_location else None
        )
        if spec and location and (theirs := self.counterpart(location)):
            if found := PathFinder.find_spec(name, [str(theirs.parent)]):
                if path is None:
                    sys.path.append(str(theirs.parent))
                return found
            raise ModuleNotFoundError(f"No module named {name!r} in the commit {self.commit[:10]}", name=name)
        if path is None and (spec is None or _INSTALLED & set(Path(location or "").parts)):
            # A copy of the user's package that was installed the ordinary way is not the commit's.
            for root in (self.folder / "src", self.folder):
                if self._is_tracked(root / name / "__init__.py"):
                    sys.path.insert(0, str(root))
                    return PathFinder.find_spec(name, [str(root)])
        return spec

    def imported(self) -> list[str]:
        """The top-level modules that came from the commit."""
        specs = of_modules("__spec__")
        ours = [spec for spec in specs if spec and spec.origin and self._is_tracked(Path(spec.origin))]
        return sorted(self._taken | {spec.name.partition(".")[0] for spec in ours})

    def _lender(self) -> Lender:
        return Lender(self._root, self._repository, compiled=self._compiles_alike)

    def _moved(self, path: object) -> Path | None:
        return self.counterpart(path) if isinstance(path, str) and os.path.isabs(path) else None

    def _is_tracked(self, path: Path) -> bool:
        return path.is_relative_to(self.folder) and str(path.relative_to(self.folder)) in self._tracked

    def _is_in_working_tree(self, real: Path) -> bool:
        if not real.is_relative_to(self._repository) or real.is_relative_to(self._root):
            return False
        inside = real.relative_to(self._repository)
        folders = [self._repository / each for each in (inside, *inside.parents) if each.name]
        return not (_INSTALLED & set(inside.parts) or any(map(_is_environment, folders)))


def build(command: str | None) -> None:
    """Build once in this worker, which prepares the variants of one commit or of the working tree."""
    if _builds and command != _builds[0]:
        raise Refusal("the variants of one commit share their files; build all their programs with one command")
    if command and not _builds:
        commit = active()
        if failure := commit.build(command) if commit else _run_build(command):
            raise BuildError(failure)
    _builds.append(command)


def _run_build(command: str) -> str:
    """Say how it failed, if it did. Its output is passed on, which the time limit takes for progress."""
    tail: deque[str] = deque(maxlen=20)
    with subprocess.Popen(
        command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        for line in process.stdout or ():
            tail.append(line)
            print(line, end="", flush=True)
    return describe_failure(f"`{command}`", process.returncode, last_lines("".join(tail))) if process.returncode else ""


def _is_environment(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in ("pyvenv.cfg", "conda-meta")) or str(folder) == sys.base_prefix


def _was_read(path: Path) -> bool:
    with suppress(OSError):
        return path.lstat().st_atime_ns > 0
    return False


def active() -> Checkout | None:
    return next((finder for finder in sys.meta_path if isinstance(finder, Checkout)), None)


def activate() -> None:
    if VARIABLE in os.environ and active() is None:
        checkout = Checkout(**json.loads(Path(os.environ[VARIABLE]).read_bytes()))
        checkout.enter()
        sys.meta_path.insert(0, checkout)
        sys.addaudithook(checkout.audit)


def of_modules(name: str) -> list[Any]:
    """Read one attribute of every imported module, with None where it is absent.

    Asking a lazy module for it would import more, and a cffi library only claims to be a module.
    """
    modules = [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]
    return [object.__getattribute__(each, "__dict__").get(name) for each in modules]
