# Your own model and dataset, with sharding, exact recovery and TensorBoard.
run:
  task: recipes/examples/shapes.py:Shapes
task:
  dropout: 0.2
data:
  validation_fraction: 0.1
train:
  steps: 200
  global_batch: 48
  eval_every: 50
optimizer:
  lr: 5e-3
  warmup_steps: 10
checkpoint:
  every_steps: 50
cluster:
  procs_per_node: 2
