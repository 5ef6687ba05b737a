"""Parses and tokenizes one chunk of input. `data prepare` spreads this work over processes."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from monarch_slurm.data import readers
from monarch_slurm.data.chat import ChatEncoder
from monarch_slurm.data.readers import Chunk, Passage, Records
from monarch_slurm.data.token_files import Array
from monarch_slurm.data.tokenizer import ByteTokenizer, HubTokenizer, Tokenizer
from monarch_slurm.errors import InputError

# A tokenizer holds about a hundred bytes for each character, and slows down on long texts.
_PIECE_CHARACTERS = 2**14
_LONGEST_PIECE = 2**18


class TokenizedChunk(NamedTuple):
    """The tokens of one chunk, and an account of the records that were left out of them."""

    tokens: Array
    starts: Array
    """The offsets in `tokens` at which documents begin."""
    empty_records: int = 0
    problems: Sequence[str] = ()
    """For each malformed record, a message with its place and what is wrong with it."""


class ChunkTokenizer:
    """Tokenizes chunks of `text` or `chat`. `field` is the user's `--field`, if they gave one."""

    def __init__(self, tokenizer: Tokenizer, kind: str, field: str | None) -> None:
        self._tokenizer = tokenizer
        self._field = field
        self._chat = ChatEncoder(tokenizer) if kind == "chat" else None
        narrowest = "u1" if tokenizer.size <= 2**8 else "<u2" if tokenizer.size <= 2**16 else "<u4"
        self.dtype = "<u4" if self._chat else narrowest

    def encode(self, chunk: Chunk) -> TokenizedChunk:
        if isinstance(chunk, Records):
            return self._records(chunk)
        return TokenizedChunk(self._passage(chunk), np.zeros(int(chunk.opens), np.int64))

    def _records(self, records: Records) -> TokenizedChunk:
        documents: list[Array] = []
        empty, problems = 0, []
        for number, item in enumerate(records.items, records.first):
            if records.unit != "row" and isinstance(item, str):
                item = item.lstrip("\ufeff").strip()  # `cat` leaves byte order marks mid-file.
                if not item:
                    continue
            try:
                found = self._record(self._parsed(item, records.unit))
            except (ValueError, InputError) as error:
                problems.append(f"{records.path}, {records.unit} {number}: {_explained(error)}")
            else:
                documents += found
                empty += not found
        lengths = np.array([len(tokens) for tokens in documents], np.int64)
        tokens = np.concatenate([np.zeros(0, self.dtype), *documents])
        return TokenizedChunk(tokens, (lengths.cumsum() - lengths)[lengths > 0], empty, problems)

    def _parsed(self, item: Any, unit: str) -> Any:
        if isinstance(item, readers.Oversized):
            raise ValueError(f"the record is longer than {item.limit:,} characters. Split it.")
        if unit == "row":
            return item if self._chat else {self._field or "text": item}
        try:
            return json.loads(item, strict=False)
        except (ValueError, RecursionError) as error:
            reason = str(error).replace("line 1 ", "").partition(" (char")[0]
            raise ValueError(f"it is not JSON ({reason}). Each line must be one object") from None

    def _record(self, record: Any) -> list[Array]:
        """Returns the record's documents, and none for an empty one."""
        if not isinstance(record, dict | None):
            raise ValueError("it is not a JSON object, as each record must be")
        if record is None or all(value is None for value in record.values()):
            return []
        if self._chat:
            return self._chat.encode(record, self._field)
        field = self._field or "text"
        if field not in record:
            is_chat = not {"messages", "conversations", "instruction", "prompt"}.isdisjoint(record)
            hint = " For conversations, choose the format chat." if is_chat else ""
            raise ValueError(readers.describe_missing_field(field, record) + hint)
        text = record[field]
        if isinstance(text, float) and math.isnan(text):  # pandas writes missing text as NaN.
            return []
        if not isinstance(text, str | None):
            raise ValueError(f"`{field}` is of type {type(text).__name__}, and must be text")
        return [self._document(text)] if text else []

    def _document(self, text: str) -> Array:
        content = text.encode()  # Invalid text must raise here, and not inside the tokenizer.
        if isinstance(self._tokenizer, ByteTokenizer):
            return np.frombuffer(content + b"\n", self.dtype)
        return self._passage(Passage(text, opens=True, closes=True))

    def _passage(self, passage: Passage) -> Array:
        """Tokenizes text in pieces, with BOS where its document opens and EOS where it closes."""
        tokenizer, text = self._tokenizer, passage.text
        if isinstance(tokenizer, ByteTokenizer):  # The reader made each byte a character.
            return np.frombuffer(text.encode("latin-1"), self.dtype)
        pieces, start = [], 0
        while start < len(text):
            end = _end_of_piece(text, start)
            if passage.opens and not start:
                ids = tokenizer.opening + _ids(tokenizer, text[:end])
            else:
                ids = _continued(tokenizer, text[start:end])
            if passage.closes and end == len(text):
                ids.append(tokenizer.eos_id or 0)
            pieces.append(np.array(ids, self.dtype))
            start = end
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _end_of_piece(text: str, start: int) -> int:
    """Returns where the next piece ends, doubling its length up to a limit to find a safe cut."""
    length = _PIECE_CHARACTERS
    while start + length < len(text):
        end = readers.safe_cut(text, start, start + length)
        if end < start + length or length >= _LONGEST_PIECE:
            return end
        length *= 2
    return len(text)


def _continued(tokenizer: HubTokenizer, text: str) -> list[int]:
    """Tokenizes mid-document text after a dummy prefix, so the tokenizer adds no leading space."""
    stand_in = "a" if text.startswith(" ") else "a\n"
    before, ids = _ids(tokenizer, stand_in), _ids(tokenizer, stand_in + text)
    return ids[len(before) :] if ids[: len(before)] == before else _ids(tokenizer, text)


def _ids(tokenizer: HubTokenizer, text: str) -> list[int]:
    # Only the batch call can skip the offsets, which take much of the time.
    ids: list[int] = tokenizer.engine.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


def _explained(error: Exception) -> str:
    if isinstance(error, UnicodeError):
        return "it is not valid UTF-8 text. Convert the file, or remove the record."
    return str(error) if str(error).endswith(".") else f"{error}. Correct or remove the record."
