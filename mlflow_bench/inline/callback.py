"""`track` for the transformers Trainer."""

import atexit
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback

from mlflow_bench.inline.loop import TrackedStep
from mlflow_bench.inline.session import Session, track

if TYPE_CHECKING:
    from mlflow_bench.api import BenchmarkResult

# Those that decide how much work a step is. The rest, such as `output_dir`, would only make runs incomparable.
_ARGUMENTS = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "gradient_checkpointing",
    "bf16",
    "fp16",
    "tf32",
    "optim",
    "torch_compile",
    "dataloader_num_workers",
)


class BenchCallback(TrainerCallback):  # type: ignore[misc]
    """Measures each optimizer step of a Trainer: `Trainer(..., callbacks=[BenchCallback("my-training")])`.

    The options are those of `track`. Evaluation, saving and logging are no part of a step.
    """

    def __init__(self, name: str = "trainer", **options: Any) -> None:
        self._options = track(name, **options).options
        self._session: Session | None = None
        self._undo = ExitStack()
        self._optimizing = ExitStack()
        self._step: TrackedStep | None = None
        self._losses: list[Any] = []
        self._replicas = 1

    @property
    def result(self) -> "BenchmarkResult | None":
        """Of the last `train()`, as `trial.result`."""
        return self._session.trial.result if self._session else None

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        self._finish(KeyboardInterrupt())
        session = self._session = Session(self._options)
        trial = session.__enter__()
        # The Trainer tells no callback of an exception.
        atexit.register(self._at_exit)
        self._undo.callback(atexit.unregister, self._at_exit)
        with session.guard:
            trainer = _find_trainer(self)
            if trainer is None:
                session.guard.warn("this trainer has a loop of its own, so steps have no fetch, loss or tokens")
            else:
                self._wrap(trainer, "get_batch_samples", self._fetch)
                self._wrap(trainer, "training_step", self._forward_backward)
                self._wrap(trainer.callback_handler, "on_step_end", self._end_before_other_callbacks)
                self._replicas = _replicas(trainer)
            given = self._options.params
            trial.effective(**{name: v for name, v in _params(args, model, trainer).items() if name not in given})

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._step is None:
            self._begin()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._step:
            self._optimizing.enter_context(self._step.stage("optimizer"))

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._optimizing.close()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._drop()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish(None)

    def _fetch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._begin()
        with self._stage("fetch"):
            fetched = original(*args, **kwargs)
        if self._step and self._session:
            with self._session.guard:
                batches = fetched[0]
                if batches and all(
                    isinstance(each, Mapping) and hasattr(each.get("input_ids"), "numel") for each in batches
                ):
                    tokens = cache(lambda: sum(map(_tokens, batches)))
                    positions = max(sum(each["input_ids"].numel() for each in batches), 1)
                    self._step.log(tokens=_Later(lambda: tokens() / self._replicas))
                    if all(map(_has_mask, batches)):
                        self._step.log(padding_percent=_Later(lambda: 100 * (1 - tokens() / positions)))
                if batches and all(rows := [_rows(each) for each in batches]):
                    self._step.log(samples=sum(rows) / self._replicas)
        return fetched

    def _forward_backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._stage("forward_backward"):
            loss = original(*args, **kwargs)
        self._losses.append(loss)
        return loss

    def _end_before_other_callbacks(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._end()
        return original(*args, **kwargs)

    def _begin(self) -> None:
        self._drop()
        if self._session:
            self._step = self._session.loop.begin()

    def _end(self) -> None:
        self._optimizing.close()
        if self._step:
            if losses := self._losses:
                # Each is already its share of the step's loss.
                self._step.log(loss=_Later(lambda: sum(map(float, losses))))
            self._step.end()
        self._step, self._losses = None, []

    def _drop(self) -> None:
        """Data that ends before the optimizer has stepped leaves a step open."""
        self._optimizing.close()
        if self._step and self._session:
            self._session.loop.take_back(self._step)
        self._step, self._losses = None, []

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        with ExitStack() as stack:
            if self._step:
                stack.enter_context(self._step.stage(name))
            yield

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Until training ends. Callbacks are told nothing of the data fetch, the batch or the loss."""
        original = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return wrapper(original, *args, **kwargs)
            except BaseException as error:
                self._finish(error)
                raise

        if name in vars(owner):
            self._undo.callback(setattr, owner, name, original)
        else:
            self._undo.callback(vars(owner).pop, name, None)
        setattr(owner, name, call)

    def _at_exit(self) -> None:
        self._finish(getattr(sys, "last_value", None) or KeyboardInterrupt())

    def _finish(self, error: BaseException | None) -> None:
        self._drop()
        self._undo.close()
        if self._session:
            self._session.close(error)


class _Later:
    """A number that is worked out only after the step's clock has stopped."""

    def __init__(self, compute: Callable[[], float]) -> None:
        self._compute = compute

    def __float__(self) -> float:
        return float(self._compute())


def _find_trainer(callback: BenchCallback) -> Any:
    """The one that is calling. A callback is given its parts, but not the trainer itself."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self")
        if callback in getattr(getattr(caller, "callback_handler", None), "callbacks", ()):
            return caller if hasattr(caller, "get_batch_samples") else None
    return None


def _tokens(batch: Mapping[str, Any]) -> float:
    """Without padding, where a mask tells it."""
    return float(batch["attention_mask"].count_nonzero() if _has_mask(batch) else batch["input_ids"].numel())


def _has_mask(batch: Mapping[str, Any]) -> bool:
    mask: Any = batch.get("attention_mask")
    return hasattr(mask, "count_nonzero") and mask.shape == batch["input_ids"].shape


def _rows(batch: Any) -> int:
    """0 if it holds no tensor. Images may come as patches, so token ids say it best."""
    values: list[Any] = [batch.get("input_ids"), *batch.values()] if isinstance(batch, Mapping) else []
    return next((len(each) for each in values if getattr(each, "ndim", 0)), 0)


def _replicas(trainer: Any) -> int:
    """How many ranks are given the same batch, under tensor and context parallelism."""
    count = 1
    for name in ("get_tp_size", "get_cp_size", "get_sp_size"):
        count *= getattr(trainer, name, lambda: 1)()
    return count


def _params(args: Any, model: Any, trainer: Any) -> dict[str, object]:
    found = {
        name: getattr(value, "value", value) for name in _ARGUMENTS if (value := getattr(args, name, None)) is not None
    }
    if batch_size := getattr(trainer, "_train_batch_size", None):  # `auto_find_batch_size` may have lowered it.
        found["per_device_train_batch_size"] = batch_size // max(1, args.n_gpu)
    if model is not None:
        found["model"] = getattr(model, "name_or_path", None) or type(model).__name__
    return found
