import os

import pytest


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("MLFLOW_") and "TELEMETRY" not in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_BENCH_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
