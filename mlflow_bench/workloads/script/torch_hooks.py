"""Finding the steps, stages, loss and work of a torch script from outside.

A model's inner modules run with no hook, so they cost the same, and `torch.compile` traces the same graph.
"""

from __future__ import annotations

import inspect
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from mlflow_bench import Step, Trial
from mlflow_bench.workloads.script import model_calls
from mlflow_bench.workloads.script.config import Config
from mlflow_bench.workloads.script.imports import wrap
from mlflow_bench.workloads.script.loaders import Workers, rows_of
from mlflow_bench.workloads.script.model_calls import Model, Seen
from mlflow_bench.workloads.script.optimizers import Optimizers
from mlflow_bench.workloads.script.stepper import Later, Observer, Stepper

# As in `pretrain`: kernels that add in another order drift apart by a few roundings of bfloat16.
LOW_PRECISION_TOLERANCE = 2e-2
_TUNERS = ("lightning.pytorch.tuner.", "pytorch_lightning.tuner.")
_MOST_OVERFLOWS = 32  # A scaler halves its scale at each.
_UNSCORED = (
    "some measured steps also ran a model without gradients, as an evaluation does, and that is in their time; "
    "make the script evaluate less often, or go by step_ms_median"
)
_UNEVEN = "the measured steps hold different numbers of optimizer steps; name the loop's body with step_at"
_SKIPPED = "gradients overflowed, so a measured step skipped its update; raise warmup"
_BURSTS = "the loader's {0} workers deliver in bursts, which the measured steps cut; make steps a multiple of {0}"


@dataclass(frozen=True)
class _Usual:
    """The first measured step. A rate needs the work of every step, so this one decides what is counted."""

    has_tokens: bool
    has_rows: bool
    datasets: tuple[int, ...]
    updates: int
    unscored: int


class TorchHooks(Observer):
    def __init__(self, torch: Any, config: Config, trial: Trial, stepper: Stepper, trains: Callable[[], None]) -> None:
        """`trains` is called when the script makes its first optimizer."""
        self._torch = torch
        self._config = config
        self._trial = trial
        self._stepper = stepper
        self._warmup = trial.n_warmup
        self._trains: Callable[[], None] | None = trains
        self._optimizers = Optimizers()
        self._workers = Workers()
        self._models: WeakKeyDictionary[Any, Model] = WeakKeyDictionary()
        self._graphs: WeakKeyDictionary[Any, Seen] = WeakKeyDictionary()
        self._seen = self._ended = self._outside_graph = Seen()
        self._usual: _Usual | None = None
        self._global_hooks: dict[int, Any] = {}
        self._key = 0
        self._before_module: Any = None
        self._is_free = True
        self._called: Model | None = None
        self._in_backward = self._in_closure = False
        self._in_update = 0
        self._passes = 0
        self._scaled: tuple[Any, Any] | None = None
        self._low_precision = self._tuning = self._warned = False
        self._overflowed_steps = 0
        self._measured_s = 0.0
        stepper.observers.append(self)
        stepper.cannot_wait = lambda: torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        wrap(torch.optim.Optimizer, "__init__", self._create_optimizer)
        wrap(torch.utils.data.DataLoader, "__iter__", self._fetch)
        wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self._next_batch)

    def _create_optimizer(self, original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers.expect(optimizer)
        if trains := self._trains:
            self._trains = None
            trains()
            self._install()

    def _install(self) -> None:
        """Nothing trains before an optimizer exists, and by then torch has imported its compiler anyway."""
        from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

        torch = self._torch
        untraced, is_compiling = torch.compiler.disable, torch.compiler.is_compiling
        before_model = untraced(self._before_model)
        self._after_model_untraced = untraced(self._after_model)

        def before_module(module: Any, args: Any) -> None:
            # Inside a compiled function the hook must not break the graph, so that call goes unseen.
            if not is_compiling():
                before_model(module)

        handle = torch.nn.modules.module.register_module_forward_pre_hook(before_module)
        # The hook comes and goes under one key. With a new one each time, compiled code would be compiled again.
        self._global_hooks, self._key, self._before_module = handle.hooks_dict_ref(), handle.id, before_module
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        register_optimizer_step_pre_hook(untraced(self._before_step))
        register_optimizer_step_post_hook(untraced(self._after_update))
        wrap(torch.autograd, "backward", untraced(self._backward))
        wrap(torch.amp.GradScaler, "scale", self._scale)
        wrap(torch.amp.GradScaler, "step", untraced(self._scaler_step))
        wrap(torch.cuda.CUDAGraph, "capture_begin", self._begin_capture)
        wrap(torch.cuda.CUDAGraph, "capture_end", self._end_capture)
        wrap(torch.cuda.CUDAGraph, "replay", self._replay)

    def _watch_modules(self, watch: bool) -> None:
        self._is_free = watch
        if watch:
            self._global_hooks[self._key] = self._before_module
        else:
            self._global_hooks.pop(self._key, None)

    def _before_model(self, module: Any) -> None:
        """An outermost module is called."""
        stepper = self._stepper
        if not stepper.is_in_loop():
            return
        if (model := self._models.get(module)) is None:
            model = self._models[module] = Model(self._torch, module, self._trial.world_size)
        self._called = model if model.has_weights and self._torch.is_grad_enabled() else None
        if self._called:
            # Beginning a step waits for all ranks, and one of them may be calling the model alone.
            if self._trial.world_size == 1:
                stepper.notice_work()
            if not stepper.done:
                self._note_precision(lambda: model_calls.is_low_precision(self._torch, module))
            stepper.switch("forward")
        elif model.has_weights:
            self._seen.unscored += 1
        self._watch_modules(False)
        # This is `register_forward_hook`, which a TorchScript module refuses.
        module._forward_hooks[self._key] = self._after_model_untraced
        module._forward_hooks_with_kwargs[self._key] = module._forward_hooks_always_called[self._key] = True

    def _after_model(self, module: Any, args: tuple[Any, ...], *rest: Any) -> None:
        """`rest` is the keyword arguments and the output. After an exception, some versions give only None."""
        for hooks in (module._forward_hooks, module._forward_hooks_with_kwargs, module._forward_hooks_always_called):
            hooks.pop(self._key, None)
        self._watch_modules(True)
        if len(rest) < 2:
            return
        if self._called:
            seen = self._seen
            seen.batches.append(self._called.batch(args, rest[0]))
            if len(seen.first_batches) == seen.backwards:
                seen.first_batches.append(seen.batches[-1])
        # Where the model gave no loss, the script computes it next, and the stage goes on until the backward pass.
        if model_calls.has_loss(self._torch, rest[1]):
            self._stepper.switch(None)

    def _note_precision(self, is_low: Callable[[], bool]) -> None:
        if not self._low_precision and is_low():
            self._low_precision = True
            self._trial.loss_tolerance(LOW_PRECISION_TOLERANCE)

    def _fetch(self, original: Callable[[Any], Any], source: Any) -> Any:
        stepper = self._stepper
        if not (self._is_free and stepper.is_in_loop() and self._torch.is_grad_enabled()):
            return original(source)
        self._forget_failed_update()
        # A dataset's transforms may be modules too.
        self._watch_modules(False)
        stepper.switch("fetch")
        try:
            return original(source)
        finally:
            stepper.switch(None)
            self._watch_modules(True)

    def _next_batch(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        stepper = self._stepper
        if not (self._is_free and stepper.is_in_loop() and self._torch.is_grad_enabled()):
            return self._fetch(original, iterator)
        if stepper.is_warming_up():
            self._workers.note_warm_up(iterator, after_first_step=stepper.done > 0)
        start_s = time.perf_counter()
        batch = self._fetch(original, iterator)
        if stepper.step and stepper.step.measured:
            self._workers.note_measured(iterator, time.perf_counter() - start_s)
        if rows := rows_of(self._torch, iterator, batch):
            dataset = id(iterator._dataset)
            self._seen.fetched[dataset] = self._seen.fetched.get(dataset, 0) + rows
        return batch

    def _backward(self, original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        stepper = self._stepper
        # Checkpointing runs modules, and even backward passes, inside the backward pass.
        if self._in_backward or not stepper.is_in_loop():
            return original(tensors, *args, **kwargs)
        self._forget_failed_update()
        stepper.notice_work()
        self._note_loss(tensors)
        updates, was_free = len(self._seen.updates), self._is_free
        self._in_backward = True
        self._watch_modules(False)
        stepper.switch("backward")
        try:
            original(tensors, *args, **kwargs)
        finally:
            stepper.switch(None)
            self._watch_modules(was_free)
            self._in_backward = False
        if len(self._seen.updates) > updates and not self._in_update:
            self._maybe_end_step()

    def _scale(self, original: Callable[[Any, Any], Any], scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if scaled is not outputs and not self._torch.compiler.is_compiling():
            self._scaled = scaled, outputs
        return scaled

    def _note_loss(self, given: Any) -> None:
        self._seen.backwards += 1
        self._passes += 1
        loss = given
        if self._scaled:
            loss, self._scaled = self._scaled[1] if given is self._scaled[0] else None, None
        if isinstance(loss, self._torch.Tensor) and loss.numel() == 1:
            self._seen.losses.append(loss.item() if loss.is_cpu else loss.detach().clone())
            if self._passes == 1:
                self._note_precision(lambda: model_calls.went_through_low_precision(loss))

    def _scaler_step(self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """After an overflow there is no update, and that is a step all the same."""
        if not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kwargs)
        self._before_update(optimizer)
        value = original(scaler, optimizer, *args, **kwargs)
        flags = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values()
        self._seen.overflows += [each.clone() for each in flags]
        self._after_update()
        return value

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An optimizer that takes a closure runs the rest of the loop body inside its step."""
        self._before_update(optimizer)
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if self._in_update > 1 or not callable(closure) or isinstance(closure, self._torch.nn.Module):
            return None

        def staged(*given: Any, **named: Any) -> Any:
            self._stepper.switch(None)
            self._in_closure = True
            try:
                return closure(*given, **named)
            finally:
                self._in_closure = False
                self._stepper.switch("optimizer")

        return (args, kwargs | {"closure": staged}) if "closure" in kwargs else ((args[0], staged, *args[2:]), kwargs)

    def _before_update(self, optimizer: Any) -> None:
        self._in_update += 1
        if self._in_update > 1:
            self._optimizers.stepped_inside(optimizer)
            return
        self._seen.updates.append(optimizer)
        if not self._stepper.cannot_wait():
            self._count_update(optimizer)
        if not self._in_backward and self._stepper.is_in_loop():
            self._stepper.notice_work()
            self._stepper.switch("optimizer")

    def _forget_failed_update(self) -> None:
        """No hook follows an update that raises, and a search for the batch size goes on after it."""
        if not self._in_closure:
            self._in_update = 0

    def _count_update(self, optimizer: Any) -> None:
        stepper = self._stepper
        if stepper.is_warming_up():
            was_tuning, self._tuning = self._tuning, _is_tuning()
            if self._tuning:
                stepper.unsettle("a tuner ran", self._warmup + 1, bound_to_end=True)
            elif was_tuning:
                self._optimizers.start_afresh()
        if self._optimizers.stepped(optimizer, self._passes) and not self._config.step_at:
            stepper.unsettle("another optimizer took over", self._warmup)

    def _after_update(self, *_: Any) -> None:
        self._in_update = max(self._in_update - 1, 0)
        if not (self._in_update or self._in_backward) and self._stepper.is_in_loop() and not self._maybe_end_step():
            self._stepper.switch(None)

    def _maybe_end_step(self) -> bool:
        if is_over := not (self._config.step_at or self._stepper.cannot_wait()) and self._optimizers.take_full_turn():
            self._stepper.end_step()
        return is_over

    def _begin_capture(self, original: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
        original(graph, *args, **kwargs)
        self._outside_graph, self._seen = self._seen, Seen()

    def _end_capture(self, original: Callable[..., None], graph: Any) -> None:
        captured, self._seen = self._seen, self._outside_graph
        original(graph)
        if captured.backwards or captured.updates:
            self._graphs[graph] = captured
        self._stepper.unsettle("a CUDA graph was captured", 1)

    def _replay(self, original: Callable[..., None], graph: Any) -> None:
        """No Python code runs in a graph, so what was seen at its capture counts again."""
        original(graph)
        if (captured := self._graphs.get(graph)) is None or not self._stepper.is_in_loop():
            return
        self._seen.add_replay(captured)
        self._passes += captured.backwards
        for optimizer in captured.updates:
            self._count_update(optimizer)
        if captured.updates:
            self._maybe_end_step()

    def log(self, step: Step | None) -> None:
        seen = self._ended = self._seen
        self._seen = Seen()
        if step is None:
            return
        if seen.losses and len(seen.losses) == seen.backwards:
            step.log(loss=Later(lambda: sum(map(float, seen.losses))))
        if step.phase == "warmup":
            return
        batches = seen.with_ids()
        if self._usual is None:
            # One rank may load the batches of all.
            datasets = tuple(seen.fetched) if self._trial.world_size == 1 else ()
            has_tokens = bool(batches) and not self._config.tokens_per_step
            self._usual = _Usual(has_tokens, seen.rows() > 0, datasets, len(seen.updates), seen.unscored)
        if self._usual.has_tokens:
            step.log(tokens=Later(lambda: sum(each.tokens() for each in batches) if batches else math.nan))
            if any(each.unpadded is not None for each in batches):
                step.log(padding_percent=Later(lambda: model_calls.padding_percent(batches)))
        if self._usual.datasets:
            step.log(samples=sum(seen.fetched.get(each, 0) for each in self._usual.datasets))
        elif self._usual.has_rows:
            step.log(samples=seen.rows())

    def review(self, step: Step) -> None:
        seen, stepper, self._ended = self._ended, self._stepper, Seen()
        self._overflowed_steps = (self._overflowed_steps + 1) if any(map(float, seen.overflows)) else 0
        if not (step.measured and self._usual):
            return
        self._measured_s += (step.time_ms or 0.0) / 1000
        if seen.unscored != self._usual.unscored and not self._warned:
            self._warned = True
            self._trial.warn(_UNSCORED)
        if len(seen.updates) != self._usual.updates and not self._config.step_at:
            stepper.doubt(_UNEVEN)
        if self._overflowed_steps:
            stepper.doubt(_SKIPPED)
        is_last = stepper.done == self._trial.n_warmup + self._trial.n_steps
        if is_last and (workers := self._workers.burst_length(self._measured_s)):
            stepper.doubt(_BURSTS.format(workers))

    def is_settling(self) -> bool:
        return 0 < self._overflowed_steps <= _MOST_OVERFLOWS or self._workers.is_draining()

    def release(self) -> None:
        self._workers.stop()


def _is_tuning() -> bool:
    frame = inspect.currentframe()
    while frame and not str(frame.f_globals.get("__name__")).startswith(_TUNERS):
        frame = frame.f_back
    return frame is not None
