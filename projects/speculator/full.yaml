# An EAGLE-3 draft for Qwen3-8B on one CUDA GPU, with the library's own defaults.
# The batch is synthetic; for real data add -P data_path=FOLDER, and for several GPUs -P nproc=N.
workload: speculator
verifier_name_or_path: Qwen/Qwen3-8B
total_seq_len: 4096
device: cuda
steps: 50
warmup: 10
