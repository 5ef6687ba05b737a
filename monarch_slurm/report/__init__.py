"""Reading a run, and what follows its ending: hooks, and runs that wait for it.

Nothing here imports torch.
"""
