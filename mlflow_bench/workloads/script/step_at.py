"""Ending a step at each return of the function that the user names.

The function is wrapped where its source defines it, as the module is compiled. That also reaches one in the script
itself or inside another function, and goes around `mx.compile`, under which Python code runs only once.
"""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from mlflow_bench import Refusal, Step
from mlflow_bench.workloads.script.config import Config
from mlflow_bench.workloads.script.imports import ImportWatch
from mlflow_bench.workloads.script.stepper import Later, Observer, Stepper

_WRAP = "_mlflow_bench_step_at"
_SCOPES = (ast.FunctionDef, ast.ClassDef)


class StepAt:
    """Attributes:
    module, function: The two parts of `step_at`.
    found: The function has been wrapped.
    """

    def __init__(self, step_at: str, stepper: Stepper) -> None:
        module, _, self.function = step_at.partition(":")
        self.module = module.removesuffix(".py").replace("/", ".")
        self.found = False
        self._stepper = stepper
        self._inside = False
        setattr(builtins, _WRAP, self._wrap)

    def watch(self, imports: ImportWatch) -> None:
        imports.compile_with(self.module, self._compile_module)
        imports.after(self.module, self._replace_attribute)

    def compile(self, path: str) -> CodeType | None:
        """The file's code with the function wrapped, or None if the file does not define it."""
        tree = ast.parse(Path(path).read_bytes(), path)
        *outer, name = self.function.split(".")
        scopes: list[ast.AST] = [tree]
        for part in outer:
            scopes = [node for scope in scopes for node in _bindings(scope, part) if isinstance(node, _SCOPES)]
        # Each binding is wrapped, since `step = mx.compile(step)` may follow the definition.
        nodes = [node for scope in scopes for node in _bindings(scope, name) if not isinstance(node, ast.ClassDef)]
        for node in nodes:
            wrap = ast.copy_location(ast.Name(_WRAP, ast.Load()), node)
            if isinstance(node, ast.FunctionDef):
                node.decorator_list.insert(0, ast.copy_location(wrap, next(iter(node.decorator_list), node)))
            elif isinstance(node, ast.Assign):
                node.value = ast.copy_location(ast.Call(wrap, [node.value], []), node.value)
        self.found |= bool(nodes)
        return compile(tree, path, "exec", dont_inherit=True) if nodes else None

    def _compile_module(self, spec: ModuleSpec) -> CodeType | None:
        return self.compile(spec.origin) if spec.origin and spec.origin.endswith(".py") else None

    def _replace_attribute(self, module: ModuleType) -> None:
        """For what the module's source does not define: native, imported or inherited functions."""
        if self.found:
            return
        *outer, name = self.function.split(".")
        try:
            owner = functools.reduce(getattr, outer, module)
            setattr(owner, name, self._wrap(inspect.getattr_static(owner, name)))
        except (AttributeError, TypeError):
            raise Refusal(
                f"step_at names {self.function}, which {self.module} does not define; "
                "write a method as Class.method, and a function inside another as outer.inner"
            ) from None
        self.found = True

    def _wrap(self, function: Any) -> Any:
        if isinstance(function, (staticmethod, classmethod)):
            return type(function)(self._wrap(function.__func__))
        if not callable(function) or inspect.isclass(function) or hasattr(function, "parameters"):
            return function

        @functools.wraps(function)
        def marked(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs) if self._inside else self._call(function, args, kwargs)

        return marked

    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._stepper.is_in_loop() or self._stepper.cannot_wait():
            return function(*args, **kwargs)
        self._inside = True
        try:
            self._stepper.notice_work()
            if "mlx.core" in sys.modules:  # It is lazy, and computes a step after the function has returned.
                self._stepper.extend_first_step()
            value = function(*args, **kwargs)
            self._returned(args, value)
            self._stepper.end_step()
        finally:
            self._inside = False
        return value

    def _returned(self, args: tuple[Any, ...], value: Any) -> None:
        """JAX returns before its work is done. A function that returns no array has left its results elsewhere."""
        if jax := sys.modules.get("jax"):
            jax.block_until_ready(value if _holds_array(value) else jax.live_arrays())


class MlxLmStep(StepAt, Observer):
    """The step of `mlx_lm lora`. It returns before MLX computes it, so its loss and tokens belong to the next step."""

    NAME = "mlx_lm.tuner.trainer:train.step"

    def __init__(self, config: Config, stepper: Stepper) -> None:
        super().__init__(self.NAME, stepper)
        self._counts_tokens = not config.tokens_per_step
        self._calls: deque[tuple[Any, Any, Any]] = deque(maxlen=2)
        stepper.observers.append(self)

    def _returned(self, args: tuple[Any, ...], value: Any) -> None:
        self._calls.append((args[0], *value[:2]))

    def log(self, step: Step | None) -> None:
        if step and len(self._calls) == 2:
            (ids, spans, *_), loss, tokens = self._calls[0]
            step.log(loss=loss, samples=len(ids))
            if self._counts_tokens:
                padding = Later(lambda: 100 * (1 - sum(end for _, end in spans.tolist()) / ids.size))
                step.log(tokens=tokens, padding_percent=padding)

    def is_settling(self) -> bool:
        """The second step holds the work of the first."""
        return len(self._calls) == 1


def _holds_array(value: Any) -> bool:
    if isinstance(value, dict | tuple | list):
        return any(map(_holds_array, value.values() if isinstance(value, dict) else value))
    return hasattr(value, "block_until_ready")


def _bindings(scope: ast.AST, name: str) -> Iterator[ast.stmt]:
    """The statements that give `name` a value in this scope, also under an `if` or a `with`."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, _SCOPES):
            if node.name == name:
                yield node
        elif isinstance(node, ast.Assign):
            if any(isinstance(target, ast.Name) and target.id == name for target in node.targets):
                yield node
        elif not isinstance(node, ast.expr):
            yield from _bindings(node, name)
