# Leaves the architecture to the model.init_from that a test gives.
model: {seq_len: 16}
data:
  files: ["${python_stdlib:}/*.py"]
  validation_fraction: 0.05
train: {steps: 60, global_batch: 24, eval_samples: 30, sample_tokens: 2}
optimizer: {lr: 3e-3, warmup_steps: 5}
cluster: {device: cpu, procs_per_node: 2, threads_per_proc: 1}
