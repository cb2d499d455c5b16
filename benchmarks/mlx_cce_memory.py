"""The peak memory and step time of each case of projects/mlx_cce/full.yaml, with no download. It needs a GPU.

    python benchmarks/mlx_cce_memory.py [--case Qwen3] [--batch-size 4]

The workload's own training step runs on a model of the same sizes and quantization, with random weights.
"""

import argparse
import multiprocessing
import re
import statistics
import timeit
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields, replace
from importlib import import_module
from pathlib import Path

import yaml

from mlflow_bench.workloads.mlx_cce.config import Config
from mlflow_bench.workloads.shared.mlx_runtime import import_mlx_lm, shorten_queue

SUITE = Path(__file__).parents[1] / "projects/mlx_cce/full.yaml"
SIZES = ("hidden_size", "intermediate_size", "head_dim", "vocab_size")
SIZES += ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "tie_word_embeddings", "model_type")
MODELS = {
    "Qwen3-0.6B": (1024, 3072, 128, 151936, 28, 16, 8, True, "qwen3"),
    "Llama-3.2-1B": (2048, 8192, 64, 128256, 16, 32, 8, True, "llama"),
    "Llama-3.2-3B": (3072, 8192, 128, 128256, 28, 24, 8, True, "llama"),
    "Qwen2.5-3B": (2048, 11008, 128, 151936, 36, 16, 2, True, "qwen2"),
    "Phi-3.5-mini": (3072, 8192, 96, 32064, 32, 32, 32, False, "phi3"),
    "Mistral-7B": (4096, 14336, 128, 32768, 32, 32, 8, False, "llama"),
}
GROUP_SIZE = 64


def measure(config):
    """Peak GiB, and the median milliseconds of three steps."""
    import_mlx_lm()
    import mlx.core as mx
    import mlx.nn as nn

    from mlflow_bench.workloads.mlx_cce.model import add_adapters
    from mlflow_bench.workloads.mlx_cce.training import TrainingStep, make_loss

    if mx.default_device() != mx.gpu:
        raise SystemExit("MLX finds no GPU here")
    if mx.cuda.is_available():
        shorten_queue()
    [sizes] = [dict(zip(SIZES, row, strict=True)) for name, row in MODELS.items() if name in config.model]
    module = import_module(f"mlx_lm.models.{sizes['model_type']}")
    others = {"rope_theta": 1e4, "rms_norm_eps": 1e-5, "max_position_embeddings": 4096}
    model = module.Model(module.ModelArgs.from_dict(sizes | others))
    model.set_dtype(mx.bfloat16)
    if bits := re.search(r"(\d)bit$", config.model):
        nn.quantize(model, GROUP_SIZE, int(bits[1]))
    if config.lora:
        add_adapters(model, config)
    model.train()
    batch = mx.random.randint(0, sizes["vocab_size"], (config.batch_size, config.seq_len + 1))
    mx.eval(batch, model.parameters())
    train = TrainingStep(model, make_loss(model, config, batch)[0], config)
    train(batch)
    mx.synchronize()
    mx.reset_peak_memory()
    times_s = timeit.repeat(lambda: train(batch), number=1, repeat=3)
    return mx.get_peak_memory() / 2**30, 1000 * statistics.median(times_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", default="", help="only the cases whose name holds this")
    parser.add_argument("--batch-size", type=int, help="instead of the suite's")
    options = parser.parse_args()
    suite, names = yaml.safe_load(SUITE.read_text()), {each.name for each in fields(Config)}
    print("| case | batch | `baseline`, GiB | `cce`, GiB | `cce`'s time |\n" + "| --- " * 5 + "|")
    # Checkpointing patches a class for good, so each figure gets a new process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for case in (each for each in suite["cases"] if options.case in each["name"]):
            config = Config(**{name: value for name, value in (suite | case).items() if name in names})
            config = replace(config, batch_size=options.batch_size or config.batch_size)
            stock, cce = pool.map(measure, [replace(config, loss=loss) for loss in ("stock", "cce")])
            figures = f"{stock[0]:.1f} | {cce[0]:.1f} | {cce[1] / stock[1]:.2f}"
            print(f"| {case['name']} | {config.batch_size} x {config.seq_len} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
