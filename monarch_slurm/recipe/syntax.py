"""Parses YAML into nodes, within limits that keep a wrong or odd file from taking long."""

import codecs
import re
import unicodedata

import yaml

from monarch_slurm.errors import InputError

MAX_BYTES = 1024 * 1024
MAX_NESTING = 8
MAX_VALUES = 50_000


def decode(content: bytes, name: str) -> str:
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if is_wide else "utf-8"
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(f"{name}:{line}: this is not UTF-8 text. Save it as UTF-8.") from None


def invisible(text: str) -> str | None:
    found = re.search("[\u00a0\u2000-\u200d\u202f\u3000]", text)
    return found and f"Replace the {unicodedata.name(found[0]).lower()} with a plain space."


def compose(text: str, name: str, *, numbered: bool) -> yaml.Node | None:
    try:
        _check_size(text)
        node: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
        return node
    except _TooLargeError as error:
        line, problem = error.args
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        fix = (
            "Use spaces, not tabs."
            if "\\t" in str(error.problem)
            else "Check the indentation, and quote values that hold any of `: # * { [`."
        )
        nearby = "".join(text.splitlines()[max(line - 1, 0) : line + 1])
        what = ", ".join(filter(None, (error.context, error.problem)))
        problem = f"not valid YAML: {what}. {invisible(nearby) or fix}"
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position)
        problem = f"U+{error.character:04X} cannot be in a recipe. Save it as UTF-8 plain text."
    raise InputError(f"{name}:{line + 1}: {problem}" if numbered else f"{name}: {problem}")


class _TooLargeError(Exception):
    """Its arguments are the line, from 0, and the problem."""


def _check_size(text: str) -> None:
    """An alias counts as all that it stands for: a few lines of them can stand for gigabytes."""
    values = characters = 0
    opened: list[tuple[str | None, int, int]] = []
    anchored: dict[str | None, tuple[int, int]] = {}
    loader = yaml.SafeLoader(text)
    while event := _next_event(loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, characters))
            anchored[event.anchor] = (MAX_VALUES, 0)  # inside itself, it is endless
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = opened.pop()
            anchored[anchor] = (values - values_before, characters - characters_before)
        elif isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            if isinstance(event, yaml.ScalarEvent):
                anchored[event.anchor] = (1, len(event.value))
            more_values, more_characters = anchored.get(event.anchor, (0, 0))
            values, characters = values + more_values, characters + more_characters
        line = event.start_mark.line if event.start_mark else 0
        if len(opened) > MAX_NESTING:
            problem = f"this is nested deeper than {MAX_NESTING} levels, the limit."
            raise _TooLargeError(line, problem)
        if values > MAX_VALUES or characters > MAX_BYTES:
            raise _TooLargeError(
                line,
                f"with its aliases written out, a recipe may hold at most {MAX_VALUES:,} values "
                "and 1 MiB. Name many files by a glob.",
            )


def _next_event(loader: yaml.SafeLoader) -> yaml.Event | None:
    try:
        event: yaml.Event | None = loader.get_event()  # type: ignore[no-untyped-call]
    except (ValueError, OverflowError):  # PyYAML lets an escape beyond Unicode through
        raise yaml.MarkedYAMLError(None, None, "a bad escape", loader.get_mark()) from None
    return event
