"""Streaming requests to an OpenAI-compatible server, and what came of each."""

from __future__ import annotations

import asyncio
import json
import os
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import sub
from statistics import median
from time import perf_counter
from typing import Any

import aiohttp

from mlflow_bench import Refusal
from mlflow_bench.workloads.serve.config import KEY_VARIABLE, MAX_CONNECTIONS

_PATHS = {"chat": "/chat/completions", "completions": "/completions"}
_MAX_LINE_BYTES = 16 * 2**20
_KEPT_CHARACTERS = 300
# Servers close an idle connection after 5 s or more, and a request that meets that moment fails.
_KEEP_ALIVE_S = 2.0
# So many of an answer's tokens may lack a chunk of their own before TPOT needs more evidence.
_UNSEEN_SHARE = 0.05
# With this many words to a chunk, the server sends its tokens in batches.
_BATCH_WORDS = 1.3


class _Failed(Exception):
    pass


@dataclass(slots=True)
class Reply:
    """Its times are readings of `time.perf_counter`, and its counts of tokens are the server's.

    Attributes:
        first_s: The arrival of the first text, reasoning or tool call.
        last_s: That of the last, or of the finish reason if it came later: the last tokens may have no text.
        chunks: How many chunks had such output.
        gaps_s: The times between them.
        later_tokens: Those that were made after the first chunk. None where that cannot be told.
        answer: Its text, without reasoning or tool calls.
        text: The beginning of all its output.
        drafted, accepted: The tokens that a draft proposed, and those that were kept.
        error: Why the request failed, if it did. Nothing else is valid then.
    """

    first_s: float = 0.0
    last_s: float = 0.0
    chunks: int = 0
    gaps_s: Sequence[float] = ()
    later_tokens: float | None = None
    answer: str = ""
    text: str = ""
    tokens: int = 0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    drafted: int = 0
    accepted: int = 0
    finish_reason: str | None = None
    fingerprint: str | None = None
    status: int | None = None
    error: str | None = None


@dataclass
class Stream:
    """Reads server-sent events, however the network has cut them up."""

    reply: Reply = field(default_factory=Reply)
    _rest: bytes = b""
    _usage: Mapping[str, Any] | None = None
    _done: bool = False
    _times_s: list[float] = field(default_factory=list)
    _pieces: list[str] = field(default_factory=list)
    _answer: list[str] = field(default_factory=list)
    _first_tokens: int | None = None

    def feed(self, data: bytes, now_s: float) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        if len(self._rest) > _MAX_LINE_BYTES:
            raise _Failed(f"a line of the stream is over {_MAX_LINE_BYTES >> 20} MiB")
        for line in lines:
            if line.startswith(b"data:"):
                self._event(line[5:].strip(), now_s)
            elif line.startswith((b"error:", b"event: error")):
                raise _Failed(f"error in the stream: {_shorten(line)}")

    def close(self, now_s: float) -> None:
        self.feed(b"\n", now_s)
        reply, usage = self.reply, self._usage or {}
        if not (self._done or reply.finish_reason):
            raise _Failed("the stream was cut before its end")
        if not isinstance(usage.get("completion_tokens"), int):
            raise _Failed("the stream has no usage, so its tokens cannot be counted")
        if usage["completion_tokens"] < 1:
            raise _Failed("the server made no token")
        reply.tokens, reply.prompt_tokens = usage["completion_tokens"], _count(usage.get("prompt_tokens"))
        if isinstance(details := usage.get("prompt_tokens_details"), dict):
            reply.cached_tokens = _count(details.get("cached_tokens"))
        times_s, text = self._times_s, "".join(self._pieces)
        reply.last_s = max([reply.last_s, *times_s[-1:]]) or now_s
        reply.first_s = times_s[0] if times_s else reply.last_s
        reply.chunks, reply.gaps_s = len(times_s), array("f", map(sub, times_s[1:], times_s))
        reply.answer, reply.text = "".join(self._answer), text[:_KEPT_CHARACTERS]
        if reply.chunks > 1 and (later := self._later_tokens(text, usage)) and later >= 1:
            reply.later_tokens = later

    def _later_tokens(self, text: str, usage: Mapping[str, Any]) -> float | None:
        """A server may hold tokens back, such as its reasoning, or send several in a chunk."""
        reply, tokens = self.reply, self.reply.tokens
        if self._first_tokens:
            return tokens - self._first_tokens
        details = usage.get("completion_tokens_details")
        if isinstance(details, dict) and len(self._answer) == reply.chunks:
            hidden = _count(details.get("reasoning_tokens")) or 0
            # Some servers stream their reasoning as the answer's text.
            tokens -= hidden if tokens - hidden >= reply.chunks else 0
        if tokens - reply.chunks <= max(1, _UNSEEN_SHARE * tokens):
            return tokens - 1
        if len(text.split()) >= max(_BATCH_WORDS * reply.chunks, tokens / 2):
            return tokens - max(1, tokens * len(self._pieces[0]) / len(text))
        # Tokens that wait for the rest of a word take their time inside the stream. Hidden ones took it before.
        span_s = reply.last_s - reply.first_s
        return tokens - 1 if span_s / (tokens - 1) >= (1 - 2 * _UNSEEN_SHARE) * median(reply.gaps_s) else None

    def _event(self, data: bytes, now_s: float) -> None:
        if data == b"[DONE]":
            self._done = True
        elif data:
            try:
                self._chunk(json.loads(data.decode(errors="replace")), now_s)
            except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
                # transformers does not escape the text of an error.
                what = "error in the stream" if data.startswith(b'{"error"') else "the stream has an unreadable chunk"
                raise _Failed(f"{what}: {_shorten(data)}") from None

    def _chunk(self, chunk: dict[str, Any], now_s: float) -> None:
        reply = self.reply
        if chunk.get("error") or chunk.get("object") == "error":
            raise _Failed(f"error in the stream: {_shorten(json.dumps(chunk.get('error', chunk)).encode())}")
        if usage := chunk.get("usage"):
            self._usage, reply.fingerprint = dict(usage), chunk.get("system_fingerprint")
        if timings := chunk.get("timings"):
            reply.drafted, reply.accepted = (_count(timings.get(key)) or 0 for key in ("draft_n", "draft_n_accepted"))
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            if text := delta.get("content") or choice.get("text"):
                self._answer.append(text := "" + text)  # Anything but text is an unreadable chunk.
            elif calls := delta.get("tool_calls"):
                text = "".join((each.get("function") or {}).get("arguments") or "" for each in calls) or " "
            else:
                text = "" + (delta.get("reasoning_content") or delta.get("reasoning") or "")
            if text:
                if usage and not self._pieces:
                    self._first_tokens = _count(usage.get("completion_tokens"))
                self._times_s.append(now_s)
                self._pieces.append(text)
            if (reason := choice.get("finish_reason")) and not reply.finish_reason:
                if reason in ("error", "abort"):
                    raise _Failed(f"the server ended the request with finish_reason={reason}")
                reply.finish_reason, reply.last_s = str(reason), now_s


class Client:
    """Use it as `async with`, on the event loop that sends. `url` is the base that OpenAI's client takes."""

    def __init__(self, url: str, endpoint: str, timeout_s: float) -> None:
        self.url = url
        self._path = _PATHS[endpoint]
        self._timeout_s = timeout_s

    async def __aenter__(self) -> Client:
        # Without TLS a new connection costs little, and llama-server drops one that has carried a stream.
        reuse: dict[str, Any] = {"keepalive_timeout": _KEEP_ALIVE_S} if "https:" in self.url else {"force_close": True}
        headers = {"Accept-Encoding": "identity"}  # A proxy that compresses holds chunks back.
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            headers["Authorization"] = f"Bearer {key}"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=MAX_CONNECTIONS, **reuse),
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),  # A balancer's cookie would send every request to one replica.
            timeout=aiohttp.ClientTimeout(total=self._timeout_s, ceil_threshold=float("inf")),
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def send(self, body: Mapping[str, Any]) -> Reply:
        """It never raises for what a server does."""
        stream = Stream()
        try:
            async with self._session.post(self.url + self._path, json=body, allow_redirects=False) as response:
                stream.reply.status = response.status
                if response.status != 200:
                    raise _Failed(f"HTTP {response.status}: {_shorten(await response.content.read(4096))}")
                if response.content_type in ("application/json", "text/html"):
                    raise _Failed(f"the answer is no stream: {_shorten(await response.content.read(4096))}")
                while data := await response.content.readany():
                    stream.feed(data, perf_counter())
            stream.close(perf_counter())
        except _Failed as error:
            stream.reply.error = str(error)
        except asyncio.TimeoutError:
            stream.reply.error = f"timed out after {self._timeout_s:g} s (request_timeout)"
        except aiohttp.ClientPayloadError:
            stream.reply.error = "the stream was cut before its end"
        except aiohttp.ClientSSLError as error:
            stream.reply.error = _tls_failure(error)
        except (aiohttp.ClientError, OSError) as error:
            stream.reply.error = f"the connection failed: {error or type(error).__name__}"
        return stream.reply

    async def models(self) -> tuple[int | None, list[str] | None]:
        """Ask for the names that the server lists. The status is None with no answer."""
        status, data = await self._get(f"{self.url}/models")
        try:
            return status, [str(each["id"]) for each in json.loads(data)["data"]]
        except (ValueError, TypeError, LookupError, RecursionError):
            return status, None

    async def beside_api(self, path: str) -> tuple[int | None, bytes]:
        """Get a page of the server that is no part of OpenAI's API, such as /health."""
        return await self._get(self.url.removesuffix("/v1") + path)

    async def _get(self, url: str) -> tuple[int | None, bytes]:
        status, data = None, bytearray()
        try:
            timeout = aiohttp.ClientTimeout(total=30)
            async with self._session.get(url, allow_redirects=False, timeout=timeout) as response:
                status = response.status
                while len(data) < _MAX_LINE_BYTES and (more := await response.content.readany()):
                    data += more
                return status, bytes(data)
        except aiohttp.ClientSSLError as error:
            raise Refusal(_tls_failure(error)) from None
        except (aiohttp.ClientError, OSError, asyncio.TimeoutError):
            return status, b""


def _tls_failure(error: aiohttp.ClientSSLError) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return (
            f"the certificate of {error.host} is not trusted ({error.certificate_error}); "
            "use the host name that it was issued for, and set SSL_CERT_FILE to your authority's certificate"
        )
    return f"the TLS handshake with {error.host} failed ({error.os_error}); if it serves plain HTTP, use http:// in url"


def _count(value: object) -> int | None:
    return value if isinstance(value, int) and value >= 0 else None


def _shorten(data: bytes) -> str:
    """To whole words, so that no secret is cut into a piece that would not be recognised."""
    text = " ".join(data.decode(errors="replace").split())
    return text if len(text) <= _KEPT_CHARACTERS else f"{text[:_KEPT_CHARACTERS].rpartition(' ')[0]} ..."
