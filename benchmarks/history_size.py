"""`history` over 2,000 runs in SQLite: does it find them all, and how long does it take?

One real benchmark is logged, and its variant's rows are copied in SQL, which is much quicker than logging each.
"""

import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUNS = 2000
COMMAND = [sys.executable, "-m", "mlflow_bench"]


def multiply(database: Path) -> None:
    with sqlite3.connect(database) as store:
        [(original,)] = store.execute("select run_uuid from tags where key = 'bench.variant'")
        for table in ("runs", "tags", "params", "latest_metrics"):
            cursor = store.execute(f"select * from {table} where run_uuid = ?", [original])
            names = [column[0] for column in cursor.description]
            rows = [dict(zip(names, row, strict=True)) for row in cursor]
            copies = [copy(row, number) for number in range(1, RUNS) for row in rows]
            store.executemany(f"insert into {table} values ({', '.join(':' + name for name in names)})", copies)
            print(f"{len(rows)} rows of {table} a run")


def copy(row: dict, number: int) -> dict:
    row = row | {"run_uuid": f"{number:032x}"}
    if "start_time" in row:
        row["start_time"] += 60_000 * number
    if row.get("key") == "step_ms":
        row["value"] *= (1.2 if number >= RUNS // 2 else 1) * (1 + number * 7919 % 101 / 3000)
    return row


with tempfile.TemporaryDirectory() as folder:
    env = os.environ | {"MLFLOW_BENCH_HOME": folder, "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
    spin = Path(__file__).with_name("spin.py").absolute()
    subprocess.run([*COMMAND, "run", spin, "--rounds=2"], env=env, cwd=folder, check=True, capture_output=True)
    multiply(Path(folder, "mlflow.db"))
    start_s = time.perf_counter()
    printed = subprocess.check_output(
        [*COMMAND, "history", "spin", "--output=page.html"], env=env, cwd=folder, text=True
    )
    elapsed_s = time.perf_counter() - start_s
    print(f"{printed.strip().splitlines()[0]} (one is planted), in {elapsed_s:.1f} s with the page (at most 20)")
