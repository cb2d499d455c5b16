"""Fine-tune an mlx-lm model with the stock loss and with cut cross-entropy."""

from __future__ import annotations

import functools

from mlflow_bench import Case, Refusal, Trial, workload
from mlflow_bench.workloads.mlx_cce.config import (
    ALIASES,
    GPU_DEFAULTS,
    NO_FAST_KERNEL,
    Config,
    default_variants,
    translate,
)
from mlflow_bench.workloads.shared.mlx_runtime import allows_tf32, import_mlx_lm, shorten_queue, spare_a_core, start_mlx
from mlflow_bench.workloads.shared.models import fetch_model
from mlflow_bench.workloads.shared.text import pack_tokens

# The stock loss rounds the logits, and each token's loss, to the model's precision.
LOSS_TOLERANCE = {"float32": 1e-4, "tf32": 1e-3, "float16": 5e-3, "bfloat16": 2e-2}


def prepare(case: Case[Config]) -> None:
    """Fetch the model, pack the text, and refuse what could not be trained."""
    paths, fetch = {}, functools.cache(fetch_model)
    for variant in case.variants:
        config = variant.config
        if config.compile and variant.n_warmup == 0:
            raise Refusal("with warmup=0, compiling would count as step time; use warmup=1, or compile=false")
        files = fetch(config.model, revision=config.revision, weights=config.weights == "pretrained")
        # Such a model has a table of positions, and MLX would read past its end.
        if config.seq_len > (positions := files.config.get("n_positions") or config.seq_len):
            raise Refusal(f"seq_len={config.seq_len}, but {config.model} has only {positions} positions; lower it")
        text = pack_tokens(
            config.dataset,
            files.path,
            rows=(variant.n_warmup + variant.n_steps) * config.batch_size,
            length=config.seq_len + 1,
            folder=case.folder,
            split=config.split,
            column=config.text_column,
            name=config.dataset_config,
            warn=variant.warn,
        )
        variant.describe(model_revision=files.revision, data_digest=text.digest)
        variant.describe(data_source=config.dataset or "builtin")
        variant.share(model=files.path, tokens=text.path)
        paths[variant] = files.path, text.path

    import_mlx_lm()
    from mlflow_bench.workloads.mlx_cce.training import has_fast_kernel, preflight

    for variant, (model_path, tokens_path) in paths.items():
        if variant.config.loss != "fast_cce" or has_fast_kernel():
            preflight(model_path, tokens_path, variant.config, variant.device)
        elif variant.named:
            raise Refusal(NO_FAST_KERNEL)
        else:
            variant.skip(NO_FAST_KERNEL)


@workload(
    variants=default_variants(),
    gpu_defaults=GPU_DEFAULTS,
    prepare=prepare,
    requires=("mlx", "mlx_lm"),
    install="pip install 'mlflow-bench[mlx-cce]'",
    preload=["mlflow_bench.workloads.shared.mlx_preload"],
    aliases=ALIASES,
    translate=translate,
    warmup=1,
    steps=2,
    seed=42,
)
def mlx_cce(config: Config, trial: Trial) -> None:
    """Fine-tune an mlx-lm model with the stock loss and with cut cross-entropy."""
    on_gpu = start_mlx(trial)
    import_mlx_lm()
    import mlx.core as mx
    from mlx_lm.utils import get_total_parameters, maybe_set_recommended_wired_limit

    from mlflow_bench.workloads.mlx_cce.model import count_trainable, load_for_training
    from mlflow_bench.workloads.mlx_cce.training import TrainingStep, make_loss

    maybe_set_recommended_wired_limit()
    if on_gpu and mx.cuda.is_available():
        trial.effective(mlx_queue=shorten_queue(config.queue_mb))
    if not on_gpu and (threads := spare_a_core()):
        trial.effective(blas_threads=threads)
    with trial.timed("load"):
        model, effective = load_for_training(trial.prepared["model"], config, on_gpu=on_gpu)
        mx.eval(model.parameters())
    trial.record(parameters=get_total_parameters(model), trainable_parameters=count_trainable(model))
    in_tf32 = on_gpu and effective["dtype"] == "float32" and allows_tf32()
    trial.loss_tolerance(LOSS_TOLERANCE["tf32" if in_tf32 else str(effective["dtype"])])
    if not on_gpu and (effective["dtype"] != "float32" or effective["quantization"] != "none"):
        trial.warn("on the CPU, MLX is fast only with unquantized float32 weights; these steps will be very slow")

    batches = mx.load(trial.prepared["tokens"]).reshape(-1, config.batch_size, config.seq_len + 1)
    mx.eval(batches)
    # Every round has the same weights and tokens, so one check is enough.
    loss, loss_settings = make_loss(model, config, batches[0], check=trial.round == 0)
    trial.effective(**effective, **loss_settings)
    train = TrainingStep(model, loss, config)
    mx.clear_cache()

    # The rows are packed, so every token is real.
    work = {"tokens": config.batch_size * config.seq_len, "samples": config.batch_size, "padding_percent": 0}
    for step in trial.steps():
        step.log(loss=train(batches[step.index]), **work)

    if config.compile:
        trial.record(compile_s=train.compile_s)
        if train.traces > 1:
            trial.warn(f"the step was compiled {train.traces} times, so step times may include compiling")
