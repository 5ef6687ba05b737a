"""Reads chat records in the usual layouts, and converts them to transformers' lists of messages.

The layouts are messages, ShareGPT, Alpaca, and prompt and completion. A record is refused, with
ValueError, if training on it would lose or misuse one of its fields.
"""

import json
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_ALIASES = {
    "system": ("developer",),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bot", "model", "ai", "bard", "bing"),
    "tool": ("function", "observation", "ipython", "function_response", "tool_response"),
}
ROLES = {name: role for role, aliases in _ALIASES.items() for name in (role, *aliases)}
_CALLING_ROLES = ("function_call", "tool_call")
_MESSAGE_LISTS = ("messages", "conversations", "conversation")
_LAYOUT_KEYS = (*_MESSAGE_LISTS, "instruction", "output", "prompt", "completion")
_LAYOUTS = "`messages`, `conversations`, `instruction` and `output`, or `prompt` and `completion`"
_WEIGHT_KEYS = ("weight", "train", "training", "loss", "loss_mask")
_MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Conversation:
    """One chat record, in the form that a chat template takes."""

    messages: list[Message]
    """The messages. Each one's `content` is always a list of strings, one for each part."""
    trained: tuple[int, ...] = ()
    """The indexes of the replies that count in the loss."""
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    """Further variables for the template, such as `enable_thinking`."""

    def first(self, count: int, *more: Message) -> "Conversation":
        """Returns this conversation with only its first `count` messages, followed by `more`."""
        return replace(self, messages=[*self.messages[:count], *more])


def read_conversation(record: dict[str, Any], key: str | None) -> Conversation | None:
    """Converts a record. Returns None if it has nothing to learn, and raises if it is malformed.

    `key` names the list of messages, for a record that keeps it under an unusual name.
    """
    if record and not any(name in record for name in ([key] if key else _LAYOUT_KEYS)):
        raise ValueError(
            f"it has no {f'`{key}`' if key else _LAYOUTS}, but has {', '.join(list(record)[:12])}. "
            "Name the list of messages with `data prepare --field`."
        )
    record = _without_nulls(record) if _is_padded(record) else _present(record)
    entries = _entries(record, key)
    if not entries:
        return None
    _refuse_media(record, "it")
    messages = [_message(entry, number) for number, entry in enumerate(entries, 1)]
    weights = [_weight(entry, number) for number, entry in enumerate(entries, 1)]
    if system := record.get("system") or record.get("system_prompt"):
        opening = _message({"role": "system", "content": system}, 0)
        if opening != messages[0]:
            messages, weights = [opening, *messages], [False, *weights]
    if not any(map(_says_something, messages)):
        return None
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies:
        raise ValueError("no message has the role `assistant`, so there is no reply to learn")
    trained = tuple(i for i in replies if weights[i] and _says_something(messages[i]))
    if not trained or record.get("weight") == 0:
        return None
    if trained[0] == 0:
        raise ValueError("it opens with a reply, which no prompt comes before")
    variables = _parsed(record.get("chat_template_kwargs") or {}, "`chat_template_kwargs`")
    if not isinstance(variables, dict):
        raise ValueError("`chat_template_kwargs` must be an object")
    documents = _objects(record.get("documents"), "`documents`")
    return Conversation(messages, trained, _tools(record) or None, documents or None, variables)


def _without_nulls(value: Any) -> Any:
    """Drops the nulls with which Arrow pads each object to the keys of all others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _is_padded(record: dict[str, Any]) -> bool:
    """True if Arrow has padded the record with nulls, as in JSON Lines written by `datasets`.

    The sign is a null that no person would write: a user's `tool_calls`, or a tool's parameter.
    """
    lists = [value for value in record.values() if isinstance(value, list)]
    entries = [entry for entries in lists for entry in entries if isinstance(entry, dict)]
    return any(_has_null_calls(entry) or _has_null_parameter(entry) for entry in entries)


def _has_null_calls(entry: dict[str, Any]) -> bool:
    role = str(entry.get("role") or entry.get("from")).strip().lower()
    return ROLES.get(role) == "user" and entry.get("tool_calls", 0) is None


def _has_null_parameter(tool: dict[str, Any]) -> bool:
    schema: Any = tool.get("function", tool)
    for key in ("parameters", "properties"):
        schema = schema.get(key) if isinstance(schema, dict) else None
    return isinstance(schema, dict) and None in schema.values()


def _present(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _entries(record: dict[str, Any], key: str | None) -> list[Any]:
    """Returns the record's messages, whatever its layout, before they are normalised."""
    _refuse_bad_example(record)
    if key := key or next((name for name in _MESSAGE_LISTS if record.get(name)), None):
        entries = _listed(record.get(key) or [])
        _refuse_lost_instruction(record, key, entries)
        return entries
    if record.get("instruction") or record.get("output"):
        return _alpaca(record)
    if record.get("prompt") or record.get("completion"):
        prompt, completion = _required(record, "prompt"), _required(record, "completion")
        if str(extra := record.get("input", "")).strip():
            if not (isinstance(prompt, str) and isinstance(extra, str)):
                raise ValueError("it has an `input` beside `prompt`, so both must be text")
            prompt = prompt if extra.strip() in prompt else f"{prompt}\n\n{extra}"
        # As in TRL, a reply within the prompt is only context.
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        context = [e | {"weight": 0} if isinstance(e, dict) else e for e in _listed(turns)]
        is_text = isinstance(completion, str)
        return [*context, *([_reply(record, completion)] if is_text else _listed(completion))]
    return []


def _refuse_lost_instruction(record: dict[str, Any], key: str, entries: list[Any]) -> None:
    """Refuses a record whose `instruction` would be lost because no message repeats it."""
    instruction = record.get("instruction")
    if entries and isinstance(instruction, str) and instruction.strip():
        messages = [_message(entry, number) for number, entry in enumerate(entries, 1)]
        texts = [str(record.get("system", "")), *("".join(each["content"]) for each in messages)]
        if not any(instruction.strip() in text for text in texts):
            raise ValueError(
                f"its `instruction` is in none of its `{key}`. Move it to a message, or remove it"
            )


def _refuse_bad_example(record: dict[str, Any]) -> None:
    """Refuses a record that is labelled as an undesirable reply, as in KTO preference data."""
    for key in ("label", "kto_tag"):
        value = record.get(key)
        # In a record without `completion`, a `label` of 0 is usually a class number.
        is_zero = value in (0, "0") and (key == "kto_tag" or "completion" in record)
        if is_zero or str(value).strip().lower() == "false":
            raise ValueError(f"its `{key}` is false, which marks a reply that must not be learned")


def _reply(record: dict[str, Any], text: Any) -> Message:
    """Returns the message for a reply that is given as text, with any reasoning beside it."""
    reply, reasoning = {"role": "assistant", "content": text}, _agreed(record, REASONING_KEYS)
    thoughts = str(text).rpartition("</think>")[0]
    is_in_text = isinstance(reasoning, str) and reasoning.strip() in thoughts
    return reply if is_in_text else reply | {REASONING_KEYS[0]: reasoning}


def _agreed(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Returns the value of a field that has several names, or "" if it is blank under all."""
    given = [key for key in keys if str(record.get(key, "")).strip()]
    for key in given[1:]:
        if str(record[key]).strip() != str(record[given[0]]).strip():
            raise ValueError(
                f"its `{given[0]}` and `{key}` differ. Remove the one that must not be learned"
            )
    return record[given[0]] if given else ""


def _alpaca(record: dict[str, Any]) -> list[Message]:
    asked = [record.get(key, "") for key in ("instruction", "input", "context")]
    _required(record, "response" if "response" in record else "output")
    history = record.get("history") or []
    if not all(isinstance(text, str) for text in asked):
        raise ValueError("`instruction` and `input` must be text")
    if not (isinstance(history, list) and all(type(p) is list and len(p) == 2 for p in history)):
        raise ValueError("`history` must be a list of pairs, each a prompt and its reply")
    question = "\n\n".join(text for text in asked if text.strip())
    if not question:
        raise ValueError("it has no `instruction`")
    earlier = [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    reply = _reply(record, _agreed(record, ("output", "response")))
    return [*earlier, {"role": "user", "content": question}, reply]


def _required(record: dict[str, Any], key: str) -> Any:
    if key not in record:
        raise ValueError(f"it has no `{key}`")
    return record[key]


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = _parsed(value, "the list of messages")
    if not isinstance(value, list):
        raise ValueError("a conversation is a list of messages, each with a `role` and `content`")
    return value


def _message(entry: Any, number: int) -> Message:
    """Normalises one message. Unknown keys are kept, because the template may use them."""
    name = f"message {number}" if number else "`system`"
    message = _present(entry) if isinstance(entry, dict) else {}
    role = message.pop("role", message.pop("from", None))
    if not isinstance(role, str):
        raise ValueError(f"{name} has no `role`")
    _refuse_media(message, name)
    role, content = role.strip().lower(), message.pop("content", message.pop("value", None))
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role in _CALLING_ROLES:
        role, content, calls = "assistant", None, content
    if calls := _objects(calls, f"the tool calls of {name}"):
        message["tool_calls"] = [_tool_call(call, name) for call in calls]
    texts, thoughts = _parts(content, name)
    if reasoning := next(filter(None, [*map(message.get, REASONING_KEYS), "".join(thoughts)]), ""):
        if not isinstance(reasoning, str):
            raise ValueError(f"the reasoning of {name} must be text")
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    else:
        message = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    kept = {key: value for key, value in message.items() if key not in _WEIGHT_KEYS}
    message = {"role": ROLES.get(role, role), "content": texts, **kept}
    if content is None and not _says_something(message):
        raise ValueError(f"{name} has no text as its `content`")
    return message


def _parts(content: Any, name: str) -> tuple[list[str], list[str]]:
    """Splits a message's content into its ordinary texts and its texts of reasoning."""
    texts: list[str] = []
    thoughts: list[str] = []
    if not isinstance(content, list):
        content = [] if content is None else [content]
    for part in content:
        kind = (part.get("type") or "text") if isinstance(part, dict) else "text"
        if kind != "thinking" and kind not in _TEXT_PARTS:
            raise ValueError(f"{name} has a part of type `{kind}`, and only text can be trained on")
        text = part.get("thinking") or part.get("text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise ValueError(f"{name} has no text as its `content`")
        if isinstance(part, dict) and any(part.get(key) == 0 for key in _WEIGHT_KEYS):
            raise ValueError(f"a part of {name} has a weight of 0, which only a message can have")
        (thoughts if kind == "thinking" else texts).append(text)
    return texts, thoughts


def _refuse_media(values: dict[str, Any], name: str) -> None:
    if key := next((key for key in _MEDIA_KEYS if values.get(key)), None):
        raise ValueError(f"{name} has `{key}`, and only text can be trained on")


def _says_something(message: Message) -> bool:
    others = ("tool_calls", "function_calls", *REASONING_KEYS)
    return bool("".join(message["content"]).strip()) or any(map(message.get, others))


def _weight(entry: Message, number: int) -> bool:
    """True if the message counts in the loss, which it does unless a key says otherwise."""
    key = next((key for key in _WEIGHT_KEYS if entry.get(key) is not None), None)
    if key and entry[key] not in (0, 1):
        raise ValueError(f"the `{key}` of message {number} is {entry[key]!r}, and must be 0 or 1")
    is_masked = entry.get("masked") is True  # This is torchtune's spelling.
    return not is_masked and (not key or bool(entry[key]))


def _tool_call(call: dict[str, Any], name: str) -> dict[str, Any]:
    call = _present(call)
    if "function" not in call:
        outer: dict[str, Any] = {key: call.pop(key) for key in ("id", "type") if key in call}
        call = {**outer, "function": call}
    function = call["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call of {name} has no `name`")
    function = _present(function)
    given = function.pop("arguments", None) or function.pop("parameters", None) or {}
    # OpenAI's records spell the arguments as JSON text, and templates expect an object.
    arguments = _parsed(given, f"the `arguments` of a tool call of {name}")
    if not isinstance(arguments, dict):
        raise ValueError(f"the `arguments` of a tool call of {name} must be an object")
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}


def _tools(record: dict[str, Any]) -> list[dict[str, Any]]:
    tools = _objects(record.get("tools"), "`tools`")
    functions = _objects(record.get("functions"), "`functions`")
    if "conversations" in record:  # ShareGPT lists bare functions under `tools`.
        tools, functions = [], [*tools, *functions]
    wrapped = [f if "function" in f else {"type": "function", "function": f} for f in functions]
    return tools + wrapped


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    """Returns a list of objects. The list, or each object, may be spelled as JSON text."""
    value = _parsed(value or [], name) or []
    objects = [_parsed(item, name) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in objects):
        raise ValueError(f"{name} must be a list of objects")
    return objects


def _parsed(value: Any, name: str) -> Any:
    try:
        if isinstance(value, str):
            return json.loads(value, strict=False)
        json.dumps(value)  # Parquet can hold dates and bytes, which a template cannot render.
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} cannot be read as JSON ({error})") from None
    return value
