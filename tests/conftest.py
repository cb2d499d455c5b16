import os

import pytest

from tests.support.bench import Bench

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.fixture(scope="module")
def shared_bench(tmp_path_factory):
    """For a slow run that several tests of a module look at."""
    return Bench(tmp_path_factory.mktemp("bench"))
