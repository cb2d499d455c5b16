"""Each trial runs in a fork, as in `test_steps.py`, so only pytest and torch are needed."""

import pytest

from tests.support.plain_scripts import run_script

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

PARTS = """
    import torch
    class Model(torch.nn.Module):
        def __init__(self, width=64):
            super().__init__()
            self.embed, self.head = torch.nn.Embedding(16, width), torch.nn.Linear(width, width)
        def forward(self, input_ids, attention_mask):
            return self.head(self.embed(input_ids)).square().mean()
    ids, mask = torch.ones(4, 8, dtype=int, device="cuda"), torch.ones(4, 8, dtype=int, device="cuda")
    mask[:, 6:] = 0
"""
EAGER = """
    model = Model().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    def train():
        loss = model(ids, mask)
        loss.backward()
        optimizer.step()
        return loss
"""
LOOP = "while True: train(); optimizer.zero_grad()"


def logged(record, name):
    return [step["values"][name] for step in record.steps]


@pytest.mark.parametrize(
    ("setting", "is_low"),
    [
        ("torch.backends.fp32_precision = 'tf32'", True),
        ("torch.backends.cuda.matmul.fp32_precision = 'tf32'", True),
        ("torch.backends.cuda.matmul.allow_tf32 = True", True),
        ("torch.backends.fp32_precision = 'ieee'", False),
    ],
)
def test_tf32_is_seen_however_it_was_set(tmp_path, setting, is_low):
    assert bool(run_script(tmp_path, [PARTS, setting, EAGER, LOOP]).all("loss_tolerance")) == is_low


def test_a_replayed_cuda_graph_is_a_step_with_its_own_loss_and_tokens(tmp_path):
    graphed = """
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                optimizer.zero_grad()
                train()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            train()
        for length in range(1, 9):
            mask.copy_(torch.arange(8) < length)
            graph.replay()
    """
    record = run_script(tmp_path, [PARTS, EAGER, graphed], warmup=3)
    assert logged(record, "tokens") == [12, 16, 20]
    losses = logged(record, "loss")
    assert losses[0] > losses[1] > losses[2] > 0
    assert not record.all("doubt")


def test_a_graphed_model_is_counted_once(tmp_path):
    graphed = "model = torch.cuda.make_graphed_callables(model, (ids, mask))"
    assert logged(run_script(tmp_path, [PARTS, EAGER, graphed, LOOP], warmup=3), "tokens") == [24] * 3


def test_counting_tokens_does_not_wait_for_the_device(tmp_path):
    """torch raises at any operator that waits. That is switched off only once a step's clock has stopped."""
    strict = """
        from mlflow_bench.worker.step import Step
        def lenient(original):
            def call(*args):
                torch.cuda.set_sync_debug_mode("default")
                return original(*args)
            return call
        Step._numbers = lenient(Step._numbers)
        from mlflow_bench.worker.devices import TorchCuda
        waits, wait = [], TorchCuda.synchronize
        TorchCuda.synchronize = lambda self: (waits.append(1), lenient(wait)(self))
        train()
        while True:
            waits.clear()
            torch.cuda.set_sync_debug_mode("error")
            model(ids, mask).backward()
            assert not waits
            optimizer.step()
    """
    record = run_script(tmp_path, [PARTS, EAGER, strict], stages=False)
    assert (logged(record, "tokens"), logged(record, "padding_percent")) == ([24] * 3, [25] * 3)


def test_the_profile_charges_a_line_its_kernels_and_its_memory(tmp_path):
    loop = """
        import time
        model = Model(4096).cuda()
        optimizer, ids = torch.optim.SGD(model.parameters()), ids.repeat(256, 1)
        big = torch.ones(8192, 8192, device="cuda")
        while True:
            time.sleep(0.005)
            product = big @ big
            model(ids, None).backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    record = run_script(tmp_path, [PARTS, loop], warmup=2, steps=9, profile=True)
    [event] = record.all("operators")
    profile = event["profile"]
    by_text = {}
    for stack in profile["stacks"]:
        text = "".join(profile["sites"][at]["text"] for at in stack["sites"][-1:])
        by_text[text] = by_text.get(text, 0) + stack["time_ms"]
    print(by_text, event["times_ms"], profile["modules"], profile["stages_mib"])
    assert event["clock"].startswith("GPU")
    # The product is launched in microseconds, and is most of what the GPU does.
    assert max(by_text, key=by_text.get) == "product = big @ big"
    assert by_text["time.sleep(0.005)"] > 0
    assert profile["modules"]["head (Linear), backward"][0] > 0
    held = {profile["sites"][at]["text"]: mib for at, mib in profile["held_mib"]}
    assert held["product = big @ big"] in (256, 512)  # The old product lives until the new one is assigned.


def test_jax_on_a_gpu_is_not_taken_for_the_cpu(tmp_path):
    pytest.importorskip("jax")
    source = """
        import os
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax
        @jax.jit
        def work(x):
            return x @ x
        x = jax.numpy.ones((4096, 4096))
        while True:
            work(x)
    """
    [memory] = run_script(tmp_path, [source], step_at="train:work").all("memory")
    assert memory["device"] == "cuda"
    assert memory["peaks_mib"]["allocated"] >= 128
