# Pre-trains Llama 3 8B on 16 nodes of eight MI300X. llama3_8b.yaml says how to prepare the data.
base: llama3_8b.yaml

train:
  global_batch: 512  # four million tokens
  eval_samples: 1024

cluster:
  nodes: 16
