"""Training steps of a transformers model, whole or with LoRA: time, memory and energy of each stage."""

from __future__ import annotations

from functools import partial

from mlflow_bench import Trial, workload
from mlflow_bench.workloads.pretrain.config import ALIASES, GPU_DEFAULTS, Config, Prepared, translate
from mlflow_bench.workloads.pretrain.fused_loss import fuse_loss
from mlflow_bench.workloads.pretrain.hardware import configure
from mlflow_bench.workloads.pretrain.model import add_adapters, load, place
from mlflow_bench.workloads.pretrain.prepare import prepare
from mlflow_bench.workloads.pretrain.training import Batches, Training, compile_now, graph_count, no_stage
from mlflow_bench.workloads.shared.models import TRANSFORMERS_MODULES
from mlflow_bench.workloads.shared.parameters import LOW_PRECISION_TOLERANCE


@workload(
    gpu_defaults=GPU_DEFAULTS,
    prepare=prepare,
    requires=["torch", "transformers"],
    install="pip install 'mlflow-bench[pretrain]'",
    preload=TRANSFORMERS_MODULES,
    aliases=ALIASES,
    translate=translate,
    distributed=True,
    steps=3,
    warmup=1,
)
def pretrain(config: Config, trial: Trial) -> None:
    device, prepared = trial.use_torch(), Prepared(**trial.prepared)
    trial.effective(**configure(config, device))
    if not prepared.exact:
        trial.loss_tolerance(LOW_PRECISION_TOLERANCE)

    model = load(config, prepared)
    if config.lora:
        add_adapters(model, config)
    trial.record(
        parameters=sum(each.numel() for each in model.parameters()),
        trainable_parameters=sum(each.numel() for each in model.parameters() if each.requires_grad),
    )
    if prepared.peak_tflops:
        trial.record(peak_tflops=prepared.peak_tflops)
    batches = Batches(
        config,
        tokens_path=prepared.tokens_path,
        vocab_size=prepared.vocab_size,
        seed=trial.seed,
        ranks=trial.world_size,
    )
    batch = batches.get(0, trial.rank).to(device)
    if config.loss != "stock":
        fuse_loss(model, config, prepared, batch[0])
    model = place(model, prepared.parallel, device, compile=config.compile)
    training = Training(config, model, device, prepared.adamw)
    if config.compile:
        compile_now(trial, lambda: training.accumulate(batch).item())
        training.optimizer.zero_grad()

    tokens = batch.numel()
    # The rows are packed, so every token is real.
    work = {"tokens": tokens, "samples": config.grad_accum * config.batch_size, "padding_percent": 0}
    if config.stages:
        work |= {"forward_tokens": tokens, "backward_tokens": tokens, "optimizer_tokens": tokens}
    if prepared.flops_per_token:
        work["flops"] = tokens * prepared.flops_per_token

    for step in trial.steps():
        with step.untimed():
            batch = batches.get(step.index, trial.rank).to(device)
            graphs, scale = graph_count(), training.scaler.get_scale()
        loss = training.step(batch, partial(step.stage, memory=True) if config.stages else no_stage)
        step.log(loss=loss, **work)
        with step.untimed():
            if step.measured and graph_count() > graphs:
                trial.warn("torch compiled during a measured step, which is in its time; raise warmup")
            if step.measured and training.scaler.get_scale() < scale:
                trial.warn("float16 gradients overflowed, so a measured step skipped its update; raise warmup")

    trial.repeat("step", lambda: training.step(batch))
    if config.stages:
        trial.repeat("backward", lambda: training.forward_and_backward(batch), minus="forward")
        trial.repeat("optimizer", training.update_only)
        trial.repeat("forward", lambda: training.forward_only(batch))
