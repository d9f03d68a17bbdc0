# The quick start's model on rows of 256: the first training phase of docs/hugging-face.md.
extends: quickstart.yaml
data:
  seq_len: 256
  valid_fraction: 0.1
  valid_rows: 200
train:
  steps: 800
  rows: 8
  micro_rows: 4
parallel:
  cp: 1
