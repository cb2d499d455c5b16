import pytest

from mlflow_bench.report import html
from mlflow_bench.store.defaults import MLFLOW_DEFAULTS


@pytest.fixture
def here(inside, monkeypatch):
    """As the command would set it up, less the seconds that drawing a report takes."""
    for name, value in MLFLOW_DEFAULTS.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(html, "report", lambda result: [])
    return inside
