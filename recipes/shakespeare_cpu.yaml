# nanoGPT's CPU budget: 4 layers, 4 heads, width 128, context 64, batch 12, 2,000 steps.
# The text is data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn.
model:
  dim: 128
  layers: 4
  heads: 4
  ffn_dim: 352
  seq_len: 64
  tie_embeddings: true

data:
  files:
    - data/tinyshakespeare.txt
  validation_fraction: 0.1

train:
  steps: 2000
  global_batch: 12
  eval_every: 500
  eval_samples: null
  sample_tokens: 200
  prompts: ["ROMEO:"]

optimizer:
  lr: 3e-3
  beta2: 0.99
  warmup_steps: 100
  schedule: wsd
  decay_fraction: 0.5
  final_lr_fraction: 0

parallel:
  strategy: ddp

cluster:
  procs_per_node: 2
  device: cpu
