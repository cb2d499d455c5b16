"""Writing runs as result files or CSV."""

import os
from collections.abc import Sequence
from pathlib import Path

from mlflow_bench.actions.sources import load
from mlflow_bench.errors import Refusal
from mlflow_bench.report import spreadsheet
from mlflow_bench.results.files import write_text


def export(references: Sequence[str], output: str) -> list[Path]:
    results = [result for each in references for result in load(each)]
    path = Path(output).expanduser()
    if path.suffix.lower() == ".csv":
        return [write_text(path, spreadsheet.of_results(results))]
    if path.suffix.lower() == ".json":
        if len(results) > 1:
            raise Refusal(f"{output} can hold one run, and there are {len(results)}; give a folder or a .csv file")
        return [write_text(path, results[0].to_json())]
    if path.suffix and not (path.is_dir() or output.endswith(os.sep)):
        raise Refusal(f"cannot export as {path.suffix}; give a .json file, a .csv file, or a folder")
    return [write_text(path / result.file_name, result.to_json()) for result in results]
