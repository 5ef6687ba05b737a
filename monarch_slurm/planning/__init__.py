"""Estimates a recipe's memory, and chooses a parallel layout that fits.

Only `tracer` and `recorder` import torch, and they run in a child process.
"""
