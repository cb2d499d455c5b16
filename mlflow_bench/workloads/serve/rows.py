"""What a row of a user's file asks of a server: a prompt, a logged request, or a trace's lengths, and its time."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Any

from mlflow_bench import Refusal
from mlflow_bench.workloads.serve.config import OUR_FIELDS, Config
from mlflow_bench.workloads.shared.parameters import MAX_TOKENS
from mlflow_bench.workloads.shared.text_files import Row as FileRow
from mlflow_bench.workloads.shared.text_shapes import (
    SYSTEM_FIELDS,
    Chat,
    document_of,
    prompt_of,
    usable_fields,
    with_system,
)

TAG_WORDS = 6
Message = dict[str, Any]


def _spellings(*names: str) -> tuple[str, ...]:
    return tuple(name.replace("_", gap) for name in names for gap in ("_", " ", ""))


# Names are in lower case, and in order of preference: Mooncake's, Azure's, BurstGPT's, then those of other tools.
_INPUT_LENGTHS = _spellings("input_length", "context_tokens", "request_tokens", "input_tokens", "prompt_tokens")
_OUTPUT_LENGTHS = _spellings(
    "output_length", "generated_tokens", "response_tokens", "output_tokens", "completion_tokens"
)
_CAPS = _spellings("max_completion_tokens", "max_tokens", "max_new_tokens", "output_len")
_OF_BURSTGPT, _BLOCKS = map(_spellings, ("request_tokens", "hash_ids"))
_TIMES = ("timestamp", "created", "created_at")
_WRAPPERS = ("body", "request", "payload")
# A dataset has other columns too, so of a flat row only these go to the server.
_REQUEST_FIELDS = (
    *("tool_choice", "parallel_tool_calls", "functions", "function_call", "response_format", "structured_outputs"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "logit_bias", "logprobs", "top_logprobs"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "reasoning_effort", "chat_template_kwargs"),
)
_NOT_SENT = (*OUR_FIELDS, *_CAPS, *SYSTEM_FIELDS, "tools", "stream_options", "extra_body")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# A number of this size counts from 1970. Each thousandfold is a finer unit.
_EPOCH_S = 1e9


@dataclass(frozen=True)
class Row:
    """One request, but for its tags.

    Attributes:
        messages: Plain text is one message of the user. A trace's row has none.
        tokens: Of its text alone: exact if the prompt is made to a length, and otherwise a lower bound.
        fields: More fields of the request.
        new_tokens: Its own output length.
        blocks: In a trace, the ids of the prompt's blocks. Rows whose first ids are equal share those blocks.
    """

    messages: list[Message]
    tokens: int
    tools: list[Any] | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    new_tokens: int | None = None
    blocks: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, messages: list[Message]) -> Row:
        return cls(messages, TAG_WORDS + sum(least_tokens(text_of(each)) for each in messages))

    def as_json(self) -> bytes:
        """Fields that are not set are left out, so that a new one changes no digest."""
        always = ("messages", "tokens", "tools")
        kept = {name: value for name, value in vars(self).items() if value or name in always}
        return json.dumps(kept, default=str).encode()


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else " ".join(str(part.get("text") or "") for part in content)


def least_tokens(text: str) -> int:
    """A word is a token or more, but chat templates drop the reasoning of earlier answers."""
    return len(text.rpartition("</think>")[2].split())


def is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def columns(config: Config) -> frozenset[str]:
    """The names that are read from a file."""
    ours = (*_INPUT_LENGTHS, *_OUTPUT_LENGTHS, *_CAPS, *_TIMES, *_WRAPPERS, *_REQUEST_FIELDS)
    return usable_fields(config.text_column) | {*ours, *_BLOCKS, *_NOT_SENT, "text_input", "usage", "response"}


class Entry:
    """One row of a file. Its time can be read without the rest, which is slower."""

    def __init__(self, row: FileRow, config: Config) -> None:
        self._row = row
        self._config = config
        named = row.value.items() if isinstance(row.value, dict) else ()
        self._named = {name.strip().casefold(): value for name, value in named if value is not None and value != ""}

    @property
    def has_time(self) -> bool:
        return any(name in self._named for name in _TIMES)

    def time_s(self) -> float:
        where = self._row.where
        if (value := _first(self._named, _TIMES) if self.has_time else _first(self._response(), _TIMES)) is None:
            raise Refusal(f"{where} has no timestamp, which replay and window need; add one, or leave those out")
        try:
            if math.isfinite(number := float(value)):
                return number / self._per_second(number)
        except (ValueError, TypeError):
            if moment := _moment(value):
                return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
        raise Refusal(f"{where}: the timestamp {str(value)[:40]!r} must be a number, or like 2024-05-31 19:14:16.925")

    def rows(self) -> list[Row]:
        """One for each turn. There are none where the user says nothing, or the request had failed."""
        named, config = self._named, self._config
        new_tokens = self._length(named, _OUTPUT_LENGTHS)
        for usage in (_parsed(named.get("usage")), self._response().get("usage")):
            if new_tokens is None and isinstance(usage, dict):
                new_tokens = self._length(usage, _OUTPUT_LENGTHS)
        if new_tokens == 0:
            return []
        if not config.text_column and named.keys() & _INPUT_LENGTHS and not self._has_text():
            new_tokens = new_tokens or self._length(named, _CAPS)
            tokens, blocks = self._length(named, _INPUT_LENGTHS), _parsed(_first(named, _BLOCKS) or [])
            if not isinstance(blocks, list):
                raise Refusal(f"{self._row.where}: hash_ids must be a list, such as [0, 1, 2]")
            if new_tokens is None and not config.new_tokens:
                raise Refusal(f"{self._row.where} has no output_length; add it, or give new_tokens")
            blocks = [int(each) if isinstance(each, float) and each.is_integer() else _parsed(each) for each in blocks]
            return [Row([], tokens, new_tokens=new_tokens, blocks=blocks)] if tokens else []

        request = _unwrapped(named)
        is_flat = request is named
        if is_flat:
            fields = {name: _parsed(named[name]) for name in _REQUEST_FIELDS if name in named}
        elif "input" in request and not (config.text_column or request.keys() & {"messages", "prompt"}):
            raise Refusal(f"{self._row.where} is a request for embeddings or the Responses API; keep only completions")
        else:
            fields = {name: value for name, value in request.items() if name not in _NOT_SENT}
        if isinstance(extra := _parsed(request.get("extra_body")), dict):
            fields |= {name: value for name, value in extra.items() if name not in _NOT_SENT}
        if not isinstance(tools := _parsed(request.get("tools")) or None, (list, type(None))):
            raise Refusal(f"{self._row.where}: tools must be a list, as in OpenAI's requests")
        if _parsed(request.get("n", 1)) != 1 and (not is_flat or "messages" in named):
            raise Refusal(f"{self._row.where} asks for n={request['n']} answers, and one is timed; remove n")
        new_tokens = new_tokens or self._length(request, _CAPS) or None
        source = self._row if is_flat or config.text_column else replace(self._row, value=request)
        turns = self._turns(source, request)
        return [replace(Row.of(each), tools=tools, fields=fields, new_tokens=new_tokens) for each in turns]

    def _turns(self, source: FileRow, request: dict[str, Any]) -> list[list[Message]]:
        config = self._config
        messages = None if config.text_column else _as_sent(_parsed(request.get("messages")))
        if messages is None:
            if "text_input" in request and not config.text_column:
                source = replace(source, value=request["text_input"])
            elif not config.text_column and (said := _turn_texts(_parsed(request.get("turns")))):
                return [[{"role": "user", "content": text}] for text in said[: config.turns]]
            if (prompt := prompt_of(source, config.text_column)) is None:
                return []
            if not isinstance(prompt, Chat):
                return [[{"role": "user", "content": prompt}]]
            if config.turns > 1 and not config.text_column and request.keys() & {"conversations", "conversation"}:
                whole = document_of(source, None)
                prompt = whole if isinstance(whole, Chat) else prompt
            messages = prompt.messages
        else:
            messages = with_system(messages, request, source.where)
        if config.endpoint != "chat":
            raise Refusal(f"{source.where} is a conversation, and endpoint=completions takes plain text; use chat")
        return [messages] if config.turns == 1 else list(_user_turns(messages))[: config.turns]

    def _has_text(self) -> bool:
        return not (usable_fields(None) - {"response", "output"} | {"text_input", *_WRAPPERS}).isdisjoint(self._named)

    def _response(self) -> dict[str, Any]:
        response = _parsed(self._named.get("response"))
        return _unwrapped(response) if isinstance(response, dict) else {}

    def _length(self, named: dict[str, Any], names: tuple[str, ...]) -> int | None:
        if (value := _first(named, names)) is None:
            return None
        value = re.sub(r"(?<=\d)[,\s](?=\d{3}\b)", "", str(value))
        # 1.000 is a thousand where the point groups digits.
        is_plain = re.fullmatch(r"\s*(\d+(\.00?)?|\d(\.\d+)?[eE]\+?\d\d?)\s*", value)
        if not (is_plain and float(value).is_integer() and float(value) <= MAX_TOKENS):
            raise Refusal(
                f"{self._row.where}: {next(name for name in names if name in named)} is {value[:40]!r}; "
                f"it must be a number of tokens up to {MAX_TOKENS}, in plain digits"
            )
        return int(float(value))

    def _per_second(self, number: float) -> float:
        if unit := self._config.time_unit:
            return {"s": 1, "ms": 1000}[unit]
        if _first(self._named, _OF_BURSTGPT) is not None:
            return 1
        if number >= _EPOCH_S:
            return float(1000 ** int(math.log(number / _EPOCH_S, 1000)))
        if number.is_integer():
            return 1000
        raise Refusal(
            f"{self._row.where}: the timestamp {number:g} may be seconds or milliseconds; say which with time_unit"
        )


def _first(named: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((named[name] for name in names if named.get(name) is not None), None)


def _unwrapped(fields: dict[str, Any]) -> dict[str, Any]:
    """A log may keep a request or a response inside other objects."""
    for name in _WRAPPERS:
        if isinstance(inner := _parsed(fields.get(name)), dict):
            return _unwrapped({key: each for key, each in inner.items() if each is not None})
    return fields


def _parsed(value: Any) -> Any:
    """A CSV cell holds a number, a list or an object as JSON."""
    if isinstance(value, str) and re.match(r"[\[{]|-?[\d.]+$|(true|false)$", value):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def _moment(value: Any) -> datetime | None:
    if isinstance(value, datetime):
        return value
    # Python 3.10 takes neither Z, nor Azure's seven decimals.
    text = re.sub(r"\.(\d+)", lambda match: f".{match[1]:0<6.6}", str(value).strip()).replace("Z", "+00:00")
    text = text.replace("/", "-")  # Only a date that begins with its year is read.
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        return None


def _as_sent(messages: Any) -> list[Message] | None:
    """Return messages that are in OpenAI's format already, with their parts, images and tool calls as they are."""

    def is_message(turn: Any) -> bool:
        if not (isinstance(turn, dict) and turn.get("role") in _ROLES):
            return False
        if isinstance(content := turn.get("content"), list):
            return all(isinstance(part, dict) for part in content)
        return isinstance(content, str) or (content is None and turn["role"] == "assistant")

    if not (isinstance(messages, list) and all(map(is_message, messages)) and any(m.get("content") for m in messages)):
        return None
    # Parquet gives every turn the keys of all turns, as nulls.
    return [{key: each for key, each in turn.items() if each is not None or key == "content"} for turn in messages]


def _turn_texts(turns: Any) -> list[str]:
    """MT-Bench's turns are text, and AIPerf's have `text`."""
    listed = turns if isinstance(turns, list) else []
    texts = [each.get("text") if isinstance(each, dict) else each for each in listed]
    return texts if all(isinstance(each, str) and each.strip() for each in texts) else []  # type: ignore[return-value]


def _user_turns(messages: list[Message]) -> Iterator[list[Message]]:
    """The server's own answers take the place of the recorded ones."""
    before = [each for each in messages if is_system(each)]
    for each in messages:
        if each["role"] == "user" and text_of(each).strip():
            yield [*before, each]
            before = []
