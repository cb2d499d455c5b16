"""Does `bisect` name both slower commits of a trainer's history, and their lines?

python benchmarks/bisect_history.py [--framework torch|numpy] [--runs 5] [--commits 20]

The trainer is a small language model on bytes. Among commits that change only comments, one slows the
data loader in Python, one adds a tensor copy, and one does not run. Each run draws their places anew.
"""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path

from scratch import COMMAND, scratch, timed

DATA = """\
import argparse
import random
import textwrap

CONTEXT, ROWS, WIDTH = 16, 256, 256
TEXT = open(argparse.__file__, "rb").read()


def sample():
    starts = [random.randrange(len(TEXT) - CONTEXT - 1) for _ in range(ROWS)]
    rows = [list(TEXT[start : start + CONTEXT + 1]) for start in starts]
    # LOADER
    return rows

"""
TRAINERS = {
    "torch": """
import torch
from torch import nn

torch.set_num_threads(1)
embed, hidden, head = nn.Embedding(256, 64), nn.Linear(CONTEXT * 64, WIDTH), nn.Linear(WIDTH, 256)
optimizer = torch.optim.SGD([p for each in (embed, hidden, head) for p in each.parameters()], lr=0.1)
for number in range(1000):
    ids = torch.tensor(sample())
    x = embed(ids[:, :-1]).flatten(1)
    # COPY
    loss = nn.functional.cross_entropy(head(hidden(x).relu()), ids[:, -1])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
""",
    "numpy": """
import numpy as np

shapes = [(256, 64), (CONTEXT * 64, WIDTH), (WIDTH, 256)]
embed, hidden, head = (np.random.randn(*shape).astype("f") / shape[0] ** 0.5 for shape in shapes)


def train_step():
    ids = np.array(sample())
    x = embed[ids[:, :-1]].reshape(ROWS, -1)
    # COPY
    h = np.maximum(x @ hidden, 0)
    p = np.exp(h @ head)
    p /= p.sum(1, keepdims=True)
    loss = -np.log(p[range(ROWS), ids[:, -1]]).mean()
    p[range(ROWS), ids[:, -1]] -= 1
    d = (p @ head.T) * (h > 0)
    np.subtract.at(embed, ids[:, :-1], 0.1 / ROWS * (d @ hidden.T).reshape(ROWS, CONTEXT, -1))
    head[:] -= 0.1 / ROWS * h.T @ p
    hidden[:] -= 0.1 / ROWS * x.T @ d
    return loss


for number in range(1000):
    loss = train_step()
""",
}
LOADER = "rows = [row for row in rows if textwrap.fill(bytes(row).decode('latin-1'), 8) is not None]"
COPIES = {
    "torch": "x = x.expand(24, *x.shape).clone()[0]",
    "numpy": "x = np.broadcast_to(x, (32, *x.shape)).astype('f', order='C')[0]",
}


def git(*arguments: str) -> str:
    who = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com"]
    return subprocess.check_output(["git", *who, *arguments], text=True).strip()


def make_history(framework: str, count: int, seed: int) -> dict[str, str]:
    """Commit the trainer and `count` changes. Return the slower line of each slower commit, as train.py:N."""
    chance = random.Random(seed)
    broken = count // 2  # Where the search looks first.
    loader, copy = chance.sample([n for n in range(1, count + 1) if n not in (broken, broken + 1)], 2)
    slower = {loader: ("# LOADER", LOADER), copy: ("# COPY", COPIES[framework])}
    git("init", "--quiet")
    source, planted = DATA + TRAINERS[framework], {}
    for number in range(count + 1):
        source = source.replace(*slower[number]) if number in slower else f"# Note {number}.\n{source}"
        Path("train.py").write_text(("import missing_module\n" if number == broken else "") + source)
        git("add", "train.py")
        git("commit", "--quiet", "--message", f"Change {number}")
        if number in slower:
            line = next(at for at, text in enumerate(source.splitlines(), 1) if slower[number][1] in text)
            planted[git("rev-parse", "HEAD")] = f"train.py:{line}"
    return planted


def bisect(framework: str, count: int, seed: int) -> bool:
    planted = make_history(framework, count, seed)
    options = ["--script=train.py", "--threads=1", "--output=r.json"]
    options += ["--step_at=train:train_step"] if framework == "numpy" else []
    command = [*COMMAND, "bisect", f"HEAD~{count}..HEAD", "script", *options]
    seconds, done = timed(lambda: subprocess.run(command, capture_output=True, text=True))
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    found = json.loads(Path("r.json").read_text())["bisect"]
    alone = {each["commit"] for each in found["culprits"] if not each["suspects"]}
    commits = alone == planted.keys() and len(found["culprits"]) == len(planted)
    # Under each culprit, the first line that is named must be the planted one.
    below = {commit: done.stdout.partition(f'{commit[:10]} "')[2].partition("\n")[2] for commit in planted}
    lines = all(below[commit].split()[:1] == [line] for commit, line in planted.items())
    trials = sum(2 * each["rounds"] for each in found["answers"])
    print(
        f"seed {seed}: commits {'right' if commits else 'WRONG'}, lines {'right' if lines else 'WRONG'}, "
        f"{len(found['skipped'])} skipped, {len(found['answers'])} comparisons, {trials} trials, {seconds:.0f} s",
        flush=True,
    )
    if not (commits and lines):
        print(planted, done.stdout)
    return commits and lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--framework", choices=TRAINERS, default="torch")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--commits", type=int, default=20)
    args = parser.parse_args()
    right = 0
    for seed in range(args.runs):
        with scratch():
            right += bisect(args.framework, args.commits, seed)
    print(f"{right} of {args.runs} runs named both commits and both lines")
    sys.exit(right < args.runs)


if __name__ == "__main__":
    main()
