"""The language models that the built-in trainer knows, and their import and export."""
