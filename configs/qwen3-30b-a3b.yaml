# Qwen3-30B-A3B's shape on rows of 32,768 tokens, on 2 nodes of 8 H100s.
#   longship plan configs/qwen3-30b-a3b.yaml --ranks 16 --hardware h100
#   srun --mpi=pmix -N 2 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 8 \
#     longship train configs/qwen3-30b-a3b.yaml data.train=CORPUS.h5
# Add model.from=DIRECTORY to start from published weights.
model:
  layers: 48
  dim: 2048
  heads: 32
  kv_heads: 4
  head_dim: 128
  ffn_dim: 6144
  vocab: 151936
  norm_eps: 1e-6
  qk_norm: true
  rope: {theta: 1e6}
  moe: {experts: 128, top_k: 8, ffn_dim: 768, aux_weight: 0.008}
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
