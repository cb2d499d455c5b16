"""Text from a hub dataset, a local file or Python's own manual, packed into rows of tokens with no padding."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow_bench import Refusal
from mlflow_bench.workloads.shared.models import auto_tokenizer, explain, hub_failure
from mlflow_bench.workloads.shared.text_files import READERS, read_documents, read_text_file, text_of

__all__ = ["PackedText", "check_token_ids", "pack_tokens", "read_text_file", "read_texts"]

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
    if not path.exists():
        texts = read_texts(dataset, split=split, column=column, name=name)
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


def read_texts(
    dataset: str | None, *, split: str = "train", column: str | None = None, name: str | None = None
) -> Iterator[str]:
    """The documents that are not blank, read as they are asked for.

    `column` is by default `text`, or else `content`. `split` and `name` (the subset) are a hub dataset's.
    """
    if not dataset:
        from pydoc_data.topics import topics

        texts: Iterator[str] = (topics[topic] for topic in sorted(topics))
    elif (path := Path(dataset).expanduser()).is_file():
        texts = read_documents(path, column)
    elif path.is_dir():
        texts = _stream(str(path), split, column, name)
    elif path.suffix.lower() in READERS or dataset.startswith(("/", ".", "~")) or dataset.count("/") > 1:
        raise Refusal(f"the dataset {path.absolute()} does not exist; give a file, or a hub id as owner/name")
    else:
        texts = _stream(dataset, split, column, name)
    return (stripped for text in texts if (stripped := text.strip()))


def _stream(dataset: str, split: str, column: str | None, name: str | None) -> Iterator[str]:
    try:
        import datasets
    except ImportError:
        raise Refusal(f"the dataset {dataset} needs the datasets package; run `pip install datasets`") from None
    try:
        splits = datasets.load_dataset(dataset, name or None, streaming=True)
        if split not in splits:
            raise Refusal(f"the dataset {dataset} has no split {split!r}; choose from {', '.join(map(str, splits))}")
        for row in splits[split]:
            yield text_of(row, column, f"the dataset {dataset}")
    except Refusal:
        raise
    except Exception as error:
        if isinstance(error, (ValueError, RuntimeError)) or Path(dataset).is_dir():
            raise Refusal(f"cannot read the dataset {dataset}: {error}") from None
        raise Refusal(hub_failure("dataset", dataset, error)) from None


def _encoder(folder: Path, trust_remote_code: bool) -> Callable[[str], list[int]]:
    """A document's tokens, then the end token. Importing transformers takes seconds, so it is the second choice."""
    if (folder / "tokenizer.json").is_file():
        from tokenizers import Tokenizer

        try:
            fast = Tokenizer.from_file(str(folder / "tokenizer.json"))
            end = _end_token(folder, fast)
        except Exception as error:
            raise Refusal(f"cannot load the tokenizer in {folder}: {explain(error)}; download it again") from None
        fast.no_truncation()
        fast.no_padding()
        return lambda text: fast.encode(text, add_special_tokens=False).ids + end

    tokenizer = auto_tokenizer(folder, str(folder), trust_remote_code=trust_remote_code)
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return lambda text: tokenizer.encode(text, add_special_tokens=False, verbose=False) + end


def _end_token(folder: Path, tokenizer: Any) -> list[int]:
    def setting(file: str, key: str) -> Any:
        return json.loads((folder / file).read_bytes()).get(key) if (folder / file).is_file() else None

    token = setting("tokenizer_config.json", "eos_token")
    token = token.get("content") if isinstance(token, dict) else token
    found = tokenizer.token_to_id(token) if token else setting("config.json", "eos_token_id")
    return found[:1] if isinstance(found, list) else [] if found is None else [found]
