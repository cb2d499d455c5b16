"""One trial's users: the requests that each sends, and the random words that keep them out of other trials' caches.

Caches match from the start of a prompt, so a tag there makes all that follows it new. The tags follow no seed: a
running server also remembers other variants, and earlier benchmarks.

A made prompt has a tag of its own. Recorded rows have one for each pass through them, so that they share what they
shared in the file, and a row that is sent again is new. A prefix, or a system prompt that all rows have, comes before
that tag, and has one for the whole trial.
"""

from __future__ import annotations

import math
import random
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, TYPE_CHECKING, Any

from mlflow_bench import Load, Outcome
from mlflow_bench.workloads.serve.config import Config
from mlflow_bench.workloads.serve.prose import TraceText
from mlflow_bench.workloads.serve.rows import TAG_WORDS, Message, Row, is_system, least_tokens
from mlflow_bench.workloads.serve.servers import Requests
from mlflow_bench.workloads.serve.traffic import NEW_TOKENS, Traffic, read_row

if TYPE_CHECKING:
    from mlflow_bench.workloads.serve.client import Client, Reply

CONCURRENCY = 2
_LEAST_PER_STEP = 4
_ARRIVALS_PER_STEP_S = 4
# Where requests overlap, it takes this many to tell a queue that grows from one that comes and goes.
_TO_SHOW_A_QUEUE = 36
# A step holds whole sessions, unless they are longer than this.
_MOST_TURNS = 25
# No server's context is shorter.
_LEAST_CONTEXT = 256
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True, slots=True)
class Exchange:
    """A request and what came of it.

    Attributes:
        turn: Counts from 0.
        asked: The tokens of output that were asked for.
        held: The server was told in its own way to make exactly those.
        sent_tokens: The prompt has at least about so many.
        unseen_tokens: Of those, the ones that no cache can know.
    """

    reply: Reply
    turn: int
    asked: int
    held: bool
    sent_tokens: int
    unseen_tokens: int


def plan_load(config: Config, traffic: Traffic, steps: int, least: int = 0, latency_s: float = 0.0) -> Load:
    """`least` is the number of requests that the limits need, and `latency_s` the time of one alone."""
    if config.replay:
        return Load(times_s=[each / config.replay for each in traffic.times_s])
    turns, users = traffic.mean_turns, config.concurrency or CONCURRENCY
    if config.requests:
        per_step = config.requests / steps
    elif config.rate:
        per_step = max(_LEAST_PER_STEP, config.rate * _ARRIVALS_PER_STEP_S)
    else:
        whole = users * min(turns, _MOST_TURNS)
        per_step = whole * math.ceil(_LEAST_PER_STEP / whole)
    if config.rate:
        # The warm-up is one step, and the load is steady only once the first sessions have ended.
        session_s = min(turns, _MOST_TURNS) * (2 * latency_s + config.think_s) - config.think_s
        per_step = max(per_step, config.rate * session_s)
        least = max(least, round(_TO_SHOW_A_QUEUE * min(config.rate * latency_s, 1)))
    return Load(
        concurrency=None if config.rate else users,
        rate=config.rate and config.rate / turns,
        per_step=math.ceil(max(per_step, least / steps)),
        # A percentile needs no longer warm-up, but under a rate the queue needs time to build.
        per_warmup=None if config.rate else math.ceil(per_step),
        ramp_s=latency_s + config.think_s,
        burstiness=config.burstiness,
        per_user=turns,
    )


class Sessions:
    """`rows` is the traffic's open file, and `first` the session that this round begins with.

    Attributes:
        retry_s: How long a user waits after a failure. One that came back at once would flood a server that sheds load.
    """

    def __init__(
        self, config: Config, traffic: Traffic, rows: IO[bytes], requests: Requests, client: Client, first: int
    ) -> None:
        self.retry_s = 0.0
        self._config = config
        self._traffic = traffic
        self._row_at = partial(read_row, rows)
        self._requests = requests
        self._client = client
        self._first = first
        self._lengths = config.output_lengths()
        self._trace = TraceText(traffic.prose, traffic.words)
        self._salt = secrets.token_hex()
        self._opening = self._tag("trial") + traffic.prefix
        self._longest: tuple[int, Callable[[str], dict[str, Any]], Exchange] | None = None

    async def send(self, index: int) -> Outcome[Exchange]:
        """Begin a session. A negative index is one apart from the load, with the round's first row."""
        return await self._turn(index, 0, Row([], 0))

    async def is_cutting(self) -> bool:
        """Send the longest prompt again with more words. A server that cuts it reports no more tokens than before."""
        if self._longest is None:
            return False
        _, body, before = self._longest
        counted = before.reply.prompt_tokens or 0
        is_exact = self._traffic.prose or self._config.prompt_lengths()
        if counted < _LEAST_CONTEXT or (is_exact and counted >= before.sent_tokens):
            return False
        async with self._client:
            again = await self._client.send(body(f"{self._tag('more')} "))
        return bool(again.prompt_tokens and again.prompt_tokens <= counted)

    async def _turn(self, index: int, turn: int, history: Row) -> Outcome[Exchange]:
        config, traffic = self._config, self._traffic
        place = self._first + max(index, 0)
        offsets = traffic.sessions[place % len(traffic.sessions)]
        row = self._row_at(offsets[turn])
        lap = str(index // len(traffic.sessions) if traffic.recorded and index >= 0 else index)
        if not row.messages:
            text = self._trace.of(row, f"{self._salt}/{lap}", index)
            row, tag = replace(row, messages=[{"role": "user", "content": text}]), ""
        else:
            tag = f"{self._tag(lap)} "
        if history.messages:
            said = [each for each in row.messages if not is_system(each)]
            row = replace(row, messages=[*history.messages, *said], tokens=history.tokens + row.tokens - TAG_WORDS)
        asked = row.new_tokens or NEW_TOKENS
        if self._lengths:
            # Evenly over the range, however few are sent, and the same for every variant.
            asked = self._lengths[int((0.5 + (place + turn * 0.3) * _GOLDEN_RATIO) % 1 * len(self._lengths))]

        def body(more: str = "") -> dict[str, Any]:
            return self._requests.body(row, self._tagged(row.messages, tag + more), asked)

        reply = await self._client.send(body())
        unseen = 0 if turn or traffic.recorded else row.tokens
        exchange = Exchange(reply, turn, asked, self._requests.holds(row), config.prefix_tokens + row.tokens, unseen)
        answer, reply.answer = reply.answer, ""
        if reply.error:
            return Outcome(exchange, pause_s=self.retry_s, failed=True)
        size = sum(len(str(each.get("content"))) for each in row.messages)
        if self._longest is None or size > self._longest[0]:
            self._longest = size, body, exchange
        if turn + 1 == len(offsets):
            return Outcome(exchange)
        if config.turns > 1:
            said = [*row.messages, {"role": "assistant", "content": answer}]
            history = Row(said, row.tokens + least_tokens(answer))
        return Outcome(exchange, partial(self._turn, index, turn + 1, history), config.think_s)

    def _tagged(self, messages: list[Message], tag: str) -> list[Message]:
        tagged = list(messages)
        own = 1 if self._traffic.one_system else 0
        tagged[own] = _begun_with(tag, messages[own])
        if own or self._traffic.prefix:
            tagged[0] = _begun_with(f"{self._opening} ", tagged[0])
        return tagged

    def _tag(self, name: str) -> str:
        return " ".join(random.Random(f"{self._salt}/{name}").choices(self._traffic.words, k=TAG_WORDS))


def _begun_with(text: str, message: Message) -> Message:
    content = message.get("content") or ""
    begun = text + content if isinstance(content, str) else [{"type": "text", "text": text}, *content]
    return message | {"content": begun}
