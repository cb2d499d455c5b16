import os

import pytest

from tests.support.bench import Bench

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.fixture
def inside(bench, monkeypatch):
    """As `bench`, for calls in this process: a new one would spend seconds on importing MLflow."""
    for name in list(os.environ):
        if name.startswith("MLFLOW_"):
            monkeypatch.delenv(name)
    for name, value in bench.env.items():
        if name.startswith("MLFLOW_"):
            monkeypatch.setenv(name, value)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", bench.uri)
    monkeypatch.chdir(bench.folder)
    return bench


@pytest.fixture(scope="module")
def shared_bench(tmp_path_factory):
    """For a slow run that several tests of a module look at."""
    return Bench(tmp_path_factory.mktemp("bench"))
