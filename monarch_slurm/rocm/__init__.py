"""What is particular to AMD GPUs."""
