"""A run as its journal tells it: its state, its status and its ending."""
