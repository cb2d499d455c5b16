"""Peak memory and time of the cut cross-entropy over the stock loss, for an output head alone.

    python benchmarks/cce_head.py                      float32, then the memory curve against the token count
    python benchmarks/cce_head.py --dtype bfloat16 --shape 8192x151936x1024 --bits 0 4 --curve
    python benchmarks/cce_head.py --dtype bfloat16 --shape 8192x151936x1024 --bits 0 4 --count-only

Both losses are compiled, run forward and backward, and take turns in one process, on a GPU if MLX has one.
Peak memory is the allocator's. Working memory is the peak less the inputs and the gradients, which any loss holds.
The counts of products and bytes need no GPU. They set cce against the stock loss, both as a GPU runs them.
"""

import argparse
import statistics
import time

from mlflow_bench.workloads.shared.mlx_runtime import load_blas

BLAS = load_blas()

import mlx.core as mx  # noqa: E402
import mlx.nn as nn  # noqa: E402
from mlx.utils import tree_flatten  # noqa: E402
from mlx_traffic import Traffic, count  # noqa: E402

from mlflow_bench.workloads.mlx_cce.cce import Head, cut_cross_entropy, pick_block_size  # noqa: E402

MIB = 2**20


def make_head(weights, bits, trainable):
    if not bits:
        return Head(weights[0], trainable=trainable)
    return Head(weights[0], scales=weights[1], biases=weights[2], quantization={"bits": bits})


def losses(bits, trainable, chunk_size, block_size=0):
    def stock(hidden, labels, *weights):
        logits = make_head(weights, bits, trainable).multiply(hidden, transpose=True)
        return nn.losses.cross_entropy(logits, labels).astype(mx.float32).mean()

    def cce(hidden, labels, *weights):
        return cut_cross_entropy(hidden, make_head(weights, bits, trainable), labels, chunk_size, block_size)

    return {"stock": stock, "cce": cce}


def compiled(bits, trainable, chunk_size):
    argnums = (0, 2) if trainable else 0
    plain = losses(bits, trainable, chunk_size)
    return {name: mx.compile(mx.value_and_grad(loss, argnums)) for name, loss in plain.items()}


def bare_products(bits, trainable):
    """What any loss must do, and so the floor of its time."""

    def products(hidden, labels, *weights):
        head = make_head(weights, bits, trainable)
        logits = head.multiply(hidden, transpose=True)
        return [head.multiply(logits, transpose=False), *([logits.T @ hidden] if trainable else [])]

    return products


def inputs(shape, dtype, bits):
    """Not yet evaluated."""
    tokens, vocab_size, hidden_size = shape
    mx.random.seed(0)
    hidden = mx.random.normal((tokens, hidden_size)).astype(dtype)
    weight = mx.random.normal((vocab_size, hidden_size), scale=hidden_size**-0.5).astype(dtype)
    return hidden, mx.random.randint(0, vocab_size, (tokens,)), *(mx.quantize(weight, bits=bits) if bits else [weight])


def measure(function, arrays):
    """Seconds, peak MiB and working MiB."""
    mx.eval(arrays)
    mx.synchronize()
    mx.reset_peak_memory()
    start_s = time.perf_counter()
    mx.eval(results := function(*arrays))
    mx.synchronize()
    seconds, peak = time.perf_counter() - start_s, mx.get_peak_memory()
    return seconds, peak / MIB, (peak - sum(array.nbytes for _, array in tree_flatten([arrays, results]))) / MIB


def gradient_error(functions, arrays):
    expected, actual = (tree_flatten(function(*arrays)[1]) for function in functions.values())
    pairs = [(a.astype(mx.float32), b) for (_, a), (_, b) in zip(expected, actual, strict=True)]
    return max((mx.abs(a - b).max() / mx.abs(a).max()).item() for a, b in pairs)


def fused_stock(arrays, trainable):
    """Each product touches the logits, the hidden states and the weight. The loss reads the logits in both passes,
    and writes their gradient."""
    hidden, _, *weights = arrays
    products, logits = 3 if trainable else 2, len(hidden) * len(weights[0])
    operands = hidden.nbytes + sum(each.nbytes for each in weights)
    moved = (products + 3) * logits * hidden.itemsize + products * operands
    return Traffic(products * 2 * logits * hidden.shape[1], moved, products + 2)


def print_counts(arrays, bits, trainable, options):
    tokens, vocab_size, hidden_size = options.shape
    block_size = pick_block_size(tokens, make_head(arrays[2:], bits, trainable), options.chunk_size)
    ours, stock = count(losses(bits, trainable, 0, block_size)["cce"], *arrays), fused_stock(arrays, trainable)
    product = 2 * tokens * vocab_size * hidden_size
    print(
        f"  on a GPU, in blocks of {block_size} tokens:\n"
        f"  products {ours.flops / stock.flops:.3f}  {ours.flops / product:.2f} / {stock.flops / product:.0f} "
        f"of {product / 1e9:,.0f} GFLOP\n"
        f"  bytes    {ours.bytes / stock.bytes:.3f}  {ours.bytes / 1e9:.2f} / {stock.bytes / 1e9:.2f} GB moved, "
        f"in {ours.kernels} / {stock.kernels} kernels"
    )


def print_ratios(arrays, bits, trainable, options):
    functions = compiled(bits, trainable, options.chunk_size)
    mx.eval(arrays)
    error = gradient_error(functions, arrays)
    functions["products"] = bare_products(bits, trainable)
    for function in functions.values():  # The warm-up.
        measure(function, arrays)
    rounds = [
        {name: measure(functions[name], arrays) for name in sorted(functions, reverse=index % 2)}
        for index in range(options.rounds)
    ]
    for label, column in (("peak", 1), ("working", 2)):
        ours, stock = (max(each[name][column] for each in rounds) for name in ("cce", "stock"))
        print(f"  {label:8} {ours / stock:.3f}  {ours:.0f} / {stock:.0f} MiB")
    ours, stock = (statistics.median(each[name][0] for each in rounds) for name in ("cce", "stock"))
    ratios = [each["cce"][0] / each["stock"][0] for each in rounds]
    print(
        f"  time     {statistics.median(ratios):.3f}  {ours * 1000:.1f} / {stock * 1000:.1f} ms; "
        f"rounds from {min(ratios):.3f} to {max(ratios):.3f}\n  the gradients differ by {error:.0e}"
    )
    floor = statistics.median(each["products"][0] / each["stock"][0] for each in rounds)
    print(f"  floor    {floor:.3f}  the matrix products alone, at full size")


def print_curve(kinds, dtype, options):
    columns = [f"{kind}, {loss}" for kind in kinds for loss in ("stock", "cce")]
    print(f"\nPeak MiB\n| tokens | {' | '.join(columns)} |\n" + "| --- " * (len(columns) + 1) + "|")
    for tokens in options.curve:
        peaks = [
            measure(function, inputs((tokens, *options.shape[1:]), dtype, bits))[1]
            for bits, trainable in kinds.values()
            for function in compiled(bits, trainable, options.chunk_size).values()
        ]
        print(f"| {tokens} |", *(f"{peak:.0f} |" for peak in peaks))


def shape(text):
    tokens, vocab_size, hidden_size = map(int, text.split("x"))
    return tokens, vocab_size, hidden_size


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", type=shape, default="2048x49152x576", help="tokens x vocabulary x hidden size")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--bits", type=int, nargs="+", choices=[0, 4, 8], default=[0], help="0 is not quantized")
    parser.add_argument("--chunk-size", type=int, default=0, help="0 picks it from the shape")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--curve", type=int, nargs="*", default=[256, 512, 1024, 2048, 4096], help="token counts")
    parser.add_argument("--count-only", action="store_true", help="count products and bytes, and run nothing")
    options = parser.parse_args()
    dtype = getattr(mx, options.dtype)
    where = mx.device_info()["device_name"] if mx.default_device() == mx.gpu else f"the CPU, with {BLAS.name}"
    print(f"MLX {mx.__version__} on {where}")
    print(f"{' x '.join(map(str, options.shape))} in {options.dtype}; cce / stock")
    kinds = {}
    for bits in options.bits:
        kinds |= {f"{bits}-bit": (bits, False)} if bits else {"frozen": (0, False), "trainable": (0, True)}
    for kind, (bits, trainable) in kinds.items():
        print(f"{kind} head")
        if not options.count_only:
            print_ratios(inputs(options.shape, dtype, bits), bits, trainable, options)
        print_counts(inputs(options.shape, dtype, bits), bits, trainable, options)
    if options.curve and not options.count_only:
        print_curve(kinds, dtype, options)


if __name__ == "__main__":
    main()
