"""What is known of a run: its state, folded from its journal, its status, and how it is finished.

Nothing here imports torch.
"""
