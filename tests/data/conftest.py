import pytest

from monarch_slurm.data import checksums, prepare, readers, tokenize
from tests.data.inputs import save_tokenizer


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    """A few kilobytes then cross every kind of boundary."""
    monkeypatch.setattr(readers, "CHUNK_CHARACTERS", 1000)
    monkeypatch.setattr(tokenize, "_PIECE_CHARACTERS", 300)
    monkeypatch.setattr(prepare, "SHARD_TOKENS", 700)
    monkeypatch.setattr(readers, "_READ_CHARACTERS", 7)


@pytest.fixture(autouse=True)
def checksum_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "checksum-cache"
    monkeypatch.setattr(checksums, "cache_folder", lambda: folder)
    return folder
