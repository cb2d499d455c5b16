"""transformers and MLX on tiny real models."""

import importlib.util
import json
import shutil
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from mlflow_bench import Refusal, Variant
from mlflow_bench.worker.devices import mps_works
from mlflow_bench.workloads.generate import timing
from mlflow_bench.workloads.generate.config import Config
from mlflow_bench.workloads.generate.engines import Sampling
from tests.support.generation import plain_greedy, run_in_process, write_prompts
from tests.support.models import tiny_model

needs_mlx = pytest.mark.skipif(importlib.util.find_spec("mlx_lm") is None, reason="needs mlx-lm")
both = pytest.mark.parametrize("engine", ["transformers", pytest.param("mlx", marks=needs_mlx)])
PROMPTS = ["The assert statement checks", "A", "Names refer to objects, and are introduced by binding", "if x:"]
CPU = {"device": "cpu", "temperature": 0, "new_tokens": 10}


def edited(model, folder, file="config.json", **changes):
    copy = shutil.copytree(model, folder / "edited")
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | changes))
    return copy


@both
@pytest.mark.parametrize("kind", ["llama", "qwen3", "mistral"])
def test_prompts_of_unequal_length_say_what_each_would_alone(tmp_path, engine, kind):
    window = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]} if kind == "mistral" else {}
    model = tiny_model(tmp_path / kind, kind, initializer_range=0.3, **window)
    prompts = write_prompts(tmp_path, PROMPTS)
    record = run_in_process(tmp_path, model, engine=engine, prompt_file=prompts, batch_size=4, **CPU)
    assert record.greedy == [plain_greedy(model, prompt, 10) for prompt in PROMPTS]
    assert record.values["parameters"] == sum(each.numel() for each in load_file(model / "model.safetensors").values())
    assert record.values["load_s"] > 0
    assert (record.effective["dtype"], record.effective["quantize"]) == ("float32", "none")


@needs_mlx
def test_the_default_model_says_the_same_english_on_both_engines(tmp_path):
    options = CPU | {"prompt": "The capital of France is", "new_tokens": 4, "steps": 1, "warmup": 0}
    first, second = (run_in_process(tmp_path, Config.model, engine=name, **options) for name in ("transformers", "mlx"))
    assert first.greedy == second.greedy
    assert first.table[-1]["text"].startswith(" Paris")
    assert first.values["parameters"] == second.values["parameters"] == 134_515_008


@pytest.mark.parametrize(("temperature", "passes"), [(0.0, 3), (1.0, 4)])
def test_only_a_trial_that_samples_needs_a_greedy_pass(tmp_path, model, monkeypatch, temperature, passes):
    run = Mock(wraps=timing.run)
    monkeypatch.setattr(timing, "run", run)
    options = CPU | {"prompt_file": write_prompts(tmp_path, PROMPTS), "temperature": temperature}
    record = run_in_process(tmp_path, model, engine="transformers", warmup=1, steps=2, **options)
    assert record.greedy == [plain_greedy(model, PROMPTS[0], 10)]
    assert run.call_count == passes


@both
def test_a_prompt_of_one_token(tmp_path, model, engine):
    assert run_in_process(tmp_path, model, engine=engine, prompt="A", **CPU).greedy == [plain_greedy(model, "A", 10)]


@both
def test_end_tokens_and_the_checkpoints_sampling_change_nothing(tmp_path, model, engine):
    wanted = plain_greedy(model, PROMPTS[0], 10)
    settings = {"eos_token_id": wanted[1:3], "repetition_penalty": 50.0, "suppress_tokens": wanted[:1], "num_beams": 2}
    copy = edited(model, tmp_path, "generation_config.json", **settings)
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"eos_token_id": wanted[1]}))
    assert run_in_process(tmp_path, copy, engine=engine, prompt=PROMPTS[0], **CPU).greedy == [wanted]


@both
@pytest.mark.parametrize("sampling", [Sampling(2.0, 8, 0.6), Sampling(50.0)])
def test_sampling_keeps_the_same_tokens(model, engine, sampling):
    from transformers import AutoModelForCausalLM

    from mlflow_bench.workloads.generate.engines.mlx import MlxEngine
    from mlflow_bench.workloads.generate.engines.transformers import TransformersEngine

    network, prompt = AutoModelForCausalLM.from_pretrained(model), [40, 41]
    logits, ids = (network(torch.tensor([prompt])).logits[0, -1] / sampling.temperature).topk(sampling.top_k or 512)
    weights = logits.softmax(0)
    kept = set(ids[weights.cumsum(0) - weights < sampling.top_p].tolist())
    if engine == "mlx":
        import mlx.core as mx
        from mlx_lm.utils import load_model

        mx.random.seed(0)
        runner = MlxEngine(load_model(model)[0], queue_ahead=False)
    else:
        torch.manual_seed(0)
        runner = TransformersEngine(network)
    drawn = {token for [token] in timing.run(runner, [prompt] * 300, 1, sampling).tokens}
    if sampling.top_k:
        assert drawn == kept
        assert 1 < len(kept) < sampling.top_k
    else:
        # transformers keeps only 50 unless it is told otherwise.
        assert len(drawn) > 150


@both
def test_the_seed_decides_the_text(tmp_path, model, engine):
    def sampled(seed):
        options = {"temperature": 2.0, "top_k": 9999, "top_p": 1.0, "new_tokens": 6, "steps": 1}
        return run_in_process(tmp_path, model, engine=engine, seed=seed, device="cpu", **options).table[0]["text"]

    assert sampled(1) == sampled(1) != sampled(2)


@both
def test_dtype_takes_effect(tmp_path, model, engine, monkeypatch):
    used, run = [], timing.run
    monkeypatch.setattr(timing, "run", lambda engine, *rest: used.append(engine._network) or run(engine, *rest))
    record = run_in_process(tmp_path, model, engine=engine, quantize="bf16", prompt="A", **CPU | {"new_tokens": 2})
    assert (record.effective["dtype"], record.effective["quantize"]) == ("bfloat16", "none")
    assert str(used[0].model.layers[0].mlp.up_proj.weight.dtype).endswith("bfloat16")


@needs_mlx
@pytest.mark.parametrize("bits", [4, 8])
def test_mlx_quantizes(tmp_path, model, bits, monkeypatch):
    used, run = [], timing.run
    monkeypatch.setattr(timing, "run", lambda engine, *rest: used.append(engine._network) or run(engine, *rest))
    record = run_in_process(tmp_path, model, engine="mlx", quantize=f"int{bits}", prompt="A", **CPU)
    assert used[0].model.layers[0].mlp.up_proj.bits == bits
    assert record.effective["quantize"] == f"int{bits}"
    assert record.values["parameters"] == sum(each.numel() for each in load_file(model / "model.safetensors").values())


@needs_mlx
def test_mlx_refuses_to_quantize_nothing(tmp_path):
    narrow = tiny_model(tmp_path / "narrow", hidden_size=48, intermediate_size=96)
    with pytest.raises(Refusal, match=r"reaches only \d+% of the weights .* 64 divides"):
        run_in_process(tmp_path, narrow, engine="mlx", quantize="int4", **CPU)


@needs_mlx
def test_mlx_agrees_with_its_own_generate_step_over_several_chunks(tmp_path, model, monkeypatch):
    import mlx.core as mx
    from mlx_lm.generate import generate_step
    from mlx_lm.utils import load_model

    from mlflow_bench.workloads.generate.engines import mlx

    monkeypatch.setattr(mlx, "_PREFILL_CHUNK", 8)
    network, prompts = load_model(model)[0], [list(range(10, 40)), list(range(50, 55))]
    wanted = [[token for token, _ in generate_step(mx.array(each), network, max_tokens=6)] for each in prompts]
    assert timing.run(mlx.MlxEngine(network, queue_ahead=True), prompts, 6, Sampling(0)).tokens == wanted


def test_compile_is_over_before_the_measured_steps(tmp_path, model, monkeypatch):
    compiled, generations, run, real_compile = [], [], timing.run, torch.compile

    def backend(graph, _):
        compiled.append(len(generations))
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **_: real_compile(function, backend=backend))
    monkeypatch.setattr(timing, "run", lambda *arguments: generations.append(run(*arguments)) or generations[-1])
    prompts = write_prompts(tmp_path, PROMPTS)
    record = run_in_process(tmp_path, model, compile=True, prompt_file=prompts, batch_size=2, **CPU)
    assert set(compiled) == {0}
    assert record.effective["static_cache"] is True
    assert record.greedy == [plain_greedy(model, prompt, 10) for prompt in PROMPTS[:2]]


def test_static_cache_takes_effect(tmp_path, model, monkeypatch):
    from transformers import StaticCache

    updates, update = [], StaticCache.update
    monkeypatch.setattr(StaticCache, "update", lambda *a, **k: updates.append(1) or update(*a, **k))
    record = run_in_process(tmp_path, model, static_cache=True, prompt=PROMPTS[0], **CPU)
    assert updates
    assert record.greedy == [plain_greedy(model, PROMPTS[0], 10)]


def test_compile_that_is_declined_or_would_be_timed_is_refused(tmp_path, model, monkeypatch):
    from transformers import GenerationMixin

    with pytest.raises(Refusal, match="warmup"):
        run_in_process(tmp_path, model, compile=True, warmup=0, **CPU)
    monkeypatch.setattr(GenerationMixin, "_valid_auto_compile_criteria", lambda *_: False)
    with pytest.raises(Refusal, match="does not compile"):
        run_in_process(tmp_path, model, compile=True, **CPU)


@both
def test_a_model_that_an_engine_lacks_is_skipped_unless_it_was_named(tmp_path, model, engine):
    unknown = edited(model, tmp_path, model_type="unheard_of")
    assert "cannot load" in run_in_process(tmp_path, unknown, engine=engine, named=False).all("skip")[0]["reason"]
    with pytest.raises(Refusal, match="cannot load"):
        run_in_process(tmp_path, unknown, engine=engine)


@both
def test_missing_weights_are_not_made_up(tmp_path, model, engine):
    copy = edited(model, tmp_path)
    weights = load_file(model / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    with pytest.raises(Refusal, match=r"lacks 1 weights|Missing 1 param"):
        run_in_process(tmp_path, copy, engine=engine, **CPU)


@both
def test_a_damaged_checkpoint_is_refused(tmp_path, model, engine):
    copy = edited(model, tmp_path)
    (copy / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:5000])
    with pytest.raises(Refusal, match="cannot load"):
        run_in_process(tmp_path, copy, engine=engine, **CPU)


@both
def test_remote_code_is_off_unless_asked_for(tmp_path, model, engine):
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    copy = edited(model, tmp_path, model_type="own", auto_map=classes, model_file="own.py")
    (copy / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    with pytest.raises(Refusal, match="--trust-remote-code"):
        run_in_process(tmp_path, copy, engine=engine, **CPU)
    assert not (tmp_path / "ran").exists()


def test_a_quantized_checkpoint_is_not_quantized_again(tmp_path, model):
    copy = edited(model, tmp_path, quantization_config={"quant_method": "fp8"})
    assert run_in_process(tmp_path, copy, trial=False).effective["quantize"] == "checkpoint"
    with pytest.raises(Refusal, match="quantized already"):
        run_in_process(tmp_path, copy, quantize="fp16", trial=False)


@needs_mlx
def test_mlx_on_a_cpu_is_not_set_against_a_gpu_unless_it_was_named(tmp_path, model, monkeypatch):
    import mlx.core as mx

    monkeypatch.setattr(mx.metal, "is_available", lambda: False)
    monkeypatch.setattr(mx.cuda, "is_available", lambda: False)
    monkeypatch.setattr(Variant, "resolve_torch_device", lambda _: "cuda:0")
    assert "no GPU" in run_in_process(tmp_path, model, engine="mlx", named=False).all("skip")[0]["reason"]
    assert not run_in_process(tmp_path, model, engine="mlx", trial=False).all("skip")
    with pytest.raises(Refusal, match="device=cuda"):
        run_in_process(tmp_path, model, engine="mlx", device="cuda")


@pytest.mark.gpu
@pytest.mark.skipif(not (torch.cuda.is_available() or mps_works()), reason="needs a GPU")
@pytest.mark.parametrize("compile", [False, True])
def test_transformers_on_a_gpu(tmp_path, model, compile):
    options = CPU | {"device": "gpu", "dtype": "float32", "compile": compile, "warmup": 2}
    record = run_in_process(tmp_path, model, prompt=PROMPTS[0], **options)
    assert record.greedy == [plain_greedy(model, PROMPTS[0], 10)]
