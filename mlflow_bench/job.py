"""What a Slurm job runs on each of its nodes: `python job.py BENCHMARK_FOLDER CASE`.

It runs the package that it lies in, which is the one that submitted it.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])
    from mlflow_bench.commands.node import main

    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2])))
