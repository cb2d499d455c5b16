import sys

import pytest

from mlflow_bench import Refusal
from mlflow_bench.plan.planner import plan_from_arguments
from mlflow_bench.workloads.generate.config import Config, translate
from tests.support.bench import ROOT

FULL = str(ROOT / "projects" / "generate" / "full.yaml")


def planned(*arguments):
    [case] = plan_from_arguments(arguments).cases
    return {variant.name: variant for variant in case.variants}


def test_every_engine_is_a_variant_that_may_be_skipped():
    assert {name: each.named for name, each in planned("generate").items()} == dict.fromkeys(
        ["transformers", "trtllm", "mlx"], False
    )


def test_engine_names_variants():
    variants = planned("generate", "--engine", "mlx", "--vary", "quantize=none,int4")
    assert [(each.params["engine"], each.params["quantize"], each.named) for each in variants.values()] == [
        ("mlx", "none", True),
        ("mlx", "int4", True),
    ]


def test_the_scripts_command_line():
    variants = planned("generate", "--build", "--benchmark", "--max-tokens", "50", "--quantize", "int4_awq")
    keys = ("quantize", "backend", "build_mode", "new_tokens")
    assert {name: [each.params[key] for key in keys] for name, each in variants.items()} == {
        "transformers": ["none", "pytorch", "auto", 50],
        "trtllm": ["int4_awq", "tensorrt", "auto", 50],
    }


@pytest.mark.parametrize(
    ("switches", "variants", "backend", "build_mode"),
    [
        ("build", "trtllm", "tensorrt", "only"),
        ("benchmark", "transformers,trtllm", "tensorrt", "never"),
        ("benchmark pytorch_only", "transformers", None, None),
        ("benchmark trtllm_only", "trtllm", "tensorrt", "never"),
        ("build benchmark trtllm_only", "trtllm", "tensorrt", None),
        ("build benchmark pytorch_only", "transformers,trtllm", "tensorrt", "only"),
        ("trtllm_only", "trtllm", None, None),
    ],
)
def test_the_scripts_switches(switches, variants, backend, build_mode):
    wanted = {"variants": variants, "trtllm.backend": backend, "trtllm.build_mode": build_mode}
    assert translate(dict.fromkeys(switches.split(), "true")) == {name: text for name, text in wanted.items() if text}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pytorch_only": "true", "trtllm_only": "1"}, "nothing to run"),
        ({"pytorch_only": "true", "engine": "mlx"}, "keep one"),
        ({"build": "maybe"}, "true or false"),
        ({"prompt": " "}, "prompt is empty"),
        ({"mlx.prompt_file": ""}, "prompt_file is empty"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Refusal, match=message):
        translate(options)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"prompt": "\n"}, "empty"),
        ({"prompt": "a", "prompt_tokens": 3}, "keep one"),
        ({"prompt_tokens": 3, "chat_template": True}, "exact length"),
        ({"top_p": 0}, "no token"),
        ({"quantize": "int4"}, r"--mlx\.quantize int4"),
        ({"engine": "mlx", "quantize": "fp8"}, r"--trtllm\.quantize fp8"),
        ({"engine": "trtllm", "quantize": "fp8"}, "pytorch backend cannot"),
        ({"quantize": "fp16", "dtype": "float32"}, "contradicts"),
        ({"engine": "mlx", "compile": True}, r"--transformers\.compile"),
        ({"engine": "trtllm", "build_mode": "only"}, "backend tensorrt"),
        ({"engine": "trtllm", "calibration_dataset": "x"}, "int4_awq and fp8"),
    ],
)
def test_what_would_have_no_effect_is_refused(parameters, message):
    with pytest.raises(Refusal, match=message):
        Config(**parameters)


def test_full_suite():
    variants = planned(FULL, "--trtllm.python", sys.executable)
    wanted = {"model": "Qwen/Qwen3-4B", "new_tokens": 200, "temperature": 0.7, "top_k": 40, "top_p": 0.9}
    assert [each.params["engine"] for each in variants.values()] == ["transformers", "trtllm"]
    for each in variants.values():
        assert wanted.items() <= each.params.items()
        assert (each.settings.seed, each.named) == (42, True)


def test_a_prompt_on_the_command_line_replaces_the_suites():
    [variant] = planned(FULL, "--pytorch-only", "--prompt-file", FULL).values()
    assert (variant.params["prompt"], variant.params["prompt_file"]) == (None, FULL)
