"""A training loop of your own, measured where it is.

python examples/tracked_loop.py
"""

import mlflow
import torch
from torch.utils.data import DataLoader, TensorDataset

import mlflow_bench

x = torch.randn(640, 256)
loader = DataLoader(TensorDataset(x, x.flip(1)), batch_size=32, shuffle=True)
model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 256))
optimizer = torch.optim.AdamW(model.parameters())

with mlflow.start_run(run_name="my run"), mlflow_bench.track("mlp", params={"batch_size": 32}) as trial:
    for _ in range(2):
        for step, (inputs, targets) in trial.over(loader):
            with step.stage("forward"):
                loss = torch.nn.functional.mse_loss(model(inputs), targets)
            with step.stage("backward"):
                loss.backward()
            with step.stage("optimizer"):
                optimizer.step()
                optimizer.zero_grad()
            step.log(loss=loss)

print(trial.result)
