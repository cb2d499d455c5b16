"""A user on the login node, with a workload that can be held in its last trial."""

import json

from tests.support.bench import Bench, wait_for

WORKLOAD = '''
    import os
    import time
    from dataclasses import dataclass
    from pathlib import Path

    from mlflow_bench import Refusal, workload


    @dataclass(frozen=True)
    class Config:
        size: int = 1
        note: str = ""


    def trace(*words):
        with open("trace", "a") as file:
            file.write(" ".join(map(str, [*words, os.environ.get("SLURM_JOB_ID")])) + "\\n")


    def prepare(case):
        config = case.variants[0].config
        trace("prepare", config.size)
        if config.note == "refuse":
            raise Refusal("the model is missing; download it")
        for variant in case.variants if Path(f"skip-{config.size}").exists() else ():
            variant.skip("not on this node")


    @workload(variants={"a": {}, "b": {}}, steps=3, warmup=0, rounds=2, prepare=prepare, distributed=True)
    def held(config: Config, trial):
        """The last trial of a case waits while there is a file `hold-SIZE`."""
        trace("trial", config.size, trial.variant, trial.round)
        for step in trial.steps():
            if (trial.round, trial.variant, step.index) == (1, "a", 1):
                trace("waiting", config.size)
                while Path(f"hold-{config.size}").exists():
                    time.sleep(0.05)
            step.log(tokens=10, loss=config.size + step.index / 8)
'''


class Cluster(Bench):
    """A user's folder on the login node."""

    def __init__(self, folder, slurm):
        super().__init__(folder)
        self.slurm = slurm
        self.env |= slurm.env | {"GLOO_SOCKET_IFNAME": "lo"}
        self.write("held.py", WORKLOAD)
        self.configure()

    def configure(self, **options):
        self.write("slurm.json", json.dumps(options))

    def suite(self, *sizes, hold=()):
        # All nodes are this machine, so a job must not wait for its neighbours to leave it.
        text = f"workload: held.py\nexclusive: false\nschedule: sequential\nmatrix:\n  size: {list(sizes)}\n"
        for size in hold:
            self.write(f"hold-{size}", "")
        return self.write("suite.yaml", text).name

    def submit(self, *args):
        return self.start("run", *args, "--slurm=slurm.json", "--output=result.json")

    def release(self, *sizes):
        for size in sizes:
            (self.folder / f"hold-{size}").unlink()

    def traced(self, *start):
        path = self.folder / "trace"
        rows = [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []
        return [row[len(start) :] for row in rows if row[: len(start)] == list(map(str, start))]

    def waiting_job(self, size):
        return wait_for(lambda: self.traced("waiting", size))[-1][0]

    def result(self):
        return json.loads((self.folder / "result.json").read_text())

    def reasons(self):
        return {(v["case"]["size"], v["name"]): v["reason"] for v in self.result()["variants"] if v["reason"]}

    def assert_complete(self, result=None):
        """Every round is there once, with the steps of its own case."""
        result = result or self.result()
        assert result["status"] == "finished"
        for variant in result["variants"]:
            losses = [variant["params"]["size"] + index / 8 for index in range(3)]
            found = [(each["round"], each["status"], each["steps"]["loss"]) for each in variant["rounds"]]
            assert found == [(0, "finished", losses), (1, "finished", losses)]
