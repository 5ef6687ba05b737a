"""Checkpoints. `catalog` and `manifest` need no torch."""
