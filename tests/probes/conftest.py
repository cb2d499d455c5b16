import sys

import pynvml
import pytest

from mlflow_bench.probes.energy import rapl
from tests.support import nvml as stand_in


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def nvml(nvml_library, tmp_path, monkeypatch):
    """A host whose only sensors are those that the test adds, with the real pynvml over the stand-in."""
    cards = stand_in.StandIn(nvml_library, tmp_path / "cards")
    monkeypatch.setattr(pynvml, "nvmlLib", cards.library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(rapl, "POWERCAP", tmp_path / "powercap")
    monkeypatch.setitem(sys.modules, "amdsmi", None)
    monkeypatch.setitem(sys.modules, "zeus_apple_silicon", None)
    return cards
