"""Each kind of chat template gives transformers' ids, and only replies count in the loss."""

import json
from dataclasses import replace

import pytest

from monarch_slurm.data.chat import end_of_turn_ids
from monarch_slurm.data.token_files import REPLY_BIT
from monarch_slurm.data.tokenizer import find_tokenizer
from monarch_slurm.errors import InputError
from monarch_slurm.launch.inputs import gather_inputs, install_inputs
from monarch_slurm.run.stored_recipe import resolve_and_check_resume
from monarch_slurm.rundir import RunDir
from tests.data import templates
from tests.data.inputs import TEMPLATE, json_lines, recipe_of, save_tokenizer, turns, write
from tests.data.templates import Trial, call, tool
from tests.data.test_chat import chat_samples, learned

TALK = turns("Fruit?", "Pear.", "More?", "Plum.")
THOUGHTFUL = turns("1+1?", "<think>\nadd</think>2", "2*3?", "<think>\ntimes</think>6")


@pytest.mark.parametrize(
    ("name", "replies"),
    [
        ("PLAIN", "Pear.</s>Plum.</s>"),
        ("MARKED", "Pear.</s>\nPlum.</s>\n"),
        ("OWN_LAST_END", "Pear.</s>Plum.<s>"),
        ("OPENS_REASONING", "Pear.</s>Plum.</s>"),
        ("STRIPS_REASONING", "Pear.</s>Plum.</s>"),
    ],
)
def test_each_reply_counts_through_its_own_end_token(tokenizer, name, replies):
    trial = Trial(tokenizer, getattr(templates, name))
    assert trial.ids({"messages": TALK}) == [trial.their_ids(TALK)]
    assert trial.learned({"messages": TALK}) == [replies]


def test_generation_marks_give_transformers_mask(tokenizer):
    trial = Trial(tokenizer, templates.MARKED)
    theirs = trial.theirs.apply_chat_template(TALK, return_assistant_tokens_mask=True)
    (sample,) = trial.samples({"messages": TALK})
    assert (sample >= REPLY_BIT).tolist() == theirs["assistant_masks"]


def test_marks_around_prompts_are_ignored(tokenizer):
    marked = templates.each_message("{% generation %}{{ m.content }}</s>{% endgeneration %}")
    assert Trial(tokenizer, marked).learned({"messages": TALK}) == ["Pear.</s>Plum.</s>"]


def test_a_template_without_an_end_token_learns_the_one_that_opens_the_next_message(tokenizer):
    trial = Trial(tokenizer, templates.NO_END)
    assert trial.ids({"messages": TALK}) == [[*trial.their_ids(TALK), trial.theirs.bos_token_id]]
    assert trial.learned({"messages": TALK}) == ["Pear.<s>Plum.<s>"]


def test_a_template_that_takes_only_parts_is_given_parts(tokenizer):
    trial = Trial(tokenizer, templates.PARTS_ONLY)
    parted = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in TALK]
    assert trial.ids({"messages": TALK}) == [trial.their_ids(parted)]


def test_the_opening_of_a_reasoning_block_is_not_learned_if_the_prompt_has_it(tokenizer):
    trial = Trial(tokenizer, templates.OPENS_REASONING)
    assert trial.ids({"messages": THOUGHTFUL}) == [trial.their_ids(THOUGHTFUL)]
    assert trial.learned({"messages": THOUGHTFUL}) == ["add</think>2</s>times</think>6</s>"]


@pytest.mark.parametrize("key", ["reasoning_content", "thinking"])
def test_a_template_that_rewrites_earlier_turns_gives_a_sample_for_each_turn(tokenizer, key):
    def talk(key):
        return [TALK[0], TALK[1] | {key: "green"}, TALK[2], TALK[3] | {key: "blue"}]

    trial, theirs = Trial(tokenizer, templates.LAST_REASONING), talk("reasoning_content")
    record = {"messages": talk(key)}
    assert trial.ids(record) == [trial.their_ids(theirs[:2]), trial.their_ids(theirs)]
    assert trial.learned(record) == [
        "<think>green</think>Pear.</s>",
        "<think>blue</think>Plum.</s>",
    ]


def test_reasoning_that_a_template_strips_from_every_reply_is_learned_after_its_prompt(tokenizer):
    trial, record = Trial(tokenizer, templates.STRIPS_REASONING), {"messages": THOUGHTFUL}
    replies = ["add</think>2</s>", "times</think>6</s>"]
    assert trial.learned(record) == replies
    for ids, count, reply in zip(trial.ids(record), (1, 3), replies, strict=True):
        prompt = trial.their_ids(THOUGHTFUL[:count], add_generation_prompt=True)
        assert ids == prompt + trial.theirs.encode(reply, add_special_tokens=False)


@pytest.mark.parametrize(("name", "reply"), [("PLAIN", "Plum.</s>"), ("MARKED", "Plum.</s>\n")])
@pytest.mark.parametrize("off", [{"weight": 0}, {"train": False}, {"loss_mask": 0}])
def test_a_reply_of_weight_zero_is_seen_and_not_learned(tokenizer, name, reply, off):
    trial = Trial(tokenizer, getattr(templates, name))
    record = {"messages": [TALK[0], TALK[1] | off, TALK[2], TALK[3] | {"weight": 1}]}
    assert trial.ids(record) == [trial.their_ids(TALK)]
    assert trial.learned(record) == [reply]


def test_tools_system_calls_and_variables_reach_the_template(tokenizer):
    trial, tools = Trial(tokenizer, "{{ mood }}" + templates.WITH_TOOLS), [tool("tide", "harbour")]
    result = {"role": "tool", "content": "noon"}
    messages = [TALK[0], call("tide", harbour="Oban"), result, TALK[1]]
    variables = {"mood": "calm"}
    record = {
        "messages": messages,
        "tools": tools,
        "system": "Be brief.",
        "chat_template_kwargs": variables,
    }
    system = {"role": "system", "content": "Be brief."}
    assert trial.ids(record) == [trial.their_ids([system, *messages], tools=tools, **variables)]
    called = '{"name": "tide", "arguments": {"harbour": "Oban"}}</s>'
    assert trial.learned(record) == [called + "Pear.</s>"]


@pytest.mark.parametrize(
    ("record", "dropped"),
    [
        ({"messages": TALK, "tools": [tool("tide")]}, "`tools`"),
        ({"messages": TALK, "documents": [{"text": "a"}]}, "`documents`"),
        ({"messages": TALK, "system": "Be brief."}, r"the content of message 1 \(system\)"),
        ({"messages": [TALK[0], call("tide")]}, "a tool call of message 2"),
        ({"messages": [TALK[0], TALK[1] | {"thinking": "a"}]}, "the reasoning of message 2"),
    ],
)
@pytest.mark.parametrize("name", ["PLAIN", "MARKED"])
def test_what_a_template_drops_is_refused(tokenizer, name, record, dropped):
    template = getattr(templates, name).replace("messages", "messages if m.role != 'system'")
    with pytest.raises(ValueError, match=f"the chat template drops {dropped}"):
        Trial(tokenizer, template).samples(record)


@pytest.mark.parametrize(
    ("name", "ends"), [("PLAIN", "</s>"), ("OWN_LAST_END", "<s></s>"), ("NO_END", "<s>")]
)
def test_the_end_tokens_for_an_export_are_those_that_training_learns(tokenizer, name, ends):
    theirs = Trial(tokenizer, getattr(templates, name)).theirs
    assert theirs.decode(end_of_turn_ids(theirs)) == ends


@pytest.mark.parametrize("legacy", [False, True])
def test_a_sentencepiece_tokenizer_has_transformers_spaces_after_special_tokens(tmp_path, legacy):
    from tokenizers import Tokenizer, models, normalizers

    special = ["<unk>", "<s>", "</s>"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    made = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, [], byte_fallback=True))
    made.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    made.add_special_tokens(special)
    made.enable_truncation(8)
    made.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "eos_token": "</s>"}
    write(tmp_path / "tokenizer_config.json", json.dumps(config))
    trial = Trial(str(tmp_path), TEMPLATE)
    assert trial.ids({"messages": TALK}) == [trial.their_ids(TALK)]
    assert trial.learned({"messages": TALK}) == ["Pear.</s>Plum.</s>"]


@pytest.mark.parametrize("given_as", ["text", "file", "windows file", "tokenizer"])
def test_data_chat_template_gives_a_base_tokenizer_a_template(tmp_path, given_as):
    base = save_tokenizer(tmp_path / "base", chat_template=None)
    with pytest.raises(InputError, match=r"give a template with data\.chat_template"):
        chat_samples(tmp_path, base, [TALK])
    template = {
        "text": TEMPLATE,
        "file": write(tmp_path / "own.jinja", TEMPLATE),
        "windows file": write(tmp_path / "OWN.TXT", "\ufeff" + TEMPLATE.replace("\n", "\r\n")),
        "tokenizer": save_tokenizer(tmp_path / "instruct"),
    }[given_as]
    batch = chat_samples(tmp_path, base, [TALK], chat_template=template).training([0])
    ids = Trial(base, TEMPLATE).their_ids(TALK)
    assert batch.tokens[0, : len(ids)].tolist() == ids
    assert learned(base, batch) == ["Pear.</s>Plum.</s>"]
    assert find_tokenizer("", str(tmp_path / "tokenizer")).chat_templates == {"default": TEMPLATE}


def test_a_chat_template_that_is_missing_or_is_none_is_refused(tmp_path, tokenizer):
    with pytest.raises(InputError, match=r"data\.chat_template: cannot read .*lost\.jinja"):
        chat_samples(tmp_path, tokenizer, [TALK], chat_template=str(tmp_path / "lost.jinja"))
    with pytest.raises(InputError, match="holds no chat template"):
        chat_samples(tmp_path, tokenizer, [TALK], chat_template=write(tmp_path / "a.txt", "Hello"))


def test_a_run_resumes_with_its_own_copy_of_the_template_and_refuses_another(tmp_path, tokenizer):
    talks = write(tmp_path / "talks.jsonl", json_lines([TALK] * 2, "messages"))
    template = write(tmp_path / "own.jinja", templates.PLAIN)
    recipe = recipe_of(
        talks, seq_len=64, format="chat", tokenizer=tokenizer, chat_template=template
    )
    rundir = RunDir(tmp_path / "run")

    def launch(name, recipe, earlier):
        (scratch := tmp_path / name).mkdir()
        stored = resolve_and_check_resume(gather_inputs(recipe, rundir, earlier, scratch), earlier)
        install_inputs(scratch, rundir, is_fresh=not earlier)
        return stored

    first = launch("first", recipe, None)
    (tmp_path / "own.jinja").unlink()
    assert launch("second", recipe, first) == first
    other = replace(recipe, data=replace(recipe.data, chat_template=templates.OWN_LAST_END))
    with pytest.raises(InputError, match="its chat template is another"):
        launch("third", other, first)
