"""Which defaults a plan gets, where a stand-in for torch or MLX says that there is a GPU."""

import os

import pytest

from mlflow_bench import Gpu
from mlflow_bench.plan.planner import plan_from_arguments
from mlflow_bench.probes import gpu

TORCH = """
import os
from types import SimpleNamespace as Has
kind = os.environ["STAND_IN_GPU"]
cuda = Has(
    is_available=lambda: kind == "cuda", device_count=lambda: 1,
    get_device_properties=lambda device: Has(total_memory=int(os.environ["STAND_IN_GIB"]) * 2**30),
)
backends = Has(mps=Has(is_available=lambda: kind == "mps"))
ones = lambda size, device: Has(item=lambda: 1)
__version__ = "0"
"""
MLX = """
import os
from types import SimpleNamespace as Has
kind = os.environ.get("STAND_IN_MLX", os.environ["STAND_IN_GPU"])
cpu, gpu, chosen = "cpu", "gpu", ["cpu"]
metal, cuda = Has(is_available=lambda: kind == "mps"), Has(is_available=lambda: kind == "cuda")
Device = lambda kind, index=0: kind
set_default_device, default_device = chosen.append, lambda: chosen[-1]
device_info = lambda: {"total_memory" if kind == "cuda" else "memory_size": int(os.environ["STAND_IN_GIB"]) * 2**30}
"""


@pytest.fixture(autouse=True)
def an_80_gb_card(tmp_path, monkeypatch):
    (tmp_path / "mlx").mkdir()
    for name, text in {"torch.py": TORCH, "mlx/__init__.py": "", "mlx/core.py": MLX}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("STAND_IN_GPU", "cuda")
    monkeypatch.setenv("STAND_IN_GIB", "79")
    monkeypatch.setattr(gpu, "inventory", lambda: [{"name": "Stand-in GPU"}])


def plan(words, **options):
    return plan_from_arguments(words.split(), **options)


def shape(planned):
    first = planned.cases[0].variants[0]
    return first.params["batch_size"], first.params["seq_len"], first.settings.steps


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("pretrain", (16, 1024, 30)),
        ("pretrain --vary attention=eager,sdpa --num_steps 7", (16, 1024, 7)),
        ("pretrain --device cpu", (1, 64, 3)),
        ("pretrain --vary device=cpu,cuda", (1, 64, 3)),
        ("pretrain --model_name other/model", (1, 64, 3)),
        ("pretrain --dataset builtin", (1, 64, 3)),
        ("pretrain --batch_size 1", (1, 64, 3)),
        ("pretrain --matrix seq_len=32,64", (1, 32, 3)),
        ("pretrain --largest batch_size", (1, 64, 3)),
        ("mlx_cce --cce.seq_len 64", (2, 192, 2)),
    ],
)
def test_they_apply_only_on_a_gpu_and_with_no_model_data_or_size(words, expected):
    assert shape(plan(words)) == expected


def test_a_card_that_the_framework_cannot_use_changes_nothing(monkeypatch):
    monkeypatch.setenv("STAND_IN_MLX", "none")
    assert shape(plan("mlx_cce")) == (2, 192, 2)
    assert plan("generate --variants transformers,mlx").gpu_options == {}
    assert plan("generate").gpu_options["prompt_tokens"] == "1024"  # MLX will be skipped.


@pytest.mark.parametrize(("gib", "tokens"), [(80, "8192"), (40, "4096"), (24, "2048")])
def test_the_speculator_fits_at_the_6_gib_per_1024_tokens_that_an_h100_took(monkeypatch, gib, tokens):
    monkeypatch.setenv("STAND_IN_GIB", str(gib))
    assert plan("speculator").gpu_options["total_seq_len"] == tokens


def test_the_recorded_command_gives_the_same_plan_on_any_machine(monkeypatch):
    first = plan("speculator --rounds 2")
    assert plan("speculator -- --lr 1e-4").gpu_options == {}
    assert plan("speculator", recorded=True).gpu_options == {}
    monkeypatch.setenv("STAND_IN_GIB", "8")
    again = plan_from_arguments(first.arguments, recorded=True)
    assert (again.settings, again.cases) == (first.settings, first.cases)
    assert again.cases[0].variants[0].params["total_seq_len"] == 8192


def test_a_matrix_of_the_workloads_own_is_no_size_given():
    assert len(plan("moe_optimizer").cases) == 3
    assert [case.values["experts"] for case in plan("moe_optimizer --device cuda").cases] == [64]
    assert plan("moe_optimizer --device cuda --matrix experts=2,4").gpu_options == {}


@pytest.mark.parametrize("workload", ["mlx_cce", "pretrain", "generate", "moe_optimizer --device gpu"])
def test_a_mac_gets_a_curve_and_keeps_its_energy_window(monkeypatch, workload):
    monkeypatch.setenv("STAND_IN_GPU", "mps")
    added = plan(workload).gpu_options
    assert int(added["steps"]) >= 10 and "energy_window" not in added


@pytest.mark.parametrize(("memory_gib", "expected"), [(1, 1), (7.9, 1), (8, 2), (31, 4), (1000, 16)])
def test_how_many_fit(memory_gib, expected):
    assert Gpu("cuda", memory_gib).fits(4, most=16) == expected
