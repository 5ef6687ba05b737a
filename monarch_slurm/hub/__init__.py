"""Hugging Face's hub and file formats. Its libraries are imported only where they are used."""
