"""Writing a file whole or not at all."""

import os
from pathlib import Path

from mlflow_bench.errors import Refusal
from mlflow_bench.results.model import Result


def write_text(path: Path, text: str) -> Path:
    try:
        if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
            path.write_text(text, encoding="utf-8", newline="")
            return path
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            partial.write_text(text, encoding="utf-8", newline="")
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror}; choose another place, or free some space") from None
    return path


def write_result(result: Result, output: str) -> Path:
    """`output` is a file, or a folder: one that exists, or a name that ends in a slash."""
    path = Path(output).expanduser()
    if path.is_dir() or output.endswith(os.sep):
        path /= result.file_name
    return write_text(path, result.to_json())
