"""Reading text out of local files as people really save them: txt, JSONL, CSV and Parquet."""

from __future__ import annotations

import codecs
import csv
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mlflow_bench import Refusal

# For one line, one cell, or a file that is read whole. Files of rows are streamed, and have no limit.
MAX_CHARACTERS = 64_000_000
_BLOCK_CHARACTERS = 1_000_000
_HEADER_ROWS = 20
_NO_DELIMITER = "\x1f"
_USUAL_COLUMNS = ("text", "content")
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text_file(path: str | Path) -> str:
    """A whole file, without its byte order mark and with `\\n` for every kind of line end."""
    lines, size = [], 0
    for line in _lines(Path(path).expanduser()):
        lines.append(line)
        if (size := size + len(line)) > MAX_CHARACTERS:
            raise Refusal(f"{path} has more than {MAX_CHARACTERS:,} characters; give a smaller file")
    return "".join(lines)


def read_documents(path: Path, column: str | None) -> Iterator[str]:
    """The texts in a file, by its suffix."""
    if (reader := READERS.get(path.suffix.lower())) is None:
        raise Refusal(f"cannot tell the format of {path}; give a file whose name ends in {', '.join(READERS)}")
    return reader(path, column)


def text_of(row: Mapping[str, Any], column: str | None, where: str) -> str:
    """A row's text. A null is no text."""
    name = _choose_column(row, column, where)
    if row[name] is not None and not isinstance(row[name], str):
        raise Refusal(f"{where}: {name!r} holds {type(row[name]).__name__}, not text; name a column of text")
    return row[name] or ""


def _find_column(names: Iterable[str], column: str | None) -> str | None:
    names = list(names)
    for wanted in (column,) if column else _USUAL_COLUMNS:
        if wanted in names:
            return wanted
        for name in names:
            if name.strip().casefold() == wanted.strip().casefold():
                return name
    return None


def _choose_column(names: Iterable[str], column: str | None, where: str) -> str:
    names = list(names)
    if (name := _find_column(names, column)) is None:
        listed = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
        raise Refusal(f"{where} has no column {column or 'text'!r}; name the column of text, out of: {listed}")
    return name


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as raw:
            start = raw.read(4)
        encoding = next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8-sig")
        # Bad bytes are let through as lone surrogates, so that the error can name their line.
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_CHARACTERS:
                    raise Refusal(f"{path}, line {number}: longer than {MAX_CHARACTERS:,} characters; split it")
                if "\0" in line:
                    raise Refusal(f"{path}, line {number}: holds a NUL character; save the file as plain UTF-8 text")
                if not _is_unicode(line):
                    raise Refusal(f"{path}, line {number}: this is not UTF-8 text; save the file as UTF-8")
                yield line
    except UnicodeError:
        raise Refusal(f"{path} is not valid {encoding.upper()} text; save it as UTF-8") from None
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}") from None


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeError:
        return False
    return True


def _read_plain(path: Path, column: str | None) -> Iterator[str]:
    """One document, or several of about a megabyte."""
    if column and column.casefold() != "text":
        raise Refusal(f"{path} is plain text, and has no column {column!r}; leave the column out")
    block, size = [], 0
    for line in _lines(path):
        block.append(line)
        if (size := size + len(line)) >= _BLOCK_CHARACTERS:
            yield "".join(block)
            block, size = [], 0
    yield "".join(block)


def _read_jsonl(path: Path, column: str | None) -> Iterator[str]:
    for number, line in enumerate(_lines(path), 1):
        # Files that were joined end to end keep a byte order mark at each seam.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        where = f"{path}, line {number}"
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too large")
            raise Refusal(f'{where}: not JSON ({reason}); each line must be one object, as {{"text": "..."}}') from None
        if not isinstance(row, dict):
            raise Refusal(f'{where}: each line must be one object, as {{"text": "..."}}')
        if not _is_unicode(text := text_of(row, column, where)):
            raise Refusal(f"{where}: the text has half of a \\u surrogate pair; mend or remove the line")
        yield text


def _read_csv(path: Path, column: str | None) -> Iterator[str]:
    csv.field_size_limit(MAX_CHARACTERS)
    lines = _lines(path)
    skipped, delimiter, header = _find_header(path, lines, column)
    if not header:
        raise Refusal(f"{path} is empty; it needs a header that names a column {column or 'text'!r}, then rows")
    position = header.index(_choose_column(header, column, str(path)))
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells[len(header) :]) or (any(cells) and len(cells) <= position):
                raise Refusal(
                    f"{path}, line {line}: {len(row)} cells, where the header has {len(header)}; "
                    f"put text that holds {delimiter!r} or a line break in double quotes"
                )
            if any(cells) and cells != header:
                yield cells[position]
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        raise Refusal(f"{path}, line {line}: not CSV ({error}); check its double quotes") from None


def _find_header(path: Path, lines: Iterator[str], column: str | None) -> tuple[int, str, list[str]]:
    """The first line that names the column, under any usual delimiter: a title may come before it.

    Failing that, the widest row, for an error to list.
    """
    widest: list[str] = []
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    for number, line in enumerate(itertools.islice(lines, _HEADER_ROWS), 1):
        for delimiter in delimiters:
            header = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            if _find_column(header, column) is not None:
                # A lone column shows no delimiter, and its text may hold any of them unquoted.
                return number, delimiter if len(header) > 1 else _NO_DELIMITER, header
            if len(header) > len(widest) and any(header):
                widest = header
    return 0, _NO_DELIMITER, widest


def _read_parquet(path: Path, column: str | None) -> Iterator[str]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise Refusal(f"reading {path} needs pyarrow; run `pip install pyarrow`") from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            name = _choose_column(file.schema_arrow.names, column, str(path))
            for batch in file.iter_batches(batch_size=64, columns=[name]):
                for row in batch.to_pylist():
                    yield text_of(row, name, str(path))
    except (OSError, pyarrow.ArrowException) as error:
        raise Refusal(f"cannot read {path} as Parquet: {error}") from None


READERS: dict[str, Callable[[Path, str | None], Iterator[str]]] = {
    ".txt": _read_plain,
    ".md": _read_plain,
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
}
