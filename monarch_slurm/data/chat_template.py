"""Renders conversations with transformers' `apply_chat_template`, and finds the replies in them.

Templates differ in the form of input that they take, in how they end a reply, and in which fields
they print. All of that is found out by rendering short examples, since Jinja cannot be inspected.
"""

import contextlib
import inspect
import itertools
import json
import os
import re
import string
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NamedTuple

from monarch_slurm.data.conversations import REASONING_KEYS, ROLES, Conversation, Message
from monarch_slurm.data.hub import import_optional
from monarch_slurm.errors import InputError

# Some templates print today's date, which would change the data from one launch to the next.
_TODAY = datetime(2024, 7, 26)
_DATE_CODES = [f"%{flag}{c}" for flag in ("", "-") for c in string.ascii_letters if c not in "nst"]
_FIXED_DATE = "{%% macro strftime_now(format) %%}{{ format%s }}{%% endmacro %%}\n" % "".join(  # noqa: UP031
    f" | replace('{code}', '{_TODAY.strftime(code)}')" for code in _DATE_CODES
)
_GENERATION_MARK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_TAG = re.compile(r"<[^<>\s]+>")
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")
_LABEL = re.compile(r"qzx(\d+)xzq", re.IGNORECASE)

_THINK, _END_THINK = "<think>", "</think>"
# The examples' texts start with a rare letter, so that they can be found in the rendering.
_ANSWER = "\u01c2answer"
_QUESTION, _FOLLOW_UP, _FUNCTION = "\u01c2question", "\u01c2sequel", "example_function"
_CALLED = {"name": _FUNCTION, "arguments": {"number": 1}}
_CALL = {"id": "call12345", "type": "function", "function": _CALLED}
_RESULT = {"role": "tool", "content": [_FOLLOW_UP], "tool_call_id": "call12345", "name": _FUNCTION}
_PARAMETERS = {"type": "object", "properties": {"number": {"type": "integer", "description": "N"}}}
_DECLARED = {"name": "example_tool", "description": "A tool", "parameters": _PARAMETERS}
_TOOL = {"type": "function", "function": _DECLARED}


def _message(role: str, *texts: str, **more: Any) -> Message:
    return {"role": role, "content": list(texts), **more}


EXAMPLE = Conversation([_message("user", _QUESTION), _message("assistant", _ANSWER)])
_CALLING = _message("assistant", tool_calls=[_CALL])
EXAMPLE_REPLIES = [
    _message("assistant", _ANSWER),
    _message("assistant", _ANSWER, **dict.fromkeys(REASONING_KEYS, "Hmm.")),
    _CALLING,
    _message("assistant", tool_calls=[_CALL, _CALL]),
]


@dataclass(frozen=True)
class TemplateStyle:
    """The form of input that one template takes, and how it ends a reply."""

    needs_parts: bool = False
    """True if content must be a list of parts, as for many models that also take images."""
    takes_parts: bool = False
    """True if the template joins several parts by itself."""
    needs_null_content: bool = False
    """True if it renders tool calls only for a message without content."""
    needs_json_arguments: bool = False
    marks_replies: bool = False
    """True if it has `{% generation %}` marks around replies, and not around prompts."""
    end: str = ""
    """The text that follows the last reply, up to and including its end token."""
    trailer: str = ""
    """The text that follows `end`, and is not part of the reply."""
    earlier_end: str = ""
    """The text that takes the place of `end` when more messages follow."""
    end_of_call: str = ""
    """The text that takes the place of `end` after a tool call. It is set only for templates, such
    as GLM's, that have no end token and end a reply with the token that opens the next message."""


class ChatTemplate:
    """A tokenizer's chat template. Methods raise ValueError for what it cannot render."""

    def __init__(self, tokenizer: Any, special_tokens: dict[str, str] | None = None) -> None:
        """Takes a tokenizer of transformers. Raises InputError if its template does not compile."""
        self.tokenizer = tokenizer
        self._special_tokens = special_tokens or {}
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        self._styles: dict[str, TemplateStyle] = {}
        jinja = import_optional("jinja2", "The chat format")
        try:
            with contextlib.suppress(ValueError):
                tokenizer.apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
        except jinja.TemplateSyntaxError as error:
            raise InputError(f"the chat template is broken: {error}. Correct it.") from None
        except ImportError as error:
            raise InputError(str(error)) from None
        except Exception:  # The template compiled, and each record will get its own error.
            pass

    def source(self, conversation: Conversation) -> str:
        """Returns the template's Jinja source. Conversations with tools may have their own."""
        source: str = self.tokenizer.get_chat_template(None, conversation.tools)
        return _FIXED_DATE + source if "strftime_now" in source else source

    def check(self, conversation: Conversation) -> None:
        """Refuses unknown roles and reserved variables, which would silently render wrongly."""
        for number, message in enumerate(conversation.messages, 1):
            role = message["role"]
            pattern = f"['\"]{re.escape(role)}['\"]"
            if role not in ROLES and not re.search(pattern, self.source(conversation)):
                raise ValueError(
                    f"message {number} has the role `{role}`, which the chat template does not "
                    "know. Use system, user, assistant or tool"
                )
        if clash := self._reserved & conversation.variables.keys():
            raise ValueError(f"`chat_template_kwargs` cannot set `{min(clash)}`")

    def render(
        self, conversation: Conversation, style: TemplateStyle | None = None, prompt: bool = False
    ) -> str:
        """Returns the conversation as text. With `prompt`, the generation prompt follows."""
        style = style or self.style(conversation)
        text: str = self._apply(conversation, style, tokenize=False, add_generation_prompt=prompt)
        text.encode()  # Invalid text must raise here, and not inside the tokenizer.
        return text

    def tokenize_with_mask(self, conversation: Conversation, style: TemplateStyle) -> Any:
        """Returns transformers' encoding, with the `assistant_masks` of the template's marks."""
        return self._apply(conversation, style, return_dict=True, return_assistant_tokens_mask=True)

    def style(self, conversation: Conversation) -> TemplateStyle:
        """Returns the template's style, probed once for each kind of conversation."""
        has_tools = bool(conversation.tools)
        has_system = conversation.messages[0]["role"] == "system"
        key = json.dumps([has_tools, has_system, conversation.variables])
        if key not in self._styles:
            system = [_message("system", "Be brief.")] if has_system else []
            tools, variables = [_TOOL] if has_tools else None, conversation.variables
            example = Conversation(system + EXAMPLE.messages, tools=tools, variables=variables)
            style = self._with_ends(example, self._input_style(example))
            self._styles[key] = replace(style, marks_replies=self._marks_replies(example, style))
        return self._styles[key]

    def _marks_replies(self, example: Conversation, style: TemplateStyle) -> bool:
        if not _GENERATION_MARK.search(self.source(example)):
            return False
        result = self.tokenize_with_mask(example, style)
        question = self.render(example, style).find(_QUESTION)
        marked = itertools.compress(result.encodings[0].offsets, result["assistant_masks"])
        return next((start for start, _ in marked), -1) >= question + len(_QUESTION)

    def _input_style(self, example: Conversation) -> TemplateStyle:
        """Tries each form of input on the example, and keeps those that the template prints."""

        def shows(conversation: Conversation, style: TemplateStyle, *texts: str) -> bool:
            rendered = self._attempt(conversation, style)
            return all(text in rendered for text in texts) and "'type': 'text'" not in rendered

        style, parted = TemplateStyle(), TemplateStyle(needs_parts=True)
        if not shows(example, style, _QUESTION, _ANSWER) and shows(example, parted, _ANSWER):
            style = parted
        in_parts = _message("user", "a", _QUESTION), _message("assistant", "a", _ANSWER)
        doubled = example.first(-2, *in_parts)
        if shows(doubled, joining := replace(style, takes_parts=True), _QUESTION, _ANSWER):
            style = joining
        for is_null, is_json in itertools.product((False, True), repeat=2):
            calling = replace(style, needs_null_content=is_null, needs_json_arguments=is_json)
            if shows(example.first(-1, _CALLING), calling, _FUNCTION):
                return calling
        return style

    def _with_ends(self, example: Conversation, style: TemplateStyle) -> TemplateStyle:
        """Finds how replies end, by rendering the example with and without a further turn."""
        _, found, last = self.render(example, style).rpartition(_ANSWER)
        if not found:
            raise ValueError("the chat template drops replies. Set data.chat_template to another.")
        longer = example.first(99, _message("user", _FOLLOW_UP), _message("assistant", "a"))
        between = self._attempt(longer, style).partition(_ANSWER)[2].partition(_FOLLOW_UP)[0]
        if not last.strip():
            if not (end := self._opening_token(between)):
                return replace(style, end=last, earlier_end=last)
            called = self._attempt(example.first(-1, _CALLING), style).removesuffix(last)
            answered = self._attempt(example.first(-1, _CALLING, _RESULT), style)
            end_of_call = self._opening_token(answered.removeprefix(called)) or end
            return replace(style, end=end, earlier_end=end, trailer=last, end_of_call=end_of_call)
        end = earlier_end = last.rstrip()
        if between and not between.startswith(end):
            shared = last[: _shared_length(last, between)].rstrip()
            end = self._through_token(last) or shared or end
            earlier_end = self._through_token(between) or end
        return replace(style, end=end, earlier_end=earlier_end, trailer=last[len(end) :])

    def _token_spans(self, text: str) -> list[tuple[int, int]]:
        """Finds the special tokens in the text, and tags such as `<|end|>` that are spelled out."""
        added = [token for token in self.tokenizer.get_added_vocab() if token.strip()]
        spans = [(at, at + len(token)) for token in added if (at := text.find(token)) >= 0]
        return sorted([*spans, *(match.span() for match in _TAG.finditer(text))])

    def _through_token(self, text: str) -> str:
        return next((text[:end] for _, end in self._token_spans(text)), "")

    def _opening_token(self, text: str) -> str:
        spans = self._token_spans(text)
        return text[: spans[0][1]] if spans and not text[: spans[0][0]].strip() else ""

    def _attempt(self, conversation: Conversation, style: TemplateStyle) -> str:
        try:
            return self.render(conversation, style)
        except ValueError:
            return ""

    def _apply(self, conversation: Conversation, style: TemplateStyle, **options: Any) -> Any:
        try:
            return self.tokenizer.apply_chat_template(
                [_in_style(message, style) for message in conversation.messages],
                tools=conversation.tools,
                documents=conversation.documents,
                chat_template=self.source(conversation),
                **{**self._special_tokens, **conversation.variables, **options},
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the chat template refuses it ({error})") from None


def _in_style(message: Message, style: TemplateStyle) -> Message:
    texts = message["content"]
    if len(texts) > 1 and style.takes_parts and message["role"] in ("user", "assistant"):
        content: Any = [{"type": "text", "text": text} for text in texts]
    elif style.needs_parts:
        content = [{"type": "text", "text": "".join(texts)}]
    else:
        content = "".join(texts)
    message = {**message, "content": content}
    if calls := message.get("tool_calls"):
        if style.needs_null_content and not any(texts):
            message["content"] = None
        if style.needs_json_arguments:
            message["tool_calls"] = [_with_json_arguments(call) for call in calls]
    return message


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}


class RenderedReply(NamedTuple):
    """One reply, and where it lies in the rendered conversation."""

    text: str
    """The conversation, rendered with this reply as its last message."""
    start: int
    """The offset at which the model starts to write."""
    stop: int
    """The offset just after the reply's end token."""
    restores_reasoning: bool = False
    """True if `text` has reasoning that the template itself removes from every reply."""

    def span_in(self, longer: str, end: str, earlier_end: str) -> tuple[int, int] | None:
        """Returns the reply's span in `longer`, or None if it or its prompt differs there."""
        own = self.text[: self.stop]
        forms = [own, own.removesuffix(end) + earlier_end] if own.endswith(end) else [own]
        return next(((self.start, len(form)) for form in forms if longer.startswith(form)), None)


def locate_reply(template: ChatTemplate, conversation: Conversation, index: int) -> RenderedReply:
    """Renders the conversation through message `index`, and finds that reply in the text."""
    style, message = template.style(conversation), conversation.messages[index]
    prompt = template.render(conversation.first(index), prompt=True)
    text = template.render(conversation.first(index + 1))
    start = len(prompt)
    if not text.startswith(prompt):
        start = _start_despite_prompt(template, conversation, index, prompt, text)

    content = "".join(message["content"])
    loses_reasoning = _END_THINK in content and _END_THINK not in text[start:]
    if loses_reasoning and not message.get("tool_calls") and _END_THINK not in prompt[-20:]:
        # DeepSeek-R1's template strips reasoning, so append the reply to the prompt ourselves.
        if prompt.rstrip().endswith(_THINK):
            content = content.lstrip().removeprefix(_THINK)
            content = content.lstrip("\n") if prompt.endswith("\n") else content
        text = prompt + content + style.end
        return RenderedReply(text, len(prompt), len(text), restores_reasoning=True)

    written = text.removesuffix(style.trailer)
    if style.end_of_call:
        text = written = written + (style.end_of_call if message.get("tool_calls") else style.end)
    return RenderedReply(text, start, len(written.rstrip() if style.end.strip() else written))


def _start_despite_prompt(
    template: ChatTemplate, conversation: Conversation, index: int, prompt: str, text: str
) -> int:
    """Finds where a reply starts in a `text` that does not begin with its generation prompt."""
    history = _shared_length(prompt, template.render(conversation.first(index)))
    start = _shared_length(prompt, text)
    if start >= history:
        # The prompt opens a block, such as one for reasoning, that this reply does not have.
        unfinished = _UNFINISHED_TAG.search(text, history, start)
        return unfinished.start() if unfinished else start

    # The reply changes how earlier messages are rendered, so compare it with another reply.
    other = template.render(conversation.first(index, _message("assistant", _ANSWER)))
    start, end = _shared_length(text, other), template.style(conversation).earlier_end
    if _ANSWER not in other[start:] or (end and end in other[start:].partition(_ANSWER)[0]):
        raise ValueError(
            f"the chat template rewrites the messages before message {index + 1} in a way that "
            "hides where the reply starts. Set data.chat_template to another template."
        )
    header = prompt[history:]
    _, found, opening = text[:start].rpartition(header) if header else ("", "", "")
    return start - len(opening) if found and end not in opening else start


def _shared_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


class RecordField(NamedTuple):
    """A field of a conversation that a template should print. `name` is for error messages."""

    name: str
    reasoning_of: int | None = None
    """If this is a reply's reasoning, that reply's index. Templates may drop it from past turns."""
    is_inline: bool = False
    """True if that reasoning is in the content, before `</think>`."""


def dropped_fields(template: ChatTemplate, conversation: Conversation) -> list[RecordField]:
    """Returns the fields of the conversation that the template leaves out.

    Searching the rendered text for a field would mislead, because templates escape and trim what
    they print, and the same words may occur elsewhere. So each field gets a unique label, the
    labelled conversation is rendered, and the labels are searched for.
    """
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
    """Copies messages, tools and documents with a label in each field. Label n is `fields[n]`."""

    def __init__(self) -> None:
        self.fields: list[RecordField] = []

    def message(self, index: int, message: Message) -> Message:
        name, calls = f"message {index + 1} ({message['role']})", message.get("tool_calls")
        reasoning = RecordField(f"the reasoning of {name}", index)
        # Some templates, such as gpt-oss's, treat the text beside a tool call as reasoning.
        content = RecordField(f"the content of {name}", index if calls else None)
        texts = []
        for text in message["content"]:
            *thoughts, rest = text.split(_END_THINK) if message["role"] == "assistant" else [text]
            thoughts = [self._text(each, reasoning._replace(is_inline=True)) for each in thoughts]
            texts.append(_END_THINK.join([*thoughts, self._text(rest, content)]))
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
        return text + self._label(field) if text.replace(_THINK, "").strip() else text

    def _label(self, field: RecordField) -> str:
        self.fields.append(field)
        return f"qzx{len(self.fields) - 1}xzq"
