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

from mlflow_bench import Gpu, GpuDefaults, Load, Refusal, param
from mlflow_bench.limits import Budget, parse_within
from mlflow_bench.workloads.shared.programs import split_words, variables

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY_VARIABLE = "MLFLOW_BENCH_API_KEY"
MAX_CONNECTIONS = 8192
MAX_TOKENS = 1_048_576
MIN_PROMPT_TOKENS = 16
REQUEST_TIMES = ("ttft_ms", "tpot_ms", "latency_ms")
PROMPT_SOURCES = ("prompt", "prompt_file", "dataset", "prompt_tokens")

_CONCURRENCY = 2
_LEAST_PER_STEP = 4
_ARRIVALS_PER_STEP_S = 4
_LENGTHS = re.compile(r"(\d{1,9})(?:\s*-\s*(\d{1,9}))?")
_OURS = ("model", "messages", "prompt", "stream", "max_tokens", "n")


@dataclass(frozen=True)
class Config:
    server: Literal["transformers", "mlx", "llama_cpp", "vllm", "sglang", "trtllm"] | None = param(
        None, "the server to start, by default transformers; with url or server_cmd, what kind that one is"
    )
    server_args: str | None = param(None, "more arguments for the server; also whatever follows --")
    server_bin: Path | None = param(None, "the folder of the server's programs, such as ~/.venvs/vllm/bin")
    server_cmd: str | None = param(None, "a command that starts any OpenAI-compatible server on {port}")
    env: str | None = param(None, "the server's environment variables, as NAME=VALUE with spaces between them")
    url: str | None = param(None, f"a server that is running already; its key is read from {KEY_VARIABLE}")
    model: str | None = param(None, "a hub id, folder or GGUF file; by default SmolLM2-135M, or the one that is served")
    revision: str | None = param(None, "a branch, tag or commit of a hub model")
    trust_remote_code: bool = param(False, "run Python code that comes with the model")

    concurrency: int | None = param(
        None, "requests in flight; 2 unless rate is set", minimum=1, maximum=MAX_CONNECTIONS
    )
    rate: float | None = param(None, "requests a second, at Poisson times", minimum=0.001, maximum=10_000)
    requests: int | None = param(None, "the least measured requests per trial", minimum=1, maximum=1_000_000)
    slo: str | None = param(None, "what a request must keep to count as goodput: ttft_ms<=500,tpot_ms<=50")
    request_timeout: float = param(600.0, "seconds after which a request is an error", minimum=0.001)
    startup_timeout: float = param(900.0, "seconds for the server to become healthy", minimum=0.1, fingerprint=False)

    endpoint: Literal["chat", "completions"] = param("chat", "chat applies the model's chat template")
    prompt: str | None = param(None, "the prompt's text; by default a short passage of English")
    prompt_file: Path | None = param(None, "text (one prompt), JSON, CSV or Parquet, or a folder", fingerprint=False)
    dataset: str | None = param(None, "a hub dataset of prompts", fingerprint=False)
    dataset_split: str = param("train", "the dataset's split", fingerprint=False)
    dataset_name: str | None = param(None, "the dataset's subset", fingerprint=False)
    text_column: str | None = param(None, "the prompts' column, where their shape is not known", fingerprint=False)
    prompt_tokens: str | None = param(None, "prompts of this many tokens, or of a range such as 256-1024")
    prefix_tokens: int = param(0, "more tokens, with which all prompts begin", minimum=0, maximum=MAX_TOKENS)
    tokenizer: str | None = param(None, "a hub id or folder that counts those tokens; by default the model")
    new_tokens: int = param(16, "tokens per request; the end token stops nothing", minimum=1, maximum=MAX_TOKENS)
    temperature: float = param(0.7, "0 is greedy", minimum=0, maximum=100)
    top_k: int = param(40, "sample from this many tokens; 0 is all", minimum=0)
    top_p: float = param(0.9, "sample from this much of the probability; 1 is all", minimum=0, maximum=1)
    extra_body: str | None = param(None, "a JSON object of more fields for each request; null removes a field")

    def __post_init__(self) -> None:
        self._check_server()
        self._check_prompt()
        if self.concurrency and self.rate:
            raise Refusal("concurrency and rate each set the load; keep one, or set the other to none")
        if self.top_p == 0:
            raise Refusal("top_p=0 leaves no token to sample; use a value above 0, or temperature=0 for greedy text")
        if any(each.metric == "tpot_ms" for each in self.limits()) and self.new_tokens == 1:
            raise Refusal("slo limits tpot_ms, and with new_tokens=1 there is none; raise new_tokens")
        self.extra_fields()

    @property
    def starts_known_server(self) -> bool:
        return not (self.url or self.server_cmd)

    @property
    def base_url(self) -> str:
        """Users give the address with /v1 and without, and some give a whole endpoint."""
        return re.sub(r"(/v1(/chat/completions|/completions|/models)?)?/*$", "", (self.url or "").strip(), count=1)

    def load(self, steps: int, ramp_s: float = 0.0) -> Load:
        usual = max(_LEAST_PER_STEP, math.ceil(_ARRIVALS_PER_STEP_S * (self.rate or 0)))
        return Load(
            concurrency=None if self.rate else self.concurrency or _CONCURRENCY,
            rate=self.rate,
            per_step=math.ceil(self.requests / steps) if self.requests else usual,
            ramp_s=ramp_s,
        )

    def lengths(self) -> range | None:
        if self.prompt_tokens is None:
            return None
        match = _LENGTHS.fullmatch(self.prompt_tokens.strip())
        low, high = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not MIN_PROMPT_TOKENS <= low <= high <= MAX_TOKENS:
            raise Refusal(
                f"prompt_tokens={self.prompt_tokens} must be a length such as 512, or a range such as 256-1024, "
                f"from {MIN_PROMPT_TOKENS} to {MAX_TOKENS:,}"
            )
        return range(low, high + 1)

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
        if ours := [name for name in _OURS if name in fields]:
            raise Refusal(f"extra_body cannot set {ours[0]}, on which the measurement rests; remove it")
        return fields

    def _check_server(self) -> None:
        variables(self.env)
        flags = {word.partition("=")[0] for word in split_words(self.server_args, "server_args")}
        if placed := flags & {"--host", "--port"}:
            raise Refusal(f"server_args has {min(placed)}, and each trial takes a free port on 127.0.0.1; remove it")
        if self.server_cmd and not any("{port}" in word for word in split_words(self.server_cmd, "server_cmd")):
            raise Refusal("server_cmd must say where the port goes, as in: my-server --host 127.0.0.1 --port {port}")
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
        self.lengths()
        given = [name for name in PROMPT_SOURCES if getattr(self, name) is not None]
        if len(given) > 1:
            raise Refusal(f"{' and '.join(given)} each give the prompt; keep one, or set the rest to none")
        if self.text_column and not (self.prompt_file or self.dataset):
            raise Refusal("text_column has no effect without prompt_file or dataset; give one, or leave it out")
        if 0 < self.prefix_tokens < MIN_PROMPT_TOKENS:
            raise Refusal(f"prefix_tokens must be 0, or at least {MIN_PROMPT_TOKENS}")


def translate(options: dict[str, str]) -> dict[str, str]:
    """A prompt on the command line replaces a suite's, whichever way each is given."""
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
    _for_gpu, unless=("server", "server_bin", "server_cmd", "url", "model", "rate", "requests", *PROMPT_SOURCES)
)
