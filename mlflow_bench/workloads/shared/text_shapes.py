"""What a row means: its training text, or its prompt. Either is a string or a conversation."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Any

from mlflow_bench import Refusal
from mlflow_bench.workloads.shared.models import explain
from mlflow_bench.workloads.shared.text_files import Row, check_unicode

_TEXTS = ("text", "content")
_CHATS = ("messages", "conversations", "conversation")
_QUESTIONS = ("prompt", "instruction", "question", "problem", "query", "inputs", "input")
_ANSWERS = ("completion", "output", "response", "answer", "solution", "canonical_solution", "chosen", "targets")
# In order of preference. `body` is a request in OpenAI's batch format, and `turns` are MT-Bench's.
_PROMPTS = ("messages", "prompt", "text", *_CHATS[1:], "body", "turns", *_QUESTIONS[1:])
SYSTEM_FIELDS = ("system", "system_prompt")
_COMPANIONS = (*SYSTEM_FIELDS, "history", "context", "choices", "options", "tools")
_KNOWN = frozenset((*_TEXTS, *_PROMPTS, *_ANSWERS, *_COMPANIONS))

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"
)


@dataclass(frozen=True)
class Chat:
    """Messages as a chat template takes them."""

    messages: list[dict[str, Any]]
    where: str
    tools: list[Any] | None = None

    def encode(self, tokenizer: Any, model: str, *, as_prompt: bool) -> list[int]:
        if not tokenizer.chat_template:
            raise Refusal(
                f"{self.where} is a conversation, and {model} has no chat template; "
                "choose an instruct model, or name a column of plain text with text_column"
            )
        try:
            text = tokenizer.apply_chat_template(
                self.messages, tools=self.tools, add_generation_prompt=as_prompt, tokenize=False
            )
        except Exception as error:
            raise Refusal(f"{self.where}: the chat template of {model} rejects it: {explain(error)}") from None
        return tokenizer.encode(check_unicode(text, self.where), add_special_tokens=False, verbose=False)


def usable_fields(column: str | None) -> frozenset[str]:
    return frozenset([column.strip().casefold()]) if column else _KNOWN


def document_of(row: Row, column: str | None) -> str | Chat:
    """A row's training text. It is "" where the row has a known shape and nothing in it."""
    if column or not isinstance(row.value, dict):
        return _text_or_chat(_named(row, column), column or "the row", row.where)
    fields, where = _fields(row.value), row.where
    if name := _first(fields, _TEXTS):
        return _text(fields[name], name, where)
    if name := _first(fields, _CHATS):
        messages = with_system(_messages(fields[name], where), fields, where)
    elif (question := _first(fields, _QUESTIONS)) and (answer := _first(fields, _ANSWERS)):
        messages = _exchange(fields, question, answer, where)
    elif fields.keys() & {*_TEXTS, *_CHATS} or (fields.keys() & _QUESTIONS and fields.keys() & _ANSWERS):
        return ""
    else:
        raise _no_column(row, "text", "nor messages, nor a prompt with its completion")
    tools = _parsed(fields.get("tools") or None)
    return Chat(messages, where, tools if isinstance(tools, list) else None) if _says_something(messages) else ""


def prompt_of(row: Row, column: str | None) -> str | Chat | None:
    """None for a recorded conversation in which the user says nothing."""
    where = row.where
    if column or not isinstance(row.value, dict):
        return _filled(_text_or_chat(_named(row, column), column or "the prompt", where), where)
    fields = _fields(row.value)
    if (name := _first(fields, _PROMPTS)) is None:
        if fields.keys() & _PROMPTS:
            return _filled("", where)
        raise _no_column(row, "prompt", "nor text, messages, an instruction or a question")
    value = fields[name]
    if name == "messages":
        return _filled(Chat(with_system(_messages(value, where), fields, where), where), where)
    if name in _CHATS:
        # As in vLLM's benchmarks, the prompt is the user's first turn.
        messages = with_system(_messages(value, where), fields, where)
        asked = [turn for turn in messages if turn["role"] == "user" and _says_something([turn])]
        return Chat([turn for turn in messages[:1] if turn["role"] == "system"] + asked[:1], where) if asked else None
    if name == "body":
        if not isinstance(value, dict):
            raise _no_column(row, "prompt", "nor text, messages, an instruction or a question")
        return prompt_of(replace(row, value=value), None)
    if name == "turns":
        turn = turns[0] if isinstance(turns := _parsed(value), list) and turns else turns
        return _filled(_text(turn.get("content") if isinstance(turn, dict) else turn, name, where), where)
    if name in ("prompt", "text"):
        return _filled(_text_or_chat(value, name, where), where)
    messages = _opening(fields, name, where)
    return _filled(messages[0]["content"] if len(messages) == 1 else Chat(messages, where), where)


def _named(row: Row, column: str | None) -> Any:
    if not column or (row.plain and column.casefold() == "text"):
        return row.value
    if not isinstance(row.value, dict):
        raise Refusal(f"{row.where} is plain text, and has no column {column!r}; leave the column out")
    if column in row.value:
        return row.value[column]
    if (name := column.strip().casefold()) not in (fields := _fields(row.value)):
        raise _no_column(row, column)
    return fields[name]


def _no_column(row: Row, column: str, others: str = "") -> Refusal:
    listed = ", ".join(repr(name[:40]) for name in list(row.value)[:20]) or "none"
    missing = f"{column!r}, {others}" if others else repr(column)
    return Refusal(f"{row.where} has no column {missing}; name one with text_column, out of: {listed}")


def _fields(value: dict[str, Any]) -> dict[str, Any]:
    """Names are matched in any letter case. Of two spellings, the plain one wins."""
    tidied = {name.strip().casefold(): each for name, each in reversed(value.items())}
    return tidied | {name: each for name, each in value.items() if name in tidied}


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if fields.get(name) is not None), None)


def _text(value: Any, name: str, where: str) -> str:
    if value is not None and not isinstance(value, str):
        raise Refusal(
            f"{where}: {name!r} holds {type(value).__name__}, not text; it must be text, or name another text_column"
        )
    return check_unicode(value or "", where)


def _text_or_chat(value: Any, name: str, where: str) -> str | Chat:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return Chat(_messages(value, where), where)
    return _text(value, name, where)


def _filled(prompt: str | Chat, where: str) -> str | Chat:
    if isinstance(prompt, Chat) and not _says_something(prompt.messages):
        raise Refusal(f"{where}: the messages are empty; fill them in, or remove the line")
    if isinstance(prompt, str) and not prompt.strip():
        raise Refusal(f"{where}: the prompt is empty; fill it in, or remove the line")
    return prompt


def _says_something(messages: list[dict[str, Any]]) -> bool:
    return any(turn["content"].strip() for turn in messages)


def _parsed(value: Any) -> Any:
    """A CSV cell holds a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) and value.startswith("[") else value
    except (ValueError, RecursionError):
        return value


def with_system(messages: list[dict[str, Any]], fields: dict[str, Any], where: str) -> list[dict[str, Any]]:
    """Put a row's system prompt first, unless its messages have one."""
    name = _first(fields, SYSTEM_FIELDS)
    if not name or any(turn["role"] == "system" for turn in messages) or not (text := _text(fields[name], name, where)):
        return messages
    return [{"role": "system", "content": text}, *messages]


def _opening(fields: dict[str, Any], name: str, where: str) -> list[dict[str, Any]]:
    """The messages up to a question, which is followed by Alpaca's input, Dolly's context or MMLU's choices."""
    parts = [_text(fields.get(each), each, where) for each in dict.fromkeys((name, "input", "context"))]
    choices = _parsed(fields.get("choices") or fields.get("options"))
    if isinstance(choices, dict):
        choices = choices.get("text")
    if isinstance(choices, list):
        parts.append("\n".join(f"{letter}. {choice}" for letter, choice in zip(ascii_uppercase, choices, strict=False)))
    history = _parsed(fields.get("history") or [])
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise Refusal(f'{where}: history must be a list of ["question", "answer"]')
    earlier = [
        {"role": role, "content": _text(text, "history", where)}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    question = "\n\n".join(part for part in parts if part.strip())
    return with_system([*earlier, {"role": "user", "content": question}], fields, where)


def _exchange(fields: dict[str, Any], question: str, answer: str, where: str) -> list[dict[str, Any]]:
    """TRL's sets have messages on both sides, and some repeat the prompt in the answer."""
    asked, reply = (_text_or_chat(fields[name], name, where) for name in (question, answer))
    replies = reply.messages if isinstance(reply, Chat) else [{"role": "assistant", "content": reply}]
    if replies[0]["role"] in ("system", "user"):
        return replies
    return (asked.messages if isinstance(asked, Chat) else _opening(fields, question, where)) + replies


def _messages(value: Any, where: str) -> list[dict[str, Any]]:
    turns = _parsed(value or [])
    return [_message(turn, where) for turn in (turns if isinstance(turns, list) else [None])]


def _message(value: Any, where: str) -> dict[str, Any]:
    # Parquet gives every turn the keys of all turns, as nulls.
    turn = {key: each for key, each in _fields(value).items() if each is not None} if isinstance(value, dict) else {}
    if "role" not in turn and "from" in turn:
        turn = {"role": turn["from"], "content": turn.get("value")}
    role, content = turn.get("role"), turn.get("content", "" if "tool_calls" in turn else None)
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise Refusal(f"{where}: a message has a part that is not text, such as an image; only text is read")
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise Refusal(f'{where}: messages must be a list of {{"role": "user", "content": "..."}}')
    role = _SHAREGPT_ROLES.get(role.strip().lower(), role.strip().lower())
    # Many templates drop a turn whose role they do not know, without a word.
    if role not in _ROLES:
        raise Refusal(f"{where}: the role {role[:40]!r} is unknown; choose from {', '.join(_ROLES)}")
    return turn | {"role": role, "content": check_unicode(content, where)}
