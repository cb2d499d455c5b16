from mlflow_bench.cli import main

main()
