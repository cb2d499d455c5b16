"""The speed of MLX's float32 matrix product on the CPU, over NumPy's.

python benchmarks/mlx_blas.py            with the BLAS that the workloads load
python benchmarks/mlx_blas.py --stock    with MLX as it is installed
"""

import argparse
import statistics
import time

import numpy as np

from mlflow_bench.workloads.shared.mlx_runtime import load_blas

TARGET = 0.7


def seconds(work):
    start_s = time.perf_counter()
    work()
    return time.perf_counter() - start_s


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--stock", action="store_true", help="do not load the fast BLAS")
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    blas = "its stock BLAS" if options.stock else load_blas().name

    import mlx.core as mx

    a, b = np.random.default_rng(0).standard_normal((2, options.size, options.size), np.float32)
    x, y = mx.array(a), mx.array(b)
    np.testing.assert_allclose(mx.matmul(x, y, stream=mx.cpu), a @ b, atol=1e-2)
    products = {"MLX": lambda: mx.eval(mx.matmul(x, y, stream=mx.cpu)), "NumPy": lambda: a @ b}
    rounds = [
        {name: seconds(products[name]) for name in sorted(products, reverse=index % 2)}
        for index in range(options.rounds)
    ]
    print(f"MLX {mx.__version__} with {blas}; {options.size} x {options.size}, float32")
    for name in products:
        print(f"{name}: {2 * options.size**3 / statistics.median(each[name] for each in rounds) / 1e9:.1f} GFLOP/s")
    print(f"ratio: {statistics.median(each['NumPy'] / each['MLX'] for each in rounds):.3f} (target {TARGET} or more)")


if __name__ == "__main__":
    main()
