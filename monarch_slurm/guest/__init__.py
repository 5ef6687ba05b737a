"""Runs the user's own code in a run: a torchrun script on every worker, or a controller program."""
