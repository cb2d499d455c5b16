"""Cut cross-entropy: the loss of an output head, and its gradients, without ever holding all the logits.

**A GPU takes a block of tokens at a time.** It has a fused kernel for the loss and one for its gradient, and both need
a token's whole row of logits. So each block does what the stock loss does, backward pass included, and is dropped.

**A CPU sweeps over the vocabulary**, which is faster there. Only one tile of logits, all tokens by one chunk of the
vocabulary, exists at once. The softmax is accumulated over the tiles against a running maximum.

A frozen head needs one sweep: the gradient of a token's hidden state is the softmax-weighted mean of the
head's rows less its label's row, and that mean accumulates with the softmax. The label's own share is kept
out of the mean and added in float32: where the model is sure of a label the two nearly cancel, and a 16-bit
product would leave only its rounding.

A trainable head's own gradient needs the finished softmax. So the sweep takes one block of tokens at a time and
keeps that block's tiles, which are then added to the gradient in place. No logit is computed twice.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

IGNORED = -100
_TILE_ELEMENTS = 1 << 20
_CHUNK_MULTIPLE = 128
# Each block's share of a 16-bit gradient is rounded as it is added.
_MOST_BLOCKS = 16
# Products of fewer rows leave much of a large GPU idle.
_LEAST_BLOCK = 512
_BLOCK_MULTIPLE = 64


@dataclass(frozen=True)
class Head:
    """Its logits are `scale * (hidden @ weight.T + bias)`, then `softcap * tanh(logits / softcap)`.

    Attributes:
        weight: One row per token of the vocabulary; packed, if there is a `quantization`.
        scales, biases, quantization: What `mx.quantized_matmul` takes.
        trainable: Whether `weight` and `bias` get gradients. A packed weight never does.
    """

    weight: mx.array
    bias: mx.array | None = None
    scale: float = 1.0
    softcap: float | None = None
    scales: mx.array | None = None
    biases: mx.array | None = None
    quantization: dict[str, Any] | None = None
    trainable: bool = False

    @property
    def vocab_size(self) -> int:
        return self.weight.shape[0]

    def rows(self, which: slice | mx.array) -> Head:
        names = [name for name in ("weight", "bias", "scales", "biases") if getattr(self, name) is not None]
        return replace(self, **{name: getattr(self, name)[which] for name in names})

    def dense(self, dtype: mx.Dtype = mx.float32) -> mx.array:
        """The weight, unpacked."""
        if not self.quantization:
            return self.weight.astype(dtype)
        # `dequantize` computes in the dtype of affine scales, so 16-bit ones would round every weight.
        scales, biases = self.scales, self.biases
        if scales is not None and biases is not None:
            scales, biases = scales.astype(dtype), biases.astype(dtype)
        return mx.dequantize(self.weight, scales, biases, **self.quantization).astype(dtype)

    def multiply(self, x: mx.array, *, transpose: bool) -> mx.array:
        if self.quantization:
            return mx.quantized_matmul(x, self.weight, self.scales, self.biases, transpose, **self.quantization)
        return x @ (self.weight.T if transpose else self.weight)

    def logits(self, hidden: mx.array) -> mx.array:
        """In float32, whatever the model's precision: 16 bits cannot hold a sum over a vocabulary."""
        product = self.multiply(hidden, transpose=True)
        return self.squash((product if self.bias is None else product + self.bias).astype(mx.float32))

    def squash(self, raw: mx.array) -> mx.array:
        if self.softcap:
            return mx.tanh(raw * (self.scale / self.softcap)) * self.softcap
        return raw if self.scale == 1 else raw * self.scale

    def unsquash(self, gradient: mx.array, logits: mx.array) -> mx.array:
        """Carry a gradient back through `squash`, whose result was `logits`."""
        if self.softcap:
            gradient = gradient * (1 - mx.square(logits / self.softcap))
        return gradient if self.scale == 1 else gradient * self.scale


def pick_chunk_size(tokens: int, vocab_size: int, hidden_size: int) -> int:
    """Vocabulary rows per tile.

    Every tile also updates an array of tokens x hidden_size, so a tile narrower than that saves little
    memory and wastes time. With few tokens it is wider, or launching kernels would cost more than running them.
    """
    wanted = max(hidden_size, _TILE_ELEMENTS // tokens)
    # Even a small vocabulary is cut, so that the full logits are never held.
    wanted = min(wanted, -(-vocab_size // 4))
    return min(-(-wanted // _CHUNK_MULTIPLE) * _CHUNK_MULTIPLE, vocab_size)


def pick_block_size(tokens: int, head: Head, chunk_size: int = 0) -> int:
    """Tokens per block on a GPU. With a `chunk_size`, a block has as many logits as a tile of that width."""
    share = -(-tokens // _MOST_BLOCKS)
    if not chunk_size:
        return min(max(-(-share // _BLOCK_MULTIPLE) * _BLOCK_MULTIPLE, _LEAST_BLOCK), tokens)
    return min(max(tokens * chunk_size // head.vocab_size, share if head.trainable else 1), tokens)


def cut_cross_entropy(
    hidden: mx.array, head: Head, labels: mx.array, chunk_size: int = 0, block_size: int = 0
) -> mx.array:
    """The mean loss over the labels that are not `IGNORED`; 0 if all are.

    A size of 0 is picked for the shape and the device. A `block_size` takes the GPU's path on any device.
    """
    hidden, labels = hidden.reshape(-1, hidden.shape[-1]), labels.reshape(-1).astype(mx.int32)
    if not block_size and mx.default_device().type == mx.gpu:
        block_size = pick_block_size(labels.size, head, chunk_size)
    chunk_size = chunk_size or pick_chunk_size(labels.size, head.vocab_size, hidden.shape[1])
    counted = labels != IGNORED
    labels, count = mx.where(counted, labels, 0), mx.maximum(counted.sum(), 1)
    weights = (counted / count)[:, None]
    trained = {"weight": head.weight} if head.trainable and not head.quantization else {}
    if head.trainable and head.bias is not None:
        trained["bias"] = head.bias

    @mx.custom_function
    def forward(hidden: mx.array, trained: dict[str, Any]) -> tuple[mx.array, mx.array, dict[str, mx.array]]:
        """The loss, and its gradients."""
        whole = replace(head, **trained)
        if block_size:
            with mx.stream(_block_stream()):
                losses, d_hidden, d_trained = _by_fused_blocks(hidden, whole, labels, counted, block_size, trained)
        elif trained:
            losses, d_hidden, d_trained = _by_swept_blocks(hidden, whole, labels, weights, chunk_size, trained)
        else:
            sweep = _sweep(hidden, whole, labels, chunk_size)
            losses, d_hidden, d_trained = sweep.losses, sweep.d_hidden, {}
        return (losses * weights).sum(), d_hidden, d_trained

    @forward.vjp
    def backward(primals: Any, cotangents: Any, outputs: Any) -> tuple[mx.array, dict[str, mx.array]]:
        factor, (_, d_hidden, d_trained) = cotangents[0], outputs
        # Fused blocks sum over the tokens: dividing by their count any earlier would underflow in float16.
        mean = factor / count if block_size else factor
        # MLX matches these to the primals by position, not by name.
        scaled = {name: (mean * d_trained[name]).astype(each.dtype) for name, each in trained.items()}
        return (factor * weights * d_hidden).astype(hidden.dtype), scaled

    return forward(hidden, trained)[0]


def _by_fused_blocks(
    hidden: mx.array, head: Head, labels: mx.array, counted: mx.array, block_size: int, trained: dict[str, mx.array]
) -> tuple[mx.array, mx.array, dict[str, mx.array]]:
    """Each token's loss and its gradient, and the gradient of the counted losses' sum for each of `trained`."""
    if head.quantization and _on_cuda():
        # CUDA's product with a packed weight does not split its long sum, so a block's few rows would underfill a card.
        head = Head(head.dense(hidden.dtype), head.bias, head.scale, head.softcap)
    mask = counted.astype(mx.float32)
    losses, d_hidden = [], []
    sums: dict[str, mx.array] = {}
    done: list[mx.array] = []
    for start in range(0, labels.size, block_size):
        x, y, wanted = (each[start : start + block_size] for each in (hidden, labels, mask))
        # MLX evaluates breadth-first, and would otherwise make every block's logits before it finished with any.
        x = mx.depends(x, done) if done else x
        token_losses = functools.partial(_fused_losses, head, y)
        [loss], [error] = mx.vjp(token_losses, [head.multiply(x, transpose=True)], [wanted])
        losses.append(loss)
        d_hidden.append(head.multiply(error, transpose=False))
        if "weight" in trained:
            sums["weight"] = mx.addmm(sums["weight"], error.T, x) if start else error.T @ x
        if "bias" in trained:
            sums["bias"] = sums.get("bias", 0) + (mx.ones(len(x), error.dtype) @ error).astype(mx.float32)
        done = [loss, d_hidden[-1], *sums.values()]
    return mx.concatenate(losses)[:, None], mx.concatenate(d_hidden), sums


def _fused_losses(head: Head, labels: mx.array, product: mx.array) -> mx.array:
    logits = head.squash(product if head.bias is None else product + head.bias)
    # A GPU's kernel sums in float32 by itself. The CPU has none, and would sum in the logits' dtype.
    return mx.fast.cross_entropy(logits if mx.default_device().type == mx.gpu else logits.astype(mx.float32), labels)


def _on_cuda() -> bool:
    return mx.default_device().type == mx.gpu and mx.cuda.is_available()


def _block_stream() -> mx.Stream:
    """MLX allocates up to 11 commits ahead of the GPU, and a buffer lives until its commit has run.

    Metal commits after every large kernel. CUDA would put all blocks into a few commits, and so hold them all.
    """
    device = mx.default_device()
    return _committing_stream(repr(device)) if _on_cuda() else mx.default_stream(device)


@functools.cache
def _committing_stream(device_name: str) -> mx.Stream:
    """One for each card. A CUDA stream keeps the limits under which it was made."""
    with mx.config.scoped_update(MLX_MAX_OPS_PER_BUFFER=0):
        return mx.new_stream(mx.default_device())


@dataclass(frozen=True)
class _Sweep:
    """Each array has a row per token.

    Attributes:
        d_hidden: The gradient of each token's own loss.
        label_error: That gradient for the label's entry of the head's product.
        log_total: The log of the softmax's denominator.
        tiles: For each chunk, that gradient for the other entries, short of a factor `exp(peak - log_total)`,
            and that peak. MLX drops those that nothing reads.
    """

    losses: mx.array
    d_hidden: mx.array
    label_error: mx.array
    log_total: mx.array
    tiles: list[tuple[mx.array, mx.array]]


def _sweep(hidden: mx.array, head: Head, labels: mx.array, chunk_size: int) -> _Sweep:
    column = (labels.size, 1)
    peak, total, chosen = mx.full(column, mx.finfo(mx.float32).min), mx.zeros(column), mx.zeros(column)
    row_sum, offsets, tiles = mx.zeros(hidden.shape), labels[:, None], []
    for start in range(0, head.vocab_size, chunk_size):
        part = head.rows(slice(start, start + chunk_size))
        # Without this, lazy evaluation starts many tiles at once. It also ends kernel fusion at each
        # tile, which keeps a kernel's arguments under Metal's limit of 31.
        state = [hidden, offsets, peak, total, chosen, row_sum]
        hidden, offsets, peak, total, chosen, row_sum = mx.depends(state, state)
        logits = part.logits(hidden)
        # A label's last tile with an offset of 0 or more is its own.
        candidate = mx.take_along_axis(logits, mx.clip(offsets, 0, part.vocab_size - 1), axis=1)
        chosen = mx.where(offsets >= 0, candidate, chosen)
        new_peak = mx.maximum(peak, logits.max(axis=1, keepdims=True))
        is_label = offsets == mx.arange(part.vocab_size)
        decay, shares = mx.exp(peak - new_peak), mx.where(is_label, 0, mx.exp(logits - new_peak))
        peak, total = new_peak, total * decay + shares.sum(axis=1, keepdims=True)
        d_raw = head.unsquash(shares, logits).astype(hidden.dtype)
        row_sum = row_sum * decay + part.multiply(d_raw, transpose=False)
        tiles.append((d_raw, peak))
        # The tile's start would be a different constant, and so another kernel to compile, in every tile.
        offsets = offsets - chunk_size
    total = total + mx.exp(chosen - peak)
    log_total = peak + mx.log(total)
    label_error = head.unsquash(mx.expm1(chosen - log_total), chosen)
    d_hidden = row_sum / total + label_error * head.rows(labels).dense()
    return _Sweep(log_total - chosen, d_hidden, label_error, log_total, tiles)


def _by_swept_blocks(
    hidden: mx.array, head: Head, labels: mx.array, weights: mx.array, chunk_size: int, trained: dict[str, mx.array]
) -> tuple[mx.array, mx.array, dict[str, mx.array]]:
    """Each token's loss and its gradient, as in `_sweep`, and the weighted loss's gradient for each of `trained`."""
    # A block's tiles then take less memory than the second copy of the gradient that joining its pieces takes.
    blocks = min(-(-labels.size // hidden.shape[1]), _MOST_BLOCKS)
    block_size = -(-labels.size // blocks)
    # Tiles are as large, and as many, as for a frozen head.
    chunk_size *= blocks
    losses, d_hidden = [], []
    pieces: dict[str, dict[int, mx.array]] = {name: {} for name in trained}
    done: list[mx.array] = []
    for start in range(0, labels.size, block_size):
        x, y, weight = (each[start : start + block_size] for each in (hidden, labels, weights))
        x = mx.depends(x, done) if done else x
        sweep = _sweep(x, head, y, chunk_size)
        losses.append(sweep.losses)
        d_hidden.append(sweep.d_hidden)
        offsets, done = y[:, None], [sweep.losses, sweep.d_hidden]
        for index, (tile, peak) in enumerate(sweep.tiles):
            # This also keeps the exponential out of the tile's kernel, which would take it once for every logit.
            offsets, factor = mx.depends([offsets, mx.exp(peak - sweep.log_total)], done)
            others = tile * factor
            error = (mx.where(offsets == mx.arange(tile.shape[1]), sweep.label_error, others) * weight).astype(x.dtype)
            for name, sums in pieces.items():
                right = x if name == "weight" else mx.ones(len(x), x.dtype)
                sums[index] = mx.addmm(sums[index], error.T, right) if start else error.T @ right
            offsets, done = offsets - chunk_size, [sums[index] for sums in pieces.values()]
    joined = {name: mx.concatenate(list(sums.values())) for name, sums in pieces.items()}
    return mx.concatenate(losses), mx.concatenate(d_hidden), joined
