"""An event as a line of JSON, and back. A line that is damaged or unknown gives no event."""

import json
from dataclasses import fields
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from monarch_slurm.events import Event, ProcessEvent
from monarch_slurm.rundir import known_fields

EVENT_TYPES: dict[str, type[Event]] = {
    kind.__name__: kind for kind in (*Event.__subclasses__(), *ProcessEvent.__subclasses__())
}


def encode_event(event: Event) -> bytes:
    return json.dumps({"event": type(event).__name__, **vars(event)}).encode() + b"\n"


def parse_json_line(line: bytes) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def decode_event(line: bytes) -> Event | None:
    try:
        kind = EVENT_TYPES[(values := parse_json_line(line))["event"]]
        event = kind(**known_fields(kind, values))
    except (KeyError, TypeError):
        return None
    return event if all(_is_a(getattr(event, f.name), f.type) for f in fields(event)) else None


def _is_a(value: Any, kind: Any) -> bool:
    """A Literal takes any text, as a later release may know more choices."""
    if isinstance(kind, type):
        return isinstance(value, (int, float) if kind is float else kind)
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return any(_is_a(value, argument) for argument in arguments)
    if origin is list:
        return isinstance(value, list) and _are_all(value, arguments[0])
    return isinstance(value, str if origin is Literal else origin)


def _are_all(values: list[Any], kind: Any) -> bool:
    """Of a plain type or lists of one, and quickly: a generation lists thousands of workers."""
    if get_origin(kind) is not list:
        return {*map(type, values)} <= {kind}
    return _are_all(values, list) and _are_all([v for row in values for v in row], *get_args(kind))
