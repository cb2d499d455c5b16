import gzip
import json
import sys
import time

import pytest

from mlflow_bench.analysis.profiles import explain
from mlflow_bench.results.model import VariantResult
from mlflow_bench.worker.torch_trace import Follower, Timeline, charge

SHORT = ("--rounds=1", "--warmup=1", "--sensors=none", "--profile")
TRAIN = """
    import sys, time, torch
    torch.set_num_threads(1)
    is_new = sys.argv[1] == "new"
    class Block(torch.nn.Linear):
        def forward(self, x):
            if is_new:
                self.kept = x.repeat(256, 1).exp()
            return super().forward(x)
    model = torch.nn.Sequential(Block(1024, 1024), Block(1024, 1024))
    optimizer = torch.optim.SGD(model.parameters())
    while True:
        time.sleep(0.02 * is_new)
        model(torch.ones(32, 1024)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def explained(outcome):
    return explain(*map(VariantResult.model_validate, outcome.result["variants"]))


def trace_of(bench):
    [trace] = bench.folders()[0].glob("artifacts/variant-1/profile/*")
    return json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]


def test_a_torch_script_s_lines_modules_operators_and_memory(bench):
    pytest.importorskip("torch")
    bench.write("train.py", TRAIN)
    outcome = bench.run("script", "--script=train.py", "--vary=args=old,new", "--steps=6", *SHORT)
    found = explained(outcome)

    assert [len(each["rounds"]) for each in outcome.result["variants"]] == [1, 1]
    lines = {row.name: row for row in found.lines}
    assert lines["train.py:13"].text == "time.sleep(0.02 * is_new)"
    assert lines["train.py:8"].baseline is None
    # The gradients' time is with the line that made them needed.
    stacks = outcome.result["variants"][0]["profile"]["stacks"]
    sites = outcome.result["variants"][0]["profile"]["sites"]
    assert [14, 9] in [[line for at in each["sites"] if (line := sites[at]["line"])] for each in stacks]
    calls = {row.name: row.calls for row in (*found.modules, *found.operators)}
    assert calls["* (Block)"] == calls["* (Block), backward"] == calls["aten::addmm"] == (2, 2)
    assert calls["aten::exp"] == (None, 2)
    # Each block keeps 32 MiB, and the second has its old result, its input and its new result at once.
    assert (found.held[0].name, found.held[0].candidate) == ("train.py:8", 128)
    assert {row.name for row in found.stages} == {"forward", "backward", "optimizer", "other"}
    marks = [each["name"] for each in trace_of(bench) if each.get("cat") == "user_annotation"]
    assert {"ProfilerStep#4", "ProfilerStep#5"} == {each for each in marks if each.startswith("ProfilerStep")}
    assert marks.count("backward") == 2


def test_a_workload_without_torch_has_lines_but_none_of_its_untimed_work(bench):
    source = """
        import json, time
        from dataclasses import dataclass
        from mlflow_bench import workload
        @dataclass
        class Config:
            size: int = 0
        @workload(steps=3)
        def mine(config: Config, trial):
            for step in trial.steps():
                with step.untimed():
                    time.sleep(0.05)
                with step.stage("encode"):
                    json.dumps(["<b>"] * config.size, indent=1)
    """
    bench.write("mine.py", source)
    found = explained(bench.run("mine.py", "--vary=size=0,200000", *SHORT))
    assert [row.name for row in found.slower_lines()] == ["mine.py:14"]
    assert "mine.py:12" not in [row.name for row in found.lines]
    assert {"ProfilerStep#2", "encode", "dumps (__init__.py)"} <= {each["name"] for each in trace_of(bench)}


def test_work_that_is_no_call_is_not_blamed_on_a_later_line(bench):
    source = """
        seen = list(range(500_000))
        def step():
            for key in range(-4, 0):
                if key in seen:
                    print("again")
                str(key)
        while True:
            step()
    """
    bench.write("train.py", source)
    result = bench.run("script", "--script=train.py", "--step_at=train:step", "--steps=6", *SHORT).variant("default")
    assert explain(None, VariantResult.model_validate(result)).lines[0].text == "if key in seen:"


def test_another_program_has_no_profile(bench):
    variant = bench.run("command", "--cmd=true", "--steps=1", *SHORT).variant("default")
    assert variant["status"] == "finished"
    assert variant["profile"] is None
    assert "there is no profile: the work is done in other processes" in variant["warnings"]


def test_lines_are_still_followed_after_a_long_python_loop(monkeypatch):
    def step():
        for _ in range(5000):
            pass
        time.sleep(0.002)
        return time.time_ns()

    monkeypatch.setattr("mlflow_bench.worker.torch_trace._MOST_MOMENTS", 10)
    follower, tracer = Follower(None, lambda file: file == __file__), sys.gettrace()
    sys.settrace(follower._called)
    ended_ns = step()
    sys.settrace(tracer)
    slept = [node[2] for node, ns in follower.lines.between(0, ended_ns) if node and ns >= 2e6]
    assert step.__code__.co_firstlineno + 3 in slept


def timeline(*changes):
    made = Timeline()
    for at_us, value in changes:
        made.change(value, 1000 * at_us)
    return made


def test_on_a_gpu_a_line_gets_its_kernels_and_the_idle_time():
    def event(kind, name, start, length, **args):
        args = {key.replace("_", " "): value for key, value in args.items()}
        return {"ph": "X", "cat": kind, "name": name, "ts": start, "dur": length, "tid": 1, "args": args}

    load, matmul, backward = ((None, sys._getframe().f_code, line) for line in (1, 2, 3))
    follower = type("Followed", (), {})
    follower.lines = timeline((0, load), (100, matmul), (110, backward))
    follower.modules = timeline((100, "head"), (110, None))
    events = [
        event("cpu_op", "aten::mm", 101, 8, External_id=1, Sequence_number=7),
        event("cuda_runtime", "cudaLaunchKernel", 102, 1, correlation=1),
        event("kernel", "gemm", 105, 300, correlation=1, External_id=1),
        event("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 111, 9, External_id=2, Sequence_number=7),
        event("cpu_op", "aten::mm", 112, 5, External_id=3),
        event("cuda_runtime", "cudaLaunchKernel", 113, 1, correlation=2),
        event("kernel", "gemm", 355, 600, correlation=2, External_id=3),  # It overlaps the first by 50.
    ]
    charges = charge({"traceEvents": events}, follower, timeline((0, True), (1000, False)), on_gpu=True)
    assert charges.busy_ns == {matmul: 300_000, (backward, *matmul[1:]): 550_000}
    assert charges.idle_ns == {load: 100_000, matmul: 5_000, backward: 45_000}
    assert (charges.forward_ns, charges.backward_ns) == ({"head": 300_000}, {"head": 600_000})
    assert (charges.operators_ns, charges.operator_calls["aten::mm"]) == ({"aten::mm": 900_000}, 2)
