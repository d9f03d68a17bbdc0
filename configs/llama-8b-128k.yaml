# Llama 3.1 8B's shape on rows of 131,072 tokens, on one node of 8 H100s.
#   longship plan configs/llama-8b-128k.yaml --ranks 8 --hardware h100
#   mpirun -np 8 longship train configs/llama-8b-128k.yaml data.train=CORPUS.h5
# Add model.from=DIRECTORY to start from published weights.
model:
  layers: 32
  dim: 4096
  heads: 32
  kv_heads: 8
  ffn_dim: 14336
  vocab: 128256
  rope: {theta: 500000, scaling: llama3, factor: 8, original_length: 8192}
data:
  seq_len: 131072
train:
  steps: 1000
  rows: 32
  precision: bf16
optimizer:
  lr: 2e-5
  warmup: 50
parallel:
  cp: 8
memory:
  recompute: keep_attention
run:
  deterministic: false
checkpoint:
  every: 50
