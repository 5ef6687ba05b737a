"""Turns a user's files into samples of tokens. Nothing here imports torch.

At launch, `corpus_builder` finds, tokenizes and checksums the data, and describes it as a `Corpus`.
Workers then read samples by number from a `TokenDataset`. `prepare` implements `data prepare`.
"""
