"""The plugin that MLflow loads in every process that imports it. It must be quick, and never raise."""

import os
import sys

from mlflow.tracking.context.abstract_context import RunContextProvider


class ProjectContext(RunContextProvider):  # type: ignore[misc]
    """Tells an entry point which interpreter and folder `mlflow run` was started with.

    MLflow starts the entry point in the project's folder, with whatever `python` is on PATH.
    """

    def __init__(self) -> None:
        if "run" in sys.argv[1:] and "mlflow" in sys.argv[0]:
            os.environ["MLFLOW_BENCH_PYTHON"] = sys.executable
            os.environ["MLFLOW_BENCH_CWD"] = os.path.abspath(os.curdir)

    def in_context(self) -> bool:
        return False

    def tags(self) -> dict[str, str]:
        return {}
