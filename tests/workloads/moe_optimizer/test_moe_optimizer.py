from dataclasses import replace
from types import SimpleNamespace

import pytest

from mlflow_bench import Refusal
from mlflow_bench.plan.planner import plan_from_arguments
from mlflow_bench.workloads.moe_optimizer import memory
from mlflow_bench.workloads.moe_optimizer.config import Config
from mlflow_bench.workloads.moe_optimizer.main import TOLERANCE, Adapters, make_optimizer
from tests.support.bench import ROOT

SMALL = Config(experts=3, layers=2, hidden=96, intermediate=40, rank=4)


def trained(config, seed=0):
    import torch

    adapters = Adapters(config, "cpu", seed)
    before = torch.cat([weight.flatten() for weight in adapters.weights]).float()
    optimizer = make_optimizer(config, adapters.parameters)
    for _ in range(3):
        adapters.fill_gradients()
        torch.nn.utils.clip_grad_norm_(adapters.parameters, 1.0)
        optimizer.step()
    return adapters, before, torch.cat([weight.flatten() for weight in adapters.weights]).float() - before


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("adamw", ["foreach", "loop", "fused"])
def test_both_layouts_make_the_same_update_from_the_same_values(adamw, dtype):
    config = replace(SMALL, adamw=adamw, dtype=dtype)
    fragmented, start, update = trained(config)
    fused, fused_start, fused_update = trained(replace(config, layout="fused"))

    assert (len(fragmented.parameters), len(fused.parameters)) == (6 * 3 * 2, 6 * 2)
    assert start.equal(fused_start)
    # Three steps at a learning rate of 1e-4; an update that was rounded away would agree with anything.
    assert 1e-4 < update.abs().mean() < 3e-4
    assert (update - fused_update).norm() / update.norm() < {"float32": 1e-4, "bfloat16": 0.05}[dtype]
    assert fused.descent() == pytest.approx(fragmented.descent(), rel=TOLERANCE[dtype])


def test_the_reported_update_tells_other_gradients_apart():
    assert trained(SMALL)[0].descent() != pytest.approx(trained(SMALL, seed=1)[0].descent(), rel=TOLERANCE["bfloat16"])


@pytest.mark.parametrize(
    ("adamw", "foreach", "fused"), [("foreach", True, None), ("loop", False, None), ("fused", None, True)]
)
def test_adamw_picks_torchs_implementation(adamw, foreach, fused):
    optimizer = make_optimizer(replace(SMALL, adamw=adamw), Adapters(SMALL, "cpu", 0).parameters)

    assert (optimizer.defaults["foreach"], optimizer.defaults["fused"]) == (foreach, fused)


def test_the_estimate_of_memory_covers_what_adamw_holds():
    config = replace(SMALL, adamw="fused")
    adapters = Adapters(config, "cpu", 0)
    optimizer = make_optimizer(config, adapters.parameters)
    adapters.fill_gradients()
    optimizer.step()

    held = [(p, p.grad, state["exp_avg"], state["exp_avg_sq"]) for p, state in optimizer.state.items()]
    assert memory.tensor_bytes(config) == sum(tensor.nbytes for tensors in held for tensor in tensors)


def test_variants_that_fit_only_one_at_a_time_need_the_sequential_schedule(monkeypatch):
    def case(schedule):
        config = Config(experts=256, layers=4)
        return SimpleNamespace(variants=[SimpleNamespace(name="v", config=config, device="cpu", schedule=schedule)] * 2)

    monkeypatch.setattr(memory, "free_host_bytes", lambda: 3 * memory.GIB)
    memory.refuse_what_cannot_fit(case("sequential"))
    with pytest.raises(Refusal, match="use schedule=sequential"):
        memory.refuse_what_cannot_fit(case("auto"))


def test_a_case_that_cannot_fit_is_refused_before_any_trial(bench):
    outcome = bench.run("moe_optimizer", "--experts", "1,100000000", code=2)

    assert "experts=100000000" in outcome.text and "GiB of memory" in outcome.text


def test_the_scripts_flags_are_aliases():
    arguments = "moe_optimizer --experts 2,4 --inter 16 --iters 3 --rank 2 --threads 0 --foreach true,False"
    plan = plan_from_arguments(arguments.split())

    cases = [(case.values["experts"], case.values["adamw"]) for case in plan.cases]
    assert cases == [(2, "foreach"), (2, "loop"), (4, "foreach"), (4, "loop")]
    variant = plan.cases[0].variants[0]
    assert (variant.params["intermediate"], variant.params["rank"], variant.settings.steps) == (16, 2, 3)
    with pytest.raises(Refusal, match="foreach must be true or false"):
        plan_from_arguments(["moe_optimizer", "--foreach", "maybe"])


def test_the_full_suite_covers_every_size_and_implementation():
    plan = plan_from_arguments([str(ROOT / "projects/moe_optimizer/full.yaml")])

    expected = {(2**power, adamw) for power in range(9) for adamw in ("foreach", "loop", "fused")}
    assert {(case.values["experts"], case.values["adamw"]) for case in plan.cases} == expected
    assert [variant.name for variant in plan.cases[0].variants] == ["fragmented", "fused"]


def check_counts_and_stages(outcome):
    for name, tensors in [("fragmented", 6 * 8 * 2), ("fused", 6 * 2)]:
        metrics = outcome.metrics(name)
        assert (metrics["tensors"], metrics["elements"]) == (tensors, 3_538_944)
        for stage in ("optimizer", "clip"):
            assert 0 < metrics[f"{stage}_ms_min"] <= metrics[f"{stage}_ms_median"]
        assert metrics["optimizer_ms"] + metrics["clip_ms"] <= metrics["step_ms"]


def test_a_run_logs_counts_and_stages(bench):
    check_counts_and_stages(bench.run("moe_optimizer", "--experts=8", "--rounds=1", "--steps=3", "--threads=1"))


@pytest.mark.gpu
def test_on_a_gpu(bench):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    check_counts_and_stages(bench.run("moe_optimizer", "--experts=8", "--rounds=1", "--device=cuda"))
