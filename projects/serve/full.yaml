# vLLM with and without CUDA graphs, on one 80 GB NVIDIA card. Install vLLM first, as README.md says.
# Estimated, not measured: the weights take 7.5 GiB (4.0 billion x 2 bytes). A token's KV cache takes 144 KiB
# (36 layers x 2 x 8 heads x 128 x 2 bytes), so 64 requests of at most 1,300 tokens need 11.4 GiB. With some 4 GiB
# for activations and graphs that is 23 GiB. vLLM reserves about 90% of the card whatever it needs.
workload: serve
server: vllm
server_bin: ~/.venvs/vllm/bin
model: Qwen/Qwen3-4B
device: cuda
prompt_tokens: 512-1024
new_tokens: 256
slo: ttft_ms<=500,tpot_ms<=25
steps: 4
matrix:
  concurrency: [1, 16, 64]
variants:
  graphs:
    server_args: --max-model-len 4096
  eager:
    server_args: --max-model-len 4096 --enforce-eager
