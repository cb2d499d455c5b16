"""What the profiler found: tables that add up to the difference, and a differential flame graph."""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import replace
from html import escape

from mlflow_bench.analysis.profiles import Explanation, Flame, Row, explain
from mlflow_bench.record.params import shorten_pair
from mlflow_bench.report.blocks import Block, Line, Picture, Table
from mlflow_bench.results.model import VariantResult

_ROWS = 8
_FEWER_ROWS = 5
_SMALLEST_SHARE = 0.03  # Of the largest row. Smaller rows are within what sampling can tell.
_MEMORY_DIFFERS = 0.02
_TERMINAL = 120
_WIDTH, _ROW_HEIGHT, _LETTER_WIDTH, _DEEPEST = 860, 17, 6.7, 40


def profile_blocks(variants: Sequence[VariantResult]) -> list[Block]:
    """Of one case: each profiled variant against the first, or alone if no other was profiled in its way."""
    profiled = [each for each in variants if each.operators_clock]
    blocks: list[Block] = []
    for variant in profiled:
        first, *others = [each for each in profiled if each.operators_clock == variant.operators_clock]
        baseline = None if variant is first else first
        if (baseline or not others) and (found := explain(baseline, variant)):
            names = list(shorten_pair(baseline.name, variant.name)) if baseline else [variant.name]
            blocks += _time_blocks(found, names, str(variant.operators_clock)) + _memory_blocks(found, names)
    return blocks


def _time_blocks(found: Explanation, names: list[str], clock: str) -> list[Block]:
    what = "Where the step's time changed" if names[1:] else "Where the step's time goes"
    blocks: list[Block] = [Line(f"{what}, in ms per step (from one trial under the profiler, so it is no verdict):")]
    if found.lines:
        title = "line, with its backward pass" if any(", backward" in row.name for row in found.modules) else "line"
        blocks.append(_table(title, _adding_up(_largest(found.lines, _ROWS), found.step), names))
    for title, rows in (("module", found.modules), (clock, found.operators)):
        if rows:
            blocks.append(_table(title, _largest(rows, _FEWER_ROWS), names))
    if found.flame.children:
        caption = f"Flame graph of {names[-1]}" + (f": red is slower than {names[0]}, blue faster" if names[1:] else "")
        picture = base64.b64encode(flame_graph(found.flame, differential=len(names) > 1).encode()).decode()
        blocks.append(Picture(caption, f"data:image/svg+xml;base64,{picture}"))
    return blocks


def _memory_blocks(found: Explanation, names: list[str]) -> list[Block]:
    peak = found.peak
    if not (peak.baseline and peak.candidate and abs(peak.change) > _MEMORY_DIFFERS * peak.baseline and found.stages):
        return []
    higher = "candidate" if peak.change > 0 else "baseline"
    stage = max(found.stages, key=lambda row: (getattr(row, higher) or 0.0, row.name != "other")).name
    where = "outside the stages" if stage == "other" else f"in the stage {stage}"
    text = f"{names[peak.change > 0]} needs {abs(peak.change):,.1f} MiB more"
    if len(found.stages) == 1:
        blocks: list[Block] = [Line(f"{text}.")]
    else:
        blocks = [Line(f"{text}, and peaks {where}."), _table("peak MiB in the stage", found.stages, names)]
    if found.held:
        blocks.append(_table("MiB of tensors held at the peak", _adding_up(_largest(found.held, _ROWS), peak), names))
    return blocks


def _largest(rows: list[Row], most: int) -> list[Row]:
    return [row for row in rows[:most] if abs(row.change) > _SMALLEST_SHARE * abs(rows[0].change)]


def _adding_up(rows: list[Row], whole: Row) -> list[Row]:
    """The remainder holds the other lines, and how far the profiler's trial was from the measured rounds."""
    baseline = None if whole.baseline is None else whole.baseline - sum(row.baseline or 0.0 for row in rows)
    candidate = None if whole.candidate is None else whole.candidate - sum(row.candidate or 0.0 for row in rows)
    return [*rows, Row("remainder", baseline, candidate), replace(whole, name=f"{whole.name}, as measured")]


def _table(title: str, rows: list[Row], names: list[str]) -> Table:
    """`names` are those of the baseline and the candidate, or of one variant alone."""
    is_pair, has_calls = len(names) > 1, any(row.calls != (None, None) for row in rows)

    def figures(row: Row) -> list[str]:
        values = ["" if each is None else f"{each:,.2f}" for each in (row.baseline, row.candidate)[-len(names) :]]
        counts = [f"{each or 0:,.4g}" for each in row.calls[-len(names) :]]
        calls = " to ".join(dict.fromkeys(counts))
        return [*values, *([f"{row.change:+,.2f}"] if is_pair else []), *([calls] if has_calls else [])]

    header = [title, *names, *(["change"] if is_pair else []), *(["calls"] if has_calls else [])]
    cells = [figures(row) for row in rows]
    room = max(_TERMINAL - sum(max(map(len, column)) + 3 for column in zip(header[1:], *cells, strict=True)), 40)
    labels = [_cut(f"{row.name}  {row.text}".strip(), room) for row in rows]
    return Table(header, [[label, *own] for label, own in zip(labels, cells, strict=True)], range(1, len(header)))


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def flame_graph(root: Flame, *, differential: bool) -> str:
    """An SVG picture, with callers on top. A frame is as wide as it is on its slower side, so none vanishes."""
    scale = _WIDTH / (_width(root) or 1.0)
    boxes = list(_boxes(root, 0.0, 0, scale))
    largest = max(abs(frame.candidate - frame.baseline) for frame, *_ in boxes) or 1.0
    parts = []
    for frame, left, depth, width in boxes:
        change = frame.candidate - frame.baseline
        figure = f"{change:+.1f} ms" if differential else f"{frame.candidate:.1f} ms"
        colour = f"hsl({5 if change > 0 else 215},80%,{94 - 30 * abs(change) / largest:.0f}%)"
        room = int(width / _LETTER_WIDTH)
        label = _cut(f"{frame.name.rpartition('/')[2] if frame.text else frame.name} {figure} {frame.text}", room)
        label = label if room > 5 else ""
        label = escape("".join(letter if letter.isprintable() else " " for letter in label))
        top = depth * _ROW_HEIGHT
        parts.append(
            f'<rect x="{left:.1f}" y="{top}" width="{width:.1f}" height="{_ROW_HEIGHT}" fill="{colour}" stroke="#fff"/>'
            f'<text x="{left + 2:.1f}" y="{top + 12}">{label}</text>'
        )
    height = _ROW_HEIGHT * (1 + max(depth for _, _, depth, _ in boxes))
    size = f'width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
    font = 'font-family="monospace" font-size="11"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>{"".join(parts)}</svg>'


def _width(frame: Flame) -> float:
    children = frame.children.values()
    own = max(frame.baseline - sum(c.baseline for c in children), frame.candidate - sum(c.candidate for c in children))
    return own + sum(map(_width, children))


def _boxes(frame: Flame, left: float, depth: int, scale: float) -> Iterator[tuple[Flame, float, int, float]]:
    yield frame, left, depth, scale * _width(frame)
    for site in sorted(frame.children, key=lambda site: (site.file, site.line, site.function)):
        width = scale * _width(frame.children[site])
        if width >= 1 and depth < _DEEPEST:
            yield from _boxes(frame.children[site], left, depth + 1, scale)
        left += width
