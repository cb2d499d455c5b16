import math

import pytest

from mlflow_bench import Refusal
from tests.support.plain_scripts import run_script

pytest.importorskip("torch")

# A batch takes 1 ms to fetch, 10 forward and 100 backward, and an update 1,000. Each pass through a loop is logged.
PARTS = """
    import torch
    torch.set_num_threads(1)

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 1000
        def __getitem__(self, index):
            spend(0.5)
            return torch.arange(8) + index % 5

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = torch.nn.Embedding(16, 4), torch.nn.Linear(4, 16)
        def forward(self, ids):
            spend(10)
            logits = self.head(self.embed(ids))
            if logits.requires_grad:
                logits.register_hook(lambda gradient: spend(100))
            return logits

    class Slow(torch.optim.SGD):
        def step(self, closure=None):
            spend(1000)
            return super().step(closure)

    def loss_of(ids):
        loss = torch.nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
        print(loss.item(), file=log, flush=True)
        return loss

    model, loader, log = Model(), torch.utils.data.DataLoader(Data(), batch_size=2), open("losses", "w")
"""
LOOP = """
    for ids in loader:
        loss_of(ids).backward()
        optimizer.step()
        optimizer.zero_grad()
"""
ONE = "optimizer = Slow(model.parameters())"
TWO = "first, second = Slow(model.embed.parameters()), Slow(model.head.parameters())"
STAGES = {"fetch": 1, "forward": 10, "backward": 100, "optimizer": 1000}


def printed_losses(folder):
    return [float(line) for line in (folder / "losses").read_text().split()]


def stages(record):
    return [step.get("stages") for step in record.steps]


def logged(record, name):
    return [step.get("values", {}).get(name) for step in record.steps]


def warnings(record):
    return " ".join(each["message"] for each in record.all("warning"))


def doubts(record):
    return " ".join(each["reason"] for each in record.all("doubt"))


def warm_up_steps(record):
    return len(record.all("step")) - len(record.steps)


def test_gradient_accumulation(tmp_path):
    loop = """
        for number, ids in enumerate(loader, 1):
            (loss_of(ids) / 2).backward()
            if number % 2 == 0:
                optimizer.step()
                spend(0.25)
    """
    record = run_script(tmp_path, [PARTS, ONE, loop])
    assert stages(record) == [{"fetch": 2, "forward": 20, "backward": 200, "optimizer": 1000}] * 3
    assert [step["time_ms"] for step in record.steps] == [1222.25] * 3
    assert logged(record, "tokens") == [32] * 3
    losses = printed_losses(tmp_path)
    assert len(losses) == 8
    assert logged(record, "loss") == pytest.approx([sum(losses[at : at + 2]) / 2 for at in (2, 4, 6)])
    assert logged(record, "samples") == [4] * 3
    assert logged(record, "padding_percent") == [None] * 3
    assert [step["other_ms"] for step in record.steps] == [0.25] * 3
    assert record.values["first_step_s"] > 0
    assert not warnings(record) + doubts(record)


@pytest.mark.parametrize(
    ("body", "passes"),
    [
        ("loss_of(ids).backward(); first.step(); second.step()", 1),
        ("loss_of(ids).backward(); first.step(); loss_of(ids).backward(); second.step()", 2),
    ],
    ids=["one loss", "a loss each"],
)
def test_two_optimizers_make_one_step(tmp_path, body, passes):
    record = run_script(tmp_path, [PARTS, TWO, f"for ids in loader: {body}"])
    assert stages(record) == [{"fetch": 1, "forward": 10 * passes, "backward": 100 * passes, "optimizer": 2000}] * 3
    assert len(printed_losses(tmp_path)) == 4 * passes


WRAPPER = """
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(model.parameters(), {})
            self.inner = inner
        def step(self):
            self.inner.step()
    optimizer = Wrapper(Slow(model.parameters()))
"""
CLOSURE = "for ids in loader: optimizer.step(lambda: loss_of(ids).backward())"


@pytest.mark.parametrize(
    ("source", "passes"),
    [
        ([WRAPPER, LOOP], 4),
        ([ONE, CLOSURE], 4),
        (["unused = Slow(model.parameters())", ONE, LOOP], 5),
    ],
    ids=["wrapped", "closure", "one is never used"],
)
def test_other_ways_to_update(tmp_path, source, passes):
    record = run_script(tmp_path, [PARTS, *source])
    assert stages(record) == [STAGES] * 3
    assert len(printed_losses(tmp_path)) == passes


def test_a_step_that_the_scaler_skips_counts_and_the_loss_is_not_scaled(tmp_path):
    loop = """
        scaler = torch.amp.GradScaler("cpu")
        for number, ids in enumerate(loader):
            scaler.scale(loss_of(ids)).backward()
            if number == 2:
                model.head.bias.grad.fill_(float("inf"))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    """
    record = run_script(tmp_path, [PARTS, ONE, loop])
    assert [each["optimizer"] for each in stages(record)] == [1000, 0, 1000]
    assert logged(record, "loss") == pytest.approx(printed_losses(tmp_path)[1:])
    assert "skipped its update" in doubts(record)


@pytest.mark.parametrize(("overflows", "warm_up", "doubted"), [((0, 1), 3, False), ((2,), 1, True)])
def test_a_fused_optimizer_s_skipped_updates_are_seen(tmp_path, overflows, warm_up, doubted):
    loop = f"""
        scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.Adam(model.parameters(), fused=True)
        for number, ids in enumerate(loader):
            scaler.scale(loss_of(ids) * (1e38 if number in {overflows} else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    """
    record = run_script(tmp_path, [PARTS, loop])
    assert (warm_up_steps(record), bool(doubts(record))) == (warm_up, doubted)


def test_the_work_of_a_closure_is_not_the_optimizer_s(tmp_path):
    loop = "for ids in loader: optimizer.step(closure=lambda: (spend(7), loss_of(ids).backward(), spend(2)))"
    record = run_script(tmp_path, [PARTS, ONE, loop])
    assert [(step["stages"], step["other_ms"]) for step in record.steps] == [(STAGES, 9)] * 3


@pytest.mark.parametrize("warmup", [0, 1])
def test_an_update_for_each_parameter_group_is_one_step_as_in_zero(tmp_path, warmup):
    loop = """
        optimizer = Slow([{"params": [each]} for each in model.parameters()])
        groups = optimizer.param_groups
        for ids in loader:
            loss_of(ids).backward()
            for group in groups:
                optimizer.param_groups = [group]
                optimizer.step()
    """
    record = run_script(tmp_path, [PARTS, loop], warmup=warmup)
    assert stages(record) == [STAGES | {"optimizer": 3000}] * 3
    assert logged(record, "tokens") == [16] * 3


PROBES = """
    def fit(steps, extra_ms):
        optimizer = Slow(model.parameters())
        for _, ids in zip(range(steps), loader):
            spend(extra_ms)
            loss_of(ids).backward()
            optimizer.step()
"""


@pytest.mark.parametrize(
    "probing",
    [
        "for _ in range(4): fit(1, 0)",
        "for _ in range(4): fit(2, 0)",
        "exec('fit(9, 0)', {'fit': fit, '__name__': 'lightning.pytorch.tuner.lr_finder'})",
    ],
    ids=["shorter than the warm-up", "as long as it", "by Lightning"],
)
def test_a_tuner_s_probes_are_warm_up(tmp_path, probing):
    record = run_script(tmp_path, [PARTS, PROBES, probing, "fit(99, 5)"], warmup=2)
    assert [step["time_ms"] for step in record.steps] == [1116] * 3
    assert not doubts(record)


@pytest.mark.parametrize("loop", [LOOP, CLOSURE], ids=["plain", "closure"])
def test_training_goes_on_after_an_update_ran_out_of_memory(tmp_path, loop):
    failing = """
        def too_large():
            raise MemoryError
        try:
            optimizer.step(too_large)
        except MemoryError:
            pass
    """
    assert stages(run_script(tmp_path, [PARTS, ONE, failing, loop])) == [STAGES] * 3


def test_probes_that_reach_the_measured_steps_put_them_in_doubt(tmp_path):
    assert "another optimizer took over" in doubts(run_script(tmp_path, [PARTS, PROBES, "fit(3, 0); fit(99, 5)"]))


def test_batches_that_were_prefetched_in_the_first_step_are_not_measured(tmp_path):
    loop = """
        import multiprocessing, time
        permits = multiprocessing.get_context("fork").Semaphore(7)
        class Rationed(Data):
            def __getitem__(self, index):
                permits.acquire(timeout=5)
                return torch.arange(8)
        options = dict(num_workers=1, prefetch_factor=6, multiprocessing_context="fork")
        batches = iter(torch.utils.data.DataLoader(Rationed(), **options))
        for number in range(99):
            if number >= 7:
                permits.release()
            ids = next(batches)
            while not number and batches._data_queue.qsize() < 6:
                time.sleep(0.01)
            loss_of(ids).backward()
            if number == 9:
                permits.release(), permits.release()
            optimizer.step()
    """
    assert warm_up_steps(run_script(tmp_path, [PARTS, ONE, loop], warmup=2)) >= 7


@pytest.mark.parametrize(
    ("signature", "call", "tokens"),
    [
        ("input_ids, attention_mask", "input_ids=ids, attention_mask=real.long()", 6),
        ("input_ids, attention_mask", "ids, real", 6),
        ("input_ids, src_key_padding_mask", "ids, src_key_padding_mask=~real", 6),
        ("input_ids", "ids * real", 6),
    ],
)
def test_tokens_leave_out_padding(tmp_path, signature, call, tokens):
    source = f"""
        import torch
        class Net(torch.nn.Embedding):
            def forward(self, {signature}):
                return super().forward(input_ids).sum()
        net, ids = Net(4, 4, padding_idx=0), torch.ones(2, 12, dtype=int)
        optimizer, real = torch.optim.SGD(net.parameters()), torch.arange(12) < torch.tensor([[2], [4]])
        while True:
            net({call}).backward()
            optimizer.step()
    """
    record = run_script(tmp_path, [source], steps=1)
    assert [logged(record, name) for name in ("tokens", "padding_percent", "samples")] == [[tokens], [75], [2]]


@pytest.mark.parametrize(
    ("net", "batches", "samples"),
    [
        ("Conv2d(3, 1, 1)", "[ones(5, 3, 2, 2)] * 9", [5, 5, 5]),
        ("Conv2d(3, 1, 1)", "[*DataLoader(ones(8, 3, 2, 2), 5)] * 9", [3, 5, 3]),
        ("Linear(2, 1)", "DataLoader(ones(12, 7, 2), 3, collate_fn=lambda rows: torch.cat(rows))", [3, 3, 3]),
        ("TransformerEncoderLayer(2, 1, 2)", "[ones(7, 5, 2)] * 9", [None] * 3),
    ],
    ids=["images", "a smaller last batch", "rows that are joined", "time first"],
)
def test_samples_of_any_model(tmp_path, net, batches, samples):
    source = f"""
        import torch
        from torch import ones
        from torch.utils.data import DataLoader
        net = torch.nn.{net}
        optimizer = torch.optim.SGD(net.parameters())
        for batch in {batches}:
            net(batch).sum().backward()
            optimizer.step()
    """
    assert logged(run_script(tmp_path, [source]), "samples") == samples


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_low_precision_inside_the_model_widens_the_tolerance(tmp_path, dtype):
    cast = f"""
        torch.backends.fp32_precision = "tf32"
        model.head.register_forward_hook(lambda module, args, output: output.to(torch.{dtype}).float())
    """
    assert len(run_script(tmp_path, [PARTS, cast, ONE, LOOP]).all("loss_tolerance")) == (dtype == "bfloat16")


@pytest.mark.parametrize("made", ["script(net)", "trace(net, torch.ones(2, 8, dtype=int))"])
def test_a_torchscript_model(tmp_path, made):
    scripted = f"""
        net = torch.nn.Sequential(model.embed, model.head)
        model = torch.jit.{made}
    """
    record = run_script(tmp_path, [PARTS, scripted, ONE, LOOP])
    assert [set(each) for each in stages(record)] == [set(STAGES)] * 3
    assert logged(record, "tokens") == [16] * 3


@pytest.mark.parametrize("returned", ["{'loss': [arrays[-1]]}", "None"])
def test_a_step_of_jax_ends_when_its_work_does(tmp_path, returned):
    (tmp_path / "jax.py").write_text(
        "arrays = []\n"
        "live_arrays = lambda: arrays\n"
        "class Array:\n    block_until_ready = lambda self: spend(50)\n"
        "def block_until_ready(tree):\n    assert tree\n    arrays.pop().block_until_ready()\n"
    )
    source = f"from jax import *\ndef work():\n    arrays.append(Array())\n    return {returned}\nwhile True: work()"
    assert [step["time_ms"] for step in run_script(tmp_path, [source], step_at="train:work").steps] == [50] * 3


def test_checkpointing_recomputes_in_the_backward_stage(tmp_path):
    loop = """
        from torch.utils.checkpoint import checkpoint
        class Outer(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.inner, self.one = model, torch.ones(1, requires_grad=True)
            def forward(self, ids):
                return checkpoint(lambda one: self.inner(ids) * one, self.one, use_reentrant=True).sum()
        outer = Outer()
        for ids in loader:
            loss = outer(ids)
            spend(0.25)
            loss.backward()
            optimizer.step()
    """
    assert stages(run_script(tmp_path, [PARTS, ONE, loop])) == [STAGES | {"backward": 110}] * 3


@pytest.mark.parametrize(
    ("compiled", "seen"),
    [
        ("forward = torch.compile(net, backend=count, fullgraph=True)", {"forward"}),
        ("forward = torch.compile(lambda ids: net(ids), backend=count, fullgraph=True)", set()),
        ("net.compile(backend=count, fullgraph=True); forward = net", set()),
    ],
    ids=["module", "function", "in place"],
)
def test_compiled_code_is_one_graph_compiled_once(tmp_path, compiled, seen):
    before = """
        import torch
        def count(graph, inputs):
            print("compiled", file=open("graphs", "a"))
            return graph
        class Net(torch.nn.Sequential):
            def forward(self, ids):
                return self[1](self[0](ids))
        net, criterion = Net(torch.nn.Embedding(16, 4), torch.nn.Linear(4, 4)), torch.nn.MSELoss()
        optimizer = torch.optim.AdamW(net.parameters())
        update = torch.compile(lambda: optimizer.step(), backend="eager")
    """
    loop = """
        while True:
            criterion(forward(torch.ones(2, 8, dtype=int)), torch.zeros(2, 8, 4)).backward()
            update()
    """
    record = run_script(tmp_path, [before, compiled, loop])
    assert [set(each) for each in stages(record)] == [{"backward", "optimizer", *seen}] * 3
    assert logged(record, "tokens") == [16 if seen else None] * 3
    assert (tmp_path / "graphs").read_text() == "compiled\n"


def test_the_profiler_does_not_make_compiled_code_compile_again(tmp_path):
    compiled = """
        def count(graph, inputs):
            print("compiled", file=open("graphs", "a"))
            return graph
        model = torch.compile(torch.nn.Sequential(model.embed, model.head), backend=count, fullgraph=True)
    """
    [event] = run_script(tmp_path, [PARTS, compiled, ONE, LOOP], profile=True).all("operators")
    assert event["profile"]["operator_calls"]["aten::addmm"] == 1
    assert (tmp_path / "graphs").read_text() == "compiled\n"


def test_an_evaluation_is_in_its_step_and_in_no_stage(tmp_path):
    loop = """
        for number, ids in enumerate(loader):
            if number == 2:
                with torch.no_grad():
                    model(next(iter(loader)))
            loss_of(ids).backward()
            optimizer.step()
    """
    record = run_script(tmp_path, [PARTS, ONE, loop])
    assert stages(record) == [STAGES] * 3
    assert [step["time_ms"] for step in record.steps] == [1111, 1122, 1111]
    assert logged(record, "tokens") == [16] * 3
    assert "as an evaluation does" in warnings(record)


def test_tokens_that_are_not_clear_are_absent_unless_given(tmp_path):
    loop = "for n, ids in enumerate(loader): sum(loss_of(ids) for _ in range({})).backward(); optimizer.step()"
    assert logged(run_script(tmp_path, [PARTS, ONE, loop.format(2)]), "tokens") == [None] * 3
    assert logged(run_script(tmp_path, [PARTS, ONE, loop.format(2)], tokens_per_step=7), "tokens") == [7] * 3
    assert math.isnan(logged(run_script(tmp_path, [PARTS, ONE, loop.format("1 + (n == 3)")]), "tokens")[-1])


def test_with_no_warm_up_the_first_update_starts_the_clock(tmp_path):
    record = run_script(tmp_path, [PARTS, ONE, LOOP], warmup=0, stages=False)
    assert [(step["time_ms"], step["values"]["tokens"]) for step in record.steps] == [(1111, 16)] * 3
    assert not any(stages(record))


def test_a_transformers_trainer(tmp_path):
    pytest.importorskip("accelerate")
    trainer = """
        from transformers import Trainer, TrainingArguments
        class Scored(Model):
            def forward(self, input_ids, labels):
                return {"loss": super().forward(input_ids).square().mean()}
        model = Scored()
        settings = TrainingArguments(
            "out", per_device_train_batch_size=2, gradient_accumulation_steps=3, max_steps=4, use_cpu=True
        )
        collate = lambda rows: {"input_ids": torch.stack(rows), "labels": torch.stack(rows)}
        Trainer(model, settings, collate, Data(), optimizer_cls_and_kwargs=(Slow, {"lr": 0.1})).train()
    """
    record = run_script(tmp_path, [PARTS, trainer])
    assert stages(record) == [{"fetch": 3, "forward": 30, "backward": 300, "optimizer": 1000}] * 3
    assert logged(record, "tokens") == [48] * 3


@pytest.mark.parametrize(
    ("step_at", "call"),
    [
        ("train:work", "work()"),
        ("__main__:cached", "cached()"),
        ("train.py:outer.inner", "inner()"),
        ("helper:Loop.advance", "Loop.advance()"),
        ("math:sqrt", "sqrt(4)"),
    ],
)
def test_step_at(tmp_path, step_at, call):
    (tmp_path / "helper.py").write_text("class Loop:\n    @staticmethod\n    def advance():\n        pass\n")
    source = f"""
        import functools
        from math import sqrt
        from helper import Loop
        def work():
            pass
        def cached():
            pass
        if True:
            cached = functools.cache(cached)  # Its body runs once, as under a compiler.
        def outer():
            def inner():
                pass
            for number in range(4):
                spend(number)
                {call}
        outer()
    """
    assert [step["time_ms"] for step in run_script(tmp_path, [source], step_at=step_at).steps] == [1, 2, 3]


def test_step_at_keeps_the_stages_of_torch(tmp_path):
    loop = """
        def body(ids):
            for _ in range(2):
                loss_of(ids).backward()
                optimizer.step()
        for ids in loader:
            body(ids)
    """
    record = run_script(tmp_path, [PARTS, ONE, loop], step_at="train:body")
    assert stages(record) == [{"fetch": 1, "forward": 20, "backward": 200, "optimizer": 2000}] * 3


@pytest.mark.parametrize(
    ("source", "params", "message"),
    [
        ([PARTS, ONE, "loader = [next(iter(loader))] * 3", LOOP], {}, r"ended after 3 steps, .* 1 warm-up \+ 3"),
        (["import sys; print('all done', file=sys.stderr)"], {}, "took no step.*step_at"),
        (["import sys; sys.exit('no data')"], {}, "exited with 'no data'"),
        (["def f(): pass"], {"step_at": "train:f"}, "never called f"),
        (["def f(): pass"], {"step_at": "other:f"}, "never imported other"),
        (["def f(): pass"], {"step_at": "train:g"}, "names g, which train.py does not define"),
        (["import json"], {"step_at": "json:g"}, "names g, which json does not define"),
        ([], {"module": "absent.train"}, "has no module absent.train"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_script_that_falls_short_fails_with_the_reason(tmp_path, source, params, message):
    with pytest.raises(Refusal, match=message):
        run_script(tmp_path, source, **params)
