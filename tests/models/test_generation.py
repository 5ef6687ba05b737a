"""The sample texts of a run on conversations are replies."""

from dataclasses import replace

import pytest
import torch

from monarch_slurm.data.corpus_builder import build_corpus
from monarch_slurm.data.dataset import TokenDataset
from monarch_slurm.data.tokenizer import load_tokenizer
from monarch_slurm.models.generation import sample_texts
from tests.data.inputs import json_lines, recipe_of, turns, write
from tests.support.hf_models import chat_tokenizer


def asked(text):
    message = {"role": "user", "content": text}
    return chat_tokenizer().apply_chat_template(
        [message], tokenize=False, add_generation_prompt=True
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prompts", "expected"),
    [([], "held out"), (["Why?"], "Why?"), (["<|start|>in full"], None)],
    ids=["held out", "a message", "written out"],
)
def test_the_model_answers_a_users_message(tmp_path, prompts, expected):
    chat_tokenizer().save_pretrained(tmp_path / "tokenizer")
    records = json_lines([turns("trained", "a"), turns("held out", "b")], "messages")
    recipe = recipe_of(write(tmp_path / "chat.jsonl", records), format="chat", seq_len=64)
    recipe = replace(recipe, train=replace(recipe.train, prompts=prompts, sample_tokens=5))
    (home := tmp_path / "inputs").mkdir()
    corpus = build_corpus(recipe, home, str(tmp_path / "tokenizer"))
    tokenizer = load_tokenizer(corpus, home)
    reply = iter(tokenizer.encode("ok<|end|>xy"))

    def model(tokens, position):
        return 100.0 * torch.eye(258)[None, next(reply)]

    samples = TokenDataset(recipe, corpus, home)
    texts = sample_texts(recipe, tokenizer, samples, model, torch.device("cpu"))
    assert texts == [(asked(expected) if expected else prompts[0]) + "ok"]
