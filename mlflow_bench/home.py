"""Where journals and caches are kept."""

import os
from pathlib import Path


def home() -> Path:
    return Path(os.environ.get("MLFLOW_BENCH_HOME") or "~/.mlflow-bench").expanduser().absolute()
