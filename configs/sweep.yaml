# A sweep over the learning rate and the seed of a small Llama, each run on one node of 8 H100s.
#   longship plan configs/sweep.yaml --ranks 8 --hardware h100
#   for lr in 3e-4 1e-3 3e-3; do for seed in 0 1; do
#     mpirun -np 8 longship train configs/sweep.yaml data.train=CORPUS.h5 \
#       optimizer.lr=$lr train.seed=$seed || break 2
#   done; done
# Each run has its own run.dir, so the same loop resumes a stopped run and skips finished ones.
extends: llama-8b-128k.yaml
model:
  layers: 12
  dim: 1024
  heads: 8
  kv_heads: 4
  ffn_dim: 3584
  tie_embeddings: true
  rope: null
data:
  seq_len: 8192
  valid_fraction: 0.001
  valid_rows: 256
train:
  steps: 10000
  rows: 64
  micro_rows: 4
optimizer:
  lr: 1e-3
  warmup: 200
parallel:
  cp: 1
  shard: optimizer
memory:
  recompute: none
run:
  dir: runs/sweep/lr{optimizer.lr}-seed{train.seed}
  deterministic: false
  valid_every: 500
checkpoint:
  every: 1000
