"""Getting a model's files, from the Hugging Face hub or a folder, and saying what is wrong with them."""

from __future__ import annotations

import glob
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow_bench import Refusal

# What loading any model with transformers imports.
TRANSFORMERS_MODULES = ("torch", "transformers.modeling_utils", "transformers.models.auto.modeling_auto")

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]
# The first kind that a repository has is taken; many hold the same weights in several.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_NO_GGUF = "llama.cpp's format; give the transformers or MLX checkpoint that it was made from"
_SAMPLE_BYTES = 1 << 20
_SAMPLES = 16


@dataclass(frozen=True)
class ModelFiles:
    """Attributes:
    path: A folder on this machine.
    revision: The hub's commit, or a digest of a folder's files.
    config: The contents of `config.json`.
    """

    path: str
    revision: str
    config: dict[str, Any]


def fetch_model(
    name: str, *, revision: str | None = None, cache_dir: str | None = None, weights: bool = True
) -> ModelFiles:
    """Download a hub model unless it is cached, or look at a folder. `weights=False` leaves out the weights."""
    folder, found = _locate(name, revision, cache_dir, weights)
    config = _read_config(name, folder)
    if weights:
        if not (files := weight_files(folder)):
            _refuse_other_formats(name, folder)
            raise Refusal(f"the model {name} has no model.safetensors, nor an index of files; choose a full checkpoint")
        if missing := [each for each in files if not each.is_file()]:
            raise Refusal(f"the model {name} lacks {missing[0].name}, which its index names; download it again")
    return ModelFiles(str(folder), found or _digest(folder, weights), config)


def weight_files(folder: str | Path) -> list[Path]:
    """The files of a checkpoint's weights, whatever its index calls them."""
    return next(filter(None, (_files_of_kind(Path(folder), kind) for kind in _WEIGHT_FILES)), [])


def _files_of_kind(folder: Path, kind: str) -> list[Path]:
    indexed, usual = [folder / name for name in _indexed(folder, kind)], sorted(folder.glob(_shards(kind)))
    # A converted checkpoint often keeps its original's index, which then names none of its files.
    stale = usual and not any(each.is_file() for each in indexed)
    return usual if stale or folder / kind in usual else indexed


def _shards(kind: str) -> str:
    return kind.replace(".", "*.")


def _indexed(folder: Path, kind: str) -> list[str]:
    index = folder / f"{kind}.index.json"
    if not index.is_file():
        return []
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        outside = [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        raise Refusal(f"{index} is not JSON with a weight_map of file names; download it again") from None
    if outside:
        raise Refusal(f"{index} names {outside[0]}, which is outside the model's folder; move the file into it")
    return names


def fetch_tokenizer(name: str, *, revision: str | None = None) -> Path:
    """The folder with a model's small files. A tokenizer that was saved alone has no `config.json`, and needs none."""
    folder, _ = _locate(name, revision, None, weights=False)
    if not _has(folder, ["tokenizer.json", "config.json"]):
        raise Refusal(f"{name} has no tokenizer.json; give a hub id or folder that has one with tokenizer")
    return folder


def _locate(name: str, revision: str | None, cache_dir: str | None, weights: bool) -> tuple[Path, str | None]:
    """The folder, and the commit if it came from the hub."""
    if not name.strip():
        raise Refusal("the model's name is empty; give a hub id such as owner/name, or a folder")
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision:
            raise Refusal(f"the model {name} is a folder, which has no revision {revision!r}; leave the revision out")
        return folder.resolve(), None
    if folder.exists():
        if folder.suffix.lower() == ".gguf":
            raise Refusal(f"the model {name} is a GGUF file, {_NO_GGUF}")
        raise Refusal(f"the model {name} is a file; give the folder that holds config.json")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise Refusal(f"the model folder {folder.absolute()} does not exist; give a folder, or a hub id as owner/name")
    folder = _download(name, revision or None, cache_dir or None, weights)
    return folder, folder.name


def auto_tokenizer(folder: str | Path, name: str, *, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise Refusal(f"cannot load the tokenizer of {name}: {explain(error)}") from None
    # Given no files, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise Refusal(f"{name} has no tokenizer files; choose a model with tokenizer.json")
    return tokenizer


def explain(error: BaseException) -> str:
    """A library's complaint about a checkpoint, as the end of a refusal."""
    if "trust_remote_code" in str(error):
        return "it needs Python code that comes with it; read that code, then add --trust-remote-code"
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def _download(name: str, revision: str | None, cache_dir: str | None, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    cache = str(Path(cache_dir).expanduser()) if cache_dir else None

    def download(*patterns: str) -> Path:
        try:
            wanted = [*_SMALL_FILES, *patterns]
            return Path(snapshot_download(name, revision=revision, cache_dir=cache, allow_patterns=wanted)).absolute()
        except Exception as error:
            raise Refusal(hub_failure("model", name, error)) from None

    if not weights:
        return download()
    for kind in _WEIGHT_FILES:
        folder = download(_shards(kind))
        files = _files_of_kind(folder, kind)
        if not all(each.is_file() for each in files):
            download(*map(glob.escape, _indexed(folder, kind)))
        if files:
            break
    return folder


def hub_failure(kind: str, name: str, error: BaseException) -> str:
    """Why a model or dataset could not be had, and the fix."""
    from huggingface_hub import errors

    # The hub's client wraps the telling error in "not in the cache".
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and cause not in chain:
        chain.append(cause)

    def caused_by(*kinds: type) -> bool:
        return any(isinstance(each, kinds) for each in chain)

    statuses = {getattr(getattr(each, "response", None), "status_code", None) for each in chain}
    if caused_by(errors.GatedRepoError):
        return (
            f"the {kind} {name} is gated; accept its terms on its Hugging Face page, "
            "then run `hf auth login` or set HF_TOKEN"
        )
    if caused_by(errors.RevisionNotFoundError):
        return f"the {kind} {name} has no such revision; give one of its branches, tags or commits"
    if caused_by(errors.HFValidationError):
        return f"the {kind} {name!r} is neither a path that exists nor a hub id such as owner/name"
    if caused_by(errors.RepositoryNotFoundError) or statuses & {401, 404}:
        return (
            f"the {kind} {name} was not found on the hub, nor as a path; check its spelling, "
            "and if it is private run `hf auth login` or set HF_TOKEN"
        )
    if 403 in statuses:
        return f"the hub refused access to the {kind} {name} (403); check its spelling, your HF_TOKEN and any mirror"
    if caused_by(errors.OfflineModeIsEnabled) or _offline():
        return f"the {kind} {name} is not cached and HF_HUB_OFFLINE is set; unset it, or give a local path"
    if isinstance(error, OSError) and error.filename:
        return f"cannot store the {kind} {name} at {error.filename}: {error.strerror}; choose another cache folder"
    # The error's own text can hold a signed or credentialed address.
    reason = next((f"HTTP {status}" for status in statuses if status), type(chain[-1]).__name__)
    return (
        f"the {kind} {name} is not cached and the hub cannot be reached ({reason}); "
        "check the network and HF_ENDPOINT, or give a local path"
    )


def _offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def _has(folder: Path, patterns: list[str]) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in patterns)


def _read_config(name: str, folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except FileNotFoundError:
        _refuse_other_formats(name, folder)
        raise Refusal(f"the model {name} has no config.json; choose a transformers or MLX checkpoint") from None
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot read config.json of the model {name}: {error}") from None
    if not isinstance(config, dict):
        raise Refusal(f"config.json of the model {name} must hold a JSON object")
    return config


def _refuse_other_formats(name: str, folder: Path) -> None:
    """Of a hub model only the small files are here, so its name is the one sign of GGUF."""
    if (folder / "adapter_config.json").exists():
        merge = "`mlx_lm.fuse`" if (folder / "adapters.safetensors").exists() else "PEFT's `merge_and_unload()`"
        raise Refusal(
            f"{name} is an adapter, such as LoRA, and not a whole model; give the base model that its "
            f"adapter_config.json names, or merge the two with {merge} and give the result"
        ) from None
    if name.lower().endswith("gguf") or _has(folder, ["*.gguf", "*.GGUF"]):
        raise Refusal(f"the model {name} holds GGUF files, {_NO_GGUF}") from None


def _digest(folder: Path, weights: bool) -> str:
    """Large files are sampled: reading tens of gigabytes would delay every benchmark."""
    patterns = [*_SMALL_FILES, *map(_shards, _WEIGHT_FILES)] if weights else _SMALL_FILES
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    digest = hashlib.sha256()
    for path in sorted(paths.union(weight_files(folder) if weights else ())):
        size = path.stat().st_size
        digest.update(f"{path.name}\0{size}\0".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return f"sha256:{digest.hexdigest()[:32]}"
