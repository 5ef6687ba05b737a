"""Reading a run. Nothing here imports torch."""
