"""Your own training script, unmodified: it is run as __main__, timed from outside, and stopped after the last step."""

from __future__ import annotations

import importlib.util
import os
import random
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from mlflow_bench import Case, ProgramError, Refusal, Trial, workload
from mlflow_bench.workloads.script.config import Config
from mlflow_bench.workloads.script.imports import ImportWatch, wrap
from mlflow_bench.workloads.script.own_ranks import OwnRanks
from mlflow_bench.workloads.script.step_at import MlxLmStep, StepAt
from mlflow_bench.workloads.script.stepper import Stepper
from mlflow_bench.workloads.script.torch_hooks import TorchHooks
from mlflow_bench.workloads.shared.programs import at_commit, check_threads, isolate_mlflow, variables


def prepare(case: Case[Config]) -> None:
    for variant in case.variants:
        config = variant.config
        check_threads(variant, config.env)
        if config.script and not variant.at_commit(Path(config.script).expanduser()).is_file():
            raise Refusal(f"there is no file {Path(config.script).absolute()}; the script's arguments go after --")


@workload(
    prepare=prepare,
    environment=lambda config: variables(config.env),
    user_code=Config.code,
    passthrough="args",
    placeholders=("args", "extra_args", "env"),
    distributed=True,
    steps=10,
    warmup=3,
)
def script(config: Config, trial: Trial) -> None:
    """Any Python training script, without editing it."""
    isolate_mlflow(trial, config.env)
    imports, stepper = ImportWatch(), Stepper(config, trial)
    _seed(imports, (trial.seed + trial.rank) % 2**32)
    own_ranks = OwnRanks(imports, trial, stepper)
    imports.after("torch", lambda torch: TorchHooks(torch, config, trial, stepper, own_ranks.stop_watching))
    imports.after("torch", lambda torch: _allow_one_profiler(torch, stepper))
    step_at = StepAt(config.step_at, stepper) if config.step_at and config.step_at != MlxLmStep.NAME else None
    if not step_at:
        MlxLmStep(config, stepper).watch(imports)
        imports.after("mlx.core", lambda _: own_ranks.stop_watching())
        own_ranks.watch_children()

    status: object = 0
    try:
        _run_as_main(config, trial, imports, step_at)
    except SystemExit as leaving:
        status = leaving.code or 0
    # Only the extra steps for energy may be cut short.
    if status != 0 or stepper.done < trial.n_warmup + trial.n_steps:
        with trial.open_log() as output:
            raise ProgramError(f"{config.script or config.module} {_ending(trial, stepper, step_at, status)}", output)


def _seed(imports: ImportWatch, seed: int) -> None:
    """So that the variants of a script with no seed of its own have comparable losses."""
    random.seed(seed)
    imports.after("numpy.random", lambda module: module.seed(seed))
    imports.after("torch", lambda torch: torch.manual_seed(seed))
    imports.after("mlx.core", lambda mx: mx.random.seed(seed))


def _allow_one_profiler(torch: Any, stepper: Stepper) -> None:
    """Beside that of `profile`, the script's own would crash, or raise and so run the script's `finally`."""
    running: set[object] = set()

    def prepare(original: Callable[[Any], None], profiler: Any) -> None:
        if running - {profiler}:
            stepper.leave(Refusal("the script runs torch.profiler itself, and only one can run; turn that off"))
        running.add(profiler)
        original(profiler)

    def stop(original: Callable[..., Any], profiler: Any, *error: Any) -> Any:
        running.discard(profiler)
        return original(profiler, *error)

    wrap(torch.autograd.profiler.profile, "_prepare_trace", prepare)
    wrap(torch.autograd.profiler.profile, "__exit__", stop)


def _run_as_main(config: Config, trial: Trial, imports: ImportWatch, step_at: StepAt | None) -> None:
    """As Python does. `runpy` has no way to change the code, which `step_at` needs."""
    main = ModuleType("__main__")
    sys.argv[:] = ["-m", *at_commit(trial, config.arguments())]
    if step_at and step_at.module != "__main__":
        step_at.watch(imports)
    if config.script:
        given = Path(config.script).expanduser()
        file = trial.at_commit(given).absolute()
        sys.path.insert(0, str(file.resolve().parent))
        names = {given.stem, str(given.with_suffix("")).replace("/", ".")}
    else:
        sys.path.insert(0, os.getcwd())
        main.__spec__ = spec = _find_module(str(config.module))
        main.__loader__, main.__package__ = spec.loader, spec.parent
        file, names = Path(str(spec.origin)), {spec.name}
    sys.argv[0] = main.__file__ = str(file)

    if step_at and step_at.module in {"__main__", *names}:
        if (code := step_at.compile(str(file))) is None:
            raise Refusal(
                f"step_at names {step_at.function}, which {file.name} does not define; "
                "name the module that defines it, and write a function inside another as outer.inner"
            )
    else:
        code = compile(file.read_bytes(), str(file), "exec", dont_inherit=True)
    sys.modules["__main__"] = main
    exec(code, vars(main))


def _find_module(name: str) -> ModuleSpec:
    spec = None
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
    if spec is None or not (spec.submodule_search_locations is not None or str(spec.origin).endswith(".py")):
        raise Refusal(f"{sys.executable} has no module {name} to run; install it there, or give a file with script")
    return spec if spec.submodule_search_locations is None else _find_module(f"{name}.__main__")


def _ending(trial: Trial, stepper: Stepper, step_at: StepAt | None, status: object) -> str:
    if status != 0:
        if status == 2 and not stepper.done:
            return "exited with status 2 before its first step, as when it rejects its arguments"
        how = f"status {status}" if isinstance(status, int) else repr(str(status))
        return f"exited with {how} after {stepper.done} steps"
    if stepper.done:
        more = "" if trial.n_warmup else ", after one that starts the clock"
        compiled = ". Python code inside a compiled function runs only once" if step_at and stepper.done == 1 else ""
        return (
            f"ended after {stepper.done} steps, and the trial needs {trial.n_warmup} warm-up + {trial.n_steps} "
            f"measured steps{more}; let it train for longer, or lower steps{compiled}"
        )
    if step_at:
        missed = f"called {step_at.function}" if step_at.found else f"imported {step_at.module}"
        return f"took no step: it never {missed}, which step_at names"
    return (
        "took no step: no torch optimizer stepped in its own process; name the function that it calls once a step with "
        "step_at=module:function"
    )
