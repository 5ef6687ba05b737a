"""What to do after a fault: the pure policy, the choice of nodes, and the journal's owner."""
