"""The known servers: how each one starts, and how a request makes it give exactly the tokens that are asked for."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlflow_bench.workloads.serve.config import Config
from mlflow_bench.workloads.serve.rows import Message, Row

HOST = "127.0.0.1"
_ADDRESS = ("--host", HOST, "--port", "{port}")
_TOOL_CHOICES = (None, "auto", "none")


@dataclass(frozen=True)
class Launch:
    """Attributes:
    program: The server's interpreter, or its own program.
    model: A folder or a file on this machine.
    on_gpu: Whether the server has an NVIDIA, AMD or Apple GPU to find.
    only_cpu: The user chose the CPU.
    """

    program: str
    model: str
    on_gpu: bool
    only_cpu: bool
    threads: int
    trust_remote_code: bool

    def trusting(self, flag: str = "--trust-remote-code") -> list[str]:
        return [flag] if self.trust_remote_code else []


@dataclass(frozen=True)
class Server:
    """One kind of server.

    Attributes:
        arguments: What follows the program.
        sampling: The fields of a request that set top_k.
        holding: Those that make it go on past the model's end tokens, given their ids. None if there are none.
        package: The distribution that has it, and whose version is logged.
        program: Its own program, where it is not started through Python.
        address: The arguments that say where it listens.
        env: Variables that it gets unless the user has set them.
        counts_chunks: It can give the number of tokens so far in every chunk.
    """

    arguments: Callable[[Launch], list[str]]
    sampling: Callable[[int], dict[str, Any]]
    holding: Callable[[Sequence[int]], dict[str, Any]] | None
    install: str
    package: str | None = None
    program: str | None = None
    needs_gpu: bool = False
    address: Sequence[str] = _ADDRESS
    env: Mapping[str, str] = field(default_factory=dict)
    counts_chunks: bool = False


def _transformers(launch: Launch) -> list[str]:
    # Half-precision products are many times slower than float32 on most CPUs.
    device = [] if launch.on_gpu else ["--device", "cpu", "--dtype", "float32"]
    return ["-m", "transformers.cli.transformers", "serve", launch.model, *device, *launch.trusting()]


def _mlx(launch: Launch) -> list[str]:
    launcher = str(Path(__file__).with_name("start_mlx.py"))
    return [launcher, "gpu" if launch.on_gpu else "cpu", "--model", launch.model, *launch.trusting()]


def _llama_cpp(launch: Launch) -> list[str]:
    threads = ["--threads", str(launch.threads)] if launch.threads else []
    return ["--model", launch.model, "--offline", *threads, *(["--device", "none"] if launch.only_cpu else [])]


def _sglang(launch: Launch) -> list[str]:
    reports = ["--enable-cache-report", "--enable-metrics"]
    return ["-m", "sglang.launch_server", "--model-path", launch.model, *reports, *launch.trusting()]


def _ignore_eos(end_tokens: Sequence[int]) -> dict[str, Any]:
    return {"ignore_eos": True}


def _usual_top_k(top_k: int) -> dict[str, Any]:
    """Servers disagree on the value that means all tokens."""
    return {"top_k": top_k} if top_k else {}


SERVERS = {
    "transformers": Server(
        _transformers,
        lambda top_k: {"generation_config": {"do_sample": True, "top_k": top_k}},
        # Continuous batching ignores min_new_tokens, so the end token becomes one that is never made.
        lambda end_tokens: {"generation_config": {"eos_token_id": -1, "pad_token_id": 0}},
        "pip install 'transformers[serving]'",
        package="transformers",
    ),
    "mlx": Server(
        _mlx,
        lambda top_k: {"top_k": top_k},
        lambda end_tokens: {"logit_bias": {str(token): -1000 for token in end_tokens}},
        "pip install 'mlflow-bench[mlx-cce]'",
        package="mlx-lm",
    ),
    "llama_cpp": Server(
        _llama_cpp,
        lambda top_k: {"top_k": top_k, "min_p": 0},
        _ignore_eos,
        "brew install llama.cpp, or conda-forge's llama.cpp",
        program="llama-server",
        env={"LLAMA_ARG_ENDPOINT_METRICS": "1"},
    ),
    "vllm": Server(
        lambda launch: ["serve", launch.model, "--enable-prompt-tokens-details", *launch.trusting()],
        lambda top_k: {"top_k": top_k or -1},
        _ignore_eos,
        "pip install vllm",
        package="vllm",
        program="vllm",
        counts_chunks=True,
    ),
    "sglang": Server(
        _sglang,
        lambda top_k: {"top_k": top_k or -1},
        _ignore_eos,
        "pip install sglang",
        package="sglang",
        # Otherwise /health makes a token, and sleeps for a second.
        env={"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"},
        counts_chunks=True,
    ),
    "trtllm": Server(
        lambda launch: [launch.model, *launch.trusting("--trust_remote_code")],
        _usual_top_k,
        _ignore_eos,
        "pip install tensorrt_llm",
        package="tensorrt_llm",
        program="trtllm-serve",
        needs_gpu=True,
        counts_chunks=True,
    ),
    "ollama": Server(
        lambda launch: ["serve"],
        lambda top_k: {},
        None,
        "brew install ollama, or conda-forge's ollama",
        program="ollama",
        address=(),
        # As it starts, it would delete the parts of models that the user is downloading.
        env={"OLLAMA_NOPRUNE": "1", "OLLAMA_NO_CLOUD": "1", "OLLAMA_KEEP_ALIVE": "-1"},
    ),
}
_UNKNOWN = Server(lambda launch: [], _usual_top_k, _ignore_eos, "")


def kind_of(config: Config) -> str | None:
    """None for a server of which we know only that it speaks OpenAI's protocol."""
    return config.server or ("transformers" if config.starts_known_server else None)


class Requests:
    """Writes a row as one server takes it. It adds no seed, since some servers do not batch requests that have one."""

    def __init__(self, config: Config, model: str, end_tokens: Sequence[int]) -> None:
        self._kind = kind_of(config)
        self._server = SERVERS[self._kind] if self._kind else _UNKNOWN
        self._config = config
        self._extra = config.extra_fields()
        self._holding = self._server.holding(end_tokens) if self._server.holding else {}
        usage = {"include_usage": True} | ({"continuous_usage_stats": True} if self._server.counts_chunks else {})
        self._ours = {"model": model, "stream": True, "stream_options": usage}

    def holds(self, row: Row) -> bool:
        """Tell whether the answer must have all the tokens that are asked for."""
        given = row.fields | self._extra
        is_undone = given.get("stop") or any(not given.get(name, True) for name in self._holding)
        return bool(self._kind and self._holding and not is_undone and not _has_grammar(given))

    def body(self, row: Row, messages: list[Message], new_tokens: int) -> dict[str, Any]:
        config, own = self._config, dict(row.fields)
        fields = {"max_tokens": new_tokens, "temperature": config.temperature, "top_p": config.top_p}
        sampling = self._server.sampling(own.pop("top_k", config.top_k))
        if self._kind == "transformers" and not own.get("temperature", config.temperature):
            sampling = {}
        # A grammar that is complete allows only the end token.
        holding = {} if _has_grammar(own | self._extra) else self._holding
        body: dict[str, Any] = self._ours | fields
        for name, value in (*sampling.items(), *holding.items(), *own.items()):
            both = isinstance(value, dict) and isinstance(body.get(name), dict)
            body[name] = body[name] | value if both else value
        if isinstance(body.get("generation_config"), dict):
            body["generation_config"] = json.dumps(body["generation_config"])
        body |= {"messages": messages} if config.endpoint == "chat" else {"prompt": messages[0]["content"]}
        return {name: value for name, value in (body | {"tools": row.tools} | self._extra).items() if value is not None}


def _has_grammar(fields: Mapping[str, Any]) -> bool:
    form = fields.get("response_format")
    is_formatted = form and not (isinstance(form, dict) and form.get("type") == "text")
    return bool(is_formatted or fields.get("structured_outputs") or fields.get("tool_choice") not in _TOOL_CHOICES)
