"""Splits a JSON array into its elements, without holding the whole file in memory."""

import json
import re
from collections.abc import Iterator
from typing import NoReturn, TextIO

from monarch_slurm.errors import InputError

_READ_CHARACTERS = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)


def json_elements(path: str, stream: TextIO, longest: int) -> Iterator[str]:
    """Yields the text of each element. Arrays, or bare objects, may follow one another."""
    scanner = _Scanner(path, stream, longest)
    while scanner.peek():
        if not scanner.take("["):
            yield scanner.value()
            continue
        while not scanner.take("]"):
            yield scanner.value()
            if not scanner.take(",") and scanner.peek() != "]":
                scanner.refuse("Expecting ',' or ']'")


class _Scanner:
    def __init__(self, path: str, stream: TextIO, longest: int) -> None:
        self._path = path
        self._stream = stream
        self._longest = longest
        self._text = ""
        self._place = 0
        self._first_line = 1

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._place)
            assert space
            self._place = space.end()
            if self._place < len(self._text) or not self._read_more():
                return self._text[self._place : self._place + 1]

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        self._place += is_next
        return is_next

    def value(self) -> str:
        self.peek()
        while True:
            try:
                _, end = _DECODER.raw_decode(self._text, self._place)
            except json.JSONDecodeError as error:
                if len(self._text) - self._place > self._longest:
                    self.refuse(f"a record is malformed or over {self._longest:,} characters long")
                if not self._read_more():
                    self._place = error.pos
                    self.refuse(error.msg.removesuffix(" at"))
            except (ValueError, RecursionError):
                self.refuse("a record nests too deeply, or has too long a number")
            else:
                # A number at the end of the text may go on, as in `1e+` and then `5`.
                if end + 2 < len(self._text) or not self._read_more():
                    start, self._place = self._place, end
                    return self._text[start:end]

    def refuse(self, reason: str) -> NoReturn:
        line = self._first_line + self._text.count("\n", 0, self._place)
        raise InputError(
            f"{self._path}, line {line}: it is not JSON ({reason}). "
            "Correct it or, if the file is cut short, fetch it again."
        )

    def _read_more(self) -> bool:
        more = self._stream.read(max(_READ_CHARACTERS, len(self._text) - self._place))
        if more:
            self._first_line += self._text.count("\n", 0, self._place)
            self._text, self._place = self._text[self._place :] + more, 0
        return bool(more)
