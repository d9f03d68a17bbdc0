# The second training phase of docs/hugging-face.md: a higher RoPE base, and rows of 2,048.
extends: quickstart.yaml
model:
  from: runs/short-rows
  rope: {theta: 200000}
data:
  valid_fraction: 0.1
  valid_rows: 25
train:
  steps: 300
  seed: 1
optimizer:
  lr: 2e-3
  warmup: 10
  decay_steps: 250
