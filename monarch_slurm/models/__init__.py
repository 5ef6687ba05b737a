"""The built-in language models, and their import from and export to Hugging Face's format."""
