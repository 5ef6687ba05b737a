"""Saving and restoring state, on disk and in memory. `catalog` and `manifest` need no torch."""
