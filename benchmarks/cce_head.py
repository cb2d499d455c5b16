"""Peak memory and time of the cut cross-entropy over the stock loss, for an output head alone.

    python benchmarks/cce_head.py            the ratios, then the memory curve against sequence length
    python benchmarks/cce_head.py --help

Both losses are compiled, run forward and backward in float32, and take turns in one process. Peak memory is
the allocator's, and includes the head's weight, the hidden states and the gradients.
"""

import argparse
import statistics
import time

from mlflow_bench.workloads.shared.mlx_runtime import load_blas

BLAS = load_blas()

import mlx.core as mx  # noqa: E402
import mlx.nn as nn  # noqa: E402

from mlflow_bench.workloads.mlx_cce.cce import Head, cut_cross_entropy, pick_chunk_size  # noqa: E402

TARGET_SHAPE = (2048, 49152, 576)
TARGETS = {"frozen": (0.12, 1.00), "trainable": (0.25, 1.10)}


def losses(trainable, chunk_size):
    def stock(hidden, weight, labels):
        return nn.losses.cross_entropy(hidden @ weight.T, labels, reduction="mean")

    def cce(hidden, weight, labels):
        return cut_cross_entropy(hidden, Head(weight, trainable=trainable), labels, chunk_size)

    argnums = (0, 1) if trainable else (0,)
    return {loss.__name__: mx.compile(mx.value_and_grad(loss, argnums)) for loss in (stock, cce)}


def inputs(tokens, vocab_size, hidden_size):
    mx.random.seed(0)
    hidden = mx.random.normal((tokens, hidden_size))
    weight = mx.random.normal((vocab_size, hidden_size), scale=hidden_size**-0.5)
    arrays = hidden, weight, mx.random.randint(0, vocab_size, (tokens,))
    mx.eval(arrays)
    return arrays


def measure(function, arrays):
    """Seconds, and peak MiB."""
    mx.synchronize()
    mx.reset_peak_memory()
    start_s = time.perf_counter()
    mx.eval(function(*arrays))
    mx.synchronize()
    return time.perf_counter() - start_s, mx.get_peak_memory() / 2**20


def gradient_error(functions, arrays):
    """Also the warm-up."""
    expected, actual = (function(*arrays)[1] for function in functions.values())
    pairs = zip(expected, actual, strict=True) if isinstance(expected, tuple) else [(expected, actual)]
    return max((mx.abs(a - b).max() / mx.abs(a).max()).item() for a, b in pairs)


def print_ratios(options):
    arrays = inputs(options.tokens, options.vocab_size, options.hidden_size)
    chunk_size = options.chunk_size or pick_chunk_size(options.tokens, options.vocab_size, options.hidden_size)
    print(f"{options.tokens} x {options.vocab_size} x {options.hidden_size}, chunks of {chunk_size}")
    for kind, (memory_target, time_target) in TARGETS.items():
        functions = losses(kind == "trainable", options.chunk_size)
        error = gradient_error(functions, arrays)
        rounds = []
        for index in range(options.rounds):
            rounds.append({name: measure(functions[name], arrays) for name in sorted(functions, reverse=index % 2)})
        mib = {name: max(each[name][1] for each in rounds) for name in functions}
        seconds = {name: statistics.median(each[name][0] for each in rounds) for name in functions}
        ratios = [each["cce"][0] / each["stock"][0] for each in rounds]
        print(
            f"{kind} head (gradients differ by {error:.0e})\n"
            f"  memory {mib['cce'] / mib['stock']:.3f}  {mib['cce']:.0f} / {mib['stock']:.0f} MiB\n"
            f"  time   {statistics.median(ratios):.3f}  {seconds['cce']:.2f} / {seconds['stock']:.2f} s; "
            f"rounds from {min(ratios):.3f} to {max(ratios):.3f}"
        )
        if (options.tokens, options.vocab_size, options.hidden_size) == TARGET_SHAPE:
            print(f"  targets: at most {memory_target:.2f} and {time_target:.2f}")


def print_curve(options):
    print("\nPeak MiB\n| tokens | frozen, stock | frozen, cce | trainable, stock | trainable, cce |")
    print("| --- " * 5 + "|")
    for tokens in options.curve:
        arrays = inputs(tokens, options.vocab_size, options.hidden_size)
        functions = [each for trainable in (False, True) for each in losses(trainable, options.chunk_size).values()]
        print(f"| {tokens} |", *(f"{measure(function, arrays)[1]:.0f} |" for function in functions))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--vocab-size", type=int, default=49152)
    parser.add_argument("--hidden-size", type=int, default=576)
    parser.add_argument("--chunk-size", type=int, default=0, help="0 picks it from the shape")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--curve", type=int, nargs="*", default=[256, 512, 1024, 2048, 4096], help="token counts")
    options = parser.parse_args()
    print(f"MLX {mx.__version__} on {mx.default_device()}; BLAS on the CPU: {BLAS.name}")
    print_ratios(options)
    if options.curve:
        print_curve(options)


if __name__ == "__main__":
    main()
