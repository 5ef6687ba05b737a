run:
  program: recipes/examples/rl.py

cluster:
  nodes: 2
