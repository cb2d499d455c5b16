import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mlflow_bench import Refusal
from tests.support.models import tiny_model


@pytest.fixture
def data(prepared, tmp_path):
    """Four training rows of 32 tokens and one for validation."""
    prepared(text="builtin", data_path=str(tmp_path / "data"))
    return tmp_path / "data"


def states(data, row):
    return data / "hidden_states" / f"hs_{row}.safetensors"


def rewrite(path, change):
    from safetensors.torch import load_file, save_file

    save_file(change({name: each.clone() for name, each in load_file(path).items()}), path)


def test_written_states_are_the_verifiers(data, verifier):
    import torch
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    saved = load_file(states(data, 1))
    model = AutoModelForCausalLM.from_pretrained(verifier)
    outputs = []
    for layer in model.model.layers:
        layer.register_forward_hook(lambda module, inputs, output: outputs.append(output[0]))
    with torch.no_grad():
        model(saved["token_ids"][None])

    # Layer id n is what enters layer n, and the last slot is what enters the final norm.
    torch.testing.assert_close(saved["hidden_states"], torch.stack([outputs[n - 1] for n in (2, 4, 5, 8)], dim=1))


def test_a_kept_dataset_trains_like_its_text(prepared, data):
    before = sorted(data.rglob("*"))
    kept = prepared(data_path=str(data), draft_vocab_size=64).train()
    fresh = prepared(text="builtin", draft_vocab_size=64).train()

    assert kept.values("loss") == fresh.values("loss")
    assert kept.facts["data_digest"] == fresh.facts["data_digest"]
    assert (kept.params["on_missing"], fresh.params["data_path"]) == ("raise", None)
    assert sorted(data.rglob("*")) == before


def test_other_text_has_another_digest(prepared, data, tmp_path):
    (tmp_path / "mine.txt").write_text("Words of my own. " * 100)

    assert (
        prepared(text=str(tmp_path / "mine.txt")).facts["data_digest"] != prepared(text="builtin").facts["data_digest"]
    )


def test_a_tokenizer_beyond_the_verifier_s_vocabulary_is_refused(prepared, tmp_path):
    small = tiny_model(tmp_path / "small", num_hidden_layers=8, vocab_size=100)
    with pytest.raises(Refusal, match="the model has only 100"):
        prepared(text="builtin", verifier_name_or_path=str(small), draft_vocab_size=64)


def test_text_overwrites_nothing(prepared, data):
    written = states(data, 0).stat().st_mtime_ns
    prepared(text="builtin", data_path=str(data))
    with pytest.raises(Refusal, match="holds something else"):
        prepared(text="builtin", data_path=str(data), total_seq_len=16)

    assert states(data, 0).stat().st_mtime_ns == written


def test_too_much_text_is_refused(prepared):
    with pytest.raises(Refusal, match="over the limit of 20"):
        prepared(text="builtin", settings={"steps": 1_000_000})


def test_too_little_data_is_refused_unless_it_may_repeat(prepared, data):
    with pytest.raises(Refusal, match=r"give a rank 4 batches of 32 tokens, and warmup \+ steps is 5"):
        prepared(data_path=str(data), settings={"steps": 4})
    with pytest.raises(Refusal, match="give a rank 2 batches"):
        prepared(data_path=str(data), settings={"nproc": 2})

    assert len(prepared("--epochs 2", data_path=str(data), settings={"steps": 4}).train().of("step")) == 5


def test_data_for_another_draft_is_refused(prepared, data):
    with pytest.raises(Refusal, match=r"shape \[32, 4, 64\], and this draft needs \[tokens, 3, 64\]"):
        prepared("--target-layer-ids 1 2", data_path=str(data))


def test_missing_and_broken_files_are_refused(prepared, data):
    (data / "token_freq.pt").unlink()
    with pytest.raises(Refusal, match="needs token counts"):
        prepared(data_path=str(data), draft_vocab_size=64)
    states(data, 2).write_text("not tensors")
    with pytest.raises(Refusal, match=r"cannot read hidden states from .*hs_2"):
        prepared(data_path=str(data))
    states(data, 2).unlink()
    with pytest.raises(Refusal, match=r"hs_2\.safetensors is missing"):
        prepared("--on-missing skip", data_path=str(data))
    with pytest.raises(Refusal, match="cannot read the dataset"):
        prepared(data_path=str(data / "hidden_states"))


def test_a_dropped_record_fails_the_trial_before_its_step_is_timed(prepared, data):
    rewrite(states(data, 2), lambda saved: saved | {"token_ids": saved["token_ids"] + 1})
    # Two rows fill a batch, so the batch that loses one still has tokens.
    run = prepared(data_path=str(data), total_seq_len=64, settings={"steps": 1})

    with pytest.raises(Refusal, match="dropped 1 of a batch's records"), pytest.warns(match="Loaded token ids"):
        run.train()
    assert set(run.values("tokens")) <= {62}


def test_a_batch_with_nothing_to_learn_fails_the_trial(prepared, data, tmp_path):
    import datasets

    masked = datasets.load_from_disk(data).map(lambda row: {"loss_mask": [False] * 32}, keep_in_memory=True)
    masked.save_to_disk(tmp_path / "masked")
    run = prepared(f"--hidden-states-path {data / 'hidden_states'}", data_path=str(tmp_path / "masked"))

    with pytest.raises(Refusal, match="none that counts in the loss"):
        run.train()
    assert not run.of("step")


def test_quantized_states_need_the_fp8_backend(prepared, data):
    from hs_connectors.fp8_utils import SCALES_KEY, quantize_tensor_to_fp8

    def quantize(saved):
        return saved | dict(
            zip(["hidden_states", SCALES_KEY], quantize_tensor_to_fp8(saved["hidden_states"]), strict=True)
        )

    exact = prepared(data_path=str(data)).train().values("loss")
    for row in range(5):
        rewrite(states(data, row), quantize)

    with pytest.raises(Refusal, match="add --hidden-states-backend fp8"):
        prepared(data_path=str(data))
    rounded = prepared("--hidden-states-backend fp8", data_path=str(data)).train().values("loss")
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.05)


@pytest.fixture
def vllm(data, verifier, tmp_path, monkeypatch):
    """Serves, as vLLM does, the states that the dataset's own files held."""
    from safetensors.torch import load_file

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer({"data": [{"id": verifier}]})

        def do_POST(self):
            prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
            [path] = [p for p in (tmp_path / "served").iterdir() if load_file(p)["token_ids"].tolist() == prompt]
            choice = {"prompt_token_ids": prompt if server.healthy else []}
            self.answer({"choices": [choice], "kv_transfer_params": {"hidden_states_path": str(path)}})

        def answer(self, content):
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.healthy = True
        server.flags = f"--vllm-endpoint http://127.0.0.1:{server.server_port}/v1 --max-retries 0"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_named_server_generates_what_is_missing(prepared, data, vllm, tmp_path):
    from_files = prepared(data_path=str(data)).train()
    (data / "hidden_states").rename(tmp_path / "served")
    served = prepared(vllm.flags, data_path=str(data)).train()

    assert served.values("loss") == from_files.values("loss")
    assert served.params["on_missing"] == "generate"


def test_a_failing_server_fails_the_trial(prepared, data, vllm, tmp_path):
    (data / "hidden_states").rename(tmp_path / "served")
    vllm.healthy = False
    run = prepared(vllm.flags, data_path=str(data))

    with pytest.raises(Refusal, match=r"dropped 1 .*Prompt token IDs mismatch"):
        run.train()
    assert not run.of("step")
