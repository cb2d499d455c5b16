"""Text from a hub dataset, local files or Python's own manual, packed into rows of tokens with no padding."""

from __future__ import annotations

import hashlib
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from mlflow_bench import Refusal
from mlflow_bench.workloads.shared.models import auto_tokenizer, explain, hub_failure
from mlflow_bench.workloads.shared.text_files import Row, format_of, read_rows, read_text_file
from mlflow_bench.workloads.shared.text_folders import Warn, choose_files, list_files, report_left_out
from mlflow_bench.workloads.shared.text_shapes import Chat, document_of, usable_fields

__all__ = ["PackedText", "built_in_text", "check_token_ids", "pack_tokens", "read_text_file", "read_texts"]

MAX_TOKENS = 500_000_000


@dataclass(frozen=True)
class PackedText:
    """Attributes:
    path: An int32 `.npy` file of shape (rows, length).
    digest: Of the tokens and their shape.
    """

    path: str
    digest: str


def pack_tokens(
    dataset: str | None,
    model_path: str | Path,
    *,
    rows: int,
    length: int,
    folder: str | Path,
    split: str = "train",
    column: str | None = None,
    name: str | None = None,
    trust_remote_code: bool = False,
    warn: Warn = warnings.warn,
) -> PackedText:
    """Tokenize the start of a dataset, with the end token between documents. Equal calls share one file."""
    import numpy as np

    needed = rows * length
    if needed > MAX_TOKENS:
        raise Refusal(
            f"{rows:,} rows of {length:,} tokens are over the limit of {MAX_TOKENS:,} tokens; "
            "lower the steps, the batch size or the sequence length"
        )
    arguments = json.dumps([dataset, str(model_path), rows, length, split, column, name])
    path = Path(folder) / f"tokens-{hashlib.sha256(arguments.encode()).hexdigest()[:16]}.npy"
    texts = read_texts(dataset, split=split, column=column, name=name, warn=warn)
    if not path.exists():
        encode = _encoder(Path(model_path), trust_remote_code)
        tokens, filled = np.empty(needed, np.int32), 0
        for text in texts:
            ids = encode(text)[: needed - filled]
            tokens[filled : filled + len(ids)] = ids
            if (filled := filled + len(ids)) == needed:
                break
        if filled < needed:
            raise Refusal(
                f"{dataset or 'the built-in text'} has {filled:,} tokens, and {rows:,} rows of {length:,} need "
                f"{needed:,}; give a larger dataset, or lower the steps, the batch size or the sequence length"
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.npy")
        np.save(partial, tokens.reshape(rows, length))
        partial.replace(path)
    digest = hashlib.sha256(f"{rows}x{length}".encode())
    digest.update(np.load(path, mmap_mode="r").data)
    return PackedText(str(path), f"sha256:{digest.hexdigest()[:32]}")


def check_token_ids(path: str, vocab_size: int, model: str) -> None:
    """Past the end of an embedding, MLX reads whatever memory is there, and CUDA fails without naming the cause."""
    import numpy as np

    if (highest := np.load(path, mmap_mode="r").max()) >= vocab_size:
        raise Refusal(
            f"the tokenizer of {model} gives token {highest}, and the model has only {vocab_size}; "
            "put the model's own tokenizer beside it, or correct its vocab_size"
        )


def built_in_text() -> list[str]:
    from pydoc_data.topics import topics

    return [text for topic in sorted(topics) if (text := topics[topic].strip())]


def read_texts(
    dataset: str | None,
    *,
    split: str = "train",
    column: str | None = None,
    name: str | None = None,
    warn: Warn = warnings.warn,
) -> Iterator[str | Chat]:
    """The documents that are not blank, read as they are asked for.

    `split` is that of a folder or a hub dataset, and `name` its subset. `warn` is told of files that are left out.
    """
    if not dataset:
        return iter(built_in_text())
    documents = (document_of(row, column) for row in read_dataset(dataset, split, usable_fields(column), name, warn))
    return filter(None, (each.strip() if isinstance(each, str) else each for each in documents))


def read_dataset(dataset: str, split: str, fields: frozenset[str], name: str | None, warn: Warn) -> Iterator[Row]:
    """The rows of a file, a folder or a hub dataset. `fields` are the columns that the caller can use."""
    if (path := Path(dataset).expanduser()).is_file():
        rows = read_rows(path, fields)
    elif path.is_dir() and (name or _needs_datasets(path)):
        _report_unlisted(path, split, name, warn)
        rows = _stream(str(path), split, name)
    elif path.is_dir():
        rows = (row for file in choose_files(path, split, warn) for row in _rows_in_folder(file, fields))
    elif format_of(path) or dataset.startswith(("/", ".", "~")) or dataset.count("/") > 1:
        raise Refusal(f"the dataset {path.absolute()} does not exist; give a file, or a hub id as owner/name")
    else:
        rows = _stream(dataset, split, name)
    return rows


def _rows_in_folder(file: Path, fields: frozenset[str]) -> Iterator[Row]:
    """As in `datasets`, each line of a folder's .txt files is a document."""
    for row in read_rows(file, fields):
        if row.plain and format_of(row.where) == ".txt":
            yield from (Row(line, row.where, plain=True) for line in row.value.split("\n"))
        else:
            yield row


def _needs_datasets(folder: Path) -> bool:
    """A dataset card can say which files to read and how, and `datasets` knows more formats."""
    card = folder / "README.md"
    if card.is_file() and re.match(rb"\s*---.*?^configs:", card.read_bytes(), re.DOTALL | re.MULTILINE):
        return True
    files = list_files(folder)
    return any(path.suffix in (".tar", ".xml", ".h5", ".hdf5") for path in files) and not any(map(format_of, files))


def _report_unlisted(folder: Path, split: str, name: str | None, warn: Warn) -> None:
    with _datasets(str(folder)) as datasets:
        listed = datasets.load_dataset_builder(str(folder), name or None).config.data_files or {}
    used = {Path(file).resolve() for file in listed.get(split, ())}
    others = [path for path in list_files(folder) if path.resolve() not in used]
    report_left_out(folder, others, f"they are not of this subset's split {split}", warn)


def _stream(dataset: str, split: str, name: str | None) -> Iterator[Row]:
    with _datasets(dataset) as datasets:
        splits = datasets.load_dataset(dataset, name or None, streaming=True)
        if split not in splits:
            raise Refusal(f"the dataset {dataset} has no split {split!r}; choose from {', '.join(map(str, splits))}")
        for number, row in enumerate(splits[split], 1):
            yield Row(row, f"the dataset {dataset}, row {number}")


@contextmanager
def _datasets(dataset: str) -> Iterator[Any]:
    """The `datasets` package, with its errors as refusals."""
    try:
        import datasets
    except ImportError:
        raise Refusal(f"the dataset {dataset} needs the datasets package; run `pip install datasets`") from None
    try:
        yield datasets
    except Refusal:
        raise
    except Exception as error:
        if isinstance(error, (ValueError, RuntimeError)) or Path(dataset).is_dir():
            raise Refusal(f"cannot read the dataset {dataset}: {error}") from None
        raise Refusal(hub_failure("dataset", dataset, error)) from None


def _encoder(folder: Path, trust_remote_code: bool) -> Callable[[str | Chat], list[int]]:
    """A text's tokens and the end token, or a conversation's in the chat template, which ends each turn itself.

    Importing transformers takes seconds, so plain text does without it where it can.
    """
    full = cache(lambda: auto_tokenizer(folder, str(folder), trust_remote_code=trust_remote_code))
    fast = None
    if (folder / "tokenizer.json").is_file():
        from tokenizers import Tokenizer

        try:
            fast = Tokenizer.from_file(str(folder / "tokenizer.json"))
            end = _end_token(folder, fast)
        except Exception as error:
            raise Refusal(f"cannot load the tokenizer in {folder}: {explain(error)}; download it again") from None
        fast.no_truncation()
        fast.no_padding()
    else:
        end = [] if full().eos_token_id is None else [full().eos_token_id]

    def encode(document: str | Chat) -> list[int]:
        if isinstance(document, Chat):
            return document.encode(full(), f"the model in {folder}", as_prompt=False)
        if fast is None:
            return full().encode(document, add_special_tokens=False, verbose=False) + end
        return fast.encode(document, add_special_tokens=False).ids + end

    return encode


def _end_token(folder: Path, tokenizer: Any) -> list[int]:
    def setting(file: str, key: str) -> Any:
        return json.loads((folder / file).read_bytes()).get(key) if (folder / file).is_file() else None

    token = setting("tokenizer_config.json", "eos_token")
    token = token.get("content") if isinstance(token, dict) else token
    found = tokenizer.token_to_id(token) if token else setting("config.json", "eos_token_id")
    return found[:1] if isinstance(found, list) else [] if found is None else [found]
