"""A run's own tokenizer, for prompts, generated text and exports."""

from pathlib import Path

from monarch_slurm.data.corpus import Corpus
from monarch_slurm.data.prepared import TOKENIZER_DIR
from monarch_slurm.data.vocabulary import BYTES, ByteTokenizer, Tokenizer, find_tokenizer
from monarch_slurm.errors import InputError


def load_tokenizer(corpus: Corpus, home: Path) -> Tokenizer:
    if not corpus.has_tokenizer:
        raise InputError(f"The run in {home} has no tokenizer, as its recipe names none.")
    if corpus.tokenizer == BYTES:
        return ByteTokenizer()
    return find_tokenizer("data.tokenizer", str(home.absolute() / TOKENIZER_DIR))
