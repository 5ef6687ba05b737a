"""What a run does about a failure: the pure policy, and the journal owner that applies it."""
