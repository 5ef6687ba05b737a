run:
  program: recipes/examples/hello.py

cluster:
  nodes: 2
