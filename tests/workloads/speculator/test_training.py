import math

import pytest

from mlflow_bench import Refusal
from mlflow_bench.workloads.speculator import main

TYPES = ["dflash", "dflash2", "dspark", "eagle3", "mtp", "peagle", "xpress"]


@pytest.fixture
def trainers(monkeypatch):
    """The library's Trainers that the workload has made."""
    made, make = [], main.make_trainer

    def watch(*args):
        made.append(make(*args))
        return made[-1]

    monkeypatch.setattr(main, "make_trainer", watch)
    return made


def test_the_types_below_are_all_that_the_library_registers():
    from speculators.model import SpeculatorModel

    assert sorted(SpeculatorModel.registry) == TYPES


@pytest.mark.parametrize("kind", TYPES)
def test_every_type_learns_its_synthetic_batch(prepared, verifier, mtp_verifier, trainers, kind):
    from speculators.model import SpeculatorModel

    model = mtp_verifier if kind == "mtp" else verifier
    run = prepared(speculator_type=kind, verifier_name_or_path=model).train()

    assert type(trainers[0].model) is SpeculatorModel.registry[kind]
    losses = run.values("loss")
    assert all(map(math.isfinite, losses)) and 0 < losses[-1] < losses[0]
    assert run.values("tokens") == [32] * 4
    for step in run.of("step"):
        assert step["stages"].keys() == {"fetch", "forward", "backward", "optimizer"}
        assert 0 < sum(step["stages"].values()) <= step["time_ms"]
        assert 0 < step["values"]["clip_ms"] < step["stages"]["backward"]


@pytest.mark.parametrize("kind", TYPES)
def test_every_type_trains_on_real_data(prepared, verifier, mtp_verifier, kind):
    model = mtp_verifier if kind == "mtp" else verifier
    run = prepared(speculator_type=kind, verifier_name_or_path=model, text="builtin", settings={"steps": 1}).train()

    # The eagles' shift drops a document's first token.
    assert run.values("tokens") == [31 if "eagle" in kind else 32] * 2
    assert run.values("padding_percent") == [100 / 32 if "eagle" in kind else 0] * 2
    assert all(0 < loss < math.inf for loss in run.values("loss"))
    assert run.params["synthetic"] is False


def test_waiting_for_a_turn_is_in_no_stage(prepared, monkeypatch):
    import time

    run = prepared()
    # Each wait moves the clock that the library and the fetch stage read by an hour.
    clock, ask, waits = time.perf_counter, run.ask, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * len(waits))
    monkeypatch.setattr(run, "ask", lambda question, **fields: waits.append(question) or ask(question))
    run.train()

    assert waits == ["ready", "turn", "turn", "measured"]
    assert all(sum(step["stages"].values()) <= step["time_ms"] for step in run.of("step"))


def test_a_slow_loader_shows_in_fetch(prepared, monkeypatch):
    import time

    from hs_connectors import FileTransfer

    read = FileTransfer.get_cached
    monkeypatch.setattr(FileTransfer, "get_cached", lambda *args: time.sleep(0.05) or read(*args))
    run = prepared(text="builtin").train()

    assert all(50 <= step["stages"]["fetch"] <= step["time_ms"] for step in run.of("step"))


def test_steps_for_energy_go_on_past_the_end_of_the_data(prepared, trainers, monkeypatch):
    # What share of the loop is timed depends on how busy the machine is.
    monkeypatch.setattr("mlflow_bench.worker.paced_loop.MIN_TIMED_SHARE", 0)
    run = prepared(text="builtin", settings={"energy_window_s": 0.3, "steps": 1, "warmup": 0}).train()

    assert len(run.of("step")) == 1
    assert trainers[0].global_step > 1
    assert len(run.of("window")) == 1


def test_flags_reach_the_trainer_and_are_logged(prepared, trainers):
    flags = (
        "--optimizer muon --muon-lr 0.03 --muon-ns-steps 2 --lr 0.002 --weight-decay 0.2 --scheduler-type cosine "
        "--scheduler-warmup-steps 2 --gradient-checkpointing --num-layers 2 --draft-vocab-size 100 --max-anchors 5 "
        "--target-layer-ids 1 3 --speculator-type peagle --hidden-states-dtype bfloat16"
    )
    run = prepared(flags).train()

    [trainer] = trainers
    muon, adamw = (optimizer.param_groups[0] for optimizer in trainer.optimizers)
    assert (muon["initial_lr"], muon["ns_steps"], adamw["initial_lr"], adamw["weight_decay"]) == (0.03, 2, 0.002, 0.2)
    assert [trainer.schedulers[0].lr_lambdas[0](step) for step in range(5)] == pytest.approx([0, 0.5, 1, 0.5, 0])
    model = trainer.model
    assert (len(model.layers), model.lm_head.out_features, model.fc.in_features) == (2, 100, 2 * 64)
    assert model.is_gradient_checkpointing
    assert trainer.config.train_call_kwargs["max_anchors"] == 5
    assert str(trainer.config.hidden_states_dtype) == "torch.bfloat16"
    expected = {"muon_lr": 0.03, "scheduler_type": "cosine", "target_layer_ids": [1, 3], "num_target_layers": 2}
    assert expected.items() <= run.params.items()


def test_the_seed_decides_the_losses(prepared):
    first, again, other = (prepared(settings={"seed": seed}).train().values("loss") for seed in (1, 1, 2))

    assert first == again != other


def test_a_saved_draft_decides_its_own_shape_and_verifier(prepared, trainers, mtp_verifier, tmp_path):
    prepared("--num-layers 2 --target-layer-ids 1 3").train()
    trainers[0].model.save_pretrained(tmp_path / "draft")
    flag = f"--from-pretrained {tmp_path / 'draft'}"

    prepared(flag).train()
    assert (len(trainers[1].model.layers), trainers[1].model.target_layer_ids) == (2, [1, 3])
    with pytest.raises(Refusal, match="--fc-norm has no effect with --from-pretrained"):
        prepared(f"{flag} --fc-norm")
    with pytest.raises(Refusal, match="uses the verifier"):
        prepared(flag, verifier_name_or_path=mtp_verifier)
