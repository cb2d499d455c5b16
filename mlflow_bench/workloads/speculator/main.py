"""Training a draft model for speculative decoding, with the speculators library's own Trainer."""

from __future__ import annotations

from argparse import Namespace

from mlflow_bench import Metric, Trial, workload
from mlflow_bench.workloads.shared.models import TRANSFORMERS_MODULES
from mlflow_bench.workloads.shared.parameters import LOW_PRECISION_TOLERANCE
from mlflow_bench.workloads.speculator.adapter import (
    build_draft,
    library_placed,
    make_trainer,
    parallelism,
    start_torch,
    train_epoch,
)
from mlflow_bench.workloads.speculator.batches import TimedLoader, real_batches, synthetic_batch, synthetic_batches
from mlflow_bench.workloads.speculator.config import GPU_DEFAULTS, Config, translate
from mlflow_bench.workloads.speculator.prepare import prepare


@workload(
    gpu_defaults=GPU_DEFAULTS,
    prepare=prepare,
    requires=["speculators"],
    install="pip install 'mlflow-bench[speculator]'",
    # Not speculators itself: importing it asks for a GPU.
    preload=TRANSFORMERS_MODULES,
    aliases={
        "warmup_steps": "warmup",
        "measured_steps": "steps",
        "verifier": "verifier_name_or_path",
        "model": "verifier_name_or_path",
        "seq_len": "total_seq_len",
    },
    translate=translate,
    passthrough="train_args",
    distributed=True,
    model_parameter="verifier_name_or_path",
    # They are parts of stages.
    metrics={"h2d_ms": Metric(headline=False), "clip_ms": Metric(headline=False)},
    steps=10,
    warmup=2,
    seed=42,
)
def speculator(config: Config, trial: Trial) -> None:
    device = start_torch(trial)
    args, synthetic = Namespace(**trial.prepared["args"]), trial.prepared["synthetic"]
    if args.hidden_states_dtype != "float32":
        trial.loss_tolerance(LOW_PRECISION_TOLERANCE)

    with library_placed(device, rank=trial.rank, world_size=trial.world_size):
        model = build_draft(args, synthetic=synthetic)
        if synthetic:
            batch = synthetic_batch(args, model, documents=config.documents, rank=trial.rank)
            source = synthetic_batches(batch, pin=device.type == "cuda")
        else:
            source = real_batches(args, model, served_as=trial.prepared["served_as"])
        with source as batches:
            loader = TimedLoader(trial, batches)
            trainer = make_trainer(args, model, loader, device, trial.folder)
            trial.effective(parallelism=parallelism(trainer))
            with loader.listening():
                train_epoch(trainer)
