"""The process that runs on each GPU: the built-in trainer, or a user's script."""
