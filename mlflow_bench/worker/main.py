"""The three things a worker is started for: to answer questions, to prepare cases, or to run a trial."""

from __future__ import annotations

import faulthandler
import functools
import importlib.util
import os
import random
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from mlflow_bench.errors import Refusal
from mlflow_bench.programs import ProgramError, cause_of
from mlflow_bench.record.events import Cause, Environment, Exit, Preparing
from mlflow_bench.record.metrics import Metrics
from mlflow_bench.record.worker_jobs import (
    MARK,
    MARK_LIMIT,
    PrepareJob,
    TrialJob,
    VariantJob,
    mark_number,
    read_job,
)
from mlflow_bench.redaction import redact, remember
from mlflow_bench.worker import checkout, environment, ranks
from mlflow_bench.worker.channel import Channel
from mlflow_bench.worker.definition import Asked, Workload
from mlflow_bench.worker.loading import is_users, load, search_path
from mlflow_bench.worker.paced_loop import PacedLoop
from mlflow_bench.worker.profiling import ProfiledLoop
from mlflow_bench.worker.recorder import Case, Variant
from mlflow_bench.worker.schema import build_config, describe, describe_fields, plain
from mlflow_bench.worker.trial import Skipped, Trial

_PACKAGE = str(Path(__file__).parent)


def main(folder: str) -> int:
    job = read_job(Path(folder))
    rank, local_rank = ranks.from_environment(job.variant.settings.world_size) if isinstance(job, TrialJob) else (0, 0)
    _wear_mark()
    faulthandler.enable()
    # When a trial hangs, the runner asks where.
    faulthandler.register(signal.SIGUSR2, Path(folder, f"stack-{rank}").open("w"), all_threads=True)  # noqa: SIM115
    channel = Channel(folder, rank, job.trial if isinstance(job, TrialJob) else None)
    match job:
        case TrialJob():
            return _reporting(channel, lambda: _run_trial(channel, job, rank, local_rank, Path(folder)))
        case PrepareJob():
            return _reporting(channel, lambda: _prepare(channel, job))
    return _reporting(channel, lambda: _answer_questions(channel))


def _reporting(channel: Channel, work: Callable[[], None]) -> int:
    """Do the work, tell the runner how it ended, and return the exit status."""
    try:
        work()
    except Skipped as skip:
        channel.emit(Exit("skipped", str(skip)))
        return 0
    except (Exception, SystemExit) as error:
        # The last word comes first: printing fails when the log has filled the disk.
        channel.emit(Exit("failed", _explain(error), _cause(error), at=time.time()))
        if not isinstance(error, Refusal):
            traceback.print_exc()
        return 1
    channel.emit(Exit("finished"))
    return 0


def _wear_mark() -> None:
    if sys.platform == "linux" and MARK in os.environ:
        with suppress(ValueError, OSError):  # The limit has a ceiling, so only the variable marks us.
            resource.setrlimit(MARK_LIMIT, (mark_number(os.environ[MARK]), resource.getrlimit(MARK_LIMIT)[1]))


def _cause(error: BaseException) -> Cause:
    if isinstance(error, ProgramError):
        return error.cause
    if isinstance(error, Refusal):
        return "refusal"
    return "memory" if isinstance(error, MemoryError) else cause_of(f"{type(error).__name__}: {error}")


def _explain(error: BaseException) -> str:
    if isinstance(error, Refusal):
        return str(error)
    text = redact(f"{type(error).__name__}: {error}".removesuffix(": "))[:2000]  # A cut secret would not be known.
    if _cause(error) == "memory":
        text = f"out of memory ({text})"
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not frame.filename.startswith((_PACKAGE, "<"))]
    theirs = [frame for frame in outside if is_users(frame.filename)] or outside
    return f"{text} ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else text


def _answer_questions(channel: Channel) -> None:
    """The runner imports no workload, since one may import a framework at its top."""
    load_once = functools.cache(load)
    untouched = dict(os.environ), list(sys.path)
    reply: dict[str, Any] = {}
    while question := channel.ask("next", **reply):
        try:
            if question["do"] == "missing":
                reply = {"value": [name for name in question["modules"] if importlib.util.find_spec(name) is None]}
                continue
            if question["do"] == "packages":
                reply = {"value": environment.packages()}
                continue
            reply = {"value": _answer(load_once(question["target"]), question)}
            if question["do"] == "describe":
                path = search_path(question["target"]) + untouched[1]
                reply["value"]["sets_environment"] = (dict(os.environ), sys.path) != (untouched[0], path)
        except (Exception, SystemExit) as error:
            reply = {"error": _explain(error), "refused": isinstance(error, Refusal)}


def _answer(workload: Workload, question: dict[str, Any]) -> Any:
    if question["do"] == "describe":
        return describe(workload)
    if question["do"] == "translate":
        return workload.translate(question["options"]) if workload.translate else question["options"]
    config = build_config(workload, question["params"])
    if question["do"] == "gpu_defaults":
        assert workload.gpu_defaults is not None
        gpu = workload.gpu_defaults.find_gpu(config, question["device"])
        return dict(workload.gpu_defaults.choose(gpu)) if gpu else {}
    if question["do"] == "adapt":
        assert workload.adapt is not None
        found = dict(workload.adapt(config, Asked(question["largest"], tuple(question["judged_metrics"]))))
        metrics = {name: asdict(each) for name, each in found.pop("metrics", {}).items()}
        return {"settings": plain(found), "metrics": metrics}
    if question["do"] == "preload":
        modules = workload.preload(config) if callable(workload.preload) else workload.preload
        return [modules] if isinstance(modules, str) else list(modules)
    if question["do"] == "environment" and workload.environment:
        return {name: str(value) for name, value in workload.environment(config).items()}
    if question["do"] == "user_code" and workload.user_code:
        return str(workload.user_code(config))
    return None


def _params(workload: Workload, variant: VariantJob) -> dict[str, Any]:
    """At a commit, what the user left alone has that commit's default, which may be the very change."""
    params = variant.params
    remember("", params)
    if (commit := checkout.active()) is None:
        return params
    defaults = {each["name"]: each["default"] for each in describe_fields(workload.config_type)}
    if unknown := set(variant.chosen) - defaults.keys():
        raise Refusal(
            f"the workload has no parameter {min(unknown)!r} in the commit {commit.commit[:10]}; leave it out"
        )
    return defaults | {name: params[name] for name in variant.chosen}


def _prepare(channel: Channel, job: PrepareJob) -> None:
    workload = load(job.target)
    assert workload.prepare is not None
    for case in job.cases:
        channel.emit(Preparing(case.index))
        variants = tuple(
            Variant(channel.emit, each, build_config(workload, _params(workload, each))) for each in case.variants
        )
        workload.prepare(Case(variants, Path(case.folder), Path(job.cache)))
        if commit := checkout.active():
            commit.check_files()


def _run_trial(channel: Channel, job: TrialJob, rank: int, local_rank: int, logs: Path) -> None:
    if rank == 0:
        channel.emit(Environment(environment.facts(), environment.packages()))
    variant = job.variant
    # In one round only, since the watch cannot be taken off again.
    is_watched = (rank, job.round) == (0, 0)
    files = environment.FileWatch(variant.params.values()) if is_watched and search_path(job.target) else None
    workload = load(job.target)
    if is_watched and workload.user_code and not files:
        files = environment.FileWatch(variant.params.values())
    loop = PacedLoop(channel, variant.settings)
    if job.profile:
        loop = ProfiledLoop(channel, variant.settings, Path(variant.artifacts), rank)
    loop.metrics = Metrics(workload.metrics)

    def leave(problem: Exception | None) -> NoReturn:
        def conclude() -> None:
            if problem:
                raise problem
            _conclude(channel, loop, trial, files)

        os._exit(_reporting(channel, conclude))

    trial = Trial(
        loop,
        variant.name,
        variant.settings,
        artifacts=Path(variant.artifacts),
        folder=Path(job.folder),
        logs=logs,
        round=job.round,
        prepared=job.prepared,
        rank=rank,
        local_rank=local_rank,
        variants=job.variants,
        leave=leave,
    )
    random.seed(trial.seed)
    params, commit = _params(workload, variant), checkout.active()
    if commit:
        trial.effective(**{name: value for name, value in params.items() if name not in variant.chosen})
        trial.describe(git_commit=commit.commit, git_dirty="false", git_branch=variant.settings.git_ref)
    workload(build_config(workload, params), trial)
    _conclude(channel, loop, trial, files)


def _conclude(channel: Channel, loop: PacedLoop, trial: Trial, files: environment.FileWatch | None) -> None:
    loop.close()
    if commit := checkout.active():
        commit.check_files()
        commit.check_used()
        trial.describe(git_modules=", ".join(commit.imported()) or None)
    wanted, used = trial.device.partition(":")[0], loop.device.name
    if wanted not in ("auto", used) and not (wanted == "gpu" and used != "cpu"):
        raise Refusal(f"device={trial.device}, but the workload computed on {used}; have it call trial.use_torch()")
    if trial.rank == 0:
        channel.emit(Environment(environment.facts() | (files.facts() if files else {})))
    ranks.leave()
