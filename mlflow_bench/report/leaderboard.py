"""Leaderboards as tables, and as rows for a spreadsheet."""

from collections.abc import Iterator, Mapping, Sequence

from mlflow_bench.analysis.leaderboard import DATA, MODEL, REPOSITORY, REVISION, Board, Entry, differing
from mlflow_bench.record.metrics import BUILT_IN
from mlflow_bench.report import words
from mlflow_bench.report.blocks import Block, Heading, Line
from mlflow_bench.report.comparisons import commit, started
from mlflow_bench.report.output import Document, Rows
from mlflow_bench.report.ranking import Row, ranked_table
from mlflow_bench.results.soundness import shared_meanings

_MEMORY = "peak_memory_mib"
_DIGESTS = (DATA, REVISION)
# Named only where no parameter tells two rows or tables apart.
_UNDERLYING = (*_DIGESTS, REPOSITORY)
_MOST_ACROSS = 4
_MOST_LATENCIES = 3


def of_boards(workload: str, boards: Sequence[Board], top: int | None) -> Document:
    return Document(f"Leaderboard of {workload}", lambda: blocks(boards, top), lambda: _rows(boards))


def blocks(boards: Sequence[Board], top: int | None = None, width: int | None = None) -> list[Block]:
    """The first `top` rows of each. To fit `width`, the columns that matter least are dropped."""
    works = [each.work for each in boards]
    found: list[Block] = []
    for board, names in zip(boards, _telling(works), strict=True):
        subject = board.work.get(MODEL) or board.entries[0].runs[0].workload
        title = ", ".join(filter(None, [subject, _label(board.work, [name for name in names if name != MODEL])]))
        found += [Heading(f"{title}: by {board.metric}"), *_board(board, top, width)]
    notes = ["A figure is the median of a row's runs. Rows were not interleaved, so a small difference may be drift."]
    if len(boards) > 1:
        names = list(dict.fromkeys(name for own in _telling(works) for name in own))
        can_join = 0 < len(names) <= _MOST_ACROSS and all(name.isidentifier() for name in names + differing(works))
        notes.append("Each table did other work." + f" To rank them together: --across {','.join(names)}" * can_join)
    return [*found, *(Line(text, "note") for text in notes)]


def _rows(boards: Sequence[Board]) -> Rows:
    """Every entry, with all that is known of it."""
    for number, board in enumerate(boards, 1):
        for place, entry in enumerate(board.entries, 1):
            latest, values = entry.runs[0], entry.values(board.metric)
            yield {
                "table": number,
                "place": place if entry.row.fits else None,
                board.metric: entry.row.value,
                "lowest": min(values),
                "highest": max(values),
                "runs": len(values),
                _MEMORY: entry.typical.metrics.get(_MEMORY),
                "memory_source": latest.memory_source,
                "variant": latest.title,
                "model": latest.model,
                "machine": latest.machine,
                "git_commit": latest.commit,
                "git_dirty": latest.dirty,
                "users": _users(entry),
                "latest_run_id": latest.run_id,
                "latest_started": started(latest).isoformat(timespec="seconds"),
                "problem": words.reasons(entry.row.problems),
                "output_differs": entry.typical.output_differs,
                **{f"params.{name}": value for name, value in (board.work | entry.configuration).items()},
            }


def _telling(rows: Sequence[Mapping[str, str]]) -> list[list[str]]:
    """For each row, the names that set it apart. Digests and counts of tokens mostly follow from the parameters."""
    named = [name for name in differing(rows) if name.isidentifier() and name not in _UNDERLYING]
    alike: dict[tuple[str | None, ...], list[Mapping[str, str]]] = {}
    for row in rows:
        alike.setdefault(tuple(map(row.get, named)), []).append(row)
    more = {key: differing(own) for key, own in alike.items()}
    return [named + more[tuple(map(row.get, named))] for row in rows]


def _board(board: Board, top: int | None, width: int | None) -> Iterator[Block]:
    entries, metric = board.entries[:top], board.metric
    telling = _telling([each.configuration for each in board.entries])
    labels = {
        "configuration": [_label(each.configuration, names) for each, names in zip(entries, telling, strict=False)],
        "machine": [each.runs[0].machine or "unknown" for each in entries],
        "commit": [commit(each.runs[0]) for each in entries],
        "user": [_users(each) for each in entries],
    }
    shared = {
        n: own[0] for n, own in labels.items() if len(set(own)) == 1 and (n != "configuration" or not any(telling))
    }
    if said := "; ".join(f"{name}: {value}" for name, value in shared.items() if value):
        yield Line(said)
    meanings, best = shared_meanings(*(each.typical for each in entries)), entries[0].row.value or 0.0
    measured = dict.fromkeys(name for each in entries for name in each.typical.metrics if name not in BUILT_IN)
    others = [name for name in measured if meanings[name].headline and meanings[name].is_time][:_MOST_LATENCIES]
    # An allocator's peak and a process's resident memory are not one column.
    has_memory = any(each.values(_MEMORY) for each in entries)
    others += [_MEMORY] if has_memory and len({run.memory_source for e in entries for run in e.runs}) == 1 else []
    figures = {
        metric: [words.number(each.row.value) for each in entries],
        "to best": [f"x{(each.row.value or 0) / best:.2f}" if best > 0 and each.row.fits else "" for each in entries],
        "runs": [_spread(each.values(metric)) for each in entries],
        **{name: [words.number(each.typical.metrics.get(name)) for each in entries] for name in others},
        "latest run": [each.runs[0].run_id or "" for each in entries],
    }
    rows = []
    for at, each in enumerate(entries):
        own = {name: cells[at] for name, cells in labels.items() if name not in shared}
        mark = words.mark(each.row.problems) or (words.OUTPUT_DIFFERS if each.typical.output_differs else "")
        rows.append(Row(at + 1, each.typical, own, each.row, marks=mark))
    spare = [name for name in others[1:] if name != metric]
    yield ranked_table(rows, figures, [*spare, "user", "latest run"], width)
    for row in (row for row in rows if not row.fits):
        yield Line(f"Row {row.place} cannot win: {words.reasons(entries[row.place - 1].row.problems)}", "warning")
    if hidden := len(board.entries) - len(entries):
        yield Line(f"{words.count(hidden, 'more row')}; --top 0 shows all.", "note")


def _label(values: Mapping[str, str], names: Sequence[str]) -> str:
    """Values stay whole, as two long commands may differ anywhere. What is not set goes without saying."""
    shown = {name: values[name] for name in names if values.get(name, "none") != "none"}
    shown |= {name: shown[name].removeprefix("sha256:")[:10] for name in _DIGESTS if name in shown}
    return ", ".join(
        text if name == "variant" else f"{name}{' ' if ' ' in name else '='}{text}" for name, text in shown.items()
    )


def _spread(values: Sequence[float]) -> str:
    return f"{len(values)} ({words.number(min(values))} to {words.number(max(values))})" if values[1:] else "1"


def _users(entry: Entry) -> str:
    return ", ".join(sorted({run.user for run in entry.runs if run.user}))
