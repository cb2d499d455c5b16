import importlib.util

import pytest

from mlflow_bench.workloads.shared.mlx_runtime import load_blas
from tests.support.models import tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its weights are large enough for greedy text to depend on the whole prompt, and not to repeat one token."""
    return tiny_model(tmp_path_factory.mktemp("model"), initializer_range=0.3)


@pytest.fixture(scope="session", autouse=True)
def blas():
    """It has to be loaded before any test imports MLX."""
    if importlib.util.find_spec("mlx"):
        load_blas()
