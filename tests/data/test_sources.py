"""A file counts once, so that the text it holds out is not trained on."""

import gzip
import json
import os
import shutil

import pytest

from monarch_slurm.data.corpus import Corpus
from monarch_slurm.data.corpus_builder import build_corpus
from monarch_slurm.data.prepare import prepare_folder
from monarch_slurm.errors import InputError
from tests.data.inputs import (
    as_released,
    json_lines,
    recipe_of,
    stored_tokens,
    write,
    write_megatron,
)

TEXT = "".join(f"N{number:03d}." for number in range(100))


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "data"
    (folder / "sub").mkdir(parents=True)
    write(folder / "m.txt", TEXT.lower())
    write(folder / "shard.txt", TEXT)
    os.symlink("shard.txt", folder / "latest.txt")
    os.link(folder / "shard.txt", folder / "twin.txt")
    os.symlink(folder, tmp_path / "alias")
    return folder


@pytest.mark.parametrize(
    "patterns", ["*.txt", "m.txt s*.txt *d.txt sub/../shard.txt ../alias/*.txt"]
)
def test_a_file_counts_once_and_links_leave_the_order_alone(tmp_path, data, patterns):
    paths = [f"{data}/{pattern}" for pattern in patterns.split()]
    corpus = build_corpus(recipe_of(*paths), tmp_path, None)
    assert [part.path for part in corpus.parts] == [f"{data}/m.txt", f"{data}/shard.txt"]
    prepare_folder(paths, str(tmp_path / "out"), "bytes", workers=1)
    assert bytes(stored_tokens(tmp_path / "out")).decode() == TEXT.lower() + TEXT


def test_linked_folders_and_megatron_files_count_once(tmp_path, data):
    prepare_folder([f"{data}/shard.txt"], str(data / "p1"), "bytes", workers=1)
    os.symlink("p1", data / "p2")
    shutil.copytree(data / "p1", data / "p3", copy_function=os.link)
    write_megatron(data / "g1", [[[1] * 99]])
    shutil.copy(data / "g1.idx", data / "g2.idx")
    os.symlink("g1.bin", data / "g2.bin")
    corpus = build_corpus(recipe_of(data / "p?", data / "g?.*"), tmp_path, None)
    assert [part.path for part in corpus.parts] == [f"{data}/p1", f"{data}/g1.idx"]


@pytest.mark.parametrize("other", ["*.txt", "latest.txt", "twin.txt", "../alias/shard.txt"])
def test_sources_that_overlap_are_refused(tmp_path, data, other):
    recipe = recipe_of(mixture={f"{data}/shard.txt": 1, f"{data}/{other}": 1})
    with pytest.raises(InputError, match=r"shares .*held-out text be trained on"):
        build_corpus(recipe, tmp_path, None)


def prepared(out, *paths, **options):
    prepare_folder([*map(str, paths)], str(out), "bytes", workers=1, **options)
    return str(out)


def test_a_copy_counts_once_even_if_it_is_compressed(tmp_path):
    start = "tide " * 20000  # files that start alike are compared in full
    write(tmp_path / "a.txt", start + "in")
    write(tmp_path / "a.txt.gz", gzip.compress(f"{start}in".encode()))
    for name, text in {"b": start + "up", "c": start + "up", "d": "", "e": ""}.items():
        write(tmp_path / f"{name}.txt", text)
    manifest = prepare_folder([f"{tmp_path}/*.txt*"], str(tmp_path / "out"), "bytes", workers=1)
    assert bytes(stored_tokens(tmp_path / "out")).decode() == f"{start}in{start}up"
    assert manifest.skipped == "2 duplicate files"


@pytest.mark.parametrize("name", ["shard.txt", "records.jsonl", "out", "g.idx"])
def test_a_launch_counts_a_copy_once_and_refuses_it_as_another_source(tmp_path, data, name):
    write(data / "records.jsonl", json_lines([TEXT]))
    prepared(data / "out", data / "shard.txt")
    write_megatron(data / "g", [[[1] * 99]])
    shutil.copytree(data, copy := tmp_path / "copy")
    once = build_corpus(recipe_of(data / name), tmp_path / "1", "bytes")
    twice = build_corpus(recipe_of(data / name, copy / name), tmp_path / "2", "bytes")
    assert twice.fingerprint == once.fingerprint
    recipe = recipe_of(mixture={str(data / name): 1, str(copy / name): 1})
    with pytest.raises(InputError, match=f"copy/{name}.* shares data with .*data/{name}"):
        build_corpus(recipe, tmp_path / "3", "bytes")


def test_folders_that_were_prepared_from_the_same_file_are_refused(tmp_path, data):
    both = prepared(tmp_path / "both", data / "m.txt", data / "shard.txt")
    one = prepared(tmp_path / "one", data / "shard.txt")
    for other in (one, str(data / "m.txt")):
        for recipe in (recipe_of(both, other), recipe_of(mixture={both: 1, other: 1})):
            with pytest.raises(InputError, match=f"{other} .* shares data with {both}"):
                build_corpus(recipe, tmp_path, None)


def test_a_shared_licence_or_another_column_is_no_overlap(tmp_path, data):
    licence = write(data / "LICENSE", "MIT")
    pairs = write(data / "pairs.jsonl", json.dumps({"en": "tide " * 9, "fr": "marée " * 9}))
    folders = [prepared(tmp_path / n, data / f"{n}.txt", licence) for n in ("m", "shard")]
    folders += [prepared(tmp_path / field, pairs, field=field) for field in ("en", "fr")]
    corpus = build_corpus(recipe_of(mixture=dict.fromkeys(folders, 1)), tmp_path, None)
    assert [part.path for part in corpus.parts] == folders


def test_a_released_run_goes_on_with_a_copy(tmp_path, data, capsys):
    released = Corpus.from_dict(
        as_released(build_corpus(recipe_of(data / "m.txt"), tmp_path, None), "")
    )
    recipe = recipe_of(data / "m.txt", shutil.copy(data / "m.txt", data / "copy.txt"))
    assert len(build_corpus(recipe, tmp_path, None, released, tmp_path).parts) == 2
    assert "held-out text may be trained on" in capsys.readouterr().err


def test_a_released_run_goes_on_with_its_repeats_and_only_if_it_had_some(tmp_path, data, capsys):
    clean = recipe_of(data / "shard.txt")
    released = Corpus.from_dict(as_released(build_corpus(clean, tmp_path, None), ""))
    assert not build_corpus(clean, tmp_path, None, released, tmp_path).allows_repeats
    recipe, corpus = recipe_of(mixture={f"{data}/*.txt": 1, f"{data}/m.txt": 1}), released
    for _ in range(2):
        corpus = build_corpus(recipe, tmp_path, None, corpus, tmp_path)
        assert [len(source.parts) for source in corpus.sources] == [4, 1]
        assert "held-out text may be trained on" in capsys.readouterr().err
