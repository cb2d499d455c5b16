"""Before any trial: the server's program, the model and the prompts."""

from __future__ import annotations

import hashlib
import json
import subprocess
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from mlflow_bench import Case, ProgramError, Refusal, Variant
from mlflow_bench.workloads.generate.checkpoint import context_length
from mlflow_bench.workloads.serve import launching
from mlflow_bench.workloads.serve.config import Config
from mlflow_bench.workloads.serve.servers import kind_of
from mlflow_bench.workloads.serve.sessions import CONCURRENCY
from mlflow_bench.workloads.serve.traffic import CHOOSING, NEW_TOKENS, Traffic, make_traffic
from mlflow_bench.workloads.shared.mlx_loading import as_mlx_lm_names_it
from mlflow_bench.workloads.shared.models import fetch_model, fetch_tokenizer
from mlflow_bench.workloads.shared.parameters import DEFAULT_MODEL
from mlflow_bench.workloads.shared.programs import check_threads

_SAMPLED_BYTES = 2**24


def prepare(case: Case[Config]) -> None:
    made: dict[tuple[Any, ...], tuple[Traffic, str, list[str]]] = {}
    for variant in case.variants:
        config = variant.config
        _prepare_program(variant)
        switches = (bool(config.replay), bool(config.new_tokens), config.starts_known_server)
        key = (variant.seed, *switches, *(getattr(config, name) for name in CHOOSING))
        if key not in made:
            warnings: list[str] = []
            tokenizer = partial(_tokenizer_folder, config)
            traffic = make_traffic(config, case.folder, tokenizer, variant.seed, warnings.append)
            made[key] = traffic, traffic.save(), warnings
        traffic, path, warnings = made[key]
        for warning in warnings:
            variant.warn(warning)
        variant.share(traffic=path)
        _describe_traffic(variant, traffic)
        _prepare_model(variant, traffic, case.folder)


def _prepare_program(variant: Variant[Config]) -> None:
    config, kind = variant.config, kind_of(variant.config)
    check_threads(variant, config.env)
    if config.url and (variant.device != "auto" or variant.threads):
        raise Refusal("device and threads cannot change a server that is running already; leave them out")
    if config.server_cmd:
        variant.share(command=launching.own_command(config))
    if kind and config.starts_known_server:
        program, version = launching.find(config, kind)
        variant.share(program=program)
        variant.effective(server=kind, model=config.model or DEFAULT_MODEL)
        variant.describe(server_version=version or None)
        if kind == "llama_cpp" or (kind == "ollama" and _is_gguf(config.model)):
            _prepare_gguf(variant)
        elif kind == "ollama" and not config.model:
            raise Refusal("ollama needs a model; give a name from `ollama list`, or a GGUF file")
        elif kind == "ollama" and variant.threads:
            raise Refusal("Ollama takes its threads from the model; leave threads out, or give a GGUF file as model")


def _describe_traffic(variant: Variant[Config], traffic: Traffic) -> None:
    config, lengths = variant.config, variant.config.output_lengths()
    if config.think_s and traffic.mean_turns == 1:
        raise Refusal("think_s is the pause between the turns of a conversation; add turns, or leave it out")
    if config.replay and len(traffic.sessions) < variant.n_steps:
        raise Refusal(f"{len(traffic.sessions)} rows cannot fill {variant.n_steps} steps; give more, or lower steps")
    for name in ("temperature", "top_p", "top_k"):
        if name in traffic.own_fields and getattr(config, name) != getattr(Config, name):
            raise Refusal(f'the rows set {name} themselves; to replace it, use extra_body={{"{name}": ...}}')
    variant.describe(data_digest=traffic.digest, data_source=config.prompt_file or config.dataset or "prompts")
    variant.effective(concurrency=None if config.is_open_loop else config.concurrency or CONCURRENCY)
    if not lengths and "new_tokens" not in traffic.own_fields:
        variant.effective(new_tokens=NEW_TOKENS)


def _prepare_model(variant: Variant[Config], traffic: Traffic, folder: Path) -> None:
    config, kind = variant.config, kind_of(variant.config)
    served = None
    if config.starts_known_server and kind == "ollama":
        variant.share(**_import_into_ollama(variant, folder) if _is_gguf(config.model) else {"model": config.model})
    elif config.starts_known_server and kind != "llama_cpp":
        name = config.model or DEFAULT_MODEL
        # The weights wait until the prompts are known to fit: they can be a long download.
        context = context_length(fetch_model(name, revision=config.revision, weights=False))
        (prompt, whole), lengths = traffic.longest, config.output_lengths()
        needed = config.prefix_tokens + (prompt + config.turns * lengths[-1] if lengths else whole)
        if context and needed > context:
            raise Refusal(
                f"a request of {needed:,} tokens does not fit in the context of {name}, which is {context:,}; "
                "shorten the prompts, or lower new_tokens"
            )
        model = fetch_model(name, revision=config.revision)
        served = Path(model.path)
        if kind == "mlx":
            served = as_mlx_lm_names_it(served, folder / f"mlx-{model.revision[-16:]}")
        variant.share(model=str(served))
        variant.describe(model_revision=model.revision)
    if kind == "mlx":
        variant.share(end_tokens=_end_tokens(served or _tokenizer_folder(config)))


def _import_into_ollama(variant: Variant[Config], folder: Path) -> dict[str, Any]:
    """Copy a GGUF file into a store of the case's own. Only a running Ollama can do that."""
    config, store = variant.config, folder / "ollama"
    lines = [f'FROM "{Path(str(config.model)).expanduser().absolute()}"']
    lines += [f"PARAMETER num_thread {variant.threads}"] if variant.threads else []
    lines += ["PARAMETER num_gpu 0"] if variant.device == "cpu" else []
    name = hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]
    if not (recipe := folder / f"Modelfile-{name}").exists():
        recipe.write_text("\n".join(lines))
        program, _ = launching.find(config, "ollama")
        env = launching.environment(config) | {"OLLAMA_MODELS": str(store)}
        with TemporaryFile() as log, launching.run_server([program, "serve"], config, env, log) as server:
            server.wait_for_port(config.startup_timeout)
            create = [program, "create", name, "--file", str(recipe)]
            env["OLLAMA_HOST"] = server.url
            if status := subprocess.call(create, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log):
                raise ProgramError("ollama create", log, status)
    return {"model": name, "env": {"OLLAMA_MODELS": str(store)}}


def _is_gguf(name: str | None) -> bool:
    return bool(name and name.lower().endswith(".gguf"))


def _tokenizer_folder(config: Config) -> Path:
    if config.tokenizer:
        return fetch_tokenizer(config.tokenizer)
    name = config.model or (DEFAULT_MODEL if config.starts_known_server else None)
    if name is None or _is_gguf(name) or config.server == "ollama":
        raise Refusal("the model's tokenizer is needed; give its hub id or folder with tokenizer")
    return fetch_tokenizer(name, revision=config.revision)


def _end_tokens(folder: Path) -> list[int]:
    """Any of a model's files may name some."""
    from tokenizers import Tokenizer

    def setting(file: str, key: str) -> Any:
        path = folder / file
        return json.loads(path.read_bytes()).get(key) if path.is_file() else None

    found = [setting(file, "eos_token_id") for file in ("config.json", "generation_config.json")]
    token = setting("tokenizer_config.json", "eos_token")
    if token and (path := folder / "tokenizer.json").is_file():
        found.append(Tokenizer.from_file(str(path)).token_to_id(token["content"] if isinstance(token, dict) else token))
    return sorted({one for each in found for one in (each if isinstance(each, list) else [each]) if one is not None})


def _prepare_gguf(variant: Variant[Config]) -> None:
    path = Path(variant.config.model or DEFAULT_MODEL).expanduser()
    if not path.is_file() or variant.config.revision:
        raise Refusal(f"{path} is no GGUF file here; fetch one with `hf download`, and give its path alone as model")
    with path.open("rb") as file:
        start = file.read(_SAMPLED_BYTES)
        if not start.startswith(b"GGUF"):
            raise Refusal(f"{path} is not a GGUF file; if it is a Git LFS pointer, download the file itself")
        file.seek(max(path.stat().st_size - _SAMPLED_BYTES, 0))
        digest = hashlib.sha256(start + file.read()).hexdigest()
    variant.share(model=str(path.absolute()))
    variant.describe(model_revision=f"sha256:{digest[:32]}")
