import pytest


@pytest.fixture
def uncompiled():
    """On the CPU every new fused kernel costs a run of g++."""
    mx = pytest.importorskip("mlx.core")
    mx.disable_compile()
    yield
    mx.enable_compile()
