import json
import subprocess
import sys

import pytest

from mlflow_bench import Refusal
from mlflow_bench.workloads.script.config import Config

SHORT = ("--rounds=1", "--warmup=1", "--steps=2", "--sensors=none")
TRAIN = """
    import argparse, json, os, sys
    import helper
    parser = argparse.ArgumentParser()
    parser.add_argument("--note")
    note = parser.parse_args().note
    def step():
        pass
    if __name__ == "__main__":
        seen = dict(script={edition}, helper=helper.EDITION, note=note, hashed=sys.flags.hash_randomization)
        print(json.dumps(seen), file=open("seen", "a"), flush=True)
        while True:
            step()
"""


def seen(bench):
    return [json.loads(line) for line in (bench.folder / "seen").read_text().splitlines()]


def write(bench, edition):
    bench.write("train.py", TRAIN.format(edition=edition))
    bench.write("helper.py", f"EDITION = {edition}")


def test_the_script_and_its_imports_come_from_each_commit(bench):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for edition in (1, 2):
        write(bench, edition)
        for words in (["init", "-q"], ["add", "train.py", "helper.py"], ["commit", "-qm", "change"]):
            subprocess.run([*git, *words], cwd=bench.folder, check=True)
    write(bench, 3)
    bench.write("seen", "")
    options = ["--script=train.py", "--step_at=train:step", "--vary=git_ref=HEAD~1,HEAD,none", *SHORT]
    outcome = bench.run("script", *options, "--", "--note", "it's $x")
    assert sorted((each["script"], each["helper"], each["note"]) for each in seen(bench)) == [
        (edition, edition, "it's $x") for edition in (1, 2, 3)
    ]
    assert outcome.variant("git_ref=HEAD")["provenance"]["git_modules"] == "helper, train"
    assert outcome.variant("git_ref=HEAD")["params"]["schedule"] == "lockstep"


def test_env_is_set_before_python_starts_and_a_module_is_profiled(bench):
    write(bench, 1)
    options = ["--module=train", "--step_at=train:step", "--vary=env=PYTHONHASHSEED=0,PYTHONHASHSEED=1", *SHORT]
    outcome = bench.run("script", *options, "--profile")
    assert {each["hashed"] for each in seen(bench)} == {0, 1}
    assert outcome.variant("env=PYTHONHASHSEED=0")["profile"] is not None


def test_rejected_arguments_fail_that_variant_with_the_output(bench):
    write(bench, 1)
    options = ["--script=train.py", "--step_at=train:step", "--vary=extra_args=--note=a,--nte=a", *SHORT]
    outcome = bench.run("script", *options, code=1)
    assert outcome.variant("extra_args=--note=a")["status"] == "finished"
    assert "unrecognized arguments: --nte=a" in outcome.variant("extra_args=--nte=a")["reason"]


def test_the_script_s_own_mlflow_logging_stays_out_of_our_store(bench):
    bench.write("train.py", "import mlflow\ndef step(): mlflow.log_metric('theirs', 1)\nwhile True: step()")
    env = {"MLFLOW_TRACKING_URI": bench.uri, "MLFLOW_EXPERIMENT_ID": "7", "MLFLOW_RUN_ID": "a" * 32}
    bench.run("script", "--script=train.py", "--step_at=train:step", *SHORT, env=env)
    assert not (bench.folder / "mlflow.db").exists()


def test_ddp_on_two_ranks(bench):
    pytest.importorskip("torch")
    bench.write(
        "train.py",
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(16, 4))
        optimizer = torch.optim.SGD(model.parameters())
        try:
            while True:
                print(file=open(f"passes-{dist.get_rank()}", "a"), flush=True)
                model(torch.randint(16, (2, 8))).square().mean().backward()
                optimizer.step()
        finally:
            torch.save(model, "checkpoint")
        """,
    )
    variant = bench.run("script", "--script=train.py", "--nproc=2", *SHORT).variant("default")
    assert [(bench.folder / f"passes-{rank}").read_text() for rank in (0, 1)] == ["\n" * 3] * 2
    assert variant["rounds"][0]["steps"]["tokens"] == [32, 32]
    assert variant["rounds"][0]["steps"]["samples"] == [4, 4]
    assert variant["stages"] == ["forward", "backward", "optimizer"]
    assert not (bench.folder / "checkpoint").exists()


def test_a_scripts_own_profiler_costs_only_our_profile_and_runs_no_finally(bench):
    pytest.importorskip("torch")
    source = """
        import torch
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters())
        try:
            with torch.profiler.profile(schedule=torch.profiler.schedule(wait=1, warmup=1, active=1)) as profiler:
                while True:
                    model(torch.ones(2, 4)).sum().backward()
                    optimizer.step()
                    profiler.step()
        finally:
            torch.save(model, "checkpoint")
    """
    bench.write("train.py", source)
    outcome = bench.run("script", "--script=train.py", "--profile", "--rounds=1")
    assert outcome.metrics("default")["step_ms"] > 0
    assert "runs torch.profiler itself" in outcome.text
    assert not (bench.folder / "checkpoint").exists()


def test_a_script_has_one_fingerprint_however_its_path_is_spelt(bench):
    for name in ("train.py", "other.py"):
        bench.write(name, "def step(): pass\nwhile True: step()")
    paths = ["train.py", "./train.py", str(bench.folder / "train.py"), "other.py"]
    outcome = bench.run("script", f"--vary=script={','.join(paths)}", "--step_at=__main__:step", *SHORT)
    first, *others = (each["fingerprint"] for each in outcome.result["variants"])
    assert [each == first for each in others] == [True, True, False]


@pytest.mark.parametrize(
    "start",
    ["torch.multiprocessing.spawn(print, nprocs=2)", "child(1); join(0)", "child(0); child(1).wait()"],
    ids=["spawn", "as Lightning does", "as a launcher does"],
)
def test_a_script_that_starts_its_own_ranks_is_sent_to_nproc(bench, start):
    pytest.importorskip("torch")
    source = f"""
        import os, subprocess, sys, time, torch
        def join(rank):
            torch.distributed.init_process_group("gloo", "file://" + os.path.abspath("meet"), rank=rank, world_size=2)
            time.sleep(600)
        def child(rank):
            return subprocess.Popen([sys.executable, __file__, str(rank)])
        if sys.argv[1:]:
            join(int(sys.argv[1]))
        {start}
    """
    if sys.platform != "linux" and start.endswith("wait()"):
        pytest.skip("the threads of other processes are read from /proc")
    bench.write("train.py", source)
    env = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    outcome = bench.run("script", "--script=train.py", "--timeout=200", *SHORT, env=env, code=1)
    assert "give --nproc 2" in outcome.variant("default")["reason"]


def test_a_failure_inside_a_library_names_the_script_s_line(bench):
    bench.write("train.py", "import json\n\njson.loads('{')")
    assert "(train.py, line 3)" in bench.run("script", "--script=train.py", *SHORT, code=1).text


def test_mlx_lm_lora_needs_no_step_at(bench):
    pytest.importorskip("mlx_lm")
    from tests.support.models import tiny_model

    model = tiny_model(bench.folder / "model")
    for split in ("train", "valid"):
        bench.write(f"data/{split}.jsonl", '{"text": "A few words to train on."}\n' * 4)
    arguments = f"lora --train --model {model.name} --data data --batch-size 1 --num-layers 1 --iters 9 --save-every 1"
    options = ["--module=mlx_lm", f"--args={arguments}", *SHORT]
    variant = bench.run("script", *options, env={"MLX_DISABLE_COMPILE": "1"}).variant("default")
    assert len(variant["rounds"][0]["steps"]["time_ms"]) == 2
    # It is stopped in the fourth iteration, before that one's checkpoint.
    assert len(list((bench.folder / "adapters").glob("0*_adapters.safetensors"))) == 3
    assert (variant["stages"], variant["memory_source"]) == ([], "mlx allocator")
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(model).encode("A few words to train on.")
    assert (variant["metrics"]["tokens"], variant["metrics"]["samples"]) == (len(ids) + 1, 1)  # With the end of text.
    assert variant["metrics"]["final_loss"] > 0


def test_run_points_a_plain_script_here_without_running_it(bench):
    bench.write("train.py", "open('trained', 'w')")
    assert "run script --script train.py" in bench.run("train.py", code=2).text
    assert not (bench.folder / "trained").exists()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"script": None}, "give either"),
        ({"module": "train"}, "give either"),
        ({"args": "--name 'a"}, "cannot split args"),
        ({"step_at": "train.step"}, "module:function"),
        ({"env": "A=1 B"}, "env got 'B'"),
    ],
)
def test_bad_parameters(params, message):
    with pytest.raises(Refusal, match=message):
        Config(**{"script": "train.py"} | params)
