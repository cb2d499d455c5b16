"""Text generation with transformers, TensorRT-LLM and MLX, side by side."""

from mlflow_bench.workloads.generate.main import generate

__all__ = ["generate"]
