run:
  script: recipes/examples/lightning_fit.py

cluster:
  nodes: 2
