"""`data.validation_files`, which take the place of the held-out end of the training data."""

import os
import shutil

import numpy as np
import pytest

from monarch_slurm import load_recipe
from monarch_slurm.data.corpus import corpus_has_changed
from monarch_slurm.data.prepare import prepare_folder
from monarch_slurm.errors import InputError
from tests.data.inputs import (
    json_lines,
    parquet_of,
    recipe_of,
    samples_of,
    texts,
    turns,
    write,
    write_megatron,
)
from tests.data.test_chat import learned
from tests.data.test_packing import opened, talks
from tests.data.test_truncation import LONG

HELD_OUT = [f"held out {n}" for n in range(9)]
TEXT = "".join(f"{line}\n" for line in HELD_OUT).encode()


@pytest.fixture
def train(tmp_path):
    return write(tmp_path / "train.txt", " ".join(texts(20)))


def prepared(tmp_path, path):
    prepare_folder([path], str(tmp_path / "prepared"), "bytes", workers=1)
    return str(tmp_path / "prepared")


@pytest.mark.parametrize("form", ["text", "jsonl", "parquet", "prepared", "megatron", "glob"])
def test_all_of_them_is_validated_and_nothing_is_held_out_of_training(tmp_path, train, form):
    records = write(tmp_path / "valid.jsonl", json_lines(HELD_OUT))
    write(tmp_path / "part-1.txt", TEXT[:50])
    write(tmp_path / "part-2.txt", TEXT[50:])
    named = {
        "text": write(tmp_path / "valid.txt", TEXT),
        "jsonl": records,
        "parquet": write(tmp_path / "valid.parquet", parquet_of([{"text": t} for t in HELD_OUT])),
        "prepared": prepared(tmp_path, records),
        "megatron": write_megatron(tmp_path / "megatron", [[list(TEXT)]]),
        "glob": str(tmp_path / "part-*.txt"),
    }[form]
    samples = samples_of(tmp_path / "home", train, validation_files=[named])
    rows = samples.validation(range(samples.validation_count)).tokens
    assert [bytes(row.tolist()) for row in rows] == [TEXT[n : n + 9] for n in range(0, 91, 8)]
    whole = samples_of(tmp_path / "whole", train, validation_fraction=0)
    assert samples.per_epoch == whole.per_epoch
    np.testing.assert_array_equal(samples.training(range(99))[0], whole.training(range(99))[0])


def test_conversations_are_validated_one_by_one_beside_a_packed_mixture(tmp_path, tokenizer):
    a, b = (write(tmp_path / f"{n}.jsonl", json_lines(talks(9, n), "messages")) for n in range(2))
    held_out = [turns(LONG * 3 if n == 2 else "speak", f"own {n}") for n in range(5)]
    path = write(tmp_path / "valid.jsonl", json_lines(held_out, "messages"))
    settings = {"seq_len": 127, "format": "chat", "pack": True, "validation_files": [path]}
    recipe = recipe_of(mixture={a: 3, b: 1}, **settings)
    samples, corpus = opened(recipe, tmp_path / "home", tokenizer)
    batch = samples.validation(range(samples.validation_count))
    assert learned(tokenizer, batch) == [f"own {n}</s>" for n in (0, 1, 3, 4)]
    first = samples.training(
        [n for n in range(99) if n % 4 != 2][: corpus.sources[0].packing.samples]
    )
    assert "".join(learned(tokenizer, first)).count("</s>") == 9


@pytest.mark.parametrize("how", ["same", "glob", "link", "copy", "prepared"])
def test_a_file_that_is_also_trained_on_is_refused(tmp_path, train, how):
    os.symlink(train, tmp_path / "link")
    files, held_out = {
        "same": (train, train),
        "glob": (tmp_path / "*.txt", write(tmp_path / "valid.txt", TEXT)),
        "link": (train, tmp_path / "link"),
        "copy": (train, shutil.copy(train, tmp_path / "copy")),
        "prepared": (prepared(tmp_path, train), train),
    }[how]
    with pytest.raises(InputError, match=r"data\.validation_files.*trained on"):
        samples_of(tmp_path / "home", files, validation_files=[str(held_out)])


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "no file matches"), ("", "is empty"), ("8 tokens", "too few for one sample")],
)
def test_a_file_without_a_sample_is_refused(tmp_path, train, content, message):
    if content is not None:
        write(tmp_path / "valid.txt", content)
    with pytest.raises(InputError, match=f"^data.validation_files.*{message}"):
        samples_of(tmp_path / "home", train, validation_files=[str(tmp_path / "valid.txt")])


def test_a_job_notices_a_file_that_changed_after_the_launch(tmp_path, train):
    path = write(tmp_path / "valid.txt", TEXT)
    _, corpus = opened(recipe_of(train, validation_files=[path]), tmp_path / "home", None)
    assert not corpus_has_changed(corpus, tmp_path / "home")
    write(tmp_path / "valid.txt", TEXT + b"more")
    assert corpus_has_changed(corpus, tmp_path / "home")


def test_a_task_is_pointed_to_its_own_method():
    with pytest.raises(InputError, match=r"Define validation_dataset\(\)"):
        load_recipe(recipe_of(), ["run.task=task.py:Mine", "data.validation_files=a.txt"])
