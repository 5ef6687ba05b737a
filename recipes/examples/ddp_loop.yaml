run:
  script: recipes/examples/ddp_loop.py

checkpoint:
  every_steps: 100

cluster:
  nodes: 2
  procs_per_node: 2
