# The step that scripts/gpu-check times, on one causal row. pytorch_gpu_step.py has the same shape.
model: {layers: 4, dim: 2048, heads: 16, kv_heads: 4, ffn_dim: 5632, vocab: 32000}
data: {seq_len: 16384, packing: split, document_mask: false, shuffle: false}
train: {steps: 6, precision: bf16}
checkpoint: {save: false}
run: {device: cuda}
