"""The traffic of a case: sessions of rows, chosen before any trial, and kept in a file so that size costs no memory."""

from __future__ import annotations

import hashlib
import heapq
import json
import math
import random
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO

from mlflow_bench import Refusal
from mlflow_bench.workloads.generate.prompt_files import prompt_rows
from mlflow_bench.workloads.generate.prompts import DEFAULT_PROMPT
from mlflow_bench.workloads.serve.config import Config
from mlflow_bench.workloads.serve.prose import WORDS, Prose
from mlflow_bench.workloads.serve.rows import Entry, Row, columns, is_system
from mlflow_bench.workloads.shared.text import read_dataset
from mlflow_bench.workloads.shared.text_files import Row as FileRow

MAX_SAMPLED = 20_000
MAX_REPLAYED = 100_000
NEW_TOKENS = 16
# The parameters that choose the rows. Variants that agree on them read a file once.
CHOOSING = (
    *("prompt", "prompt_file", "dataset", "dataset_split", "dataset_name", "text_column", "window", "time_unit"),
    *("prompt_tokens", "prefix_tokens", "tokenizer", "model", "revision", "endpoint", "turns"),
)
_MADE_PROMPTS = 256
_MADE_TOKENS = 1_000_000
# A logged request is recognised as the next step of one of this many before it.
_REMEMBERED = 50_000

Warn = Callable[[str], None]


@dataclass
class Traffic:
    """Attributes:
    path: The rows, as JSON Lines.
    sessions: For each, where its rows begin in that file. One user sends them, one after the other.
    times_s: When each session began, for a replay.
    words: Those that a tag is drawn from.
    prefix: What all prompts share.
    prose: Words with their numbers of tokens, from which a trace's prompts are made.
    recorded: The rows are the user's own, and share with each other what they shared in the file.
    one_system: All of them, and more than one, begin with the same system prompt.
    shares: A prefix cache has something to find.
    longest: The tokens of the longest prompt, and of the longest with a row's own output.
    own_fields: The names that some row sets.
    """

    path: str
    sessions: list[list[int]] = field(default_factory=list)
    times_s: list[float] = field(default_factory=list)
    words: list[str] = field(default_factory=WORDS.split)
    prefix: str = ""
    prose: list[tuple[str, int]] = field(default_factory=list)
    recorded: bool = False
    one_system: bool = False
    shares: bool = False
    longest: tuple[int, int] = (0, 0)
    own_fields: list[str] = field(default_factory=list)
    digest: str = ""

    @property
    def mean_turns(self) -> float:
        return sum(map(len, self.sessions)) / len(self.sessions)

    def save(self) -> str:
        (path := Path(self.path).with_suffix(".json")).write_text(json.dumps(vars(self)))
        return str(path)

    @classmethod
    def load(cls, path: str) -> Traffic:
        return cls(**json.loads(Path(path).read_bytes()))


def read_row(file: IO[bytes], offset: int) -> Row:
    file.seek(offset)
    return Row(**json.loads(file.readline()))


def make_traffic(config: Config, folder: Path, tokenizer_folder: Callable[[], Path], seed: int, warn: Warn) -> Traffic:
    prose = Prose(tokenizer_folder)
    with NamedTemporaryFile(dir=folder, prefix="rows-", suffix=".jsonl", delete=False) as file:

        def write(rows: list[Row]) -> list[int]:
            offsets = []
            for row in rows:
                offsets.append(file.tell())
                file.write(row.as_json() + b"\n")
            return offsets

        traffic = Traffic(file.name, recorded=bool(config.prompt_file or config.dataset))
        if not traffic.recorded:
            traffic.sessions = [write([row]) for row in _made(config, prose, seed)]
        elif config.replay:
            timed = sorted(((at_s, write(rows)) for at_s, rows in _replayed(config, warn)), key=lambda each: each[0])
            traffic.times_s = [at_s - timed[0][0] for at_s, _ in timed]
            traffic.sessions = [offsets for _, offsets in timed]
        else:
            traffic.sessions = _sample((rows for _, rows in _read(config, warn)), write, seed, config.turns == 1)
        if config.prefix_tokens:
            traffic.prefix = f" {prose.take(config.prefix_tokens)}"
        _survey(traffic, file, config, prose)
    return traffic


def _made(config: Config, prose: Prose, seed: int) -> list[Row]:
    if not (lengths := config.prompt_lengths()):
        return [Row.of([{"role": "user", "content": config.prompt or DEFAULT_PROMPT}])]
    count = max(1, min(_MADE_PROMPTS, _MADE_TOKENS // lengths[-1]))
    # Spread evenly, so that the mean is the middle of the range.
    drawn = [lengths[int((place + 0.5) / count * len(lengths))] for place in range(count)]
    random.Random(seed).shuffle(drawn)
    return [Row([{"role": "user", "content": prose.take(length)}], length) for length in drawn]


def _entries(config: Config, warn: Warn) -> Iterator[Entry]:
    if config.prompt_file:
        rows = prompt_rows(config.prompt_file, config.text_column, columns(config), warn)
    else:
        name = str(config.dataset)
        rows = read_dataset(name, config.dataset_split, columns(config), config.dataset_name, warn)
        if not Path(name).expanduser().exists() and not config.replay:
            rows = _first_rows(rows, name, warn)
    return (Entry(row, config) for row in rows)


def _first_rows(rows: Iterator[FileRow], dataset: str, warn: Warn) -> Iterator[FileRow]:
    """The rest of a hub dataset may be terabytes."""
    yield from islice(rows, MAX_SAMPLED)
    if next(rows, None):
        warn(f"only the first {MAX_SAMPLED:,} rows of {dataset} are sampled; to sample all, download it")


def _read(config: Config, warn: Warn) -> Iterator[tuple[float, list[Row]]]:
    """Stream the rows of the window, each with its time if that is needed."""
    source, (start_s, end_s) = config.prompt_file or config.dataset, config.window_s()
    timed = bool(config.replay or config.window)
    # A log is written as requests end, or newest first, so its first row need not be its earliest.
    origin_s = min((each.time_s() for each in _entries(config, lambda _: None)), default=0) if config.window else 0
    used = empty = 0
    last_s, has_time = 0.0, False
    for entry in _entries(config, warn):
        at_s = entry.time_s() - origin_s if timed else 0.0
        last_s = max(last_s, at_s)
        if config.window and not start_s <= at_s < end_s:
            continue
        if rows := entry.rows():
            used, has_time = used + 1, has_time or entry.has_time
            yield at_s, rows
        else:
            empty += 1
    if not used and config.window and last_s:
        raise Refusal(f"no request of {source} is in window={config.window}; its rows span {last_s:,.0f} s")
    if not used:
        raise Refusal(f"{source} is empty, or holds no prompt; give prompts, requests or a trace")
    if empty:
        warn(f"{empty:,} of {used + empty:,} rows of {source} have no prompt, or 0 output tokens, and are left out")
    if has_time and not config.replay:
        warn(f"{source} has timestamps, which are not used; add replay=1 to send its rows at their own times")


def _replayed(config: Config, warn: Warn) -> Iterator[tuple[float, list[Row]]]:
    for count, each in enumerate(_read(config, warn)):
        if count == MAX_REPLAYED:
            raise Refusal(f"a replay takes up to {MAX_REPLAYED:,} rows; choose fewer, as in window=600-900 (seconds)")
        yield each


def _sample(
    entries: Iterable[list[Row]], write: Callable[[list[Row]], list[int]], seed: int, joins: bool
) -> list[list[int]]:
    """Draw sessions from all the entries, in a random order.

    With `joins`, a row whose messages go on from an earlier row's, as an agent's do, stays in that row's session.
    """
    draw = random.Random(seed).random
    lots: OrderedDict[int, float] = OrderedDict()
    kept: list[tuple[float, int, list[int]]] = []  # A heap, with the last of the order on top.
    for number, rows in enumerate(entries):
        lot = draw()
        if joins and rows[0].messages:
            *beginnings, whole = _beginnings(rows[0])
            lot = lots[whole] = next((lots[each] for each in reversed(beginnings) if each in lots), lot)
            if len(lots) > _REMEMBERED:
                lots.popitem(last=False)
        if len(kept) < MAX_SAMPLED:
            heapq.heappush(kept, (lot, -number, write(rows)))
        elif lot > kept[0][0]:
            heapq.heapreplace(kept, (lot, -number, write(rows)))
    sessions = groupby(sorted(kept, reverse=True), key=lambda each: each[0])
    return [[offset for *_, offsets in session for offset in offsets] for _, session in sessions]


def _beginnings(row: Row) -> Iterator[int]:
    state = 0
    for message in row.messages:
        yield (state := hash((state, message["role"], str(message.get("content")))))


def _survey(traffic: Traffic, file: IO[bytes], config: Config, prose: Prose) -> None:
    """Complete what is known of the rows as a whole, and take their digest."""
    digest, is_trace = hashlib.sha256(b'{"rows": ['), False
    sizes: dict[int, tuple[int, int]] = {}
    names: set[str] = set()
    systems: set[int | None] = set()
    traffic.shares = bool(config.prefix_tokens) or config.turns > 1 or traffic.mean_turns > 1
    firsts = [offsets[0] for offsets in traffic.sessions]
    starts = set(firsts)
    for place, offset in enumerate(offset for session in traffic.sessions for offset in session):
        row = read_row(file, offset)
        digest.update((b", " if place else b"") + row.as_json())
        sizes[offset] = row.tokens, row.new_tokens or NEW_TOKENS
        names |= {*row.fields, *(["new_tokens"] if row.new_tokens else [])}
        is_trace |= not row.messages
        traffic.shares |= bool(row.blocks or row.tools or len(row.messages) > 1)
        if config.turns == 1 or offset in starts:
            systems.add(next(_beginnings(row)) if len(row.messages) > 1 and is_system(row.messages[0]) else None)
    traffic.one_system = len(firsts) > 1 and len(systems) == 1 and None not in systems
    if is_trace and config.turns > 1:
        raise Refusal("a trace's lengths include each conversation's history already; leave turns out")
    if is_trace:
        traffic.prose = prose.counted()
    if is_trace or config.prefix_tokens or config.prompt_lengths():
        traffic.words = prose.words
    if config.turns > 1 and traffic.mean_turns == 1:
        # No row has a second turn, so other rows give them.
        apart = math.ceil(len(firsts) / config.turns)
        turns = range(0, config.turns * apart, apart)
        traffic.sessions = [[firsts[(at + turn) % len(firsts)] for turn in turns] for at in range(len(firsts))]
    # The last request of a conversation holds all its turns.
    whole = traffic.sessions if config.turns > 1 else [[offset] for offset in sizes]
    traffic.longest = (
        max(sum(sizes[offset][0] for offset in each) for each in whole),
        max(sum(sum(sizes[offset]) for offset in each) for each in whole),
    )
    traffic.own_fields = sorted(names)
    rest = {"words": traffic.words, "prefix": traffic.prefix} | ({"times_s": traffic.times_s} if config.replay else {})
    digest.update(b"], " + json.dumps(rest).encode()[1:])
    traffic.digest = f"sha256:{digest.hexdigest()[:32]}"
