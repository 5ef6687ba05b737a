"""Data that changes is never trained on, and data that does not is read only once."""

import bisect
import itertools
import os
import random
import shutil
import signal
import struct
import subprocess
import sys
import threading
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from monarch_slurm.data import checksums, prepare, token_files
from monarch_slurm.data.checksums import BLOCK_BYTES, checksums_of, joined_crc
from monarch_slurm.data.corpus import Corpus, corpus_has_changed
from monarch_slurm.data.corpus_builder import build_corpus
from monarch_slurm.data.dataset import TokenDataset
from monarch_slurm.data.paths import excerpts
from monarch_slurm.data.prepare import prepare_folder
from monarch_slurm.data.token_files import CheckedReader, FileArray, InputPosition, PreparedManifest
from monarch_slurm.errors import InputError, NewerFormatError
from tests.data.inputs import (
    as_released,
    json_lines,
    recipe_of,
    stored_files,
    stored_tokens,
    texts,
    write,
    write_megatron,
)

TEXT = bytes(random.Random(0).choices(b"abcdefgh ", k=2 * BLOCK_BYTES + 99))
FILES = {
    "a.txt": "a.txt",
    "m.bin": "m",
    "m.idx": "m",
    "out/tokens-00001.u8": "out",
    "out/documents.u64": "out",
}


@pytest.fixture(autouse=True)
def large_units(small_units, monkeypatch):
    monkeypatch.setattr(prepare, "SHARD_TOKENS", BLOCK_BYTES + 7)
    monkeypatch.setattr(checksums, "_SETTLING_SECONDS", -1)


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that are read in full. Each is shorter than one range."""
    names, read = [], checksums._read
    monkeypatch.setattr(
        checksums, "_read", lambda p, *rest: names.append(Path(p).name) or read(p, *rest)
    )
    return names


def make(folder, name):
    folder.mkdir()
    text = write(folder / "a.txt", TEXT)
    write_megatron(folder / "m", [[list(TEXT[:999])], [list(TEXT[999:])]])
    if name == "out":
        prepare_folder([text], str(folder / "out"), "bytes", workers=1)
    return recipe_in(folder, name)


def recipe_in(folder, name):
    settings = {"validation_fraction": 0, "mask_documents": True, "seq_len": 999}
    return recipe_of(folder / name, **settings)


def flip_a_bit(path, offset=-8, in_place=True):
    """Keeps the file's size and modification time."""
    status, content = os.stat(path), bytearray(path.read_bytes())
    content[offset] ^= 1
    if not in_place:
        path.unlink()
    while True:
        path.write_bytes(content)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        if os.stat(path).st_ctime_ns != status.st_ctime_ns:
            return


def epoch(samples):
    return samples.training(range(3 * len(TEXT) // 999)).tokens.tolist()


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("file", FILES)
def test_one_changed_bit_is_refused_by_a_worker_a_job_and_a_launch(tmp_path, file, in_place):
    recipe, home = make(tmp_path / "data", FILES[file]), tmp_path / "home"
    corpus = build_corpus(recipe, home, "bytes")
    samples = TokenDataset(recipe, corpus, home)
    flip_a_bit(tmp_path / "data" / file, in_place=in_place)
    with pytest.raises(InputError, match=f"{file} has changed since the run began"):
        epoch(samples)
    assert corpus_has_changed(corpus, home)
    if FILES[file] == "out":
        with pytest.raises(InputError, match="has changed since it was prepared"):
            build_corpus(recipe, home, "bytes", corpus, home)
    else:
        assert build_corpus(recipe, home, "bytes", corpus, home).fingerprint != corpus.fingerprint


def test_a_worker_with_the_file_open_notices_an_edit(tmp_path):
    recipe = recipe_of(write(tmp_path / "a", TEXT))
    corpus = build_corpus(recipe, tmp_path, None)
    tokens = corpus.parts[0].open(CheckedReader(), tmp_path)
    assert tokens.read(BLOCK_BYTES - 9, BLOCK_BYTES + 9).tobytes() == TEXT[BLOCK_BYTES - 9 :][:18]
    flip_a_bit(tmp_path / "a")
    with pytest.raises(InputError, match="has changed"):
        tokens.read(len(TEXT) - 9, len(TEXT))


def test_a_folder_that_is_prepared_again_under_a_job_is_refused(tmp_path):
    recipe = make(tmp_path / "data", "out")
    samples = TokenDataset(recipe, build_corpus(recipe, tmp_path, None), tmp_path)
    shutil.rmtree(out := tmp_path / "data/out")
    prepare_folder([write(tmp_path / "b", TEXT[:999])], str(out), "bytes", workers=1)
    with pytest.raises(InputError, match="out has changed"):
        epoch(samples)


@pytest.mark.parametrize("name", ["a.txt", "m", "out"])
def test_unchanged_data_is_read_once_and_may_be_copied_or_touched(tmp_path, name, reads):
    recipe, home = make(tmp_path / "data", name), tmp_path / "home"
    corpus = build_corpus(recipe, home, "bytes")
    expected = epoch(TokenDataset(recipe, corpus, home))
    assert reads
    reads.clear()
    assert build_corpus(recipe, tmp_path / "scratch", "bytes", corpus, home) == corpus
    assert not corpus_has_changed(corpus, home) and not reads

    shutil.copytree(tmp_path / "data", tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "data")
    moved = build_corpus(recipe_in(tmp_path / "copy", name), home, "bytes", corpus, home)
    assert moved.fingerprint == corpus.fingerprint
    for path in (tmp_path / "copy").rglob("*"):
        path.touch()
    assert not corpus_has_changed(moved, home)
    assert epoch(TokenDataset(recipe, moved, home)) == expected


def test_runs_share_a_cache_that_is_bounded_and_may_be_damaged(tmp_path, reads, monkeypatch):
    monkeypatch.setattr(checksums, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(checksums, "_CACHED_FILE_BYTES", BLOCK_BYTES)
    path = write(tmp_path / "a", TEXT)
    first = checksums_of([path])
    assert checksums_of([path]) == first and reads == ["a"]
    (entry,) = (tmp_path / "cache").iterdir()
    flip_a_bit(entry)
    assert checksums_of([path]) == first
    flip_a_bit(tmp_path / "a")
    assert checksums_of([path])[0].digest != first[0].digest
    monkeypatch.setattr(checksums, "_CACHE_BYTES", 2 * entry.stat().st_size + 20)
    checksums_of([write(tmp_path / name, TEXT) for name in "bcd"])
    assert len(os.listdir(tmp_path / "cache")) == 2


def test_nothing_is_written_beside_the_data_and_the_cache_may_be_unusable(tmp_path, monkeypatch):
    recipe, home = make(tmp_path / "data", "out"), tmp_path / "home"
    before = stored_files(tmp_path / "data")
    monkeypatch.setattr(checksums, "cache_folder", lambda: tmp_path / "data/a.txt/cache")
    monkeypatch.setattr(checksums, "_CACHED_FILE_BYTES", 1)
    assert not corpus_has_changed(build_corpus(recipe, home, None), home)
    assert stored_files(tmp_path / "data") == before


def test_preparing_many_large_files_goes_through_the_cache_once(tmp_path, monkeypatch):
    trims = []
    monkeypatch.setattr(checksums, "_CACHED_FILE_BYTES", 1)
    monkeypatch.setattr(checksums, "_trim_cache", lambda: trims.append(1))
    paths = [write(tmp_path / name, name * 99) for name in "abc"]
    prepare_folder(paths, str(tmp_path / "out"), "bytes", workers=1)
    assert len(trims) == 1


def test_the_times_of_a_file_that_was_just_written_are_not_trusted(tmp_path, reads, monkeypatch):
    monkeypatch.setattr(checksums, "_SETTLING_SECONDS", 3600)
    path = write(tmp_path / "a", TEXT)
    checksums_of([path], {path: checksums_of([path])[0]})
    assert reads == ["a", "a"]


def test_an_edit_between_the_excerpts_of_a_large_file_is_noticed(tmp_path):
    recipe = recipe_of(path := write(tmp_path / "a", TEXT * 160))
    corpus, before = build_corpus(recipe, tmp_path, None), list(excerpts(path))
    flip_a_bit(tmp_path / "a", 300_000)
    assert list(excerpts(path)) == before
    assert build_corpus(recipe, tmp_path, None, corpus, tmp_path).fingerprint != corpus.fingerprint


def test_checksums_join_as_zlib_would_have_computed_them(tmp_path):
    pieces = [TEXT[:1], b"", TEXT, TEXT[:BLOCK_BYTES]]
    files = checksums_of([write(tmp_path / str(n), piece) for n, piece in enumerate(pieces)])
    assert joined_crc(files) == zlib.crc32(b"".join(pieces))


def expected_table(content):
    blocks = [content[at : at + BLOCK_BYTES] for at in range(0, len(content), BLOCK_BYTES)]
    return b"".join(struct.pack("<I", zlib.crc32(piece)) for piece in (*blocks, content))


@pytest.mark.parametrize("size", [1, BLOCK_BYTES, 4 * BLOCK_BYTES, 5 * BLOCK_BYTES + 1])
def test_the_stored_table_is_as_documented(tmp_path, monkeypatch, size):
    monkeypatch.setattr(checksums, "_RANGE_BYTES", 2 * BLOCK_BYTES)
    content = (TEXT * 3)[:size]
    recipe = recipe_of(write(tmp_path / "a", TEXT), write(tmp_path / "b", content))
    table = tmp_path / build_corpus(recipe, tmp_path, None).parts[0].table
    assert table.read_bytes() == b"block-crc32 1\n" + expected_table(TEXT) + expected_table(content)


def test_a_table_of_a_newer_format_is_refused_by_a_launch_and_a_job(tmp_path):
    recipe = recipe_of(write(tmp_path / "a", TEXT))
    corpus = build_corpus(recipe, tmp_path, None)
    table = tmp_path / corpus.parts[0].table
    table.write_bytes(table.read_bytes().replace(b" 1\n", b" 2\n", 1))
    with pytest.raises(NewerFormatError):
        build_corpus(recipe, tmp_path / "scratch", None, corpus, tmp_path)
    with pytest.raises(NewerFormatError):
        corpus_has_changed(corpus, tmp_path)


def before_each_range(monkeypatch, action):
    """Makes each block a range of its own, and calls `action` with its offset before it is read."""
    read = checksums._read
    monkeypatch.setattr(checksums, "_RANGE_BYTES", BLOCK_BYTES)

    def reading(path, *rest):
        action(rest[-1])
        return read(path, *rest)

    monkeypatch.setattr(checksums, "_read", reading)


def test_the_ranges_of_one_file_are_read_at_the_same_time(tmp_path, monkeypatch):
    all_three = threading.Barrier(3, timeout=10)
    before_each_range(monkeypatch, lambda _: all_three.wait())
    assert checksums_of([write(tmp_path / "a", TEXT)])[0].table == expected_table(TEXT)


def test_a_file_that_is_replaced_between_two_ranges_is_refused(tmp_path, monkeypatch):
    path, other = write(tmp_path / "a", TEXT), write(tmp_path / "b", TEXT[::-1])
    os.utime(other, ns=(0, os.stat(path).st_mtime_ns))
    monkeypatch.setattr(checksums, "_THREADS", 1)
    before_each_range(monkeypatch, lambda at: at == BLOCK_BYTES and os.replace(other, path))
    with pytest.raises(InputError, match="changed while it was read"):
        checksums_of([path])


KILLED_AFTER_TWO_RANGES = """
import os, signal, sys
from monarch_slurm.data import checksums as c

c._RANGE_BYTES = c._CACHED_FILE_BYTES = c.BLOCK_BYTES
c._SETTLING_SECONDS = c._SAVE_EVERY_SECONDS = -1
saves, save = [], c.replace_file

def saving(*args, **options):
    saves.append(save(*args, **options))
    if len(saves) == 2:
        os.kill(os.getpid(), signal.SIGKILL)

c.replace_file = saving
c.checksums_of(sys.argv[1:])
"""


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_killed_reading_goes_on_unless_the_file_was_written(tmp_path, monkeypatch, is_edited):
    path, offsets = write(tmp_path / "a", TEXT), []
    command = [sys.executable, "-c", KILLED_AFTER_TWO_RANGES, path]
    killed = subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)})
    assert killed.returncode == -signal.SIGKILL
    if is_edited:
        flip_a_bit(tmp_path / "a", 0)
    monkeypatch.setattr(checksums, "cache_folder", lambda: tmp_path / "monarch-slurm/checksums")
    monkeypatch.setattr(checksums, "_CACHED_FILE_BYTES", BLOCK_BYTES)
    before_each_range(monkeypatch, offsets.append)
    assert checksums_of([path])[0].table == expected_table(Path(path).read_bytes())
    assert sorted(at // BLOCK_BYTES for at in offsets) == ([0, 1, 2] if is_edited else [2])


def test_a_search_finds_what_numpy_finds_among_empty_documents(tmp_path):
    starts = np.repeat([0, 1, 5, 6, 20, 21], [3, 1, 100, 1, 2, 17]).astype("<u8")
    stored = FileArray(CheckedReader(), write(tmp_path / "a", starts.tobytes()), "<u8", len(starts))
    for bounds in itertools.combinations_with_replacement(range(24), 2):
        assert stored.places_of(*bounds) == tuple(np.searchsorted(starts, bounds))


def test_the_end_of_a_sample_is_searched_for_near_its_start(monkeypatch):
    """Among a billion documents of 1,000 tokens, whose blocks are made up as they are read."""
    blocks, per_block = set(), BLOCK_BYTES // 8

    def block(open_file, path, expected, number):
        blocks.add(number)
        return (1000 * np.arange(number * per_block, (number + 1) * per_block)).tobytes()

    monkeypatch.setattr(token_files, "_checked_block", block)
    opener = CheckedReader()
    opener.expected["starts"] = token_files.ChecksumLocation(8 * 10**9, "table", 0)
    starts, start = FileArray(opener, "starts", "<i8", 10**9), 123_456_789_500
    bisect.bisect_left(starts, start)
    blocks.clear()
    assert starts.places_of(start, start + 4096) == (123_456_790, 123_456_794)
    assert not blocks


def as_released_folder(folder, source, **changes):
    """Release 0.2.0 recognised an input file by its excerpts."""
    manifest = PreparedManifest.read(folder)
    field = b"text" if manifest.kind == "text" else b"messages"
    position = InputPosition(1, 0, zlib.crc32(field + b"".join(excerpts(source))))
    replace(manifest, position=position, checks_whole_inputs=False, **changes).write(folder)


def test_a_released_run_keeps_the_records_that_it_read_as_prose(tmp_path, tokenizer):
    prose = " ".join(texts(40))
    for name, home in (("bytes", tmp_path / "1"), (tokenizer, tmp_path / "2")):
        recipe = recipe_of(path := write(tmp_path / "a.txt", prose))
        began = build_corpus(recipe, home, name)
        write(tmp_path / "a.txt", json_lines(texts(9)).ljust(len(prose.encode())))
        if name != "bytes":
            as_released_folder(home / began.parts[0].path, path)
        released = Corpus.from_dict(as_released(began, ""))
        resumed = build_corpus(recipe, tmp_path / "scratch", name, released, home)
        assert resumed.parts[0].path == began.parts[0].path
        assert build_corpus(recipe, tmp_path / "new", name).parts[0].path != began.parts[0].path


def test_a_resumed_run_notices_an_edit_of_what_it_tokenized(tmp_path):
    recipe, home = recipe_of(write(tmp_path / "a.jsonl", json_lines(["a" * 99]))), tmp_path / "home"
    corpus = build_corpus(recipe, home, None)
    flip_a_bit(tmp_path / "a.jsonl")
    found = build_corpus(recipe, tmp_path / "scratch", None, corpus, home)
    assert found.fingerprint != corpus.fingerprint


def test_an_unfinished_folder_of_the_release_resumes(tmp_path):
    paths = [write(tmp_path / name, name * 99) for name in "ab"]
    prepare_folder(paths[:1], str(tmp_path / "out"), "bytes", workers=1)
    as_released_folder(tmp_path / "out", paths[0], finished=False)
    prepare_folder(paths, str(tmp_path / "out"), "bytes", workers=1)
    assert bytes(stored_tokens(tmp_path / "out")) == b"a" * 99 + b"b" * 99
