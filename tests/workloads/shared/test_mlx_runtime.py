"""Which BLAS MLX gets is settled when it is imported, so each test has a process of its own."""

import importlib.util
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or importlib.util.find_spec("mlx_lm") is None, reason="needs MLX on Linux"
)
MODULE = "mlflow_bench.workloads.shared.mlx_runtime"
NO_SYSTEM_OPENBLAS = """
import ctypes
load = ctypes.CDLL
ctypes.CDLL = lambda name, *args: load("no-such-library" if name == "libopenblas.so.0" else name, *args)
"""
START = f"""
from unittest.mock import Mock
from {MODULE} import start_mlx
trial = Mock(**{{"use_mlx.return_value": False}})
start_mlx(trial)
print(trial.mock_calls)
"""


def python(tmp_path, *arguments, **variables):
    env = os.environ | {"MLFLOW_BENCH_HOME": str(tmp_path)} | variables
    return subprocess.run([sys.executable, *arguments], env=env, check=True, capture_output=True, text=True).stdout


def test_the_forwarder_is_built_once_and_then_needs_no_compiler(tmp_path):
    [line] = python(tmp_path, "-m", MODULE).splitlines()
    assert "OpenBLAS" in line
    assert "NumPy's" in line
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".so"]
    assert python(tmp_path, "-m", MODULE, PATH="").strip() == line


def test_forwarded_products_are_right(tmp_path):
    script = f"""
from {MODULE} import load_blas
assert "NumPy's" in load_blas().name
import mlx.core as mx, numpy as np
mx.set_default_device(mx.cpu)
for dtype in ("float32", "float64"):
    a, b, c = (np.random.default_rng(0).integers(-9, 9, shape).astype(dtype) for shape in ((3, 5), (7, 5), (3, 7)))
    x, y, z = (mx.array(each, getattr(mx, dtype)) for each in (a, b, c))
    print(np.array_equal(x @ y.T, a @ b.T), np.array_equal(z.T @ x, c.T @ a))
    print(np.array_equal(mx.addmm(z, x, y.T, alpha=2, beta=3), 2 * a @ b.T + 3 * c))
"""
    assert python(tmp_path, "-c", script).split() == ["True"] * 6


def test_without_a_compiler_the_run_is_warned_and_the_slow_blas_is_logged(tmp_path):
    calls = python(tmp_path, "-c", NO_SYSTEM_OPENBLAS + START, PATH="")
    assert "reference BLAS" in calls
    assert "call.warn(" in calls
    assert "install gcc" in calls


def test_a_blas_that_comes_too_late_is_not_claimed(tmp_path):
    calls = python(tmp_path, "-c", "import mlx.core" + START)
    assert "reference BLAS" in calls
    assert "imported before" in calls


def test_mlx_lm_is_imported_without_torch(tmp_path):
    script = f"import sys, {MODULE} as m; m.import_mlx_lm(); print('mlx_lm' in sys.modules, 'torch' in sys.modules)"
    assert python(tmp_path, "-c", script).split() == ["True", "False"]


@pytest.mark.skipif(not 1 < (os.cpu_count() or 1) <= 64, reason="OpenBLAS starts a thread for each of up to 64 cores")
def test_a_core_is_spared_unless_the_threads_were_chosen(tmp_path, monkeypatch):
    for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    script = f"import {MODULE} as m; print(m.spare_a_core(), m.load_blas().openblas('get_num_threads')())"
    cores = len(os.sched_getaffinity(0))
    assert python(tmp_path, "-c", script).split() == [str(cores - 1)] * 2
    assert python(tmp_path, "-c", script, OMP_NUM_THREADS=str(cores)).split() == ["None", str(cores)]
