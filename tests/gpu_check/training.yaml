# The job that scripts/gpu-check trains on a GPU and on the CPU, on packed text.
model: {layers: 2, dim: 128, heads: 2, kv_heads: 1, head_dim: 128, ffn_dim: 256, init_std: 0.07}
data: {seq_len: 2048, packing: split}
train: {steps: 80, precision: bf16}
optimizer: {lr: 3e-3, warmup: 10}
parallel: {cp: 2}
checkpoint: {save: false}
