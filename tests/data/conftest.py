import pytest

from monarch_slurm.data import chunks, encoding, preparing
from tests.data.making import save_tokenizer


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    """A few kilobytes then cross every kind of boundary."""
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 1000)
    monkeypatch.setattr(encoding, "_PIECE_CHARACTERS", 300)
    monkeypatch.setattr(preparing, "SHARD_TOKENS", 700)
