# Fine-tunes SmolLM2 on plain text, on CPU or GPU: by default, on a part of Python's own source.
# Name your text with data.files=..., and take the result with `monarch-slurm checkpoint export`.
model:
  init_from: HuggingFaceTB/SmolLM2-135M-Instruct
  seq_len: 128

data:
  files:
    - ${python_stdlib:}/asyncio/*.py
  validation_fraction: 0.05

train:
  steps: 20
  global_batch: 8
  eval_every: 5
  eval_samples: 16
  sample_tokens: 16

optimizer:
  lr: 1e-4
  warmup_steps: 2
  weight_decay: 0

parallel:
  strategy: ddp

checkpoint:
  keep: 2
