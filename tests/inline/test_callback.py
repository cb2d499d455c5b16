"""The callback under a real Trainer."""

import time
from types import SimpleNamespace

import pytest

import mlflow_bench
from mlflow_bench.worker import step
from tests.support.models import tiny_model
from tests.support.scripts import local_results, python

pytest.importorskip("accelerate")
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

HOUR_MS = 3_600_000
SCRIPT = """
    import sys, torch, transformers
    from transformers.integrations import MLflowCallback
    from mlflow_bench import BenchCallback

    def train(*callbacks):
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(512, (8, 8))]
        args = transformers.TrainingArguments(
            "out", max_steps=4, logging_steps=1, per_device_train_batch_size=2, use_cpu=True, save_strategy="no"
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
        transformers.Trainer(model, args, train_dataset=rows, callbacks=list(callbacks)).train()

    class Breaks(transformers.TrainerCallback):
        def on_log(self, args, state, control, **kwargs):
            if state.global_step == 3:
                raise ValueError("theirs")

    kept = [MLflowCallback(), MLflowCallback()]
    train(BenchCallback(warmup=1), kept[0])
    train(kept[1], BenchCallback(warmup=1))
    train(BenchCallback(warmup=1, offline=True), Breaks())
"""


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


def rows(count):
    """Of 8 tokens, 2 of them padding."""
    ids = torch.randint(3, 512, (count, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row, "attention_mask": torch.tensor([1] * 6 + [0] * 2)} for row in ids]


def trainer(checkpoint, callbacks, data=None, kind=transformers.Trainer, **arguments):
    defaults = {"per_device_train_batch_size": 2, "logging_steps": 1, "save_strategy": "no", "num_train_epochs": 2}
    args = transformers.TrainingArguments("out", use_cpu=True, disable_tqdm=True, **defaults | arguments)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    return kind(model, args, train_dataset=data or rows(10), eval_dataset=rows(2), callbacks=callbacks)


def callback(**options):
    return mlflow_bench.BenchCallback(**{"offline": True, "warmup": 1} | options)


def losses(trained):
    return [each["loss"] for each in trained.state.log_history if "loss" in each]


def test_a_step_is_an_optimizer_step_and_training_is_unchanged(checkpoint):
    ours = callback()
    measured, plain = (trainer(checkpoint, each, gradient_accumulation_steps=2) for each in ([ours], []))
    measured.train()
    plain.train()
    variant = ours.result.variant()
    steps = variant.rounds[0].steps
    assert losses(measured) == losses(plain)
    assert steps["loss"] == pytest.approx(losses(plain)[1:])
    # Five batches an epoch: two steps of two, and one of one.
    assert steps["tokens"] == [24, 12, 24, 24, 12]
    assert (steps["samples"], steps["padding_percent"]) == ([4, 2, 4, 4, 2], [25] * 5)
    assert variant.stages == ["fetch", "forward_backward", "optimizer"]
    assert {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}.items() <= variant.params.items()
    assert not {"training_step", "get_batch_samples"} & set(vars(measured))


def test_only_fetching_and_training_are_step_time(checkpoint, monkeypatch):
    """The clock jumps by an hour in every fetch, and in everything between steps."""
    hours = 0

    def jump(*args, **kwargs):
        nonlocal hours
        hours += 1

    class Slow(transformers.TrainerCallback):
        on_step_end = on_log = on_save = on_evaluate = on_prediction_step = on_epoch_begin = on_epoch_end = jump

    class SlowToFetch(transformers.Trainer):
        def get_batch_samples(self, *args):
            jump()
            return super().get_batch_samples(*args)

    monkeypatch.setattr(step, "perf_counter_ns", lambda: time.perf_counter_ns() + hours * HOUR_MS * 10**6)
    ours = callback(warmup=0)
    every = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 3}
    trainer(checkpoint, [Slow(), ours, Slow()], rows(6), SlowToFetch, **every).train()
    steps = ours.result.variant().rounds[0].steps
    assert [ms // HOUR_MS for ms in steps["time_ms"]] == [ms // HOUR_MS for ms in steps["fetch_ms"]] == [1] * 6


def test_data_that_ends_within_a_step(checkpoint):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows(8))

    ours = callback(warmup=0)
    trainer(checkpoint, [ours], Stream(), max_steps=5, gradient_accumulation_steps=2).train()
    assert ours.result.variant().rounds[0].steps["tokens"] == [24] * 5
    assert not any("began before" in each for each in ours.result.variant().warnings)


def test_an_exception_in_a_step_ends_the_run_and_the_next_train_is_a_new_one(checkpoint):
    class Breaks(transformers.Trainer):
        breaking = True

        def compute_loss(self, *args, **kwargs):
            if self.breaking and self.state.global_step == 3:
                raise MemoryError("theirs")
            return super().compute_loss(*args, **kwargs)

    ours = callback()
    trained = trainer(checkpoint, [ours], kind=Breaks)
    with pytest.raises(MemoryError):
        trained.train()
    failed = ours.result
    assert (failed.status, len(failed.to_frame("steps"))) == ("failed", 2)
    trained.breaking = False
    trained.train()
    assert ours.result.passed and ours.result.id != failed.id and len(ours.result.to_frame("steps")) == 9


def test_a_trainer_with_a_loop_of_its_own_gets_step_times():
    ours, args = callback(), SimpleNamespace()
    ours.on_train_begin(args, None, None)
    for _ in range(3):
        ours.on_step_begin(args, None, None)
        ours.on_step_end(args, None, None)
    ours.on_train_end(args, None, None)
    assert list(ours.result.to_frame("steps")["step"]) == [0, 1]
    assert "loop of its own" in ours.result.variant().warnings[0]


def test_beside_the_mlflow_callback_in_either_order(bench, checkpoint):
    python(bench, bench.write("train.py", SCRIPT), checkpoint, code=1)
    *results, crashed = local_results(bench)
    client = bench.client()
    assert len(client.search_runs(["0"])) == 2 * len(results) == 4
    for result in results:
        assert client.get_run(result.run_id).info.status == "FINISHED"
        theirs = sorted(client.get_metric_history(result.run_id, "loss"), key=lambda each: each.step)
        ours = client.get_metric_history(result.variant().run_id, "step/loss")
        assert [each.value for each in ours] == pytest.approx([each.value for each in theirs[1:]])
        assert len(client.get_metric_history(result.variant().run_id, "step/time_ms")) == 3
    assert (crashed.variant().reason, len(crashed.to_frame("steps"))) == ("ValueError: theirs", 2)
