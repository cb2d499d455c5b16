"""The prompts in a file or a folder. A text file is one prompt, and any other has one a row."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator
from itertools import dropwhile, groupby, islice
from pathlib import Path

from mlflow_bench import Refusal
from mlflow_bench.workloads.shared.text_files import Row, read_rows, whole_text
from mlflow_bench.workloads.shared.text_folders import Warn, choose_files
from mlflow_bench.workloads.shared.text_shapes import Chat, prompt_of, usable_fields

Prompt = str | Chat

MAX_PROMPTS = 2_000_000


def read_prompts(path: Path, column: str | None = None, warn: Warn = warnings.warn) -> list[Prompt]:
    rows = islice(prompt_rows(path, column, usable_fields(column), warn), MAX_PROMPTS + 1)
    found = [prompt_of(row, column) for row in rows]
    if len(found) > MAX_PROMPTS:
        raise Refusal(f"{path} has more than {MAX_PROMPTS:,} prompts; give a part of it")
    prompts = [prompt for prompt in found if prompt]
    if not prompts:
        raise Refusal(f"the prompt file {path} is empty; put a prompt in it")
    if len(prompts) < len(found):
        warn(f"{len(found) - len(prompts):,} of the {len(found):,} entries in {path} hold no prompt, and are left out")
    return prompts


def prompt_rows(path: Path, column: str | None, fields: Collection[str], warn: Warn) -> Iterator[Row]:
    """Stream the rows of a file or a folder, with each text file as one row."""
    files = choose_files(path, None, warn) if path.is_dir() else [path]
    every = (row for file in files for row in read_rows(file, fields))
    for text_file, rows in groupby(every, lambda row: row.plain and row.where):
        if not text_file:
            yield from rows
        elif column and column.casefold() != "text":
            raise Refusal(f"{text_file} is plain text, and has no column {column!r}; leave the column out")
        elif lines := list(dropwhile(lambda line: not line.strip(), whole_text(rows).rstrip().split("\n"))):
            # Editors add and drop blank lines at the ends, which would change the tokens.
            yield Row("\n".join(lines), text_file, plain=True)
