"""The benchmark: each step is one batch of prompts, generated to a fixed length by one engine."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from mlflow_bench import Case, Metric, Refusal, Trial, workload
from mlflow_bench.workloads.generate import checkpoint, engines, quality, timing
from mlflow_bench.workloads.generate.config import ALIASES, GPU_DEFAULTS, Config, translate
from mlflow_bench.workloads.generate.engines import GREEDY, Sampling
from mlflow_bench.workloads.generate.prompts import Prompts, check_fit, tokenize_once
from mlflow_bench.workloads.shared.models import TRANSFORMERS_MODULES, ModelFiles, fetch_model

_SHOWN_CHARACTERS = 2000


def prepare(case: Case[Config]) -> None:
    for variant in case.variants:
        config = variant.config
        engine = engines.find(config.engine)
        try:
            engine.check_machine(variant)
        except Refusal as reason:
            if variant.named:
                raise
            variant.skip(str(reason))
            continue

        # The weights wait until the prompt is known to fit: they can be a long download.
        model = fetch_model(config.model, revision=config.revision, weights=False)
        path = tokenize_once(config, model, variant.n_steps, case.folder)
        prompts = Prompts.load(path)
        check_fit(config, model, prompts.longest)
        for warning in prompts.warnings:
            variant.warn(warning)
        if prompts.unused:
            used = len(prompts.rows)
            variant.warn(f"steps x batch_size reaches the first {used:,} of {used + prompts.unused:,} prompts")
        if config.weights == "pretrained":
            model = fetch_model(config.model, revision=config.revision)
            checkpoint.check_weights(config, model)
            if config.quality_tokens:
                variant.share(quality=str(quality.tokenize_once(config, model, case.folder)))
        variant.share(model=asdict(model), prompts=str(path))
        variant.describe(model_revision=model.revision, data_digest=prompts.digest)
        variant.describe(data_source=config.prompt_file or "prompt")
        variant.effective(quantize=checkpoint.choose_quantization(config, model))
        try:
            engine.prepare(variant, model, prompts.longest, case.cache)
        except engines.Unsupported as reason:
            if variant.named:
                raise
            variant.skip(str(reason))


@workload(
    variants={name: {"engine": name} for name in engines.NAMES},
    gpu_defaults=GPU_DEFAULTS,
    prepare=prepare,
    requires=["transformers"],
    install="pip install 'mlflow-bench[generate]'",
    preload=lambda config: TRANSFORMERS_MODULES if config.engine == "transformers" else (),
    aliases=ALIASES,
    translate=translate,
    metrics={
        "ttft_ms": Metric(headline=True),
        "tpot_ms": Metric(headline=True),
        "token_gap_ms": Metric(headline=False),
        **quality.METRICS,
    },
    steps=3,
    warmup=1,
    seed=42,
)
def generate(config: Config, trial: Trial) -> None:
    """Text generation with transformers, TensorRT-LLM and MLX: time to first token, and per token."""
    model = ModelFiles(**trial.prepared["model"])
    prompts = Prompts.load(trial.prepared["prompts"])
    sampling = Sampling.of(config, checkpoint.vocab_size(model))
    batches = [prompts.longest_batch()] * trial.n_warmup + [prompts.batch(number) for number in range(trial.n_steps)]
    generations = {}

    with engines.find(config.engine).start(config, trial, model) as engine:
        for step in trial.steps():
            generation = timing.run(engine, batches[step.index], config.new_tokens, sampling)
            generation.log(step)
            if step.measured and trial.round == 0:
                generations[f"step {step.index - trial.n_warmup}"] = generation
        # Every round would give the same tokens and the same quality.
        if trial.round > 0:
            return
        if sampling.greedy:  # The first measured step was this very pass.
            generations["greedy"] = generations["step 0"]
        else:
            generations["greedy"] = timing.run(engine, prompts.batch(0), config.new_tokens, GREEDY)
        quality.measure(config, trial, engine)

    # Each engine draws other random weights, so their tokens cannot be compared.
    if config.weights == "pretrained":
        trial.output("greedy_tokens", generations["greedy"].tokens)
    trial.table("generations", _as_text(generations, checkpoint.load_decoder(config, model)))


def _as_text(generations: dict[str, timing.Generation], decode: Callable[[list[int]], str]) -> Iterator[dict[str, Any]]:
    for label, generation in generations.items():
        for row, (prompt, tokens) in enumerate(zip(generation.prompts, generation.tokens, strict=True)):
            shown = decode(prompt)
            yield {
                "pass": label,
                "sequence": row,
                "prompt_tokens": len(prompt),
                "new_tokens": len(tokens),
                "prompt": shown if len(shown) <= _SHOWN_CHARACTERS else f"...{shown[-_SHOWN_CHARACTERS:]}",
                "text": decode(tokens),
            }
