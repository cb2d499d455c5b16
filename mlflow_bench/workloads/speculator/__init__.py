from mlflow_bench.workloads.speculator.main import speculator

__all__ = ["speculator"]
