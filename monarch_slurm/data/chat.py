"""Tokenizes conversations, and builds the loss mask that selects the tokens of their replies."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from monarch_slurm.data import chat_template
from monarch_slurm.data.chat_template import EXAMPLE, ChatTemplate, dropped_fields, locate_reply
from monarch_slurm.data.conversations import Conversation, read_conversation
from monarch_slurm.data.token_files import REPLY_BIT, Array
from monarch_slurm.data.tokenizer import HubTokenizer, Tokenizer
from monarch_slurm.errors import InputError


@dataclass
class _Sample:
    """One training sample: a conversation or the start of one, and its rendered text."""

    conversation: Conversation
    text: str
    spans: dict[int, tuple[int, int]] = field(default_factory=dict)
    """Maps the message index of each reply that this sample trains on to its span in `text`."""
    restored: int | None = None
    """The index of the reply whose reasoning was put back after the template removed it."""


class ChatEncoder:
    """Turns chat records into samples, and sets `REPLY_BIT` on each token that is in the loss."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not isinstance(tokenizer, HubTokenizer) or not tokenizer.chat_templates:
            raise InputError(
                "the chat format needs a tokenizer with a chat template, and this one has none. "
                "Name the tokenizer of an instruction-tuned model, or give a template with "
                "data.chat_template (--chat-template for `data prepare`)."
            )
        self._template = ChatTemplate(tokenizer.for_transformers(), tokenizer.special_tokens)
        self._engine = self._template.tokenizer.backend_tokenizer
        self._special_ids = {*tokenizer.special_ids()}

    def encode(self, record: dict[str, Any], key: str | None) -> list[Array]:
        """Returns the samples of a JSON object or a Parquet row, and none for an empty record.

        `key` is the user's `--field`. A malformed record raises ValueError, whose message the
        caller prefixes with the file and the line.
        """
        conversation, template = read_conversation(record, key), self._template
        if conversation is None:
            return []
        template.check(conversation)
        if template.style(conversation).marks_replies:
            replies = sum(message["role"] == "assistant" for message in conversation.messages)
            if replies == len(conversation.trained) and not dropped_fields(template, conversation):
                ids, _, counted = self._marked(conversation)
                return [_flagged(ids, counted)]
        return [self._tokens(sample) for sample in self._samples(conversation)]

    def encode_prompt(self, text: str) -> list[int]:
        """Returns the tokens of a user's message, up to where the model's reply would begin.

        A text that already has special tokens is taken to be written out in full.
        """
        ids: list[int] = self._engine.encode(text, add_special_tokens=False).ids
        if self._special_ids.isdisjoint(ids):
            with contextlib.suppress(ValueError):  # A sample text is not worth a failed run.
                asked = Conversation([{"role": "user", "content": [text]}])
                rendered = self._template.render(asked, prompt=True)
                ids = self._engine.encode(rendered, add_special_tokens=False).ids
        return ids

    def _samples(self, conversation: Conversation) -> list[_Sample]:
        """Splits a conversation into the fewest samples that show each reply after its own prompt.

        One sample is enough unless the template rewrites earlier turns. Earlier turns come first,
        so a sample that is trained on never holds a held-out reply.
        """
        style = self._template.style(conversation)
        samples = [_Sample(conversation, self._template.render(conversation))]
        for index in reversed(conversation.trained):
            reply = locate_reply(self._template, conversation, index)
            if not (span := reply.span_in(samples[-1].text, style.end, style.earlier_end)):
                restored = index if reply.restores_reasoning else None
                samples.append(_Sample(conversation.first(index + 1), reply.text, {}, restored))
            samples[-1].spans[index] = span or (reply.start, reply.stop)
        return [sample for sample in reversed(samples) if sample.spans]

    def _tokens(self, sample: _Sample) -> Array:
        template, conversation = self._template, sample.conversation
        for dropped in dropped_fields(template, conversation):
            is_restored = dropped.is_inline and dropped.reasoning_of == sample.restored
            if dropped.reasoning_of in (None, *sample.spans) and not is_restored:
                raise ValueError(
                    f"the chat template drops {dropped.name}. Remove that from the record, or "
                    "give a template that renders it with data.chat_template (--chat-template "
                    "for `data prepare`)."
                )
        spans = list(sample.spans.values())
        is_marked = template.style(conversation).marks_replies
        if is_marked and sample.text == template.render(conversation):
            ids, offsets, marked = self._marked(conversation)
            # `{% generation %}` blocks often include the line break after the end token.
            spans = [(a, len(sample.text) - len(sample.text[b:].lstrip())) for a, b in spans]
            return _flagged(ids, marked & _within(offsets, spans))
        encoding = self._engine.encode(sample.text, add_special_tokens=False)
        return _flagged(encoding.ids, _within(np.array(encoding.offsets), spans))

    def _marked(self, conversation: Conversation) -> tuple[list[int], Array, Array]:
        """Returns ids, offsets and the `{% generation %}` mask, extended to cover end tokens."""
        text, style = self._template.render(conversation), self._template.style(conversation)
        result = self._template.tokenize_with_mask(conversation, style)
        offsets, mask = np.array(result.encodings[0].offsets), np.array(result["assistant_masks"])
        omitted = [
            (stop, stop + len(end))
            for stop in offsets[np.diff(mask, append=0) < 0, 1]
            if not text[:stop].rstrip().endswith((style.end, style.earlier_end))
            for end in (style.end, style.earlier_end)
            if text.startswith(end, stop)
        ]
        return result["input_ids"], offsets, mask.astype(bool) | _within(offsets, omitted)


def end_of_turn_ids(tokenizer: Any) -> list[int]:
    """Returns the special tokens that end replies in training, at which generation should stop.

    `tokenizer` is one of transformers'. The list is empty if it has no chat template, or if its
    template ends replies with ordinary text.
    """
    if not tokenizer.chat_template:
        return []
    template, written = ChatTemplate(tokenizer), []
    for example in chat_template.EXAMPLE_REPLIES:
        with contextlib.suppress(ValueError):  # Not every template takes every kind of reply.
            reply = locate_reply(template, EXAMPLE.first(1, example), 1)
            written.append(reply.text[reply.start : reply.stop])
    if not written:
        return []
    written.append(template.style(EXAMPLE).earlier_end)
    replies = [ids for text in written if (ids := tokenizer.encode(text, add_special_tokens=False))]
    # Skip end tokens that also occur mid-reply: gpt-oss ends past replies and reasoning alike.
    inner = {token for ids in replies[:-1] for token in ids[:-1]}
    ends = [ids[-1] for ids in replies if ids is replies[0] or ids[-1] not in inner]
    special = {*tokenizer.get_added_vocab().values()}
    return [token for token in dict.fromkeys(ends) if token in special]


def _within(offsets: Array, spans: list[tuple[int, int]]) -> Array:
    """Marks each token that overlaps one of the spans, as transformers' own mask does."""
    inside = np.zeros(len(offsets), bool)
    for start, stop in spans:
        inside |= (offsets[:, 1] > start) & (offsets[:, 0] < stop)
    return inside


def _flagged(ids: list[int], counted: Array) -> Array:
    if not counted[1:].any():
        raise ValueError("the chat template renders no token of its replies")
    tokens = np.array(ids, np.uint32)
    tokens[counted] |= REPLY_BIT
    return tokens
