"""Parses YAML into nodes, within limits that keep a wrong or odd file from taking long."""

import re
import unicodedata
from typing import Any

import yaml

from monarch_slurm.errors import InputError

MAX_BYTES = 1024 * 1024
MAX_NESTING = 8
MAX_VALUES = 50_000


def compose(content: bytes | str, name: str, *, numbered: bool) -> yaml.Node | None:
    """Parses one YAML document. Errors start with `name`, and with the line if `numbered`."""
    try:
        return _LimitedLoader(content).get_single_node()
    except _RefusedYamlError as error:
        line, problem = error.args
    except yaml.MarkedYAMLError as error:
        line, problem = _explain_syntax_error(error)
    except yaml.reader.ReaderError as error:
        assert isinstance(content, bytes)
        line = content.count(b"\n", 0, error.position)
        problem = "this is not UTF-8 text. Save it as UTF-8."
    raise InputError(f"{name}:{line + 1}: {problem}" if numbered else f"{name}: {problem}")


def _explain_syntax_error(error: yaml.MarkedYAMLError) -> tuple[int, str]:
    mark = error.problem_mark
    assert mark and mark.buffer
    nearby = "".join(mark.buffer.splitlines()[max(mark.line - 1, 0) : mark.line + 1])
    fix = "Check the indentation, and quote values that hold any of `: # * { [`."
    if mark.buffer[mark.pointer] == "\t":
        fix = "Use spaces, not tabs."
    what = ", ".join(filter(None, (error.context, error.problem)))
    return mark.line, f"not valid YAML: {what}. {invisible(nearby) or fix}"


def invisible(text: str) -> str | None:
    """Returns advice if the text has an unusual space, as text pasted from a web page may."""
    found = re.search("[\u00a0\u2000-\u200d\u202f\u3000]", text)
    return found and f"Replace the {unicodedata.name(found[0]).lower()} with a plain space."


class _RefusedYamlError(Exception):
    """Carries the line, counted from 0, and the problem."""


class _LimitedLoader(yaml.SafeLoader):
    """PyYAML's loader, with the limits on a recipe's size and a line number for every error."""

    def __init__(self, content: bytes | str) -> None:
        self._depth = self._values = self._characters = 0
        self._sizes: dict[yaml.Node | None, tuple[int, int]] = {}
        super().__init__(content)

    def check_printable(self, data: str) -> None:
        if found := self.NON_PRINTABLE.search(data):
            problem = f"U+{ord(found[0]):04X} cannot be in a recipe. Save it as UTF-8 plain text."
            raise _RefusedYamlError(data.count("\n", 0, found.start()), problem)

    def fetch_double(self) -> None:
        try:
            super().fetch_double()  # type: ignore[no-untyped-call]
        except (ValueError, OverflowError):  # PyYAML lets an escape beyond Unicode through.
            raise yaml.MarkedYAMLError(None, None, "a bad escape", self.get_mark()) from None

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node | None:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        line, values, characters = event.start_mark.line, self._values, self._characters
        if isinstance(event, yaml.CollectionStartEvent) and self._depth >= MAX_NESTING:
            problem = f"this is nested deeper than {MAX_NESTING} levels, the limit."
            raise _RefusedYamlError(line, problem)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            # An alias counts as all that it stands for, since a few lines of aliases can stand for
            # gigabytes. One that lies inside its own anchor has no size yet, and is endless.
            more_values, more_characters = self._sizes.get(node, (MAX_VALUES, 0))
        else:
            more_values, more_characters = 1, len(getattr(event, "value", ""))
        self._values += more_values
        self._characters += more_characters
        self._sizes[node] = self._values - values, self._characters - characters
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            raise _RefusedYamlError(
                line,
                f"with its aliases written out, a recipe may hold at most {MAX_VALUES:,} values "
                "and 1 MiB. Name many files by a glob.",
            )
        return node
