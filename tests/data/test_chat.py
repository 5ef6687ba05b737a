import pytest

from monarch_slurm.data.tokenizer import find_tokenizer
from monarch_slurm.errors import InputError
from tests.data.inputs import TEMPLATE, json_lines, samples_of, save_tokenizer, turns, write


def chat_samples(tmp_path, tokenizer, conversations, seq_len=200, **settings):
    path = write(tmp_path / "chat.jsonl", json_lines(conversations, "messages"))
    settings = {"format": "chat", "validation_fraction": 0, "seq_len": seq_len, **settings}
    return samples_of(tmp_path, path, tokenizer=tokenizer, **settings)


def learned(tokenizer, batch):
    decode = find_tokenizer("", tokenizer).decode
    return [decode(row[1:][mask]) for row, mask in zip(batch.tokens, batch.counted, strict=True)]


@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE,
        TEMPLATE.replace(
            "{{ m.content }}", "{%- generation %}\n\n{{m.content}}{% endgeneration %}"
        ),
        TEMPLATE + "{% if not add_generation_prompt %}END{% endif %}",
        [{"name": "default", "template": "{{ strftime_now('%Y') }}" + TEMPLATE}],
    ],
    ids=["plain", "marked", "closed", "dated"],
)
def test_only_replies_and_their_ends_count(tmp_path, template):
    tokenizer = save_tokenizer(tmp_path / "own", chat_template=template)
    conversation = turns("the king", "the king", "speak", "日本 naïve", "unanswered")
    batch = chat_samples(tmp_path, tokenizer, [conversation]).training([0])
    assert learned(tokenizer, batch) == ["the king</s>日本 naïve</s>"]


def test_an_epoch_has_each_conversation_once_and_from_its_start(tmp_path, tokenizer):
    conversations = [turns("speak", f"{n}") for n in range(9)] + [turns("speak", "king " * 99)]
    samples = chat_samples(tmp_path, tokenizer, conversations, 40, validation_fraction=0.1)
    for epoch in (range(9), range(9, 18)):
        assert sorted(learned(tokenizer, samples.training(epoch))) == [f"{n}</s>" for n in range(9)]
    long = samples.validation(range(samples.validation_count))
    text = find_tokenizer("", tokenizer).decode(long.tokens[0])
    assert text.startswith("<s>user\nspeak</s>\n<s>assistant\nking") and long.counted[0, -1]


@pytest.mark.parametrize(
    ("conversation", "message"),
    [
        ("hello", "line 1: a conversation is a list"),
        ([{"content": "a"}], "line 1: message 1 has no `role`"),
        (turns("a", None), "line 1: message 2 has no text"),
        (turns("a"), "line 1: no message has the role `assistant`"),
        (turns("a", "b")[1:], "line 1: it opens with a reply"),
        (turns("a", "\ud800"), "line 1: it is not valid UTF-8"),
        (turns("king " * 300, "a"), "no reply starts within model.seq_len"),
    ],
)
def test_a_conversation_that_teaches_nothing_is_refused(tmp_path, tokenizer, conversation, message):
    with pytest.raises(InputError, match=message):
        chat_samples(tmp_path, tokenizer, [conversation])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "line 1: .*Roles must alternate"),
        (TEMPLATE.replace("m.content", "m.text"), "line 1: the chat template drops replies"),
        ("{% for", "the chat template is broken"),
    ],
)
def test_a_template_that_hides_the_replies_is_refused(tmp_path, template, message):
    tokenizer = save_tokenizer(tmp_path / "own", chat_template=template)
    with pytest.raises(InputError, match=message):
        chat_samples(tmp_path, tokenizer, [turns("a", "b")])
