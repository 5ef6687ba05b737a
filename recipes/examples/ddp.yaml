run:
  script: recipes/examples/ddp.py
  args: [--checkpoint, "${run.dir}/state.pt"]

cluster:
  nodes: 2
  procs_per_node: 2
