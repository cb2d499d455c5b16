"""Blocks as Markdown, for a pull request or a run's description."""

import html
import re
from collections.abc import Sequence

from mlflow_bench.programs import without_escapes
from mlflow_bench.report.blocks import Block, Folded, Heading, Line, Table

_MENTION = re.compile(r"(?<![^\W_])(@\w[\w/@-]*)")
_RUN_LINK = re.compile(r"https?://[\w.:/%~-]+(\?[\w=&%-]+)?/?#/experiments/[\w/?=&%-]+")


def escape(text: str) -> str:
    """A link to a run stays a link. `@name` becomes code, the one form in which GitHub notifies nobody."""
    if _RUN_LINK.fullmatch(text):
        return f"<{text}>"
    parts = _MENTION.split(" ".join(without_escapes(text).split()))
    return "".join(f"`{part}`" if place % 2 else _plain(part) for place, part in enumerate(parts))


def _plain(text: str) -> str:
    """An underscore inside a word is no markup, so metric keys stay readable."""
    text = re.sub(r"[\\`*\[\]|~#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace("$", "&#36;")


def render(blocks: Sequence[Block]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Heading):
            parts.append(f"### {escape(block.text)}")
        elif isinstance(block, Line):
            parts.append(escape(block.text))
        elif isinstance(block, Folded):
            summary = _MENTION.sub(r"<code>\1</code>", html.escape(without_escapes(block.summary)))
            parts.append(f"<details><summary>{summary}</summary>\n\n{render(block.blocks)}\n</details>")
        elif isinstance(block, Table):
            rule = ["---:" if index in block.numeric else "---" for index in range(len(block.header))]
            rows = [map(escape, block.header), rule, *(map(escape, row) for row in block.rows)]
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(parts) + "\n"
