"""`data.pack`: several whole conversations in one sample."""

import random
from dataclasses import replace

import numpy as np
import pytest

from monarch_slurm import load_recipe
from monarch_slurm.data import packing, token_files
from monarch_slurm.data.corpus_builder import build_corpus
from monarch_slurm.data.dataset import TokenDataset
from monarch_slurm.data.prepare import prepare_folder
from monarch_slurm.errors import InputError
from monarch_slurm.recipe import Phase
from tests.data.inputs import json_lines, recipe_of, texts, turns, write
from tests.data.test_truncation import LONG, stored

SEQ_LEN = 127


def talks(count, seed=0):
    return [turns(text, f"{seed} {n}") for n, text in enumerate(texts(count, 12, seed))]


def conversations(batch):
    """The inputs and counted targets of each conversation in the batch."""
    found = []
    documents = batch.padding.astype(int) if batch.documents is None else batch.documents
    for row, counted, padding, ids in zip(
        batch.tokens, batch.counted, batch.padding, documents, strict=True
    ):
        assert not counted[padding].any()
        assert not set(ids[padding]) & set(ids[~padding])
        assert ids[0] == 0 and set(np.diff(ids)) <= {0, 1}
        for number in np.unique(ids[~padding]):
            targets = np.where(counted, row[1:], -1)[ids == number]
            # What follows the last target teaches nothing, and need not be an input.
            end = np.flatnonzero(targets >= 0)[-1] + 1
            found.append((row[:-1][ids == number][:end].tolist(), targets[:end].tolist()))
    return sorted(found)


def opened(recipe, home, tokenizer):
    home.mkdir()
    corpus = stored(build_corpus(recipe, home, tokenizer))
    return TokenDataset(recipe, corpus, home), corpus


def one_by_one(lengths, capacity):
    """Best-fit decreasing as a textbook gives it. Returns the room that is left in each bin."""
    rooms = []
    for length in sorted(lengths, reverse=True):
        best = min((room for room in rooms if room >= length), default=None)
        if best is not None:
            rooms.remove(best)
        rooms.append((capacity if best is None else best) - length)
    return sorted(rooms)


@pytest.mark.parametrize("seed", range(30))
def test_bins_are_as_full_as_best_fit_decreasing_makes_them(seed):
    choose = random.Random(seed)
    capacity = choose.choice([1, 7, 64, 255, 1000])
    longest = choose.randint(1, capacity)
    lengths = [choose.randint(1, longest) for _ in range(choose.choice([1, 5, 400]))]
    bins = packing.best_fit_decreasing(np.array(lengths, np.min_scalar_type(capacity)), capacity)
    assert sorted(capacity - np.bincount(bins, lengths)) == one_by_one(lengths, capacity)


def test_an_epoch_trains_what_it_does_unpacked_and_holds_out_the_same(
    tmp_path, tokenizer, monkeypatch, capsys
):
    monkeypatch.setattr(token_files, "_STARTS_AT_ONCE", 7)
    first, second = talks(30), talks(20, seed=1)
    first[3], first[4] = turns(LONG * 3, "lost"), turns("cut", LONG * 3)
    second[2] = turns(LONG * 4, "lost too")
    raw = write(tmp_path / "first.jsonl", json_lines(first, "messages"))
    prepare_folder([raw], str(tmp_path / "first"), tokenizer, kind="chat", workers=1)
    files = tmp_path / "first", write(tmp_path / "second.jsonl", json_lines(second, "messages"))
    settings = {"seq_len": SEQ_LEN, "format": "chat", "validation_fraction": 0.125}
    plain, _ = opened(recipe_of(*files, **settings), tmp_path / "plain", tokenizer)
    packed, corpus = opened(recipe_of(*files, pack=True, **settings), tmp_path / "pack", tokenizer)

    count = corpus.sources[0].packing.samples
    assert count < 21
    assert f"data.pack puts 42 conversations into {count} samples" in capsys.readouterr().err
    epochs = [packed.training(range(n * count, (n + 1) * count)) for n in range(2)]
    assert packed.fill * count == pytest.approx(plain.fill * 42)
    expected = conversations(plain.training(range(42)))
    assert len(expected) == 42
    assert conversations(epochs[0]) == conversations(epochs[1]) == expected
    assert (epochs[0].tokens != epochs[1].tokens).any()
    assert (packed.training([5]).tokens == epochs[0].tokens[5]).all()

    assert packed.validation_count == plain.validation_count == 6
    for ours, theirs in zip(packed.validation(range(6)), plain.validation(range(6)), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_conversations_that_are_left_out_do_not_shift_the_others_lengths(tmp_path, tokenizer):
    records = talks(12)
    for place in (0, 1, 5, 11):
        records[place] = turns(LONG * 3, "lost")
    path = write(tmp_path / "a.jsonl", json_lines(records, "messages"))
    recipe = recipe_of(path, seq_len=SEQ_LEN, format="chat", validation_fraction=0, pack=True)
    samples, _ = opened(recipe, tmp_path / "home", tokenizer)
    batch = samples.training(range(samples.per_epoch))
    assert len(conversations(batch)) == 8
    assert samples.fill == pytest.approx(1 - batch.padding.mean(), abs=0.01)


def test_padding_is_told_from_prompts_without_packing(tmp_path, tokenizer):
    path = write(tmp_path / "chat.jsonl", json_lines(talks(1), "messages"))
    recipe = recipe_of(path, seq_len=SEQ_LEN, format="chat", validation_fraction=0)
    samples, corpus = opened(recipe, tmp_path / "home", tokenizer)
    length = token_files.PreparedManifest.read(tmp_path / "home" / corpus.parts[0].path).tokens
    batch = samples.training([0])
    assert batch.padding[0].tolist() == [False] * length + [True] * (SEQ_LEN - length)
    assert samples.fill == length / (SEQ_LEN + 1)
    assert batch.documents is None  # It opens with token 0, so the ids would not tell.


def test_the_first_token_of_a_conversation_is_never_a_target(tmp_path, tokenizer, monkeypatch):
    """A template's `{% generation %}` marks could cover even that token."""
    read = token_files.PreparedTokens.document
    monkeypatch.setattr(
        token_files.PreparedTokens, "document", lambda *args: read(*args) | token_files.REPLY_BIT
    )
    path = write(tmp_path / "chat.jsonl", json_lines(talks(3), "messages"))
    recipe = recipe_of(path, seq_len=400, format="chat", validation_fraction=0, pack=True)
    batch = opened(recipe, tmp_path / "home", tokenizer)[0].training([0])
    crosses = np.diff(batch.documents[0]) == 1
    assert crosses.sum() == 3
    assert (batch.counted[0, :-1] == ~crosses & ~batch.padding[0, :-1]).all()


def test_each_source_of_a_mixture_or_phase_is_packed_alone(tmp_path, tokenizer):
    a, b, c = (
        write(tmp_path / f"{seed}.jsonl", json_lines(talks(12, seed), "messages"))
        for seed in range(3)
    )
    settings = {"seq_len": SEQ_LEN, "format": "chat", "validation_fraction": 0}
    recipe = recipe_of(mixture={a: 1, b: 1}, pack=True, **settings)
    recipe = replace(recipe, phases={2: Phase(mixture={c: 1})})
    samples, corpus = opened(recipe, tmp_path / "home", tokenizer)
    numbers = range(0, 32, 2), range(1, 32, 2), range(32, 64)
    for n, (path, source, own) in enumerate(zip((a, b, c), corpus.sources, numbers, strict=True)):
        alone, _ = opened(recipe_of(path, **settings), tmp_path / f"alone-{n}", tokenizer)
        epoch = samples.training(own[: source.packing.samples])
        assert conversations(epoch) == conversations(alone.training(range(12)))


def test_a_resume_keeps_the_table_and_makes_a_damaged_one_again(tmp_path, tokenizer, monkeypatch):
    path = write(tmp_path / "chat.jsonl", json_lines(talks(20), "messages"))
    recipe = recipe_of(path, seq_len=SEQ_LEN, format="chat", pack=True)
    _, corpus = opened(recipe, home := tmp_path / "home", tokenizer)
    name = corpus.sources[0].packing.path
    table = (home / name).read_bytes()
    with monkeypatch.context() as patch:
        patch.delattr(packing, "packing_table")
        assert build_corpus(recipe, tmp_path / "kept", tokenizer, corpus, home) == corpus
    (home / name).write_bytes(table[::-1])
    assert build_corpus(recipe, tmp_path / "mended", tokenizer, corpus, home) == corpus
    assert {(tmp_path / each / name).read_bytes() for each in ("kept", "mended")} == {table}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "data.pack is for data.format=chat.*data.mask_documents"),
        (["data.format=chat", "run.task=task.py:Mine"], "a run.task makes its own samples"),
    ],
)
def test_pack_is_refused_where_it_would_do_nothing(overrides, message):
    with pytest.raises(InputError, match=message):
        load_recipe(recipe_of("text.txt"), ["data.pack=true", *overrides])
