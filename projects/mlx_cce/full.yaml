# Eight models from 0.6B to 7B, for a 32 GB Mac or one 80 GB card. docs/benchmarks.md has the memory estimate.
workload: mlx_cce

batch_size: 8
seq_len: 1024
warmup: 5
steps: 95
dataset: emozilla/pg19-test
split: test
lora_layers: 0

cases:
  - {name: Qwen3-0.6B-4bit, model: mlx-community/Qwen3-0.6B-4bit}
  - {name: Llama-1B-full, model: mlx-community/Llama-3.2-1B-Instruct-bf16, lora: false}
  - {name: Llama-3B-4bit, model: mlx-community/Llama-3.2-3B-Instruct-4bit}
  - {name: Qwen2.5-3B-4bit, model: mlx-community/Qwen2.5-3B-Instruct-4bit}
  - {name: Phi-3.5-mini-4bit, model: mlx-community/Phi-3.5-mini-instruct-4bit}
  - {name: Qwen2.5-3B-8bit, model: mlx-community/Qwen2.5-3B-Instruct-8bit}
  - {name: Llama-3B-LoRA, model: mlx-community/Llama-3.2-3B-Instruct-bf16, batch_size: 4}
  - {name: Mistral-7B-4bit, model: mlx-community/Mistral-7B-Instruct-v0.3-4bit}
