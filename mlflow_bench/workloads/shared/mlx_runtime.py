"""Starting MLX with a fast BLAS, and mlx-lm. Run as a module, it prints which BLAS MLX gets.

On Linux, MLX's wheel bundles the reference BLAS, which is some 60 times slower than NumPy's. A library
that exports `cblas_sgemm` takes its place if it is loaded globally before MLX is imported.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlflow_bench import Trial

_SOURCE = Path(__file__).with_name("blas_forwarder.c")
_BUNDLED = "MLX's reference BLAS"
_TF32 = "MLX_ENABLE_TF32"
_MAX_MB, _MAX_OPS = "MLX_MAX_MB_PER_BUFFER", "MLX_MAX_OPS_PER_BUFFER"
SHORT_QUEUE_MB = 50


@dataclass(frozen=True)
class Blas:
    """Attributes:
    name: What computes MLX's float32 products on the CPU.
    problem: Why that is slow, and the fix. None where it is fast.
    openblas: Where it is an OpenBLAS, its function of a name such as `get_config`.
    """

    name: str
    problem: str | None = None
    openblas: Callable[[str], Any] | None = None


class _Unavailable(Exception):
    pass


def start_mlx(trial: Trial, *, tf32: bool = True) -> bool:
    """Call it before importing MLX. It applies the trial's settings, and returns whether MLX is on a GPU.

    `tf32` is whether a GPU may round float32 products to TF32, unless the user has set MLX_ENABLE_TF32.
    """
    blas = load_blas()
    on_gpu = trial.use_mlx()
    if on_gpu:
        import mlx.core as mx

        if not tf32 and _TF32 not in os.environ:
            mx.config.update(_TF32, 0)
        trial.describe(mlx_tf32="allowed" if allows_tf32() else "off")
    else:
        trial.effective(mlx_blas=blas.name)
        if blas.problem:
            trial.warn(f"MLX's matrix products are many times slower than they could be: {blas.problem}")
    return on_gpu


def spare_a_core() -> int | None:
    """Keep OpenBLAS off one core, unless its threads were chosen. Return their number, if that changed it.

    Its threads wait for each other in every product. With one on each core, any other program makes a step several
    times slower, and that noise hides every difference.
    """
    openblas = load_blas().openblas
    if openblas is None or os.environ.keys() & {"OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"}:
        return None
    threads = len(os.sched_getaffinity(0)) - 1
    if not 0 < threads < openblas("get_num_threads")():
        return None
    openblas("set_num_threads")(threads)
    return threads


def allows_tf32() -> bool:
    """MLX allows it by default. NVIDIA cards since Ampere use it, and Apple's since the M5."""
    import mlx.core as mx

    return bool(mx.config.get(_TF32, 1))


def shorten_queue(megabytes: int | None = None) -> str:
    """On CUDA, limit the work that MLX queues ahead of the card, and return the limits that then hold.

    A buffer is freed only when its work has run. With MLX's limits for an H100, a small model's layers hold 19 GiB.
    `None` is the short queue, unless the user has set one of MLX's variables. 0 leaves the limit as it is.
    """
    import mlx.core as mx

    limits = {name: os.environ[name] for name in (_MAX_MB, _MAX_OPS) if name in os.environ}
    if megabytes is None and not limits:
        megabytes = SHORT_QUEUE_MB
    if megabytes:
        limits[_MAX_MB] = str(megabytes)
        # A stream keeps the limits under which it was made, and the default one may exist already.
        mx.config.update(_MAX_MB, megabytes)
        mx.set_default_stream(mx.new_stream(mx.default_device()))
    return ", ".join(f"{name}={value}" for name, value in sorted(limits.items())) or "default"


def import_mlx_lm() -> None:
    """Import mlx-lm with torch hidden. For a process that will never use torch through transformers."""
    load_blas()
    with torch_hidden():
        importlib.import_module("mlx_lm")


@contextmanager
def torch_hidden() -> Iterator[None]:
    """mlx-lm takes its tokenizers from transformers, which loads torch and scikit-learn if torch is installed.

    That would add seconds to every trial, and hundreds of megabytes to its resident memory. transformers looks for
    torch once, so only its first import matters.
    """
    hide = "torch" not in sys.modules and "transformers" not in sys.modules
    if hide:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hide:
            del sys.modules["torch"]


def cast_weights(network: Any, dtype: str) -> None:
    """A model may keep some weights, such as a router's bias, at the precision that they are stored in."""
    import mlx.core as mx
    from mlx.utils import tree_map_with_path

    may_cast = getattr(network, "cast_predicate", lambda path: True)

    def cast(path: str, array: Any) -> Any:
        return array.astype(getattr(mx, dtype)) if may_cast(path) and mx.issubdtype(array.dtype, mx.floating) else array

    network.update(tree_map_with_path(cast, network.parameters()))


def main_dtype(network: Any) -> str:
    """That of the largest array that is not packed, whatever config.json says."""
    import mlx.core as mx
    from mlx.utils import tree_flatten

    floats = [array for _, array in tree_flatten(network.parameters()) if mx.issubdtype(array.dtype, mx.floating)]
    return str(max(floats, key=lambda array: array.size).dtype).rpartition(".")[2]


@functools.cache
def load_blas() -> Blas:
    """Load the fastest BLAS to be had, then import MLX."""
    if sys.platform != "linux":
        return Blas("Accelerate" if sys.platform == "darwin" else "MLX's own")
    if "mlx.core" in sys.modules:
        return Blas(_BUNDLED, "MLX was imported before its BLAS was chosen; call start_mlx first")
    try:
        return _forward_to_numpy()
    except _Unavailable as reason:
        try:
            system = ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
        except OSError:
            return Blas(_BUNDLED, f"{reason}, or install OpenBLAS (Debian and Ubuntu: libopenblas0)")
        return _openblas("system", lambda name: system[f"openblas_{name}"])


def _forward_to_numpy() -> Blas:
    import numpy

    libraries = sorted((Path(numpy.__file__).parents[1] / "numpy.libs").glob("libscipy_openblas64_*.so"))
    if not libraries:
        raise _Unavailable("this NumPy brings no OpenBLAS; run `pip install --force-reinstall 'numpy>=2'`")
    try:
        openblas = ctypes.CDLL(str(libraries[0]))
        targets = {name: openblas[f"scipy_cblas_{name}64_"] for name in ("sgemm", "dgemm")}
        forwarder = ctypes.CDLL(str(_build_forwarder()), ctypes.RTLD_GLOBAL)
    except (OSError, AttributeError) as error:
        raise _Unavailable(f"{error}; set MLFLOW_BENCH_HOME to a folder that can hold programs") from None
    for name, target in targets.items():
        ctypes.c_void_p.in_dll(forwarder, f"forward_{name}").value = ctypes.cast(target, ctypes.c_void_p).value

    import mlx.core as mx

    square = mx.array(numpy.ones((8, 8), numpy.float32))
    mx.eval(mx.matmul(square, square, stream=mx.cpu))
    if not ctypes.c_int.in_dll(forwarder, "forward_used").value:
        return Blas(
            "MLX's own", "this build of MLX keeps to a BLAS of its own; if that is slow, use the mlx[cpu] wheel"
        )
    return _openblas("NumPy's", lambda name: openblas[f"scipy_openblas_{name}64_"])


def _build_forwarder() -> Path:
    cache = Path(os.environ.get("MLFLOW_BENCH_HOME") or "~/.mlflow-bench").expanduser().absolute() / "cache"
    # A home folder may be shared by machines of several kinds.
    library = cache / f"mlx-forwarder-{platform.machine()}-{hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:12]}.so"
    if library.exists():
        return library
    compiler = next(filter(None, map(shutil.which, ("cc", "gcc", "clang", "g++", "c++"))), None)
    if compiler is None:
        raise _Unavailable("there is no C compiler; install gcc")
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        built = Path(scratch) / library.name
        command = [compiler, "-x", "c", "-O2", "-shared", "-fPIC", "-nostdlib", "-o", str(built), str(_SOURCE)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            reason = result.stderr.strip().partition("\n")[0]
            raise _Unavailable(f"{compiler} cannot build {_SOURCE.name} ({reason}); mend the compiler")
        built.replace(library)
    return library


def _openblas(whose: str, function: Callable[[str], Any]) -> Blas:
    describe = function("get_config")
    describe.restype = ctypes.c_char_p
    return Blas(f"{' '.join(describe().decode().split()[:2])} ({whose})", openblas=function)


def main() -> None:
    if importlib.util.find_spec("mlx") is None:
        print("MLX is not installed; run `pip install 'mlflow-bench[mlx-cce]'`")
    elif (blas := load_blas()).problem:
        print(f"MLX is slow on the CPU, with {blas.name}: {blas.problem}")
    else:
        print(f"MLX's BLAS on the CPU is {blas.name}")


if __name__ == "__main__":
    main()
