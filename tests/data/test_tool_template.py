"""Tokenizers that differ only in their `tool_use` template, which no fingerprint covers."""

import pytest

from monarch_slurm.data.corpus_builder import build_corpus
from monarch_slurm.data.prepare import prepare_folder
from monarch_slurm.errors import InputError
from tests.data.inputs import TEMPLATE, json_lines, recipe_of, save_tokenizer, turns, write


@pytest.fixture
def tokenizers(tmp_path):
    def with_tools(name, opening):
        templates = {"default": TEMPLATE, "tool_use": opening + "{{ tools }}" + TEMPLATE}
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        return save_tokenizer(tmp_path / name, chat_template=listed)

    none = save_tokenizer(tmp_path / "none")
    return {"one": with_tools("one", "A"), "other": with_tools("other", "B"), "none": none}


@pytest.fixture
def talks(tmp_path):
    return write(tmp_path / "chat.jsonl", json_lines([turns("speak", "42")] * 3, "messages"))


@pytest.mark.parametrize(
    ("made_with", "used"), [("one", "other"), ("one", "none"), ("none", "one")]
)
def test_a_prepared_folder_needs_its_own_template(tmp_path, tokenizers, talks, made_with, used):
    folder, home = str(tmp_path / "prepared"), tmp_path / "home"
    prepare_folder([talks], folder, tokenizers[made_with], kind="chat", workers=1)
    with pytest.raises(InputError, match="begun with another tokenizer or chat template"):
        prepare_folder([talks], folder, tokenizers[used], kind="chat", workers=1)
    recipe = recipe_of(folder, seq_len=64, format="chat")
    with pytest.raises(InputError, match="another tool_use chat template") as refusal:
        build_corpus(recipe, home, tokenizers[used])

    advised = str(refusal.value).rpartition("data.chat_template=")[2].removesuffix(".")
    mended = recipe_of(folder, seq_len=64, format="chat", chat_template=advised)
    same = build_corpus(recipe, home, tokenizers[made_with])
    assert build_corpus(mended, home, tokenizers[used]) == same


def test_a_resume_cannot_change_it(tmp_path, tokenizers, talks):
    recipe, home = recipe_of(talks, seq_len=64, format="chat"), tmp_path / "home"
    corpus = build_corpus(recipe, home, tokenizers["one"])
    assert build_corpus(recipe, tmp_path / "same", tokenizers["one"], corpus, home) == corpus
    with pytest.raises(InputError, match="Cannot resume: the tool_use chat template"):
        build_corpus(recipe, tmp_path / "changed", tokenizers["other"], corpus, home)


def test_a_run_that_began_with_a_mismatch_goes_on(tmp_path, tokenizers, talks):
    folder, home = tmp_path / "prepared", tmp_path / "home"
    prepare_folder([talks], str(folder), tokenizers["one"], kind="chat", workers=1)
    recipe = recipe_of(folder, seq_len=64, format="chat")
    corpus = build_corpus(recipe, home, tokenizers["one"])
    config = "tokenizer_config.json"
    write(folder / "tokenizer" / config, (tmp_path / "other" / config).read_bytes())
    assert build_corpus(recipe, tmp_path / "again", tokenizers["one"], corpus, home) == corpus
