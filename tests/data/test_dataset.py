import os
import time
from collections import Counter

import numpy as np
import psutil
import pytest

from monarch_slurm.data.prepare import prepare_folder
from monarch_slurm.data.token_files import PreparedManifest
from monarch_slurm.data.tokenizer import ByteTokenizer
from monarch_slurm.errors import InputError
from tests.data.inputs import json_lines, samples_of, texts, write, write_index, write_megatron

PINNED = [135, 199, 230]


def test_an_epoch_visits_the_training_text_once_and_never_the_held_out_end(tmp_path):
    paths = [write(tmp_path / f"{n}.txt", bytes(range(n, n + 50))) for n in range(0, 250, 50)]
    samples = samples_of(tmp_path, *paths, validation_fraction=0.196)
    epochs = [samples.training(range(start, start + 25)) for start in (0, 25)]
    for tokens, counted, documents, _ in epochs:
        assert (tokens.dtype, counted, documents) == (np.int64, None, None)
        assert (np.diff(tokens) % 201 == 1).all()
        assert len(set(tokens[:, 1:].flat)) == 200 and tokens.max() == 200
    assert set(epochs[0].tokens[:, 0]) != set(epochs[1].tokens[:, 0])
    held_out = samples.validation(range(samples.validation_count)).tokens
    assert held_out[:, :-1].flatten().tolist() == list(range(201, 249))
    assert samples.training([]).tokens.shape == (0, 9)


def test_a_sample_follows_from_the_seed_and_its_number_in_every_release(tmp_path):
    path = write(tmp_path / "a.txt", bytes(range(256)))
    assert samples_of(tmp_path, path).training([0, 1, 10**12]).tokens[:, 0].tolist() == PINNED
    assert samples_of(tmp_path, path).training([10**12]).tokens[0, 0] == PINNED[2]
    assert samples_of(tmp_path, path, seed=1).training([0, 1]).tokens[:, 0].tolist() != PINNED[:2]


def test_a_mixture_keeps_its_proportions_and_each_source_its_own_epochs(tmp_path):
    small = write(tmp_path / "small", bytes(range(26)))
    large = write(tmp_path / "large", bytes(range(100, 200)) * 100)
    samples = samples_of(tmp_path, mixture={small: 0.75, large: 0.25}, eval_samples=8)
    tokens = samples.training(range(40)).tokens
    from_small = tokens[:, 0] < 100
    assert (from_small.reshape(10, 4).sum(axis=1) == 3).all()
    assert tokens[from_small].max() == 16
    assert all(len(set(epoch)) == 16 for epoch in tokens[from_small, 1:].reshape(15, 16))
    held_out = samples.validation(range(samples.validation_count)).tokens
    assert Counter(held_out[:, 0] == 17) == {True: 6, False: 2}


def test_documents_change_where_a_new_one_starts_in_prepared_data(tmp_path, tokenizer):
    out = tmp_path / "out"
    prepare_folder([write(tmp_path / "a.jsonl", json_lines(texts(400, 4)))], str(out), tokenizer)
    samples = samples_of(tmp_path, out, seq_len=32, mask_documents=True, validation_fraction=0)
    tokens, _, documents, _ = samples.training(range(150))
    assert documents.dtype == np.int32 and not documents[:, 0].any()
    assert (np.diff(documents) == (tokens[:, 1:-1] == 0)).all()


def test_each_plain_text_file_is_one_document(tmp_path):
    for letter in "abc":
        write(tmp_path / f"{letter}.txt", letter * 50)
    settings = {"seq_len": 16, "mask_documents": True, "validation_fraction": 0}
    tokens, _, documents, _ = samples_of(tmp_path, tmp_path / "*.txt", **settings).training(
        range(30)
    )
    assert documents.any()
    assert (np.diff(documents) == (np.diff(tokens[:, :-1]) != 0)).all()


@pytest.mark.parametrize(("dtype", "name"), [("<u2", ""), ("<i4", ".idx"), ("<u2", ".*")])
def test_megatrons_documents_may_span_sequences_or_be_empty(tmp_path, dtype, name):
    documents = [[[n, n], [n] * (n % 3)] if n % 7 else [] for n in range(300, 344)]
    prefix = write_megatron(tmp_path / "corpus", documents, dtype)
    settings = {"vocab_size": 400, "mask_documents": True, "validation_fraction": 0}
    tokens, _, numbers, _ = samples_of(tmp_path, prefix + name, **settings).training(range(60))
    assert set(tokens.flat) == {n for n in range(300, 344) if n % 7}
    assert (np.diff(numbers) == (np.diff(tokens[:, :-1]) != 0)).all()


@pytest.mark.parametrize("token", [400, -1])
def test_a_token_beyond_the_model_names_its_file(tmp_path, token):
    prefix = write_megatron(tmp_path / "corpus", [[[5] * 100 + [token]]], "<i4")
    samples = samples_of(tmp_path, prefix, vocab_size=400)
    with pytest.raises(InputError, match=rf"corpus\.idx holds token {token},"):
        samples.validation([0])


def test_a_file_that_shrinks_is_named(tmp_path):
    samples = samples_of(tmp_path, write(tmp_path / "a.txt", "x" * 100))
    os.truncate(tmp_path / "a.txt", 1)
    with pytest.raises(OSError, match=r"a\.txt has shrunk"):
        samples.training([0])


def test_few_of_many_files_are_open(tmp_path):
    for number in range(500):
        write(tmp_path / f"{number}.txt", f"{number:16}")
    samples, before = samples_of(tmp_path, tmp_path / "*.txt"), psutil.Process().num_fds()
    samples.training(range(1000))
    assert psutil.Process().num_fds() - before <= 256


def sparse(path, size):
    path.touch()
    os.truncate(path, size)


def sparse_megatron(folder, tokens):
    write_index(folder / "corpus", [tokens // 1000] * 1000, range(1001), "<u2")
    sparse(folder / "corpus.bin", 2 * tokens)
    return folder / "corpus"


def sparse_prepared(folder, tokens):
    layout = {"kind": "text", "tokenizer": "bytes", "dtype": "u1", "shard_tokens": 2**30}
    manifest = PreparedManifest(**layout, tokens=tokens, documents=tokens // 1000, finished=True)
    for name, size in manifest.file_sizes().items():
        sparse(folder / name, size)
    manifest.write(folder)
    ByteTokenizer().save(folder / "tokenizer")
    return folder


@pytest.mark.parametrize("make", [sparse_megatron, sparse_prepared])
def test_a_trillion_tokens_start_at_once(tmp_path, make, monkeypatch):
    """Apart from the one reading for checksums, which test_checksums.py shows is not repeated."""
    monkeypatch.setattr("monarch_slurm.data.corpus_builder.with_checksums", lambda parts, *_: parts)
    path, start = make(tmp_path, 10**12), time.process_time()
    samples = samples_of(tmp_path, path, vocab_size=256, seq_len=64, mask_documents=True)
    assert samples.training([0, 10**10]).documents.shape == (2, 64)
    assert samples.validation([samples.validation_count - 1]).tokens.shape == (1, 65)
    assert time.process_time() - start < 2
