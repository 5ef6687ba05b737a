# Small enough that a test spends its time starting processes, not training.
base: ../../recipes/tiny.yaml
model: {dim: 32, layers: 2, heads: 4, kv_heads: 2, seq_len: 16}
train: {steps: 60, eval_every: 25, eval_samples: 30, sample_tokens: 2}
optimizer: {lr: 3e-3, warmup_steps: 5}
checkpoint: {every_steps: 10}
cluster: {device: cpu, threads_per_proc: 1}
