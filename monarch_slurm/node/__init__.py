"""What a process finds out about its own node, and does to it. Importing needs no torch."""
