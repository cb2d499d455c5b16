"""Blocks on the terminal. Users' text is never read as markup or as escape codes."""

import io
import re
import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from mlflow_bench.programs import without_escapes
from mlflow_bench.report.blocks import WIDTH, Block, Heading, Line, Table

_STYLES = {"better": "green", "worse": "red", "mixed": "yellow", "warning": "yellow", "note": "dim"}


def show(blocks: Sequence[Block]) -> None:
    _print(Console(highlight=False, width=None if sys.stdout.isatty() else WIDTH), blocks)


def render(blocks: Sequence[Block]) -> str:
    """As plain text."""
    text = io.StringIO()
    _print(Console(file=text, highlight=False, width=WIDTH, color_system=None, force_jupyter=False), blocks)
    return text.getvalue()


def _print(console: Console, blocks: Sequence[Block]) -> None:
    for block in blocks:
        if isinstance(block, Heading):
            console.print()
            console.print(_text(block.text, "bold"), soft_wrap=True)
        elif isinstance(block, Line):
            console.print(_text(block.text, _STYLES.get(block.tone, "")), soft_wrap=True)
        elif isinstance(block, Table):
            table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
            for index, name in enumerate(block.header):
                table.add_column(_text(name), justify="right" if index in block.numeric else "left", overflow="fold")
            for row, tone in zip(block.rows, block.tones or [""] * len(block.rows), strict=True):
                table.add_row(*map(_text, row[:-1]), _text(row[-1], _STYLES.get(tone, "")))
            console.print(table)
            console.print()


def _text(text: str, style: str = "") -> Text:
    return Text(re.sub(r"[\t\r]", " ", without_escapes(text)), style=style)
