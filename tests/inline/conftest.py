import os

import pytest

from mlflow_bench.worker import devices


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("MLFLOW_") and "TELEMETRY" not in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_BENCH_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """Other tests may have used MLX in this process, and a tracked loop would take it for its device."""
    monkeypatch.setattr(devices, "detect", devices.Device)
