"""A document in each of its formats, and the one way to print it or write it to a file."""

import csv
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow_bench.record.params import spell
from mlflow_bench.report import markdown
from mlflow_bench.report.blocks import Block
from mlflow_bench.results.layout import write_text
from mlflow_bench.results.model import Comparisons, Result

_FORMATS = {".md": "markdown", ".markdown": "markdown", ".csv": "csv", ".json": "json"}
Rows = Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Document:
    """What a command found. Each part is made only if its format is asked for.

    Markdown shows `blocks`, and so does HTML unless there is a `page`. JSON shows `data`, or else the `rows` of CSV.
    """

    title: str
    blocks: Callable[[], Sequence[Block]]
    rows: Callable[[], Rows]
    page: Callable[[], Sequence[Block]] | None = None
    data: Result | Comparisons | None = None


def render(document: Document, form: str) -> str:
    if form == "markdown":
        return markdown.render(document.blocks())
    if form == "csv":
        return _spreadsheet(document.rows())
    if form == "json":
        from pydantic_core import to_json

        return (
            document.data.to_json() if document.data else to_json(list(document.rows()), inf_nan_mode="null").decode()
        )
    from jinja2 import Environment, PackageLoader

    # A page has no script and fetches nothing, so it works in MLflow's artifact viewer.
    templates = Environment(loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters["kind"] = lambda block: type(block).__name__
    blocks = (document.page or document.blocks)()
    return templates.get_template("page.html.j2").render(title=document.title, blocks=blocks)


def write(document: Document, path: Path, form: str | None = None) -> Path:
    """Write it in the given format, or else in that of the file's name. Any other name gets HTML."""
    return write_text(path, render(document, form or _FORMATS.get(path.suffix.lower(), "html")))


def rows_of_results(results: Iterable[Result]) -> Rows:
    """A row per variant. What was not measured is an empty cell."""
    return (
        {
            "benchmark_run_id": result.run_id,
            "run_id": variant.run_id,
            "workload": result.workload,
            "case": variant.case_label,
            "variant": variant.name,
            "status": variant.status,
            "fingerprint": variant.fingerprint,
            "git_commit": (result.provenance | variant.provenance).get("git_commit"),
            "host": result.provenance.get("host"),
            **{f"params.{name}": v if type(v) in (int, float) else spell(v) for name, v in variant.params.items()},
            **variant.metrics,
        }
        for result in results
        for variant in result.variants
    )


def _spreadsheet(rows: Rows) -> str:
    listed = list(rows)
    columns = list(dict.fromkeys(name for row in listed for name in row))
    text = io.StringIO()
    csv.writer(text).writerows([map(_inert, columns), *([_inert(row.get(name)) for name in columns] for row in listed)])
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
