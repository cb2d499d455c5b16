"""The one reader of users' files: text, JSON, CSV, Parquet or Arrow, compressed or not, as a stream of rows.

pyarrow reads only the binary formats. In JSON and CSV it gives each column one guessed type: it would turn the text
"2024-01-01" into a date, and refuse rows that differ in shape.
json-stream reads arrays: unlike ijson, it takes the NaN that Python writes.
"""

from __future__ import annotations

import csv
import importlib
import io
import itertools
import json
import re
import sys
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO, Any

from mlflow_bench import Refusal

# For one row, or a file that is read whole. Files of rows are streamed, and have no limit.
MAX_CHARACTERS = 64_000_000
_BLOCK_CHARACTERS = 1_000_000
_HEADER_ROWS = 20
_NO_DELIMITER = "\x1f"
_SURROGATE = re.compile("[\ud800-\udfff]")
_JSON_EXAMPLE = 'write one object a line, as {"text": "..."}, or an array of them'
# By suffix, the packages that unpack it.
_COMPRESSED = {".gz": "", ".bz2": "", ".xz": "", ".zst": "backports.zstd", ".lz4": "lz4"}


@dataclass(frozen=True)
class Row:
    """Attributes:
    value: A dictionary of fields, or whatever else a JSON file holds.
    where: The file and line, for errors.
    plain: The value is a text file's content, or about a megabyte of it.
    """

    value: Any
    where: str
    plain: bool = False


def format_of(name: str | PurePath) -> str | None:
    """A key of `FORMATS`, by the end of a file's name."""
    suffixes = [suffix.lower() for suffix in PurePath(name).suffixes]
    if suffixes and suffixes[-1] in _COMPRESSED:
        suffixes.pop()
    # Notepad saves prompts.jsonl as prompts.jsonl.txt.
    if len(suffixes) > 1 and FORMATS.get(suffixes[-2]) is _json_rows and FORMATS.get(suffixes[-1]) in (None, _text):
        suffixes.pop()
    return suffixes[-1] if suffixes and suffixes[-1] in FORMATS else None


def read_rows(path: Path, fields: Collection[str]) -> Iterator[Row]:
    """`fields` are the names, in lower case, that the caller can use. They tell a CSV's header from a title."""
    with _opened(path) as file:
        yield from _rows(file, str(path), fields)


def read_text_file(path: str | Path) -> str:
    """A whole file, without its byte order mark and with `\\n` for every kind of line end."""
    with _opened(Path(path).expanduser()) as file:
        return whole_text(_text(file, str(path), ()))


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield file
    except Refusal:
        raise
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise Refusal(f"{path} is not UTF-8 text, near {near!r}; save the file as UTF-8") from None
    except Exception as error:  # Each decompressor has an error of its own.
        reason = getattr(error, "strerror", None) or f"{error}; it is damaged, or not what its name says"
        raise Refusal(f"cannot read {path}: {reason}") from None


def whole_text(blocks: Iterator[Row]) -> str:
    text = ""
    for block in blocks:
        if len(text := text + block.value) > MAX_CHARACTERS:
            raise Refusal(f"{block.where} has more than {MAX_CHARACTERS:,} characters; give a smaller file")
    return text


def check_unicode(text: str, where: str) -> str:
    """JSON can spell half a character, which no tokenizer takes."""
    if _SURROGATE.search(text):
        raise Refusal(f"{where}: the text has half of a surrogate pair (a lone \\ud...); remove it")
    return text


def _rows(file: Any, name: str, fields: Collection[str]) -> Iterator[Row]:
    path = PurePath(name)
    if (packing := path.suffix.lower()) in _COMPRESSED:
        fsspec = _library("fsspec", name)
        if (codec := fsspec.utils.infer_compression(name)) is None:
            raise _lacks(_COMPRESSED[packing], name)
        file, path = fsspec.compression.compr[codec](file, mode="rb"), path.with_suffix("")
    if (suffix := format_of(path) if path.suffix else ".txt") is None:
        raise Refusal(f"cannot tell the format of {name}; give a file whose name ends in {', '.join(FORMATS)}")
    yield from FORMATS[suffix](file, name, fields)


def _decoded(file: Any) -> IO[str]:
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]))


def _lines(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_CHARACTERS:
            raise Refusal(f"{name}, line {number}: longer than {MAX_CHARACTERS:,} characters; split it")
        yield line


def _text(file: Any, name: str, fields: Collection[str]) -> Iterator[Row]:
    block, size = [], 0
    for line in _lines(_decoded(file), name):
        block.append(line)
        if (size := size + len(line)) >= _BLOCK_CHARACTERS:
            yield Row("".join(block), name, plain=True)
            block, size = [], 0
    yield Row("".join(block), name, plain=True)


def _json_rows(file: Any, name: str, fields: Collection[str]) -> Iterator[Row]:
    text = _decoded(file)
    first = text.read(_BLOCK_CHARACTERS).lstrip().partition("\n")[0].rstrip()
    text.seek(0)
    return _json_lines(text, name) if first[:1] + first[-1:] in ("{}", '""') else _json_values(text, name)


def _json_lines(text: IO[str], name: str) -> Iterator[Row]:
    for number, line in enumerate(_lines(text, name), 1):
        # Files that were joined end to end keep a byte order mark at each seam.
        if line := line.lstrip("\ufeff").strip():
            try:
                yield Row(json.loads(line), f"{name}, line {number}")
            except json.JSONDecodeError as error:
                raise Refusal(f"{name}, line {number}: not JSON ({error.msg}); {_JSON_EXAMPLE}") from None


def _json_values(text: IO[str], name: str) -> Iterator[Row]:
    """Values one after another, however they are laid out. An array's items are rows, unless they are chat turns."""
    json_stream = _library("json_stream", name)
    number, characters = 1, 0

    def blocks() -> Iterator[str]:
        nonlocal characters
        while block := text.read(1 << 14):
            if characters > MAX_CHARACTERS:
                raise ValueError(f"longer than {MAX_CHARACTERS:,} characters")
            characters += len(block)
            yield block

    def rows(value: Any) -> Iterator[Any]:
        if not isinstance(value, json_stream.base.StreamingJSONList):
            yield json_stream.to_standard_types(value)
            return
        items = map(json_stream.to_standard_types, value)
        for first in items:
            yield from [[first, *items]] if _opens_a_chat(first) else itertools.chain([first], items)

    try:
        for value in itertools.chain.from_iterable(map(rows, json_stream.load_many(blocks()))):
            yield Row(value, f"{name}, item {number}")
            number, characters = number + 1, 0
    except (ValueError, OSError) as error:
        raise Refusal(f"{name}, item {number}: not JSON ({error}); {_JSON_EXAMPLE}") from None


def _opens_a_chat(value: Any) -> bool:
    keys = set(list(value)[:2]) if isinstance(value, dict) else set()
    is_turn = keys in ({"role", "content"}, {"from", "value"})
    return is_turn and value.get("role", value.get("from")) in ("system", "developer", "user", "human")


def _csv_rows(file: Any, name: str, fields: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_CHARACTERS)
    lines = _lines(_decoded(file), name)
    skipped, delimiter, header = _find_header(lines, "\t,;|" if format_of(name) == ".tsv" else ",;\t|", fields)
    if not header:
        raise Refusal(f"{name} is empty; it needs a header that names a column such as 'text', then rows")
    if not (usable := [at for at, cell in enumerate(header) if cell.casefold() in fields]):
        # The caller's error lists the columns.
        yield Row(dict.fromkeys(header), name)
        return
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells[len(header) :]) or (any(cells) and len(cells) <= usable[0]):
                raise Refusal(
                    f"{name}, line {line}: {len(row)} cells, where the header has {len(header)}; "
                    f"put text that holds {delimiter!r} or a line break in double quotes"
                )
            if any(cells) and [cell.lstrip("\ufeff") for cell in cells] != header:
                # Spaces pad a cell. A line break is there on purpose, as at the end of a code prompt.
                values = [cell.strip(" \t\xa0") for cell in row] + [""] * len(header)
                yield Row({key: values[header.index(key)] for key in header}, f"{name}, line {line}")
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        raise Refusal(f"{name}, line {line}: not CSV ({error}); check its double quotes") from None


def _find_header(lines: Iterator[str], delimiters: str, fields: Collection[str]) -> tuple[int, str, list[str]]:
    """The first line that names one of the fields, under any delimiter. Failing that, the widest row."""
    widest: list[str] = []
    for number, line in enumerate(itertools.islice(lines, _HEADER_ROWS), 1):
        for delimiter in delimiters:
            header = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            if any(cell.casefold() in fields for cell in header):
                # A lone column shows no delimiter, and its text may hold any of them unquoted.
                return number, delimiter if len(header) > 1 else _NO_DELIMITER, header
            if len(header) > len(widest) and any(header):
                widest = header
    return 0, _NO_DELIMITER, widest


def _table_rows(file: Any, name: str, fields: Collection[str]) -> Iterator[Row]:
    """Other columns, which may hold images, are listed and not read."""
    pyarrow, is_parquet = _library("pyarrow.parquet", name), format_of(name) == ".parquet"
    try:
        if is_parquet:
            table = pyarrow.parquet.ParquetFile(file)
            columns = table.schema_arrow.names
        else:
            stream = pyarrow.ipc.open_stream(file)
            columns = stream.schema.names
        usable = [column for column in columns if column.strip().casefold() in fields]
        batches = table.iter_batches(64, columns=usable) if is_parquet else (each.select(usable) for each in stream)
        for number, values in enumerate((values for batch in batches for values in batch.to_pylist()), 1):
            yield Row(dict.fromkeys(columns) | values, f"{name}, row {number}")
    except (OSError, pyarrow.ArrowException) as error:
        raise Refusal(f"cannot read {name} as {'Parquet' if is_parquet else 'Arrow'}: {error}") from None


def _zip_rows(file: Any, name: str, fields: Collection[str]) -> Iterator[Row]:
    with zipfile.ZipFile(file) as archive:
        for member in sorted(archive.infolist(), key=lambda member: member.filename):
            if member.is_dir() or is_hidden(PurePath(member.filename)):
                continue
            try:
                opened = archive.open(member)
            except RuntimeError as error:
                raise Refusal(f"cannot read {name}: {error}; unpack it first") from None
            with opened:
                yield from _rows(opened, f"{name}/{member.filename}", fields)


def is_hidden(path: PurePath) -> bool:
    """Not data: what tools leave in a folder, and a dataset's description."""
    described = ("README.md", "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
    in_hidden_folder = any(part.startswith("__") for part in path.parent.parts)
    return path.name in (*described, "state.json") or in_hidden_folder or any(part[0] == "." for part in path.parts)


def _library(module: str, name: str) -> Any:
    """A trial can run in an environment of its own, which has only what its files need."""
    package = module.partition(".")[0]
    try:
        importlib.import_module(module)
    except ImportError:
        raise _lacks(package, name) from None
    return sys.modules[package]


def _lacks(package: str, name: str) -> Refusal:
    return Refusal(f"{name} needs a package; run `pip install {package}` in the trial's environment")


FORMATS: dict[str, Callable[[Any, str, Collection[str]], Iterator[Row]]] = {
    ".parquet": _table_rows,
    ".arrow": _table_rows,
    ".jsonl": _json_rows,
    ".json": _json_rows,
    ".ndjson": _json_rows,
    ".csv": _csv_rows,
    ".txt": _text,
    ".tsv": _csv_rows,
    ".zip": _zip_rows,
    ".md": _text,
    ".text": _text,
    ".prompt": _text,
}
