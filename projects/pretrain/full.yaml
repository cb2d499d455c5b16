# Qwen3-4B on 8 x 8192 tokens a step, on an NVIDIA or AMD GPU.
# In one pass its activations come to hundreds of GiB. For the same step in far less memory, add:
#   -P batch_size=1 -P grad_accum=8 -P gradient_checkpointing=true
workload: pretrain
model: Qwen/Qwen3-4B
device: cuda
dtype: bfloat16
attention: auto
batch_size: 8
seq_len: 8192
steps: 10
warmup: 3
