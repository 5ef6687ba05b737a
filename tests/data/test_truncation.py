"""Conversations that model.seq_len cuts, in new runs and in those that release 0.2.0 began."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from monarch_slurm.data import token_files
from monarch_slurm.data.corpus import Corpus
from monarch_slurm.data.corpus_builder import build_corpus
from monarch_slurm.data.dataset import TokenDataset
from monarch_slurm.data.prepare import prepare_folder
from monarch_slurm.data.tokenizer import find_tokenizer
from monarch_slurm.errors import InputError
from tests.data.inputs import json_lines, recipe_of, turns, write
from tests.data.test_chat import chat_samples, learned

# Release 0.2.0 wrote this folder, with the samples that it drew. Never write it anew.
RELEASED = Path(__file__).with_name("chat-0.2.0")
LONG = "king " * 40


def stored(corpus):
    return Corpus.from_dict(json.loads(json.dumps(asdict(corpus))))


def test_conversations_without_a_reply_in_reach_are_left_out_and_counted(
    tmp_path, tokenizer, capsys, monkeypatch
):
    monkeypatch.setattr(token_files, "_STARTS_AT_ONCE", 3)
    kept, folders = (1, 2, 5, 9, 10, 13, 14), []
    talks = [turns("speak" if n in kept else LONG, f"{n}") for n in range(17)]
    talks[5] += turns(LONG, "lost")
    for name, some in (("a", talks[:8]), ("b", talks[8:])):
        path = write(tmp_path / f"{name}.jsonl", json_lines(some, "messages"))
        prepare_folder([path], str(tmp_path / name), tokenizer, kind="chat", workers=1)
        folders.append(tmp_path / name)
    recipe = recipe_of(*folders, seq_len=40, format="chat", validation_fraction=0.3)
    (home := tmp_path / "first").mkdir()
    corpus = stored(build_corpus(recipe, home, tokenizer))
    note = capsys.readouterr().err
    assert "has 17 conversations. model.seq_len (40) cuts off all replies of 10, which" in note
    assert "a part of the replies of 1." in note

    samples, replies = TokenDataset(recipe, corpus, home), [f"{n}</s>" for n in kept]
    assert sorted(learned(tokenizer, samples.training(range(5)))) == sorted(replies[:5])
    assert learned(tokenizer, samples.validation(range(samples.validation_count))) == replies[5:]

    monkeypatch.delattr(token_files.PreparedTokens, "documents_longer_than")  # no second search
    (again := tmp_path / "second").mkdir()
    resumed = TokenDataset(recipe, build_corpus(recipe, again, tokenizer, corpus, home), again)
    assert (resumed.training(range(15)).tokens == samples.training(range(15)).tokens).all()


def test_one_token_of_a_reply_makes_a_sample(tmp_path, tokenizer):
    prompt = find_tokenizer("", tokenizer).encode("user\nspeak</s>\n<s>assistant\n")
    talks = [turns("speak", "42")]
    batch = chat_samples(tmp_path, tokenizer, talks, len(prompt)).training([0])
    assert batch.counted.sum() == 1
    with pytest.raises(InputError, match=r"no reply starts within model\.seq_len"):
        chat_samples(tmp_path, tokenizer, talks, len(prompt) - 1)


def test_a_released_run_keeps_its_samples_at_every_launch(tmp_path):
    """Its records have tools, weights of 0 and long prompts, which a new run treats otherwise."""
    released = shutil.copytree(RELEASED, tmp_path / "released")
    expected = json.loads((released / "samples.json").read_text())
    recipe = recipe_of(released / "chat.jsonl", seq_len=40, format="chat", validation_fraction=0.2)
    corpus = Corpus.from_dict(json.loads((released / "corpus.json").read_text()))
    home = released / "inputs"
    for launch in ("second", "third"):
        (scratch := tmp_path / launch).mkdir()
        found = build_corpus(recipe, scratch, str(home / "tokenizer"), corpus, home)
        assert corpus.comparable_to(found).fingerprint == found.fingerprint
        corpus, home = stored(found), scratch
        samples = TokenDataset(recipe, corpus, home)
        validation = samples.validation(range(samples.validation_count))
        for name, batch in (("training", samples.training(range(20))), ("validation", validation)):
            drawn = {"tokens": batch.tokens.tolist(), "counted": batch.counted.tolist()}
            assert drawn == expected[name]


def test_a_new_run_takes_a_released_folder_and_leaves_out_what_is_cut(tmp_path):
    (folder,) = (RELEASED / "inputs/tokens").iterdir()
    recipe = recipe_of(folder, seq_len=40, format="chat", validation_fraction=0)
    tokenizer = str(RELEASED / "inputs/tokenizer")
    batch = TokenDataset(recipe, build_corpus(recipe, tmp_path, tokenizer), tmp_path).training(
        range(8)
    )
    assert set(learned(tokenizer, batch)) == {f"{n}</s>" for n in range(12) if n % 3}
