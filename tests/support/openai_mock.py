"""An OpenAI-compatible server of known timing: `python openai_mock.py --port P`. It needs only the standard library.

It sends an empty chunk at once, the first token after `--ttft-ms`, and the rest every `--tpot-ms`, several to a chunk.
A word of the prompt is one token.
"""

import argparse
import asyncio
import importlib
import itertools
import json
import ssl
import sys
import time
from collections import deque
from contextlib import suppress

FAULTS = ("http", "stream", "cut", "hang", "short", "cache", "no_usage")
METRICS = """# TYPE vllm:num_preemptions_total counter
vllm:num_preemptions_total{{engine="0",model_name="mock"}} {preempted}
vllm:kv_cache_usage_perc{{engine="0",model_name="mock"}} 0.25
vllm:num_requests_waiting{{engine="0",model_name="mock"}} 3.0
vllm:spec_decode_num_draft_tokens_total{{engine="0",model_name="mock"}} {drafted}
vllm:spec_decode_num_accepted_tokens_total{{engine="0",model_name="mock"}} {accepted}
"""


def event(value):
    data = b"data: %s\n\n" % json.dumps(value).encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


def whole(status, value):
    data = json.dumps(value).encode()
    head = b"HTTP/1.1 %d X\r\nContent-Type: application/json\r\nContent-Length: %d\r\nConnection: close\r\n\r\n"
    return head % (status, len(data)) + data


def chunk(chat, text, finish=None, **more):
    choice = {"index": 0, "finish_reason": finish} | ({"delta": {"content": text}} if chat else {"text": text})
    kind = "chat.completion.chunk" if chat else "text_completion"
    return event({"id": "mock", "object": kind, "created": 0, "model": "mock", "choices": [choice], **more})


def text_of(content):
    return " ".join(part.get("text", "") for part in content) if isinstance(content, list) else content or ""


class Mock:
    def __init__(self, options):
        self.options = options
        self.numbers = itertools.count(1)
        self.slots = asyncio.Semaphore(options.slots)
        self.ballast = b"x" * (options.ballast_mib << 20)
        self.prefixes = {}
        self.served = 0
        self.freed_s = deque()

    async def handle(self, reader, writer):
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            headers = dict(line.lower().split(": ", 1) for line in head.split("\r\n")[1:] if line)
            data, path = await reader.readexactly(int(headers.get("content-length", 0))), head.split()[1]
            base = self.options.base
            if self.options.key and headers.get("authorization") != f"bearer {self.options.key}":
                writer.write(whole(401, {"error": "no such key"}))
            elif path == "/metrics" and self.options.metrics:
                page = METRICS.format(preempted=self.served, drafted=10 * self.served, accepted=7 * self.served)
                writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + page.encode())
            elif path in ("/health", f"{base}/models"):
                writer.write(whole(200, {"data": [{"id": self.options.served_model_name or "mock"}]}))
            elif path in (f"{base}/chat/completions", f"{base}/completions"):
                await self.complete(json.loads(data), reader, writer)
            else:
                writer.write(whole(404, {}))
        writer.close()

    def cached(self, words):
        """As a prefix cache that forgets nothing would count."""
        node, count = self.prefixes, 0
        for word in words if self.options.cache else ():
            count += word in node
            node = node.setdefault(word, {})
        return count

    async def complete(self, body, reader, writer):
        options, clock, chat = self.options, time.monotonic, "messages" in body
        number, at_s = next(self.numbers), clock()
        fault = options.fault if number > 2 and number % options.every == 0 else None
        if options.log:
            with open(options.log, "a") as file:
                print(json.dumps(body | {"at_s": at_s}), file=file)
        if options.served_model_name not in (None, body["model"]):
            return writer.write(whole(404, {"error": "no such model"}))
        if fault == "http":
            return writer.write(whole(500, {"error": "overloaded"}))
        if options.shed and self.slots.locked():
            return writer.write(whole(429, {"error": "busy"}))
        head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\nConnection: close"
        writer.write(head + b"\r\n\r\n" + chunk(chat, ""))
        if fault == "hang":
            return await reader.read()
        prompt = " ".join(text_of(turn.get("content")) for turn in body["messages"]) if chat else body["prompt"]
        words = prompt.split()[: options.context]
        cached = len(words) - 1 if fault == "cache" else self.cached(words)
        asked = body.get("max_tokens") or body["max_completion_tokens"]
        tokens = min(asked - (fault == "short"), options.stop or asked)
        piece, sent = chunk(chat, " word" * options.per_chunk), 0
        async with self.slots:
            # From when the slot was due to be free, so that a busy host does not lower the capacity.
            first_s = max(at_s, self.freed_s.popleft() if self.freed_s else 0) + options.ttft_ms / 1000
            for made in (*range(1, tokens, options.per_chunk), tokens):
                due_s = first_s + (made - 1) * options.tpot_ms / 1000
                while not reader.at_eof() and (wait_s := due_s - clock()) > 0:
                    await asyncio.sleep(max(wait_s, 0.001))  # uvloop may wake early.
                if reader.at_eof() or writer.is_closing():
                    return self.freed_s.append(clock())
                writer.write(piece if made - sent == options.per_chunk else chunk(chat, " word" * (made - sent)))
                first_s += options.stall_ms / 1000 * (sent < tokens // 2 <= made)
                sent = made
                if fault in ("stream", "cut"):
                    return writer.write(event({"error": "out of cache"}) + b"0\r\n\r\n" if fault == "stream" else b"")
            self.freed_s.append(due_s)
        self.served += 1
        usage = {"prompt_tokens": len(words), "completion_tokens": tokens, "total_tokens": len(words) + tokens}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        last = {"object": "chat.completion.chunk" if chat else "text_completion", "choices": [], "usage": usage}
        finish = chunk(chat, "", "stop" if tokens == options.stop else "length")
        writer.write(finish + (b"" if fault == "no_usage" else event(last)) + b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n")


async def main():
    parser = argparse.ArgumentParser()
    for name, default in {"port": 0, "ttft-ms": 10.0, "tpot-ms": 1.0, "per-chunk": 1, "every": 3}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--slots", type=int, default=10**6, help="requests that are served at once; the rest wait")
    parser.add_argument("--shed", action="store_true", help="the rest get 429")
    parser.add_argument("--stall-ms", type=float, default=0, help="a pause in the middle of each stream")
    parser.add_argument("--stop", type=int, help="the model ends its answers after so many tokens")
    parser.add_argument("--context", type=int, help="longer prompts are cut, as by Ollama")
    parser.add_argument("--cache", action="store_true", help="report what a prefix cache would hold")
    parser.add_argument("--metrics", action="store_true", help="serve /metrics, with vLLM's names")
    parser.add_argument("--base", default="/v1")
    parser.add_argument("--served-model-name")
    parser.add_argument("--fault", choices=FAULTS, help="of one request in --every")
    parser.add_argument("--ballast-mib", type=int, default=0)
    parser.add_argument("--uvloop", action="store_true", help="to keep time with hundreds of streams; needs uvloop")
    parser.add_argument("--key")
    parser.add_argument("--tls", nargs=2, metavar=("CERTIFICATE", "PRIVATE_KEY"))
    parser.add_argument("--log", help="a file that gets each request")
    options = parser.parse_args()
    tls = None
    if options.tls:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(*options.tls)
    server = await asyncio.start_server(Mock(options).handle, "127.0.0.1", options.port, backlog=1024, ssl=tls)
    print(f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    importlib.import_module("uvloop" if "--uvloop" in sys.argv else "asyncio").run(main())
