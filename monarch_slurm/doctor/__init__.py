"""Finds out whether a cluster can train a recipe, and says how to mend what it cannot."""
