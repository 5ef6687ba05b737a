"""Callbacks that give a Hugging Face Trainer or a Lightning script what `Loop` has.

Each submodule imports its library, and this package imports neither.
"""
