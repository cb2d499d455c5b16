# transformers against TensorRT-LLM on one NVIDIA GPU. Install TensorRT-LLM first, as README.md says.
workload: generate
model: Qwen/Qwen3-4B
device: cuda
dtype: bfloat16
prompt: >-
  Write the liner notes for an instrumental album that was recorded over one winter in a disused railway station.
  The band is a cellist, a drummer and a woman who repairs organs. Describe each of the five tracks in turn: its
  tempo, its key, the instruments that lead it, and what could be heard outside while it was being played. One
  track was interrupted by a freight train, and they kept that take. Close with a paragraph on why they chose the
  station, and on what they would do differently. Write warmly and plainly, for a reader who is not a musician.
chat_template: true
new_tokens: 200
temperature: 0.7
top_k: 40
top_p: 0.9
seed: 42
steps: 5
warmup: 2
variants:
  transformers:
  trtllm:
    python: ~/.venvs/trtllm/bin/python
