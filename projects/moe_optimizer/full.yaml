# Four layers of up to 256 experts, under each of AdamW's three implementations: 27 cases.
# It runs on the CPU and needs about 5 GiB of memory; for a GPU add -P device=cuda.
workload: moe_optimizer
matrix:
  experts: [1, 2, 4, 8, 16, 32, 64, 128, 256]
  adamw: [foreach, loop, fused]
layers: 4
hidden: 7168
intermediate: 2048
rank: 8
dtype: bfloat16
steps: 5
warmup: 2
