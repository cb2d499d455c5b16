"""The parameters, and the combinations of them that cannot be honoured."""

from __future__ import annotations

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from mlflow_bench import Gpu, GpuDefaults, Refusal, param
from mlflow_bench.limits import Budget, parse_within
from mlflow_bench.workloads.shared.parameters import MAX_TOKENS, check_shared, shared_param
from mlflow_bench.workloads.shared.programs import split_words, variables

KEY_VARIABLE = "MLFLOW_BENCH_API_KEY"
MAX_CONNECTIONS = 8192
MIN_PROMPT_TOKENS = 16
REQUEST_TIMES = ("ttft_ms", "tpot_ms", "latency_ms")
PROMPT_SOURCES = ("prompt", "prompt_file", "dataset", "prompt_tokens")
# A row's own values for these are left out.
OUR_FIELDS = ("model", "messages", "prompt", "stream", "max_tokens", "n")

_ADDED: Literal["unless_default"] = "unless_default"
_WINDOW = re.compile(r"(?:(\d+\.?\d*)\s*-\s*)?(\d+\.?\d*)")
_LENGTHS = re.compile(r"(\d{1,9})(?:\s*-\s*(\d{1,9}))?")


@dataclass(frozen=True)
class Config:
    server: Literal["transformers", "mlx", "llama_cpp", "vllm", "sglang", "trtllm", "ollama"] | None = param(
        None, "the server to start, by default transformers; with url or server_cmd, what kind that one is"
    )
    server_args: str | None = param(None, "more arguments for the server; also whatever follows --")
    server_bin: Path | None = param(None, "the folder of the server's programs, such as ~/.venvs/vllm/bin")
    server_cmd: str | None = param(None, "a command that starts any OpenAI-compatible server on {port}")
    env: str | None = param(None, "the server's environment variables, as NAME=VALUE with spaces between them")
    url: str | None = param(None, f"a server that is running already; its key is read from {KEY_VARIABLE}")
    model: str | None = param(None, "a hub id, folder or GGUF file; by default SmolLM2-135M, or the one that is served")
    revision: str | None = shared_param("revision")
    trust_remote_code: bool = shared_param("trust_remote_code")

    concurrency: int | None = param(
        None, "users, each with one request in flight; by default 2", minimum=1, maximum=MAX_CONNECTIONS
    )
    rate: float | None = param(None, "requests a second, at Poisson times", minimum=0.001, maximum=10_000)
    burstiness: float = param(
        1.0, "the shape of the gaps under rate; below 1 is burstier", minimum=0.01, maximum=1000, fingerprint=_ADDED
    )
    replay: float | None = param(
        None, "send the rows at their timestamps, this many times as fast", minimum=0.001, fingerprint=_ADDED
    )
    turns: int = param(
        1, "turns of a conversation, with the server's answers", minimum=1, maximum=1000, fingerprint=_ADDED
    )
    think_s: float = param(
        0.0, "seconds between an answer and the next turn", minimum=0, maximum=3600, fingerprint=_ADDED
    )
    requests: int | None = param(None, "the least measured requests per trial", minimum=1, maximum=1_000_000)
    slo: str | None = param(None, "what a request must keep to count as goodput: ttft_ms<=500,tpot_ms<=50")
    request_timeout: float = param(600.0, "seconds after which a request is an error", minimum=0.001)
    startup_timeout: float = param(900.0, "seconds for the server to become healthy", minimum=0.1, fingerprint=False)

    endpoint: Literal["chat", "completions"] = param("chat", "chat applies the model's chat template")
    prompt: str | None = shared_param("prompt")
    prompt_file: Path | None = param(None, "prompts, requests or a trace: a file or a folder", fingerprint=False)
    window: str | None = param(None, "the seconds of that file to use, such as 600-900", fingerprint=False)
    time_unit: Literal["s", "ms"] | None = param(None, "the unit of its timestamps, if unusual", fingerprint=False)
    dataset: str | None = param(None, "a hub dataset of prompts", fingerprint=False)
    dataset_split: str = param("train", "the dataset's split", fingerprint=False)
    dataset_name: str | None = param(None, "the dataset's subset", fingerprint=False)
    text_column: str | None = shared_param("text_column", fingerprint=False)
    prompt_tokens: str | None = param(None, "prompts of this many tokens, or of a range such as 256-1024")
    prefix_tokens: int = param(0, "more tokens, with which all prompts begin", minimum=0, maximum=MAX_TOKENS)
    tokenizer: str | None = param(None, "a hub id or folder that counts those tokens; by default the model")
    new_tokens: int | str | None = param(
        None, "tokens per answer, or a range; by default a row's own, or 16", minimum=1, maximum=MAX_TOKENS
    )
    temperature: float = shared_param("temperature")
    top_k: int = shared_param("top_k")
    top_p: float = shared_param("top_p")
    extra_body: str | None = param(None, "a JSON object of more fields for each request; null removes a field")

    def __post_init__(self) -> None:
        self._check_server()
        self._check_prompt()
        self._check_load()
        check_shared(self)
        if any(each.metric == "tpot_ms" for each in self.limits()) and self.output_lengths() == range(1, 2):
            raise Refusal("slo limits tpot_ms, and with new_tokens=1 there is none; raise new_tokens")
        self.extra_fields()

    @property
    def starts_known_server(self) -> bool:
        return not (self.url or self.server_cmd)

    @property
    def api_urls(self) -> list[str]:
        """Where the API may be. Users give the base with its version and without, and some give a whole endpoint."""
        url = (self.url or "").strip().rstrip("/")
        base = re.sub(r"/(chat/completions|completions|models)$", "", url)
        return [base] if base != url or re.search(r"/v\d", urlsplit(base).path) else [f"{base}/v1", base]

    @property
    def is_open_loop(self) -> bool:
        return bool(self.rate or self.replay)

    def prompt_lengths(self) -> range | None:
        return _lengths("prompt_tokens", self.prompt_tokens, MIN_PROMPT_TOKENS)

    def output_lengths(self) -> range | None:
        return _lengths("new_tokens", self.new_tokens, 1)

    def window_s(self) -> tuple[float, float]:
        if self.window is None:
            return 0.0, math.inf
        match = _WINDOW.fullmatch(self.window.strip())
        if not match or (start_s := float(match[1] or 0)) >= float(match[2]):
            raise Refusal(f"window={self.window} must be seconds from the first row, such as 300 or 600-900")
        return start_s, float(match[2])

    def limits(self) -> tuple[Budget, ...]:
        with suppress(Refusal):
            limits = parse_within((self.slo or "").lower())
            if all(each.metric in REQUEST_TIMES and each.relation.startswith("<") for each in limits):
                return limits
        raise Refusal(
            f"slo got {self.slo!r}; it limits ttft_ms, tpot_ms and latency_ms of each request, "
            "as in ttft_ms<=500,tpot_ms<=50. To limit a percentile, use within or gate"
        )

    def extra_fields(self) -> dict[str, Any]:
        try:
            fields = json.loads(self.extra_body or "{}")
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise Refusal('extra_body must be a JSON object, such as {"min_p": 0.05}')
        if ours := [name for name in OUR_FIELDS if name in fields]:
            raise Refusal(f"extra_body cannot set {ours[0]}, on which the measurement rests; remove it")
        return fields

    def _check_load(self) -> None:
        if len(given := [name for name in ("concurrency", "rate", "replay") if getattr(self, name)]) > 1:
            raise Refusal(f"{' and '.join(given)} each set the load; keep one, or set the rest to none")
        if self.burstiness != 1 and not self.rate:
            raise Refusal("burstiness shapes the arrivals under rate; add rate, or leave it out")
        if self.replay and self.requests:
            raise Refusal("a replay sends every row, so requests has no effect; choose the rows with window")
        if self.turns > 1 and self.endpoint != "chat":
            raise Refusal("turns makes conversations, and endpoint=completions takes plain text; use endpoint=chat")

    def _check_server(self) -> None:
        if self.server == "ollama" and self.temperature and self.top_k != Config.top_k:
            raise Refusal("Ollama takes top_k from its model, and ignores a request's; leave top_k out")
        flags = {word.partition("=")[0] for word in split_words(self.server_args, "server_args")}
        if placed := flags & {"--host", "--port"}:
            raise Refusal(f"server_args has {min(placed)}, and each trial takes a free port on 127.0.0.1; remove it")
        words = [*split_words(self.server_cmd, "server_cmd"), *variables(self.env).values(), self.server_args or ""]
        if self.server_cmd and not any("{port}" in word for word in words):
            raise Refusal(
                "server_cmd or env must say where the port goes, as in: my-server --host 127.0.0.1 --port {port}"
            )
        if self.revision and not self.starts_known_server:
            raise Refusal("revision has no effect with url or server_cmd, which load their own model; remove it")
        if not self.url:
            return
        for name in ("server_cmd", "server_args", "server_bin", "env"):
            if getattr(self, name):
                raise Refusal(f"url is a server that is running already, so {name} has no effect; keep one")
        try:
            parts = urlsplit(self.url.strip())
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or parts.query or parts.fragment or "@" in parts.netloc:
            raise Refusal(
                f"url must be like http://127.0.0.1:8000, with no password or query; put a key in {KEY_VARIABLE}"
            )

    def _check_prompt(self) -> None:
        self.prompt_lengths()
        self.output_lengths()
        self.window_s()
        for name in ("replay", "window", "time_unit"):
            if getattr(self, name) and not (self.prompt_file or self.dataset):
                raise Refusal(f"{name} needs rows with timestamps; give a trace or a log of requests with prompt_file")
        given = [name for name in PROMPT_SOURCES if getattr(self, name) is not None]
        if len(given) > 1:
            raise Refusal(f"{' and '.join(given)} each give the prompt; keep one, or set the rest to none")
        if self.text_column and not (self.prompt_file or self.dataset):
            raise Refusal("text_column has no effect without prompt_file or dataset; give one, or leave it out")
        if 0 < self.prefix_tokens < MIN_PROMPT_TOKENS:
            raise Refusal(f"prefix_tokens must be 0, or at least {MIN_PROMPT_TOKENS}")


def _lengths(name: str, given: int | str | None, least: int) -> range | None:
    if given is None:
        return None
    match = _LENGTHS.fullmatch(str(given).strip())
    low, high = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not least <= low <= high <= MAX_TOKENS:
        raise Refusal(
            f"{name}={given} must be a length such as 512, or a range such as 256-1024, from {least} to {MAX_TOKENS:,}"
        )
    return range(low, high + 1)


def translate(options: dict[str, str]) -> dict[str, str]:
    """A prompt on the command line replaces a suite's, whichever way each is given."""
    if "port" in options:
        raise Refusal("each trial takes a free port, which {port} stands for; for a running server, give url")
    for name in PROMPT_SOURCES:
        if not options.get(name, "none").strip():
            raise Refusal(f"{name} is empty; give it a value, or leave it out for the default prompt")
    if any(options.get(name, "none").lower() != "none" for name in PROMPT_SOURCES):
        return dict.fromkeys(PROMPT_SOURCES, "none") | options
    return options


def _for_gpu(gpu: Gpu) -> dict[str, Any]:
    if gpu.kind == "mps":
        return {"concurrency": 4, "prompt_tokens": "256", "new_tokens": 32}
    # Without that flag, transformers serves one request at a time.
    return {
        "server_args": "--continuous-batching",
        "concurrency": gpu.fits(1, most=32),
        "prompt_tokens": "512",
        "new_tokens": 64,
        "steps": 4,
    }


GPU_DEFAULTS = GpuDefaults(
    _for_gpu,
    unless=("server", "server_bin", "server_cmd", "url", "model", "rate", "requests", "turns", *PROMPT_SOURCES),
)
