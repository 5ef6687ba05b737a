run:
  script: recipes/examples/hf_trainer.py
  args: [--output, "${run.dir}/model"]

cluster:
  nodes: 2
