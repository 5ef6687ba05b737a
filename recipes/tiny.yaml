# A byte-level Llama of 0.9M parameters that learns from Python's own source code.
# It trains in under a minute on a laptop, and runs on 1 to 8 workers.
model:
  dim: 128
  layers: 4
  heads: 4
  kv_heads: 2
  seq_len: 64

data:
  files:
    - ${python_stdlib:}/*.py
  validation_fraction: 0.05

train:
  steps: 200
  global_batch: 24
  eval_every: 50
  eval_samples: 96
  log_every: 1

optimizer:
  lr: 1e-3
  warmup_steps: 20

checkpoint:
  every_steps: 50

cluster:
  procs_per_node: 2
