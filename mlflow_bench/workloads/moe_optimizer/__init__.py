from mlflow_bench.workloads.moe_optimizer.main import moe_optimizer

__all__ = ["moe_optimizer"]
