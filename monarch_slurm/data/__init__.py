"""From a user's files to samples of tokens. Nothing here imports torch."""
