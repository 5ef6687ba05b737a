import dataclasses
import gzip
import json
import os
import shutil
import subprocess
import sys

import pytest

from monarch_slurm.data import sources
from monarch_slurm.data.corpus import Corpus, corpus_has_changed
from monarch_slurm.data.corpus_builder import build_corpus
from monarch_slurm.data.dataset import TokenDataset
from monarch_slurm.data.prepare import prepare_folder
from monarch_slurm.data.tokenizer import load_tokenizer
from monarch_slurm.errors import InputError
from tests.data.inputs import (
    as_released,
    json_lines,
    recipe_of,
    save_tokenizer,
    texts,
    write,
    write_megatron,
)

RECORDS = json_lines(texts(40))
FINGERPRINT = "5bd05b6f8dc690629f060dba29abf12cb3a89c87ee7e8befb8790601702b4e8a"
RELEASED_FINGERPRINT = "7886632c10a5781e8e20ba4db538f3d3ca342993dd08d1d0b77c205caeda52c2"


def through_json(corpus):
    return Corpus.from_dict(json.loads(json.dumps(dataclasses.asdict(corpus))))


def test_small_files_move_into_the_run_and_match_prepared_ones(tmp_path, tokenizer):
    path, home = write(tmp_path / "a.jsonl", RECORDS), tmp_path / "home"
    prepare_folder([path], str(tmp_path / "out"), tokenizer, workers=1)
    recipe = recipe_of(path)
    corpus = through_json(build_corpus(recipe, tmp_path / "scratch", tokenizer))
    shutil.move(tmp_path / "scratch", home)
    assert build_corpus(recipe, tmp_path / "again", str(home / "tokenizer")) == corpus
    os.remove(path)
    assert not corpus_has_changed(corpus, home)
    assert load_tokenizer(corpus, home).size == corpus.vocab_size > 256
    prepared = build_corpus(recipe_of(tmp_path / "out"), tmp_path / "other", None)
    assert prepared.fingerprint == corpus.fingerprint
    batches = [TokenDataset(recipe, c, home).training(range(9)).tokens for c in (corpus, prepared)]
    assert (batches[0] == batches[1]).all()


def test_the_fingerprint_is_of_content_order_proportions_and_tokenizer(tmp_path, tokenizer):
    a, moved = write(tmp_path / "a", "a" * 99), write(tmp_path / "moved", "a" * 99)
    b, megatron = write(tmp_path / "b", "b" * 99), write_megatron(tmp_path / "m", [[[1] * 99]])

    def of(*files, tokenizer=None, **data):
        return build_corpus(recipe_of(*files, **data), tmp_path / "scratch", tokenizer).fingerprint

    assert of(a, b) == of(moved, b)
    assert of(mixture={a: 1, b: 3}) == of(mixture={moved: 0.25, b: 0.75})
    other = save_tokenizer(tmp_path / "other", size=280)
    different = [of(a), of(b), of(a, b), of(b, a), of(mixture={a: 1, b: 3})]
    different += [
        of(mixture={a: 1, b: 2}),
        *(of(megatron, tokenizer=t) for t in (tokenizer, other)),
    ]
    assert len(set(different)) == len(different)


def test_a_change_after_submission_is_noticed(tmp_path):
    path, prefix = write(tmp_path / "a", "a" * 99), write_megatron(tmp_path / "m", [[[1] * 99]])
    corpora = [build_corpus(recipe_of(p, vocab_size=256), tmp_path, None) for p in (path, prefix)]
    assert [corpus.has_tokenizer for corpus in corpora] == [True, False]
    assert not any(corpus_has_changed(corpus, tmp_path) for corpus in [*corpora, Corpus()])
    write(tmp_path / "a", "b" * 99)
    write_megatron(tmp_path / "m", [[[2] * 99]])
    assert all(corpus_has_changed(corpus, tmp_path) for corpus in corpora)


def test_the_fingerprint_that_runs_have_stored_stays_the_same(tmp_path):
    corpus = build_corpus(recipe_of(write(tmp_path / "a", "a" * 99)), tmp_path, None)
    assert corpus.fingerprint == FINGERPRINT
    released = Corpus.from_dict(as_released(corpus, RELEASED_FINGERPRINT))
    assert released.comparable_to(corpus).fingerprint == FINGERPRINT
    assert not corpus_has_changed(released, tmp_path)
    write(tmp_path / "a", "b" * 99)
    assert corpus_has_changed(released, tmp_path)
    assert through_json(Corpus()) == Corpus()


@pytest.fixture(scope="module")
def shelf(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("shelf")
    files = {"a.jsonl": RECORDS, "a.gz": gzip.compress(b"a"), "short": "a" * 9, "lone.bin": "a"}
    for name, content in {**files, "big": "a" * 20000, "odd.idx": "a", "odd.bin": "a"}.items():
        write(folder / name, content)
    for name in ("m", "cut-bin", "cut-idx"):
        write_megatron(folder / name, [[[299] * 99]])
    for name in ("out", "cut"):
        prepare_folder([str(folder / "a.jsonl")], str(folder / name), tokenizer, workers=1)
    for name in ("cut-bin.bin", "cut-idx.idx", "cut/tokens-00000.u16"):
        os.truncate(folder / name, 40)
    save_tokenizer(folder / "other", size=280)
    save_tokenizer(folder / "endless", eos_token=None)
    write(folder / save_tokenizer(folder / "broken") / "tokenizer.json", "{")
    return folder


@pytest.mark.parametrize(
    ("files", "name", "settings", "message"),
    [
        ("", None, {}, "data.files is empty"),
        ("absent*", None, {}, "data.files: no file matches"),
        ("other", None, {}, "is a directory"),
        ("a.gz", None, {}, "is a gzip file.*data prepare"),
        ("short", None, {}, "too few for one sample"),
        ("big", "other", {}, "not yet tokenized.*data prepare"),
        ("out", "other", {}, "prepared with another tokenizer"),
        ("out", "bytes", {}, "prepared with another tokenizer"),
        ("out/*", None, {}, "inside prepared data"),
        ("out", None, {"vocab_size": 256}, "model.vocab_size is only 256"),
        ("out", None, {"format": "chat"}, "was prepared as text"),
        ("cut", None, {}, "tokens-00000.u16 has 40 bytes"),
        ("m", None, {}, "Set data.tokenizer, or model.vocab_size"),
        ("m", "bytes", {}, "holds token 299"),
        ("m", "other", {"format": "chat"}, "marks no replies"),
        ("m big", None, {"vocab_size": 300}, "data prepare"),
        ("m short", None, {"vocab_size": 300}, "needs the tokenizer"),
        ("cut-bin", "bytes", {}, "cut-bin.bin has 40 bytes"),
        ("cut-idx.bin", "bytes", {}, "cut-idx.idx is truncated"),
        ("lone.bin", "bytes", {}, "has no lone.idx"),
        ("odd", "bytes", {}, "not a Megatron index"),
        ("a.jsonl", "endless", {}, "no token to end a document"),
        ("a.jsonl", "broken", {}, "cannot be loaded"),
        ("a.jsonl", "out", {}, "has no tokenizer.json"),
        ("a.jsonl", None, {"format": "chat"}, "needs a tokenizer with a chat template"),
        ("big", None, {"mixture": {"/a": 1}}, "both set"),
        ("", None, {"mixture": {"/a": 0}}, "must be above 0"),
    ],
)
def test_what_would_fail_later_is_refused(
    tmp_path, shelf, monkeypatch, files, name, settings, message
):
    monkeypatch.setattr(sources, "SMALL_BYTES", 15000)
    recipe = recipe_of(*(shelf / name for name in files.split()), **settings)
    tokenizer = name if name in (None, "bytes") else str(shelf / name)
    with pytest.raises(InputError, match=message):
        build_corpus(recipe, tmp_path, tokenizer)


def test_bytes_need_neither_torch_nor_the_hf_extra(tmp_path):
    program = """
import pathlib, sys
absent = "torch tokenizers transformers huggingface_hub jinja2 pyarrow zstandard"
sys.modules.update(dict.fromkeys(absent.split()))
from monarch_slurm.data import corpus_builder, dataset, tokenizer
from monarch_slurm.recipe.schema import DataSection, Recipe
recipe, home = Recipe(data=DataSection(files=sys.argv[2:])), pathlib.Path(sys.argv[1])
found = corpus_builder.build_corpus(recipe, home, None)
dataset.TokenDataset(recipe, found, home).training([0])
tokenizer.load_tokenizer(found, home).save(home)
"""
    files = [write(tmp_path / "a.txt", " ".join(texts(40))), write(tmp_path / "a.jsonl", RECORDS)]
    subprocess.run([sys.executable, "-c", program, str(tmp_path), *files], check=True)
