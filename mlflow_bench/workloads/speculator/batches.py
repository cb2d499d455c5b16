"""Where a trial's batches come from, and timing its steps through the loader of a loop that the library owns."""

from __future__ import annotations

import itertools
import logging
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mlflow_bench import Refusal, Step, Trial

Batch = dict[str, Any]


def preprocessing(speculator_type: str) -> Any:
    from speculators.models.eagle3.data import shift_batch
    from speculators.models.mtp.data import shift_batch_mtp

    return {"eagle3": shift_batch, "peagle": shift_batch, "mtp": shift_batch_mtp}.get(speculator_type)


def synthetic_batch(args: Namespace, model: Any, *, documents: int, rank: int) -> Batch:
    """A full batch of random documents.

    They are numbered over all ranks, so one rank with twice the length and documents sees what two ranks see.
    """
    import numpy as np
    import torch
    from speculators.models.eagle3.data import shift_batch
    from speculators.train.data import CollateFn

    decoder, layers = model.config.transformer_layer_config, len(model.target_layer_ids)
    preprocess = preprocessing(args.speculator_type)
    # Shifting costs a document its first token.
    length = args.total_seq_len // documents + (preprocess is shift_batch)

    def document(number: int) -> Batch:
        random = np.random.default_rng([args.seed, number])
        states = torch.from_numpy(random.standard_normal((length, layers + 1, decoder.hidden_size), np.float32))
        return {
            "hidden_states": states[:, :-1].flatten(1),
            "verifier_last_hidden_states": states[:, -1],
            "input_ids": torch.from_numpy(random.integers(decoder.vocab_size, size=length)),
            "loss_mask": torch.ones(length, dtype=torch.bool),
            "lengths": torch.tensor([length]),
            "position_ids": torch.arange(length),
        }

    dtype = getattr(torch, args.hidden_states_dtype)
    collate = CollateFn(args.total_seq_len, decoder.hidden_size, layers, dtype, preprocess)
    return collate([document(rank * documents + index) for index in range(documents)])


@contextmanager
def synthetic_batches(batch: Batch, *, pin: bool) -> Iterator[Iterator[Batch]]:
    """The same batch for ever. `pin` is for a GPU, to which the library's loader also copies from pinned memory."""
    if pin:
        batch = {name: value.pin_memory() if hasattr(value, "pin_memory") else value for name, value in batch.items()}
    yield itertools.repeat(batch)


@contextmanager
def real_batches(args: Namespace, model: Any, *, served_as: str) -> Iterator[Iterator[Batch]]:
    """The dataset's batches, epoch after epoch: extra steps for energy may outlast it."""
    import torch
    from hs_connectors import HiddenStatesBackend
    from speculators.train.dataloader import create_train_val_loaders

    loader, _ = create_train_val_loaders(
        data_path=args.data_path,
        total_seq_len=args.total_seq_len,
        hidden_states_dtype=getattr(torch, args.hidden_states_dtype),
        transfer=HiddenStatesBackend.registry[args.hidden_states_backend].from_train_args(args, args.data_path),
        vllm_endpoint=args.vllm_endpoint,
        on_missing=args.on_missing,
        verifier_name_or_path=served_as,
        request_timeout=args.request_timeout,
        max_retries=args.max_retries,
        generation_validation_retries=args.generation_validation_retries,
        max_consecutive_generation_failures=args.max_consecutive_generation_failures,
        hidden_size=model.config.transformer_layer_config.hidden_size,
        num_target_layers=len(model.target_layer_ids),
        num_workers=args.num_workers,
        prefetch_factor=args.prefetch_factor,
        preprocess=preprocessing(args.speculator_type),
        train_data_ratio=args.train_data_ratio,
        seed=args.seed,
    )

    def epochs(first: Iterator[Batch]) -> Iterator[Batch]:
        yield from first
        for epoch in itertools.count(1):
            loader.batch_sampler.set_epoch(epoch)
            yield from loader

    try:
        # The workers start here, and not inside the first step.
        yield epochs(iter(loader))
    finally:
        # Persistent workers would otherwise still be fetching while the ranks and Mooncake shut down.
        if loader._iterator is not None:
            loader._iterator._shutdown_workers()


def count_work(batch: Batch) -> dict[str, float]:
    """The batch's real tokens and documents. A degraded batch trains at full speed, so it must never be timed."""
    from speculators.train.recovery import RECOVERY_METADATA_KEY

    if batch["error_records"]:
        cause = getattr(batch.get(RECOVERY_METADATA_KEY), "error", "")
        raise Refusal(
            f"the loader dropped {batch['error_records']} of a batch's records "
            f"({cause or 'their hidden states are missing, or were made from other token ids'}); "
            "repair the dataset or its server, since such a step says nothing about training"
        )
    documents = batch["document_ids"]
    real = documents[documents != -1]
    tokens = real.numel()
    if not tokens or not batch["loss_mask"].any():
        raise Refusal(
            f"a batch has {tokens} tokens and none that counts in the loss; "
            "remove rows with an empty loss_mask, or raise total_seq_len if it cuts off their answers"
        )
    padding_percent = 100 * (1 - tokens / documents.numel())
    return {"tokens": tokens, "samples": real.unique().numel(), "padding_percent": padding_percent}


class TimedLoader:
    """The Trainer's loader. A step begins when it asks for a batch, and ends when it logs its profile."""

    batch_sampler = None

    def __init__(self, trial: Trial, batches: Iterator[Batch]) -> None:
        self._trial = trial
        self._batches = batches
        self._step: Step
        self._loader_ms = 0.0

    def __len__(self) -> int:
        return self._trial.n_warmup + self._trial.n_steps

    def __iter__(self) -> Iterator[Batch]:
        while self._trial.more():
            step = self._step = self._trial.begin_step()
            start_s = time.perf_counter()
            batch = next(self._batches)
            self._loader_ms = (time.perf_counter() - start_s) * 1000
            with step.untimed():
                step.log(count_work(batch))
            yield batch

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Take the Trainer's metric records, on every rank, and keep them from any other handler."""
        logger = logging.getLogger("speculators.metrics")
        level = logger.level
        logger.setLevel(logging.INFO)
        logger.addFilter(self._take)
        try:
            yield
        finally:
            logger.removeFilter(self._take)
            logger.setLevel(level)

    def _take(self, record: logging.LogRecord) -> bool:
        if isinstance(record.msg, dict) and record.msg.get("profile"):
            self._end_step(record.msg["profile"], record.msg["train"]["loss"])
        return False

    def _end_step(self, profile: dict[str, Any], loss: float) -> None:
        step = self._step
        # The library's queue time runs from the end of the last step, so it holds the wait for this trial's turn.
        step.record_stage("fetch", self._loader_ms + profile["fetch_ms"] - profile["queue_ms"])
        step.record_stage("forward", profile["fwd_ms"])
        step.record_stage("backward", profile["bwd_ms"])
        step.record_stage("optimizer", profile["opt_ms"])
        step.log(loss=loss, h2d_ms=profile["h2d_ms"], clip_ms=profile["clip_ms"])
        step.end()
