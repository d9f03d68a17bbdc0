# Mixtral 8x7B's shape on rows of 32,768 tokens, on 4 nodes of 8 H100s.
#   longship plan configs/mixtral-8x7b.yaml --ranks 32 --hardware h100
#   srun --mpi=pmix -N 4 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 8 \
#     longship train configs/mixtral-8x7b.yaml data.train=CORPUS.h5
# Add model.from=DIRECTORY to start from published weights.
model:
  layers: 32
  dim: 4096
  heads: 32
  kv_heads: 8
  ffn_dim: 14336
  vocab: 32000
  rope: {theta: 1e6}
  moe: {experts: 8, top_k: 2, aux_weight: 0.04}
data:
  seq_len: 32768
train:
  steps: 1000
  rows: 128
  precision: bf16
optimizer:
  lr: 2e-5
  warmup: 50
parallel:
  ep: 8
memory:
  recompute: keep_attention
run:
  deterministic: false
checkpoint:
  every: 100
