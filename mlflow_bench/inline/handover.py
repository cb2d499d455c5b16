"""Getting a tracked loop's journal into MLflow.

A short-lived process does it, so the user's own gets no import, setting or hung connection from us.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from mlflow_bench.errors import Refusal
from mlflow_bench.garbage import collect_seldom
from mlflow_bench.programs import describe_status, last_lines
from mlflow_bench.record.events import Tracked
from mlflow_bench.results.layout import Layout
from mlflow_bench.store.connection import configured_uri, configured_workspace
from mlflow_bench.store.defaults import MLFLOW_DEFAULTS

_PATIENCE_S = 5
_LATER = "`mlflow-bench sync` delivers it later"


def destination() -> Tracked:
    """Where the user's own MLflow calls would log now. Unless they have imported mlflow, no run is active."""
    name, number = os.environ.get("MLFLOW_EXPERIMENT_NAME"), os.environ.get("MLFLOW_EXPERIMENT_ID")
    uri, run_id = configured_uri(), os.environ.get("MLFLOW_RUN_ID")
    if fluent := sys.modules.get("mlflow.tracking.fluent"):
        uri = str(sys.modules["mlflow"].get_tracking_uri())
        if run := fluent.active_run():
            run_id = run.info.run_id
        # `mlflow.set_experiment` outranks the variables.
        if chosen := getattr(fluent, "_active_experiment_id", None):
            name, number = None, chosen
    if uri.startswith("sqlite:///"):
        uri = f"sqlite:///{os.path.abspath(uri.removeprefix('sqlite:///'))}"
    return Tracked(
        uri=uri,
        experiment_name=name,
        experiment_id=number,
        run_id=run_id,
        joined=bool(run_id),
        workspace=configured_workspace(),
    )


def hand_over(layout: Layout, to: Tracked, wait_s: float) -> str:
    """What to tell the user. Once `wait_s` is over, the delivery goes on by itself."""
    chosen = {
        "MLFLOW_TRACKING_URI": to.uri,
        "MLFLOW_EXPERIMENT_NAME": to.experiment_name,
        "MLFLOW_EXPERIMENT_ID": to.experiment_id,
    }
    env = {name: value for name, value in (dict(os.environ) | MLFLOW_DEFAULTS | chosen).items() if value is not None}
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(layout.folder)],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            code = process.wait(wait_s)
        except subprocess.TimeoutExpired:
            return f"it is being sent to MLflow in the background; if that fails, {_LATER}"
        last = last_lines(output, 1)
    if code == 0:
        return last
    return f"warning: not in MLflow yet: {last or f'the upload {describe_status(code)}'}. Nothing is lost: {_LATER}"


def _deliver(layout: Layout) -> None:
    from mlflow_bench.commands.sync import deliver

    try:
        print(f"the run: {deliver(layout, patience_s=_PATIENCE_S).link}")
    except Refusal as refusal:
        sys.exit(" ".join(str(refusal).split()))


if __name__ == "__main__":
    collect_seldom()
    _deliver(Layout(Path(sys.argv[1])))
