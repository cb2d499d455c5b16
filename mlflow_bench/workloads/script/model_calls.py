"""What the calls of a torch model tell: their tokens and rows, their precision, and whether they computed the loss."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

_DATA_PARALLEL = {"DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine"}
# These hold the model, and pass its arguments on.
_WRAPPED = ("module", "_orig_mod", "_forward_module")
# As torch's own layers take them, these are true at padding.
_PADDING_MASKS = ("src_key_padding_mask", "key_padding_mask")


@dataclass
class Batch:
    """What a model was called with. Whatever is not clear is NaN.

    Attributes:
        positions: Token ids with padding, or None if it took none.
        unpadded: Those that are no padding, where that can be told. It stays on the device until the step has ended.
    """

    rows: float
    positions: float | None = None
    unpadded: Any = None

    def tokens(self) -> float:
        if hasattr(self.unpadded, "item"):
            self.unpadded = self.unpadded.item()
        return (self.positions or 0) if self.unpadded is None else self.unpadded


@dataclass
class Seen:
    """In one step, or in one captured CUDA graph.

    Attributes:
        batches: Those of the model calls, and `first_batches` of the first call before each backward pass.
        fetched: The rows that were loaded, by the id of their dataset.
        overflows: A scaler's flags, which are still on the device.
    """

    losses: list[Any] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    first_batches: list[Batch] = field(default_factory=list)
    fetched: dict[int, int] = field(default_factory=dict)
    updates: list[Any] = field(default_factory=list)
    overflows: list[Any] = field(default_factory=list)
    backwards: int = 0
    unscored: int = 0

    def with_ids(self) -> list[Batch]:
        """Empty unless each backward pass had one clear batch of token ids behind it."""
        found = [each for each in self.batches if each.positions is not None]
        is_clear = not math.isnan(sum(each.positions or 0 for each in found))
        return found if is_clear and len(found) == self.backwards else []

    def rows(self) -> float:
        is_whole = self.first_batches and len(self.first_batches) == self.backwards
        return sum(each.rows for each in self.first_batches) if is_whole else math.nan

    def add_replay(self, graph: Seen) -> None:
        """A graph writes to the same tensors at each replay, so they are copied."""
        self.losses += [each.clone() for each in graph.losses]
        self.batches += [b if b.unpadded is None else replace(b, unpadded=b.unpadded.clone()) for b in graph.batches]
        self.first_batches += graph.first_batches
        self.backwards += graph.backwards
        self.updates += graph.updates


def padding_percent(batches: list[Batch]) -> float:
    return 100 * (1 - sum(each.tokens() for each in batches) / max(sum(each.positions or 0 for each in batches), 1))


class Model:
    """What is known of an outermost module. It keeps no reference to it."""

    def __init__(self, torch: Any, module: Any, world_size: int) -> None:
        self._tensor, self._id_types = torch.Tensor, (torch.int64, torch.int32)
        modules = list(module.modules())
        configs = [each.config for each in modules if hasattr(each, "config")]
        embeddings = [each for each in modules if _is_embedding(torch, each)]
        self.has_weights = next(module.parameters(), None) is not None
        # Under DDP, Lightning passes the loader's batch as it is. Elsewhere a list may hold single images.
        self._takes_whole_batch = "training_step" in dir(getattr(module, "module", None))
        self._names = _argument_names(module)
        self._has_own_batch = world_size == 1 or _splits_data(module, modules, world_size)
        self._has_one_sequence = bool(embeddings) and not any(getattr(c, "is_encoder_decoder", False) for c in configs)
        self._is_batch_first = all(getattr(each, "batch_first", True) for each in modules)
        # Hugging Face's models go by their mask alone, since their padding may be the end-of-text token.
        self._padding_id = getattr(embeddings[0], "padding_idx", None) if embeddings and not configs else None

    def batch(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Batch:
        if args and not isinstance(args[0], self._tensor) and isinstance(args[0], Mapping):
            return self.batch((), {**args[0], **kwargs})
        if self._takes_whole_batch and args and isinstance(args[0], tuple | list):
            args = tuple(args[0])
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, self._tensor)]
        ids = kwargs.get("input_ids")
        first: Any = ids if isinstance(ids, self._tensor) else tensors[0] if tensors else None
        if first is None or first.is_nested:
            return Batch(math.nan)
        is_batch = first.ndim > 1 or (first.ndim == 1 and first.dtype in self._id_types)
        rows = first.shape[0] if is_batch and self._has_own_batch and self._is_batch_first else math.nan
        if not self._could_be_ids(first):
            return Batch(rows)
        # Labels and masks have the shape of the ids. Another shape is another sequence, as in a translation.
        has_second = "decoder_input_ids" in kwargs and kwargs["decoder_input_ids"] is not None
        has_second = has_second or any(self._could_be_ids(each) and each.shape != first.shape for each in tensors[1:])
        if has_second or not (self._has_one_sequence and self._has_own_batch):
            return Batch(rows, math.nan)
        return Batch(
            rows, first.numel(), self._unpadded(first, {**dict(zip(self._names, args, strict=False)), **kwargs})
        )

    def _unpadded(self, ids: Any, named: Mapping[str, Any]) -> Any:
        for name in ("attention_mask", *_PADDING_MASKS):
            mask: Any = named.get(name)
            if isinstance(mask, self._tensor) and mask.ndim == 2 and mask.numel() == ids.numel():
                return (mask == 0 if name in _PADDING_MASKS else mask).count_nonzero()
        return None if self._padding_id is None else (ids != self._padding_id).count_nonzero()

    def _could_be_ids(self, tensor: Any) -> bool:
        return tensor.ndim == 2 and tensor.dtype in self._id_types


def _is_embedding(torch: Any, module: Any) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return isinstance(module, torch.nn.Embedding) or (is_scripted and module.original_name == "Embedding")


def _argument_names(module: Any) -> list[str]:
    while (inner := next((child for name, child in module.named_children() if name in _WRAPPED), None)) is not None:
        module = inner
    with suppress(AttributeError, TypeError, ValueError):
        return list(inspect.signature(type(module).forward).parameters)[1:]
    return []


def _splits_data(module: Any, modules: list[Any], world_size: int) -> bool:
    """Ranks' work adds up only if each has a batch of its own, which tensor parallelism does not give."""
    is_wrapped = any(kind.__name__ in _DATA_PARALLEL for each in modules for kind in type(each).__mro__)
    meshes = [each.device_mesh for each in module.parameters() if hasattr(each, "device_mesh")]
    is_whole = getattr(module, "dp_world_size", world_size) == world_size  # As DeepSpeed says it.
    return is_wrapped and is_whole and all(mesh.ndim == 1 for mesh in meshes)


def has_loss(torch: Any, output: Any) -> bool:
    if isinstance(output, torch.Tensor):
        return bool(output.ndim == 0 and output.requires_grad)
    values = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else ()
    return any(isinstance(each, torch.Tensor) and each.ndim == 0 and each.requires_grad for each in values)


def is_low_precision(torch: Any, module: Any) -> bool:
    """As far as it shows before the call. accelerate keeps `_original_forward` where it enters autocast itself."""
    weight = next(module.parameters())
    kind, matmul = weight.device.type, torch.backends.cuda.matmul
    # Once fp32_precision has been set, reading allow_tf32 raises.
    if kind == "cuda" and (matmul.fp32_precision == "tf32" if torch.__version__ >= "2.9" else matmul.allow_tf32):
        return True
    if weight.element_size() < 4 or any("_original_forward" in vars(each) for each in module.modules()):
        return True
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def went_through_low_precision(loss: Any) -> bool:
    """Whether any value on the way to the loss had 16 bits or fewer, whoever cast it."""
    nodes, visited = [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in visited:
            visited.add(node)
            types = [each.dtype for each in getattr(node, "_input_metadata", ())]
            if any(each.is_floating_point and each.itemsize < 4 for each in types):
                return True
            nodes += [each for each, _ in node.next_functions]
    return False
