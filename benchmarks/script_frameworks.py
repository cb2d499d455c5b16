"""The workload `script` on real training frameworks, against each one's own timer and its own count of tokens.

    python -m venv frameworks && frameworks/bin/pip install lightning trl deepspeed 'mlx-lm' 'mlx[cpu]' jax
    python benchmarks/script_frameworks.py --python frameworks/bin/python [lightning trl deepspeed mlx_lm jax]

Each trains a small Llama on padded rows of uneven length, and writes down every step itself. Both figures come from the
same steps of the same trial. The last step is left out, since the script is stopped before it can write that down.
"""

import argparse
import json
import os
import random
import subprocess
from pathlib import Path

from scratch import run, scratch

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAKE_MODEL = f"""
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
tokenizer = AutoTokenizer.from_pretrained({TOKENIZER!r})
config = LlamaConfig(
    vocab_size=len(tokenizer), hidden_size=64, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2
)
LlamaForCausalLM(config).save_pretrained("model")
tokenizer.save_pretrained("model")
"""
NOTE = """
import json, time
last = time.perf_counter()
def note(tokens, time_s=None):
    global last
    now = time.perf_counter()
    with open("own.jsonl", "a") as file:
        print(json.dumps({"time_ms": 1000 * (time_s or now - last), "tokens": tokens}), file=file)
    last = now
"""
TORCH_PARTS = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, network = AutoTokenizer.from_pretrained("model"), AutoModelForCausalLM.from_pretrained("model")
texts = [json.loads(line)["text"] for line in open("data/train.jsonl")]
def collate(rows):
    batch = dict(tokenizer(rows, padding=True, return_tensors="pt"))
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}
loader = torch.utils.data.DataLoader(texts, batch_size=4, collate_fn=collate)
"""
LIGHTNING = """
import lightning
from lightning.pytorch.tuner import Tuner
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.lr = network.train(), 1e-4
    def training_step(self, batch):
        return self.network(**batch).loss
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)
    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        note(self.tokens)
    def on_train_batch_start(self, batch, index):
        self.tokens = int(batch["attention_mask"].sum())
module = Module()
trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
Tuner(trainer).lr_find(module, loader, num_training=8, max_lr=1e-3, update_attr=False)
trainer.fit(module, loader)
"""
TRL = """
from datasets import Dataset
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer
class Note(TrainerCallback):
    seen = 0
    def on_log(self, args, state, control, logs, **rest):
        note(logs["num_tokens"] - self.seen)
        self.seen = logs["num_tokens"]
settings = SFTConfig(
    "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, logging_steps=1, use_cpu=True, bf16=False
)
data = Dataset.from_dict({"text": texts})
SFTTrainer(network, settings, train_dataset=data, processing_class=tokenizer, callbacks=[Note()]).train()
"""
DEEPSPEED = """
import deepspeed
torch.distributed.init_process_group("gloo")
groups = [{"params": [each for each in network.parameters() if each.ndim == ndim]} for ndim in (1, 2)]
zero = {"stage": 2, "reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7}
config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero}
engine, *_ = deepspeed.initialize(model=network.train(), optimizer=torch.optim.AdamW(groups, 1e-4), config=config)
for batch in loader:
    engine.backward(engine(**batch).loss)
    engine.step()
    if engine.global_rank == 0:
        note(engine.world_size * int(batch["attention_mask"].sum()))
"""
MLX_LM = """
import sys
from mlx_lm import lora
from mlx_lm.tuner.callbacks import TrainingCallback
class Note(TrainingCallback):
    seen = 0
    def on_train_loss_report(self, report):
        note(report["trained_tokens"] - self.seen, 1 / report["iterations_per_second"])
        self.seen = report["trained_tokens"]
lora.get_reporting_callbacks = lambda *args, **kwargs: Note()
note(0)  # A step of ours ends when the next iteration has been queued, so our first holds no iteration.
sys.argv[1:] = "--train --model model --data data --batch-size 2 --num-layers 2 --steps-per-report 1".split()
lora.main()
"""
JAX = """
import jax
@jax.jit
def train_step(weights, rows):
    return weights - 1e-3 * jax.grad(lambda each: (jax.numpy.tanh(rows @ each) @ each).mean())(weights)
weights, rows = jax.numpy.ones((1024, 1024)), jax.numpy.ones((1024, 1024))
while True:
    weights = train_step(weights, rows).block_until_ready()
    note(None)
"""
SCRIPTS = {
    "lightning": (TORCH_PARTS + LIGHTNING, []),
    "trl": (TORCH_PARTS + TRL, []),
    "deepspeed": (TORCH_PARTS + DEEPSPEED, ["--nproc=2", "--env=DS_ACCELERATOR=cpu"]),
    "mlx_lm": (MLX_LM, []),
    "jax": (JAX, ["--step_at=train:train_step"]),
}


def write_data() -> None:
    generator, words = random.Random(0), ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]
    rows = [{"text": " ".join(generator.choices(words, k=generator.randint(8, 48)))} for _ in range(400)]
    Path("data").mkdir()
    Path("data/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frameworks", nargs="*", default=list(SCRIPTS))
    parser.add_argument("--python", required=True, type=os.path.abspath)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    with scratch():
        write_data()
        subprocess.run([options.python, "-c", MAKE_MODEL], check=True, capture_output=True)
        print("framework  warm-up  step_ms  its own  ratio   tokens  its own  padding  target: within 2%, and equal")
        for name in options.frameworks:
            source, flags = SCRIPTS[name]
            Path("train.py").write_text(NOTE + source)
            Path("own.jsonl").write_text("")
            common = [f"--python={options.python}", f"--steps={options.steps}", "--rounds=1", "--sensors=none"]
            variant = run("script", "--script=train.py", "--threads=1", "--offline", *common, *flags)
            steps, warmup = variant["rounds"][0]["steps"], len(variant["rounds"][0]["warmup_ms"])
            own = [json.loads(line) for line in Path("own.jsonl").read_text().splitlines()][warmup:]
            own = own[: options.steps - 1]
            our_ms, own_ms = sum(steps["time_ms"][: len(own)]), sum(each["time_ms"] for each in own)
            our_tokens, own_tokens = sum(steps.get("tokens", [])[: len(own)]), sum(each["tokens"] or 0 for each in own)
            is_met = abs(our_ms / own_ms - 1) <= 0.02 and our_tokens == own_tokens and not variant.get("doubts")
            padding = variant["metrics"].get("padding_percent")
            print(
                f"{name:10} {warmup:7} {our_ms / len(own):8.1f} {own_ms / len(own):8.1f} {our_ms / own_ms:6.3f} "
                f"{our_tokens:8.0f} {own_tokens:8.0f} {'' if padding is None else f'{padding:.0f}%':>8}  "
                f"{'met' if is_met else 'MISSED'}",
                flush=True,
            )


if __name__ == "__main__":
    main()
