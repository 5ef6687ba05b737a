"""Locates a reply in the text that a chat template makes of a conversation."""

import os
import re
from typing import NamedTuple

from monarch_slurm.data.chat_template import ANSWER, ChatTemplate, make_message
from monarch_slurm.data.conversations import Conversation

THINK, END_THINK = "<think>", "</think>"

_UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")


class RenderedReply(NamedTuple):
    text: str
    """The conversation with this reply as its last message."""
    start: int
    """Where the model starts to write."""
    stop: int
    """Where its end token ends."""
    restores_reasoning: bool = False
    """True if `text` has reasoning that the template itself removes from every reply."""

    def span_in(self, longer: str, end: str, earlier_end: str) -> tuple[int, int] | None:
        """Its place in a longer conversation, if the template left it and its prompt unchanged."""
        own = self.text[: self.stop]
        forms = [own, own.removesuffix(end) + earlier_end] if own.endswith(end) else [own]
        return next(((self.start, len(form)) for form in forms if longer.startswith(form)), None)


def locate_reply(template: ChatTemplate, conversation: Conversation, index: int) -> RenderedReply:
    style, message = template.style(conversation), conversation.messages[index]
    prompt = template.render(conversation.first(index), prompting=True)
    text = template.render(conversation.first(index + 1))
    start = len(prompt)
    if not text.startswith(prompt):
        start = _start_despite_prompt(template, conversation, index, prompt, text)

    content = "".join(message["content"])
    loses_reasoning = END_THINK in content and END_THINK not in text[start:]
    if loses_reasoning and not message.get("tool_calls") and END_THINK not in prompt[-20:]:
        # DeepSeek-R1's template is made for prompts. This is what the model writes after one.
        if prompt.rstrip().endswith(THINK):
            content = content.lstrip().removeprefix(THINK)
            content = content.lstrip("\n") if prompt.endswith("\n") else content
        text = prompt + content + style.end
        return RenderedReply(text, len(prompt), len(text), restores_reasoning=True)

    written = text.removesuffix(style.trailer)
    if style.lacks_end:
        text = written = written + (style.end_of_call if message.get("tool_calls") else style.end)
    return RenderedReply(text, start, len(written.rstrip() if style.end.strip() else written))


def _start_despite_prompt(
    template: ChatTemplate, conversation: Conversation, index: int, prompt: str, text: str
) -> int:
    """Where a reply starts in a `text` that does not begin with the reply's own `prompt`."""
    history = _shared_length(prompt, template.render(conversation.first(index)))
    start = _shared_length(prompt, text)
    if start >= history:
        # The prompt opens a block, such as one for reasoning, that this reply does not have.
        unfinished = _UNFINISHED_TAG.search(text, history, start)
        return unfinished.start() if unfinished else start

    # The reply changes how earlier messages are rendered, so compare it with another reply.
    other = template.render(conversation.first(index, make_message("assistant", ANSWER)))
    start, end = _shared_length(text, other), template.style(conversation).earlier_end
    if ANSWER not in other[start:] or (end and end in other[start:].partition(ANSWER)[0]):
        raise ValueError(
            f"the chat template rewrites the messages before message {index + 1} in a way that "
            "hides where the reply starts. Set data.chat_template to another template."
        )
    header = prompt[history:]
    _, found, opening = text[:start].rpartition(header) if header else ("", "", "")
    return start - len(opening) if found and end not in opening else start


def _shared_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071
