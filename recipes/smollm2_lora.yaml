# Teaches SmolLM2 to answer with an sbatch command, by LoRA, in a few minutes on CPU.
# The example conversations are generated from templates. Name your own with data.files=...
# docs/fine-tuning.md takes it from there to a folder that is ready to serve.
model:
  init_from: HuggingFaceTB/SmolLM2-135M-Instruct
  seq_len: 512

lora:
  rank: 8

data:
  files:
    - recipes/examples/sbatch_chat.jsonl
  format: chat
  pack: true
  validation_fraction: 0.05

train:
  epochs: 1
  global_batch: 1
  eval_every: 10
  prompts:
    - Run train.sh on 4 nodes for 2 hours.

optimizer:
  lr: 1e-3
  schedule: linear
  warmup_steps: 3
  weight_decay: 0
