import json

import pytest

from monarch_slurm.data.tokenizer import ByteTokenizer, find_tokenizer
from tests.data.inputs import PUBLISHED, turns, write
from tests.data.test_chat import chat_samples, learned

TEXT = "naïve 日本 \0\t\r\n\x7f\xa0\xad ~!"


def test_a_prompt_opens_with_bos_and_any_ids_decode(tokenizer):
    own, plain = find_tokenizer("", tokenizer), ByteTokenizer()
    assert (own.bos_id, own.eos_id) == (0, 1)
    assert own.decode([*own.encode(TEXT), 10**6, -1]) == "<s>" + TEXT
    assert plain.decode([*plain.encode(TEXT), 0xC3, 10**6]) == TEXT + "\ufffd\ufffd"


def test_saved_bytes_are_bytes_again(tmp_path):
    ByteTokenizer().save(tmp_path)
    assert isinstance(find_tokenizer("", str(tmp_path)), ByteTokenizer)


@pytest.mark.slow
def test_transformers_agrees_on_saved_converted_and_published_tokenizers(tmp_path):
    from transformers import AutoTokenizer

    ByteTokenizer().save(tmp_path / "bytes")
    theirs = AutoTokenizer.from_pretrained(tmp_path / "bytes")
    assert (len(theirs), theirs.encode(TEXT)) == (256, list(TEXT.encode()))
    assert theirs.decode(list(TEXT.encode())) == TEXT

    (old := tmp_path / "old").mkdir()
    write(old / "vocab.json", json.dumps({"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}))
    write(old / "merges.txt", "#version: 0.2\na b\n")
    write(old / "tokenizer_config.json", '{"tokenizer_class": "GPT2Tokenizer"}')
    converted = find_tokenizer("", str(old))
    assert (converted.encode("aba"), converted.eos_id) == ([2, 0], 3)

    conversation = turns("What is 2 + 2?", "It is 4.", "Sure?", "Oui, très sûr.")
    batch = chat_samples(tmp_path, PUBLISHED, [conversation]).training([0])
    saved = str(tmp_path / "tokenizer")
    ids = AutoTokenizer.from_pretrained(saved).apply_chat_template(conversation)["input_ids"]
    assert batch.tokens[0].tolist() == ids + [0] * (201 - len(ids))
    assert learned(saved, batch) == ["It is 4.<|im_end|>Oui, très sûr.<|im_end|>"]
