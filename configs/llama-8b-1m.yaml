# Llama 3.1 8B's shape on rows of 1,048,576 tokens, on one node of 8 H100s.
# docs/parallelism.md lists its memory use.
#   longship plan configs/llama-8b-1m.yaml --ranks 8 --hardware h100
#   mpirun -np 8 longship train configs/llama-8b-1m.yaml data.train=CORPUS.h5
# Add model.from=DIRECTORY to start from published weights.
# A step may take half an hour, so signal scripts/train.sbatch earlier: --signal=B:USR1@3600.
model:
  layers: 32
  dim: 4096
  heads: 32
  kv_heads: 8
  ffn_dim: 14336
  vocab: 128256
  rope: {theta: 1e8}
data:
  seq_len: 1048576
train:
  steps: 1000
  rows: 4
  precision: bf16
optimizer:
  lr: 1e-5
  warmup: 20
parallel:
  cp: 8
memory:
  recompute: keep_attention
  offload: true
run:
  deterministic: false
  timeout: 3600
checkpoint:
  every: 20
