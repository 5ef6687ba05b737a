# The runs beside this file were trained from it, and stopped after a few steps.
# Small micro-batches make a step slow enough for that.
model: {dim: 4, layers: 1, heads: 1, ffn_dim: 4, seq_len: 8, tie_embeddings: true}
data: {files: [text.txt], validation_fraction: 0.05}
train: {steps: 1000, global_batch: 96, micro_batch: 1, eval_samples: 4, sample_tokens: 0}
optimizer: {lr: 1e-2, warmup_steps: 2}
checkpoint: {every_steps: 2, keep: 1}
cluster: {device: cpu, threads_per_proc: 1}
