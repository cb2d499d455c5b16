from mlflow_bench.workloads.pretrain.main import pretrain

__all__ = ["pretrain"]
