"""What a report is made of. The terminal, Markdown and HTML each render these in their own way."""

from collections.abc import Sequence
from dataclasses import dataclass

WIDTH = 120  # Of a terminal, in columns.


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Line:
    """`tone` is empty, or a verdict, or `warning`, or `note` for small print."""

    text: str
    tone: str = ""


@dataclass(frozen=True)
class Table:
    """`numeric` are the indexes of columns to align right. A row's tone colours its last cell."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[int] = ()
    tones: Sequence[str] = ()

    @property
    def width(self) -> int:
        """In a terminal's columns."""
        return sum(max(map(len, column)) + 3 for column in zip(self.header, *self.rows, strict=True)) - 3


@dataclass(frozen=True)
class Picture:
    """Only a page shows it."""

    caption: str
    uri: str


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Folded:
    """Details that open on a click. The terminal leaves them out."""

    summary: str
    blocks: Sequence["Block"]


Block = Heading | Line | Table | Picture | Code | Folded


def first_lines(lines: Sequence[Line], most: int | None, what: str) -> list[Line]:
    if most is None or len(lines) <= most + 1:
        return list(lines)
    return [*lines[:most], Line(f"{len(lines) - most:,} more {what} are in the report.", "note")]
