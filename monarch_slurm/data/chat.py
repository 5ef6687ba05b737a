"""Renders a conversation with a tokenizer's chat template, and finds the replies in it."""

import json
import os
import re
from datetime import datetime
from typing import Any, NoReturn

import numpy as np

from monarch_slurm.data.arrays import Array
from monarch_slurm.data.chunks import lacking
from monarch_slurm.data.prepared import REPLY
from monarch_slurm.data.vocabulary import HubTokenizer, Tokenizer
from monarch_slurm.errors import InputError
from monarch_slurm.hub.fetching import require

# Some templates print today's date, which would change the data from one launch to the next.
_TODAY = datetime(2024, 7, 26)
_GENERATION_MARK = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatEncoder:
    """Jinja is set up as transformers does it, whose import would cost each worker seconds."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not isinstance(tokenizer, HubTokenizer) or not tokenizer.chat_template:
            raise InputError(
                "the chat format needs a tokenizer with a chat template, and this one has none. "
                "Name the tokenizer of an instruction-tuned model."
            )
        self._tokenizer = tokenizer
        jinja = require("jinja2.sandbox", "The chat format").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = _to_json
        jinja.globals.update(raise_exception=_refuse, strftime_now=_TODAY.strftime)
        source = _GENERATION_MARK.sub(
            lambda mark: mark[1] + ("endif" if mark[2] else "if true") + mark[3],
            tokenizer.chat_template,
        )
        try:
            self._template = jinja.from_string(source)
        except require("jinja2", "The chat format").TemplateError as error:
            raise InputError(f"the chat template is broken: {error}. Correct it.") from None

    def encode(self, messages: Any) -> Array:
        """Raises ValueError for a conversation that cannot be trained on."""
        _require_conversation(messages)
        text = self._render(messages)
        encoding = self._tokenizer.engine.encode(text, add_special_tokens=False)
        tokens, ends = np.array(encoding.ids, np.uint32), np.array(encoding.offsets)[:, 1]
        for turn, message in enumerate(messages):
            if message["role"] == "assistant":
                start, end = self._reply(messages[: turn + 1], text)
                tokens[(start < ends) & (ends <= end)] |= REPLY
        return tokens

    def _reply(self, messages: list[dict[str, Any]], text: str) -> tuple[int, int]:
        """From where the model would start to write, to the end of its end-of-turn token."""
        prompt, answered = self._render(messages[:-1], prompting=True), self._render(messages)
        if not text.startswith(answered):  # some templates close the last turn in their own way
            answered = os.path.commonprefix([answered, text])  # noqa: RUF071
        reply, content = answered[len(prompt) :].rstrip(), messages[-1].get("content") or ""
        if not answered.startswith(prompt) or not reply or content.strip() not in reply:
            raise ValueError(
                f"the chat template rewrites earlier turns, so the reply in message {len(messages)}"
                " cannot be located. Use a template that only appends"
            )
        return len(prompt), len(prompt) + len(reply)

    def _render(self, messages: list[dict[str, Any]], prompting: bool = False) -> str:
        values = {**self._tokenizer.special_tokens, "tools": None, "documents": None}
        try:
            text: str = self._template.render(
                values, messages=messages, add_generation_prompt=prompting
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the chat template refuses it ({error})") from None
        text.encode()  # half of a surrogate pair raises here, and not inside the tokenizer
        return text


def encode_record(encoder: ChatEncoder, record: dict[str, Any], field: str | None) -> list[Array]:
    """Returns the samples of a JSON object or a Parquet row, and none for an empty record.

    `field` is the user's `--field`. A malformed record raises InputError or ValueError, whose
    message the caller prefixes with the file and the line.
    """
    field = field or "messages"
    if field not in record:
        raise ValueError(lacking(field, record))
    return [encoder.encode(record[field])] if record[field] else []


def _require_conversation(messages: Any) -> None:
    if not isinstance(messages, list):
        raise ValueError("a conversation is a list of messages, each with a `role` and `content`")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f"message {number} has no `role`")
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise ValueError(f"message {number} has no text as its `content`")
    roles = [message["role"] for message in messages]
    if "assistant" not in roles:
        raise ValueError("no message has the role `assistant`, so there is no reply to learn")
    if roles[0] == "assistant":
        raise ValueError("it opens with a reply, which no prompt comes before")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
