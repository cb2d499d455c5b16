"""The MLflow project backend `bench-slurm`: the entry point runs here as usual, with the setting `slurm`."""

import json
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from mlflow import MlflowClient
from mlflow.projects import utils
from mlflow.projects.backend import AbstractBackend
from mlflow.projects.backend.local import LocalBackend

from mlflow_bench.errors import Refusal
from mlflow_bench.home import home
from mlflow_bench.results.layout import write_text

NAME = "bench-slurm"
# MLflow adds its own options to the user's backend config.
_MLFLOWS_KEYS = {value for name, value in vars(utils).items() if name.startswith("PROJECT_")}


class SlurmBackend(AbstractBackend):  # type: ignore[misc]
    def run(
        self,
        project_uri: str,
        entry_point: str,
        params: dict[str, str] | None,
        version: str | None,
        backend_config: dict[str, Any],
        tracking_uri: str,
        experiment_id: str,
    ) -> Any:
        command = click.get_current_context(silent=True)
        options = command.params if command and command.params.get("backend") == NAME else {}
        params = dict(params or {})
        try:
            params["slurm"] = _config_file(backend_config, options.get("backend_config"), params.get("slurm"))
        except Refusal as refusal:
            raise click.UsageError(str(refusal)) from None
        config = backend_config | {utils.PROJECT_SYNCHRONOUS: True}
        with _cloning_into(home() / "projects"):
            run = LocalBackend().run(project_uri, entry_point, params, version, config, tracking_uri, experiment_id)
        # `mlflow run` waits for no plugin's backend. It would leave at once, and Ctrl-C would have nothing to stop.
        if options:
            _wait(run, MlflowClient(tracking_uri), options.get("run_name"))
        return run


def _config_file(backend_config: dict[str, Any], given: str | None, parameter: str | None) -> str:
    """The user's own file where there is one, so that `resume` sees a time limit that was raised in it."""
    own = {key: value for key, value in backend_config.items() if key not in _MLFLOWS_KEYS}
    if parameter:
        if own:
            raise Refusal("--backend-config and -P slurm both say what to ask Slurm for; remove one")
        return parameter
    if given and given.endswith(".json"):
        return str(Path(given).absolute())
    return str(write_text(home() / "slurm" / f"{uuid.uuid4().hex[:8]}.json", json.dumps(own, indent=2)))


@contextmanager
def _cloning_into(folder: Path) -> Iterator[None]:
    """MLflow clones a git URL into the temporary folder, which the nodes do not share."""
    folder.mkdir(parents=True, exist_ok=True)
    earlier, tempfile.tempdir = tempfile.tempdir, str(folder)
    try:
        yield
    finally:
        tempfile.tempdir = earlier


def _wait(run: Any, client: Any, name: str | None) -> None:
    """MLflow would tag and name the run only once we return, and never after a failure."""
    try:
        if name:
            client.update_run(run.run_id, name=name)
        client.set_tag(run.run_id, "mlflow.project.backend", NAME)
        run.wait()
    except KeyboardInterrupt:
        run.cancel()
    if code := run.command_proc.returncode:
        # An entry point that was refused before its first job has not touched the run.
        if client.get_run(run.run_id).info.status == "RUNNING":
            client.set_terminated(run.run_id, "FAILED")
        raise click.exceptions.Exit(code if code > 0 else 128 - code)
