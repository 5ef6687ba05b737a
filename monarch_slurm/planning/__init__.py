"""Estimates a recipe's memory, and chooses a parallel layout that fits. It imports no torch."""
