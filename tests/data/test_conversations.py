"""Every layout of a record, in every container, gives the tokens that transformers gives."""

import json

import pytest

from monarch_slurm.data.conversations import read_conversation
from monarch_slurm.data.token_files import REPLY_BIT
from tests.data.inputs import parquet_of, samples_of, turns, write
from tests.data.templates import WITH_TOOLS, Trial, call, tool

SYSTEM = {"role": "system", "content": "Be brief."}
ASK, ANSWER = turns("Translate:\n\nroi", "king")
MESSAGES = [SYSTEM, ASK, ANSWER]


def spelled(roles, role_key="role", content_key="content"):
    pairs = zip(roles.split(), MESSAGES, strict=True)
    return [{role_key: role, content_key: message["content"]} for role, message in pairs]


LAYOUTS = {
    "messages": {"messages": MESSAGES},
    "top-level system": {"system": "Be brief.", "messages": [ASK, ANSWER]},
    "system given twice": {"system": "Be brief.", "messages": MESSAGES},
    "aliases": {"messages": spelled("Developer HUMAN Model")},
    "parts": {
        "messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]
    },
    "ShareGPT": {"conversations": spelled("system human gpt", "from", "value")},
    "Alpaca": {
        "system": "Be brief.",
        "instruction": "Translate:",
        "input": "roi",
        "output": "king",
    },
    "completion as messages": {"prompt": [SYSTEM, ASK], "completion": [ANSWER]},
    "completion as text": {"system": "Be brief.", "prompt": ASK["content"], "completion": "king"},
}


def through_arrow(records):
    import pyarrow

    return pyarrow.Table.from_pylist(records).to_pylist()


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


CONTAINERS = {
    "a.jsonl": lines,
    "a.json": lambda records: json.dumps(records, indent=1),
    "a.parquet": parquet_of,
    "from-arrow.jsonl": lambda records: lines(through_arrow(records)),
}


def drawn(tmp_path, tokenizer, container, records):
    """The ids of all samples without their padding, sorted, and the ids that count in each."""
    path = write(tmp_path / container, CONTAINERS[container](records))
    settings = {"format": "chat", "chat_template": WITH_TOOLS, "validation_fraction": 0}
    samples = samples_of(tmp_path, path, tokenizer=tokenizer, seq_len=400, **settings)
    batch = samples.training(range(len(records)))
    rows = zip(batch.tokens, batch.counted, strict=True)
    return sorted(
        (row[: mask.nonzero()[0][-1] + 2].tolist(), row[1:][mask].tolist()) for row, mask in rows
    )


@pytest.fixture(scope="module")
def trial(tokenizer):
    return Trial(tokenizer, WITH_TOOLS)


@pytest.mark.parametrize("container", ["a.jsonl", "a.json", "a.parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_layouts_give_the_same_tokens(tmp_path, tokenizer, trial, layout, container):
    reply = trial.theirs.encode("king</s>", add_special_tokens=False)
    found = drawn(tmp_path, tokenizer, container, [LAYOUTS[layout]])
    assert found == [(trial.their_ids(MESSAGES), reply)]


@pytest.mark.parametrize("container", ["a.parquet", "from-arrow.jsonl"])
@pytest.mark.parametrize("has_calls", [True, False])
def test_the_nulls_that_arrow_adds_are_not_data(tmp_path, tokenizer, trial, container, has_calls):
    replies = [call("tide", harbour="Oban"), call("add", a="2")] if has_calls else [ANSWER] * 2
    offered = [[tool("tide", "harbour")], [tool("add", "a")]]
    pairs = list(zip(replies, offered, strict=True))
    records = [{"messages": [ASK, reply], "tools": tools} for reply, tools in pairs]
    expected = sorted(trial.their_ids([ASK, reply], tools=tools) for reply, tools in pairs)
    assert [ids for ids, _ in drawn(tmp_path, tokenizer, container, records)] == expected


def test_padding_is_recognised_whatever_a_prompts_role_is_called(trial):
    ask, replies = ASK | {"role": "Human", "tool_calls": None}, [call("a", b=1), call("c", d=2)]
    padded, _ = through_arrow([{"messages": [ask, reply]} for reply in replies])
    assert trial.ids(padded) == [trial.their_ids([ASK, replies[0]])]


def test_a_null_that_the_author_wrote_is_data(trial):
    messages = [ASK, call("tide", harbour=None)]
    assert trial.ids({"messages": messages}) == [trial.their_ids(messages)]


def test_openais_and_sharegpts_tool_calls_give_the_same_tokens(trial):
    offered, function = tool("tide", "harbour"), {"name": "tide", "arguments": {"harbour": "Oban"}}
    result = {"role": "tool", "content": "noon"}
    expected = trial.their_ids([ASK, call("tide", harbour="Oban"), result, ANSWER], tools=[offered])

    as_text = {"type": "function", "function": function | {"arguments": '{"harbour": "Oban"}'}}
    calling = {"role": "assistant", "content": None, "tool_calls": [as_text]}
    assert trial.ids({"messages": [ASK, calling, result, ANSWER], "tools": [offered]}) == [expected]

    roles = ("human", "function_call", "observation", "gpt")
    values = (ASK["content"], json.dumps(function), "noon", "king")
    entries = [{"from": role, "value": value} for role, value in zip(roles, values, strict=True)]
    record = {"conversations": entries, "tools": json.dumps([offered["function"]])}
    assert trial.ids(record) == [expected]


@pytest.mark.parametrize("first", [{"content": " "}, {"content": "bad", "masked": True}])
def test_a_blank_or_masked_reply_is_only_context(first):
    ask, reply = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
    assert read_conversation({"messages": [ask, reply | first, ask, reply]}, None).trained == (3,)


def test_what_stands_beside_the_messages_is_used_or_refused():
    ask, reply = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
    joined = read_conversation({"prompt": "q", "input": "more", "completion": "a"}, None)
    assert joined.messages[0]["content"] == ["q\n\nmore"]
    assert read_conversation({"messages": [ask, reply], "weight": 0}, None) is None
    assert read_conversation({"messages": [ask, reply], "instruction": "q"}, None).trained == (1,)
    with pytest.raises(ValueError, match="`instruction` is in none"):
        read_conversation({"messages": [ask, reply], "instruction": "Be brief."}, None)
    in_parts = reply | {"content": [{"type": "text", "text": "bad", "weight": 0}]}
    with pytest.raises(ValueError, match="a part of message 2 has a weight"):
        read_conversation({"messages": [ask, in_parts]}, None)


def test_a_reply_within_the_prompt_of_a_completion_is_only_context(trial):
    talk = turns("a", "b", "c", "d")
    (sample,) = trial.samples({"prompt": talk[:3], "completion": talk[3:]})
    assert (sample % REPLY_BIT).tolist() == trial.their_ids(talk)
    assert trial.theirs.decode(sample[sample >= REPLY_BIT] - REPLY_BIT) == "d</s>"


@pytest.mark.parametrize(
    ("record", "reply"),
    [
        ({"instruction": "a", "output": "b", "reasoning": "c"}, {"reasoning_content": "c"}),
        ({"prompt": "a", "completion": "b", "thinking": "c"}, {"reasoning_content": "c"}),
        ({"instruction": "a", "output": "b", "reasoning": ""}, {}),
        ({"instruction": "a", "output": "b", "response": "b\n"}, {}),
        ({"instruction": "a", "output": "", "response": "b"}, {}),
        ({"prompt": "a", "completion": "b", "label": True}, {}),
        ({"messages": turns("a", "b"), "label": 0}, {}),
        (
            {"instruction": "a", "output": "<think>c</think>b", "reasoning": "c"},
            {"content": "<think>c</think>b"},
        ),
    ],
)
def test_a_record_is_read_as_the_messages_that_it_stands_for(record, reply):
    ask, answer = turns("a", "b")
    expected = read_conversation({"messages": [ask, answer | reply]}, None)
    assert expected and read_conversation(record, None) == expected


@pytest.mark.parametrize(
    "record",
    [
        {},
        {"messages": []},
        {"messages": turns("a", " ")},
        {"messages": [ASK, ANSWER | {"weight": 0}]},
    ],
)
def test_a_record_with_nothing_to_learn_is_empty(record):
    assert read_conversation(record, None) is None


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "a"}, "but has question. Name the list of messages"),
        ({"prompt": "a", "chosen": "b"}, "it has no `completion`"),
        ({"prompt": "a", "completion": "b", "label": False}, "its `label` is false"),
        ({"prompt": "a", "completion": "b", "label": 0}, "its `label` is false"),
        ({"messages": MESSAGES, "label": False}, "its `label` is false"),
        ({"messages": MESSAGES, "label": "False"}, "its `label` is false"),
        ({"instruction": "a", "output": "b", "kto_tag": False}, "its `kto_tag` is false"),
        ({"instruction": "a", "output": "b", "response": "c"}, "`output` and `response` differ"),
        ({"instruction": "a", "output": "b", "thinking": "c", "reasoning": "d"}, "` differ"),
        ({"instruction": "a", "output": "b", "reasoning": "c"}, "drops the reasoning of message 2"),
        ({"messages": [ASK, ANSWER | {"weight": 0.5}]}, "is 0.5, and must be 0 or 1"),
        ({"messages": [ASK | {"content": [{"type": "image"}]}, ANSWER]}, "a part of type `image`"),
        ({"messages": MESSAGES, "images": ["a.png"]}, "only text can be trained on"),
        ({"messages": spelled("narrator user assistant")}, "the role `narrator`"),
        ({"messages": MESSAGES, "chat_template_kwargs": {"tokenize": 0}}, "cannot set `tokenize`"),
    ],
)
def test_a_record_that_cannot_be_trained_as_it_is_meant_is_refused(trial, record, message):
    with pytest.raises(ValueError, match=message):
        trial.samples(record)
