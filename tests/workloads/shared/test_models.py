import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mlflow_bench import Refusal
from mlflow_bench.workloads.shared.models import fetch_model, weight_files

FETCH = """
import sys
from mlflow_bench import Refusal
from mlflow_bench.workloads.shared.models import fetch_model
for name in sys.argv[1:]:
    try:
        fetch_model(name)
    except Refusal as refusal:
        print(refusal)
"""


class Hub(BaseHTTPRequestHandler):
    """Refuses as the Hugging Face hub does."""

    def do_GET(self):
        status, code = (403, "GatedRepo") if "gated" in self.path else (404, "RepoNotFound")
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def refusals(tmp_path, port, *names, **variables):
    env = {name: value for name, value in os.environ.items() if not name.upper().startswith("HF_")}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"} | variables
    command = [sys.executable, "-c", FETCH, *names]
    return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout.splitlines()


def test_missing_gated_and_unreachable_are_told_apart(tmp_path):
    pytest.importorskip("huggingface_hub")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        missing, gated, invalid = refusals(tmp_path, server.server_port, "a/missing", "a/gated", "not a name")
        [offline] = refusals(tmp_path, server.server_port, "a/b", HF_HUB_OFFLINE="1")
        server.shutdown()
    [unreachable] = refusals(tmp_path, server.server_port, "a/b")
    assert "a/missing was not found" in missing
    assert "a/gated is gated" in gated
    assert "neither a path that exists nor a hub id" in invalid
    assert "HF_HUB_OFFLINE" in offline
    assert "cannot be reached" in unreachable


def test_a_folder_has_a_digest_that_follows_its_files(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}), encoding="utf-8-sig")
    assert fetch_model(str(tmp_path), weights=False).config == {"model_type": "llama"}
    with pytest.raises(Refusal, match=r"has no model\.safetensors"):
        fetch_model(str(tmp_path))
    (tmp_path / "model.safetensors").write_bytes(b"one")
    first = fetch_model(str(tmp_path))
    assert fetch_model(f"{tmp_path}/.") == first
    (tmp_path / "model.safetensors").write_bytes(b"two")
    assert fetch_model(str(tmp_path)).revision != first.revision


def test_bad_folders_are_refused(tmp_path):
    with pytest.raises(Refusal, match="does not exist"):
        fetch_model(str(tmp_path / "nothing"))
    with pytest.raises(Refusal, match=r"has no config\.json"):
        fetch_model(str(tmp_path))
    with pytest.raises(Refusal, match="has no revision"):
        fetch_model(str(tmp_path), revision="main")
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(Refusal, match=r"cannot read config\.json"):
        fetch_model(str(tmp_path))
    with pytest.raises(Refusal, match="is a file"):
        fetch_model(str(tmp_path / "config.json"))


@pytest.mark.parametrize(
    ("files", "given", "message"),
    [
        (["adapter_config.json", "adapter_model.safetensors"], "", "is an adapter.*merge_and_unload"),
        (["adapter_config.json", "adapters.safetensors", "config.json"], "", "is an adapter.*mlx_lm.fuse"),
        (["tiny.GGUF"], "tiny.GGUF", "is a GGUF file, llama.cpp's format; give the transformers or MLX"),
        (["tiny.gguf"], "", "holds GGUF files"),
        (["tiny.gguf", "config.json"], "", "holds GGUF files"),
    ],
)
def test_an_adapter_and_gguf_are_called_what_they_are(tmp_path, files, given, message):
    for name in files:
        (tmp_path / name).write_text("{}")
    with pytest.raises(Refusal, match=message):
        fetch_model(str(tmp_path / given))


def checkpoint(folder, indexed, present):
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(indexed))}))
    for name in present:
        (folder / name).write_text(name)
    return str(folder)


SHARDS = ["layers-0.safetensors", "outside[1].safetensors"]


@pytest.mark.parametrize(
    ("indexed", "present", "expected"),
    [
        (SHARDS, [*SHARDS, "consolidated.safetensors", "model.fp16.safetensors"], SHARDS),
        (["model-1-of-9.safetensors"], ["model.safetensors"], ["model.safetensors"]),
        (["model-1-of-9.safetensors"], ["model-1-of-2.safetensors"], ["model-1-of-2.safetensors"]),
    ],
    ids=["any names", "converted to one file", "converted to fewer files"],
)
def test_the_index_names_the_weights_unless_it_is_stale(tmp_path, indexed, present, expected):
    first = fetch_model(checkpoint(tmp_path, indexed, present))
    assert [each.name for each in weight_files(first.path)] == expected
    (tmp_path / expected[-1]).write_text("changed")
    assert fetch_model(first.path).revision != first.revision


@pytest.mark.parametrize(
    ("indexed", "message"),
    [(SHARDS, r"lacks outside\[1\].safetensors"), (["../a.safetensors"], "outside the model's"), ([3], "weight_map")],
)
def test_a_bad_index_is_refused(tmp_path, indexed, message):
    with pytest.raises(Refusal, match=message):
        fetch_model(checkpoint(tmp_path, indexed, SHARDS[:1]))


def test_of_a_hub_model_the_indexed_files_are_downloaded_and_no_other_copy(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    (tmp_path / "cache").mkdir()
    checkpoint(tmp_path, SHARDS, [*SHARDS, "consolidated.safetensors", "pytorch_model.bin"])

    def snapshot_download(name, allow_patterns, **_):
        names = [each.name for each in tmp_path.iterdir() if each.is_file()]
        for file in hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            (tmp_path / "cache" / file).write_bytes((tmp_path / file).read_bytes())
        return tmp_path / "cache"

    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    assert sorted(name for name in os.listdir(fetch_model("a/b").path) if not name.endswith(".json")) == SHARDS
