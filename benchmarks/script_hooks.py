"""What the workload `script` costs a training step, and how well it finds stages of known length.

    python benchmarks/script_hooks.py [--rounds 6] [--steps 100]

The script below spins for a known time in each stage, around a real model and loader, and keeps its own clock.
The cost is read from that clock, so it includes what the harness does between two steps. A step counts as its 30 ms
of spinning plus the median time outside the spins, so a spin that the system interrupts adds no noise.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean, median

from scratch import ratio, run, scratch

WARMUP = 10
SPUN_MS = 30
SCRIPT = """
import json, sys, time, torch
torch.set_num_threads(1)
own_ms, rest_ms = {"fetch": [], "forward": [], "backward": [], "optimizer": []}, []

def spin(stage, time_ms):
    start = time.perf_counter()
    while (took_ms := 1000 * (time.perf_counter() - start)) < time_ms:
        pass
    own_ms[stage].append(took_ms)

class Data(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            spin("fetch", SCALE * 3)
            yield ids

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = torch.nn.Embedding(4, 4), torch.nn.Sequential(*[torch.nn.Identity()] * LAYERS)
    def forward(self, ids, attention_mask):
        spin("forward", SCALE * 8)
        hidden = self.layers(self.embed(ids))
        hidden.register_hook(lambda gradient: spin("backward", SCALE * 14))
        return hidden.sum()

class Slow(torch.optim.Optimizer):
    def step(self):
        spin("optimizer", SCALE * 5)

COUNT, SCALE, LAYERS = map(int, sys.argv[1:])
model, ids, mask = Model(), torch.zeros(2, 8, dtype=torch.int64), torch.ones(2, 8, dtype=torch.int64)
optimizer, last = Slow(model.parameters(), {}), time.perf_counter()
for number, batch in zip(range(1, COUNT + 1), torch.utils.data.DataLoader(Data(), batch_size=None)):
    now = time.perf_counter()
    rest_ms.append(1000 * (now - last) - sum(times[-1] for times in own_ms.values() if times))
    last = now
    if number == COUNT:  # The script is stopped in this step.
        with open("own.json", "w") as file:
            json.dump({"rest": rest_ms, **own_ms}, file)
    model(batch, attention_mask=mask).backward()
    optimizer.step()
"""
STAGES = ("fetch", "forward", "backward", "optimizer")


def own_clock() -> dict[str, list[float]]:
    return {name: times[WARMUP:] for name, times in json.loads(Path("own.json").read_text()).items()}


def hooked(steps: int, scale: int, layers: int) -> dict:
    arguments = f"--args={WARMUP + steps} {scale} {layers}"
    options = [f"--warmup={WARMUP}", f"--steps={steps}", "--rounds=1", "--sensors=none", "--offline"]
    return run("script", "--script=known.py", arguments, *options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    with scratch():
        Path("known.py").write_text(SCRIPT)
        step_ms: dict[bool, list[float]] = {False: [], True: []}
        reported_ms = []
        for round in range(options.rounds):
            for with_hooks in (False, True) if round % 2 else (True, False):
                if with_hooks:
                    times = hooked(options.steps, 1, 300)["rounds"][0]["steps"]["time_ms"]
                    spun = map(sum, zip(*map(own_clock().get, STAGES), strict=False))
                    reported_ms.append(SPUN_MS + median(a - b for a, b in zip(times, spun, strict=False)))
                else:
                    subprocess.run([sys.executable, "known.py", str(WARMUP + options.steps), "1", "300"], check=True)
                step_ms[with_hooks].append(SPUN_MS + median(own_clock()["rest"]))
        print(f"a step of {fmean(step_ms[False]):.1f} ms with 300 modules, under the hooks over bare:")
        print(f"  {ratio(step_ms[False], step_ms[True], 1.01)}")
        print(f"  {1000 * (fmean(step_ms[True]) - fmean(step_ms[False])):.0f} µs a step")
        print(f"the step_ms that is reported, over the bare step: {ratio(step_ms[False], reported_ms, 1.01)}")

        found, own = hooked(options.steps // 2, 4, 0)["metrics"], own_clock()
        print("each stage's median over the time that the script spun in it (target 0.95 to 1.05):")
        for stage in STAGES:
            share = found[f"{stage}_ms_median"] / median(own[stage])
            verdict = "met" if abs(share - 1) <= 0.05 else "MISSED"
            print(f"  {stage:10} {median(own[stage]):5.1f} ms  {share:.3f}  {verdict}")


if __name__ == "__main__":
    main()
