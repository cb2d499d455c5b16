from mlflow_bench.workloads.mlx_cce.finetune import mlx_cce

__all__ = ["mlx_cce"]
