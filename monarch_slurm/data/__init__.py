"""Turns a user's files into samples of tokens. Nothing here imports torch.

At launch, `corpus_builder` finds, tokenizes and checksums the data, and describes it as a `Corpus`.
Each worker then reads samples by number from a `TokenDataset`. `prepare` is `data prepare`.
"""
