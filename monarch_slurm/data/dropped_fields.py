"""Finds the fields of a conversation that a chat template leaves out.

Searching the rendered text for a field would mislead, because templates escape and trim what they
print, and the same words may stand elsewhere. So each field gets a unique label, the labelled
conversation is rendered, and the labels are searched for.
"""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from monarch_slurm.data.chat_template import ChatTemplate
from monarch_slurm.data.conversations import REASONING_KEYS, Conversation, Message
from monarch_slurm.data.replies import END_THINK, THINK

_LABEL = re.compile(r"qzx(\d+)xzq", re.IGNORECASE)


class RecordField(NamedTuple):
    name: str
    reasoning_of: int | None = None
    """The index of the reply whose reasoning this is. Templates may drop that from past turns."""
    is_inline: bool = False
    """Whether that reasoning stands in the content, before `</think>`."""


def dropped_fields(template: ChatTemplate, conversation: Conversation) -> list[RecordField]:
    labels = _Labels()
    labelled = replace(
        conversation,
        messages=[labels.message(*each) for each in enumerate(conversation.messages)],
        tools=conversation.tools and [*map(labels.tool, conversation.tools)],
        documents=conversation.documents and [*map(labels.document, conversation.documents)],
    )
    shown = {int(number) for number in _LABEL.findall(template.render(labelled))}
    return [field for number, field in enumerate(labels.fields) if number not in shown]


class _Labels:
    """Makes labelled copies, and lists the fields in the order of their labels' numbers."""

    def __init__(self) -> None:
        self.fields: list[RecordField] = []

    def message(self, index: int, message: Message) -> Message:
        name, calls = f"message {index + 1} ({message['role']})", message.get("tool_calls")
        reasoning = RecordField(f"the reasoning of {name}", index)
        # Text that comes with a tool call is reasoning to some templates, such as gpt-oss's.
        content = RecordField(f"the content of {name}", index if calls else None)
        texts = []
        for text in message["content"]:
            *thoughts, rest = text.split(END_THINK) if message["role"] == "assistant" else [text]
            thoughts = [self._text(each, reasoning._replace(is_inline=True)) for each in thoughts]
            texts.append(END_THINK.join([*thoughts, self._text(rest, content)]))
        labelled = {**message, "content": texts}
        if thought := message.get(REASONING_KEYS[0]):
            labelled |= dict.fromkeys(REASONING_KEYS, self._text(thought, reasoning))
        if calls:
            labelled["tool_calls"] = [self._call(call, name) for call in calls]
        if isinstance(spelled := message.get("function_calls"), str):
            labelled["function_calls"] = self._text(spelled, RecordField(f"a tool call of {name}"))
        return labelled

    def tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        if isinstance(tool.get("function"), dict):
            return {**tool, "function": self.tool(tool["function"])}
        return self._entry(tool, "name", RecordField("`tools`"))

    def document(self, document: dict[str, Any]) -> dict[str, Any]:
        key = "text" if "text" in document else next(reversed(document), "")
        return self._entry(document, key, RecordField("`documents`"))

    def _call(self, call: dict[str, Any], name: str) -> dict[str, Any]:
        function = self._entry(call["function"], "name", RecordField(f"a tool call of {name}"))
        if arguments := function["arguments"]:
            label = self._label(RecordField(f"the arguments of a tool call of {name}"))
            function["arguments"] = {**arguments, label: label}
        return {**call, "function": function}

    def _entry(self, values: dict[str, Any], key: str, field: RecordField) -> dict[str, Any]:
        text = values.get(key)
        return {**values, key: self._text(text, field)} if isinstance(text, str) else values

    def _text(self, text: str, field: RecordField) -> str:
        return text + self._label(field) if text.replace(THINK, "").strip() else text

    def _label(self, field: RecordField) -> str:
        self.fields.append(field)
        return f"qzx{len(self.fields) - 1}xzq"
