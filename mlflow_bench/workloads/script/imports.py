"""Acting on modules when the script imports them. Importing them first would come before the variables it sets."""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

Compile = Callable[[ModuleSpec], CodeType | None]


class ImportWatch:
    """A finder that asks the others, and wraps the loader of a module that is watched."""

    def __init__(self) -> None:
        self._after: dict[str, list[Callable[[ModuleType], object]]] = defaultdict(list)
        self._compilers: dict[str, Compile] = {}
        self._asking: set[str] = set()
        sys.meta_path.insert(0, self)

    def after(self, name: str, action: Callable[[ModuleType], object]) -> None:
        if name in sys.modules:
            action(sys.modules[name])
        else:
            self._after[name].append(action)

    def compile_with(self, name: str, compiler: Compile) -> None:
        """`compiler` gives the module's code, or None for the usual code."""
        self._compilers[name] = compiler

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        # Another finder may ask all the others too.
        if (name not in self._after and name not in self._compilers) or name in self._asking:
            return None
        self._asking.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._asking.remove(name)
        if spec and spec.loader:
            loader: Any = _Loader(spec, self._compilers.get(name), self._after.get(name, []))
            spec.loader = loader
        return spec


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` is called in the function's place, with the function as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


class _Loader:
    def __init__(
        self, spec: ModuleSpec, compiler: Compile | None, actions: Sequence[Callable[[ModuleType], object]]
    ) -> None:
        self._spec = spec
        self._original: Any = spec.loader
        self._compiler = compiler
        self._actions = actions

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._original
        if code := self._compiler and self._compiler(self._spec):
            exec(code, vars(module))
        else:
            self._original.exec_module(module)
        for action in self._actions:
            action(module)
