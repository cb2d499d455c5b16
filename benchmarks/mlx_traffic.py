"""The matrix products and the memory traffic of an MLX function, counted from its graph. Nothing is computed.

The traffic is an estimate. Each kernel reads its inputs and writes its outputs once, views are free, and an
element-wise result that only one element-wise kernel reads is fused into it, as `mx.compile` does.
The graph is that of an NVIDIA card, with one kernel for the fused loss and one for its gradient.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from unittest import mock

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from mlflow_bench.workloads.mlx_cce import cce

PRODUCTS = {"Matmul", "AddMM", "QuantizedMatmul"}
VIEWS = {"Depends", "ExpandDims", "Flatten", "Reshape", "Slice", "Squeeze", "StopGradient", "Transpose", "Unflatten"}
GATHERS = {"Gather", "GatherAxis"}
ELEMENTWISE = {"Add", "AsType", "Broadcast", "Divide", "Equal", "Exp", "Expm1", "GreaterEqual", "Log", "Maximum"}
ELEMENTWISE |= {"Minimum", "Multiply", "Negative", "NotEqual", "Select", "Square", "Subtract", "Tanh"}


@dataclass(frozen=True)
class Traffic:
    flops: int
    bytes: int
    kernels: int


def count(loss, *arrays):
    return _add_up(trace(loss, *arrays))


def _fused_pair(function, primals, cotangents):
    """The CPU has no fused loss. A row's sum and a subtraction read and write as much as its two kernels."""
    [logits], [cotangent] = primals, cotangents
    return [logits.sum(axis=1)], [logits - cotangent[:, None].astype(logits.dtype)]


def _unpack(weight, scales, biases, bits):
    """One kernel too, on a GPU."""
    return mx.broadcast_to(weight[..., None], (*weight.shape, 32 // bits)).astype(scales.dtype).flatten(1)


def trace(loss, *arrays):
    """The operations of both passes, for a `loss` whose gradient is that of one `mx.custom_function`."""
    gradients = []

    class Unrolled:
        """MLX cannot export a custom function, so this calls its two halves in turn."""

        def __init__(self, forward):
            self.forward = forward

        def vjp(self, backward):
            self.backward = backward

        def __call__(self, *primals):
            outputs = self.forward(*primals)
            cotangents = tree_map(mx.ones_like, outputs)
            gradients.append(self.backward(primals if len(primals) > 1 else primals[0], cotangents, outputs))
            return outputs

    def both(*arrays):
        return loss(*arrays), *(array for _, array in tree_flatten(gradients))

    records = []
    with (
        mock.patch.multiple(mx, custom_function=Unrolled, vjp=_fused_pair, dequantize=_unpack),
        mock.patch.object(cce, "_on_cuda", lambda: True),
        mx.stream(mx.cpu),
    ):
        mx.export_function(records.append, both, *arrays)
    return [each for each in records if each["type"] == "primitive"]


def _add_up(nodes):
    readers = defaultdict(list)
    for index, node in enumerate(nodes):
        for name, _, _ in node["inputs"]:
            readers[name].append(index)
    kernel_of = {}
    for index, node in reversed(list(enumerate(nodes))):
        after = readers[node["outputs"][0][0]]
        fusable = all(nodes[each]["name"] in ELEMENTWISE for each in (index, *after))
        kernels = {kernel_of[each] for each in after}
        kernel_of[index] = kernels.pop() if fusable and len(kernels) == 1 else index
    members = defaultdict(list)
    for index, kernel in kernel_of.items():
        members[kernel].append(nodes[index])

    # A broadcast is as large as its source.
    stored = {each["outputs"][0][0]: _size(each["inputs"][0]) for each in nodes if each["name"] == "Broadcast"}
    flops = moved = launched = 0
    for kernel, group in members.items():
        last = nodes[kernel]
        if last["name"] in VIEWS or last["name"] == "Broadcast":
            continue
        inside = {array[0] for node in group for array in node["outputs"]}
        reads = {array[0]: stored.get(array[0], _size(array)) for node in group for array in node["inputs"]}
        written = sum(map(_size, last["outputs"]))
        read = written if last["name"] in GATHERS else sum(size for name, size in reads.items() if name not in inside)
        moved += read + written
        launched += len(last["inputs"]) if last["name"] == "Concatenate" else 1
        if last["name"] in PRODUCTS:
            flops += 2 * math.prod(last["outputs"][0][1]) * last["inputs"][0][1][-1]
    return Traffic(flops, moved, launched)


def _size(array):
    _, shape, dtype = array
    return math.prod(shape) * dtype.size
