import random
import shlex

import pytest

from mlflow_bench import Refusal
from mlflow_bench.workloads.speculator.config import Config, translate
from mlflow_bench.workloads.speculator.flags import _IN_A_CHECKPOINT, _LOADER, _TYPES_USING, refuse_idle_flags

UNUSED_PORT = "http://127.0.0.1:1/v1"


def test_defaults_are_logged_as_they_took_effect(prepared):
    params = prepared().params

    expected = {
        "speculator_type": "eagle3",
        "optimizer": "adamw",
        "hidden_states_dtype": "float32",
        "draft_vocab_size": 512,
        "target_layer_ids": [2, 4, 5],
        "hidden_size": 64,
        "synthetic": True,
        "max_anchors": None,
        "data_path": None,
    }
    assert expected.items() <= params.items()
    assert not params.keys() & {"muon_lr", "vllm_endpoint", "save_path", "block_size"}


def test_every_flag_is_logged_or_refused(prepared):
    """Each flag is given at the value that it has anyway, so that nothing but its being given matters."""
    from types import SimpleNamespace

    from mlflow_bench.workloads.speculator.flags import Flags

    run = prepared()
    values = run.of("share")[0]["values"]["args"]
    unlogged = {name for name, value in values.items() if value not in (None, "") and run.params.get(name) is None}
    assert {"save_path", "muon_lr", "num_workers"} < unlogged
    for name in unlogged - {"seed"}:
        flags = Flags(values | {"draft_vocab_size": None}, {name: values[name]}, synthetic=True, on_cpu=True)
        with pytest.raises(Refusal, match="has no effect"):
            refuse_idle_flags([(SimpleNamespace(), flags)])


def test_the_tables_name_only_flags_that_exist():
    from speculators.train.config.schema import CONFIG_DESTS

    named = {name for names, _ in _TYPES_USING for name in names}
    assert named | {*_IN_A_CHECKPOINT, *_LOADER, *Config().flags} <= CONFIG_DESTS


@pytest.mark.parametrize(
    ("flags", "params", "message"),
    [
        ("--no-such-flag 1", {}, "unrecognized arguments: --no-such-flag"),
        ("--lr fast", {}, "--lr: invalid float"),
        ("--lr nan", {}, "--lr must be 0 or more"),
        ("--ttt-steps 0", {}, "--ttt-steps must be 1 or more"),
        ("--help", {}, "starts no benchmark"),
        ("--dump-config", {}, "starts no benchmark"),
        ("--hidden-states-dtype float16", {}, "--hidden-states-dtype .* not supported"),
        ("--hidden-states-dtype int8", {}, "must be bfloat16 or float32"),
        ("--speculator-type medusa", {}, "unknown speculator_type 'medusa'; choose from dflash"),
        ("--speculator-type mtp", {}, "cannot build mtp .* Unsupported MTP model type"),
        ("--target-layer-ids 1 99", {}, "cannot build eagle3"),
        ("--draft-vocab-size 9999", {}, "cannot build eagle3"),
        ("--total-seq-len 64", {}, "total_seq_len=32 contradicts"),
        ("--seed 7", {}, "contradicts the setting seed"),
        ("--max-steps 9", {}, r"contradicts the settings warmup \+ steps, which makes it 4"),
        ("--log-freq 10", {}, "contradicts timing every step"),
        ("--fsdp-shard", {}, "one rank would shard nothing"),
        ("--gradient-checkpointing", {}, "eagle3 does not support gradient_checkpointing"),
        ("--draft-attn-impl simple_flex_attention", {}, "needs a CUDA GPU"),
        ("--loss-implementation fused", {}, "needs a CUDA GPU"),
        ("--logger wandb", {}, "--logger has no effect in a benchmark"),
        ("--save-path out", {}, "--save-path has no effect in a benchmark"),
        ("--muon-lr 0.1", {}, "no effect without --optimizer muon"),
        ("--block-size 4", {}, "no effect on eagle3"),
        ("", {"speculator_type": "dflash", "ttt_steps": 2}, "--ttt-steps has no effect on dflash"),
        ("--num-workers 2", {}, "no effect on synthetic data"),
        ("--data-path out", {"synthetic": True}, "--data-path has no effect on synthetic data"),
        ("", {"documents": 5}, "must divide into documents=5"),
        ("--data-path out", {"documents": 2}, "documents has no effect on a dataset"),
        ("--data-path no-such-folder", {}, "no-such-folder does not exist"),
        ("--data-path out --on-missing generate", {}, "name it with --vllm-endpoint"),
        (f"--data-path out --hidden-states-backend mooncake --vllm-endpoint {UNUSED_PORT}", {}, "--mooncake-master"),
        (f"--data-path out --on-missing skip --vllm-endpoint {UNUSED_PORT}", {}, "no effect with --on-missing skip"),
        (f"--vllm-endpoint {UNUSED_PORT}", {"text": "builtin"}, "text writes its own"),
        ("--loss-fn '{", {}, "quote them as for a shell"),
        ("", {"synthetic": True, "text": "builtin"}, "give only one"),
    ],
)
def test_what_cannot_take_effect_is_refused(prepared, flags, params, message):
    with pytest.raises(Refusal, match=message):
        prepared(flags, **params)


def test_a_flag_that_suits_one_variant_is_dropped_from_the_other_with_a_warning(prepared):
    run = prepared("--muon-lr 0.5", variants=[{"optimizer": "adamw"}, {"optimizer": "muon"}])

    assert [each["params"].get("muon_lr") for each in run.of("effective")] == [None, 0.5]
    [warning] = run.of("warning")
    assert warning["variant"] == 0 and "--muon-lr" in warning["message"]


def test_a_variants_flags_outrank_the_shared_ones(prepared):
    params = prepared("--weight-decay 0.3 --lr 0.5", extra_args="--weight-decay 0.4").params

    assert (params["weight_decay"], params["lr"]) == (0.4, 0.5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_lies_between_the_defaults_and_the_flags(prepared, tmp_path, encoding):
    path = tmp_path / "run.yaml"
    path.write_text("train:\r\n  optimizer:\r\n    optimizer: muon\r\n    lr: 0.5\r\n", encoding)
    params = prepared(f"--config {path} --lr 0.25").params

    assert (params["optimizer"], params["lr"]) == ("muon", 0.25)


@pytest.mark.parametrize(
    ("text", "message"),
    [("data: {lr: 1}", "misplaced keys: lr"), ("[1]", "must hold a mapping"), ("a: [", "not valid YAML")],
)
def test_a_faulty_config_file_is_refused(prepared, tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(Refusal, match=message):
        prepared(f"--config {tmp_path / 'run.yaml'}")


def test_a_seed_is_found_among_any_flags():
    chance = random.Random(0)
    others = [["--lr", "-1"], ["--loss-fn", '{"ce": 0.1}'], ["--fc-norm"], ["--se", "1"], ["--data-path", "a --seed 3"]]
    for _ in range(200):
        seed = str(chance.randrange(1000))
        flags = [*chance.sample(others, 3), chance.choice([["--seed", seed], [f"--seed={seed}"]])]
        chance.shuffle(flags)
        options = {"train_args": shlex.join(word for flag in flags for word in flag)}
        assert translate(options) == options | {"seed": seed}
        assert translate(options | {"seed": "mine"})["seed"] == "mine"
