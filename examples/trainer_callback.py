"""The transformers Trainer, measured by one callback. It needs `pip install transformers[torch]`.

python examples/trainer_callback.py
"""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from mlflow_bench import BenchCallback

sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=512, **sizes))
data = [{"input_ids": row, "labels": row} for row in torch.randint(512, (80, 32))]

with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(folder, max_steps=10, per_device_train_batch_size=8, report_to="mlflow")
    Trainer(model, args, train_dataset=data, callbacks=[BenchCallback("tiny-llama", warmup=2)]).train()
