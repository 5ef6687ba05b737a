"""The two kinds of tokenizer, bytes and Hugging Face's, and how one is found by name."""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from monarch_slurm.errors import InputError
from monarch_slurm.hub.fetching import fetch, require
from monarch_slurm.rundir import replace_file

BYTES = "bytes"

_MODEL = "tokenizer.json"
_CONFIG = "tokenizer_config.json"
_SPECIAL = "special_tokens_map.json"
_TEMPLATE = "chat_template.jinja"
_KEPT = (_MODEL, _CONFIG, _SPECIAL, _TEMPLATE)
_CONVERTIBLE = ("tokenizer.model", "vocab.json", "vocab.txt")


class ByteTokenizer:
    size = 256
    eos_id: int | None = None
    bos_id: int | None = None

    def encode(self, text: str) -> list[int]:
        return list(text.encode(errors="replace"))

    def decode(self, ids: Sequence[int]) -> str:
        # 0xFF is in no UTF-8, so an unknown id shows as a replacement character.
        return bytes(id if 0 <= id < 256 else 0xFF for id in ids).decode(errors="replace")

    def fingerprint(self, kind: str) -> str:
        return BYTES

    def save(self, folder: Path) -> None:
        config = {"tokenizer_class": "PreTrainedTokenizerFast"}
        files = {_MODEL: _byte_model(), _CONFIG: config}
        _write(folder, {name: json.dumps(content).encode() for name, content in files.items()})


class HubTokenizer:
    """Holds its files as they came, so that every copy of it has the same fingerprint."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self._files = files
        library = require("tokenizers", "A Hugging Face tokenizer")
        self.engine = library.Tokenizer.from_str(files[_MODEL].decode())
        self.engine.no_truncation()
        self.engine.no_padding()
        self.size: int = max(self.engine.get_vocab().values()) + 1
        config = json.loads(files.get(_CONFIG, b"{}"))
        named = {**json.loads(files.get(_SPECIAL, b"{}")), **{k: v for k, v in config.items() if v}}
        self.special_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in named.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.eos_id, self.bos_id = self._id_of("eos_token"), self._id_of("bos_token")
        probe = self.engine.encode("a")
        self.opening: list[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
        """What the tokenizer puts before a text: BOS, or nothing."""
        template = files.get(_TEMPLATE, b"").decode() or config.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        self.chat_template: str | None = template

    def encode(self, text: str) -> list[int]:
        return [*self.opening, *self.engine.encode(text, add_special_tokens=False).ids]

    def decode(self, ids: Sequence[int]) -> str:
        known = [int(id) for id in ids if 0 <= id < self.size]
        return str(self.engine.decode(known, skip_special_tokens=False))

    def fingerprint(self, kind: str) -> str:
        """Of all that decides the tokens of `text` or of `chat`."""
        chat = [self.chat_template, self.bos_id] if kind == "chat" else []
        return _digest([self._rules, self.opening, self.eos_id, *chat])

    def save(self, folder: Path) -> None:
        _write(folder, self._files)

    @cached_property
    def _rules(self) -> str:
        content = json.loads(self._files[_MODEL])
        model = content["model"]
        # Releases of the library write a merge as one string or as a pair.
        merges = [m if isinstance(m, str) else " ".join(m) for m in model.get("merges", [])]
        added = sorted((token["id"], token["content"]) for token in content["added_tokens"])
        splitting = [content.get("normalizer"), content.get("pre_tokenizer")]
        return _digest([model["vocab"], merges, added, splitting])

    def _id_of(self, name: str) -> int | None:
        token = self.special_tokens.get(name)
        return self.engine.token_to_id(token) if token else None


Tokenizer: TypeAlias = ByteTokenizer | HubTokenizer


def find_tokenizer(key: str, source: str) -> Tokenizer:
    """`source` is `bytes`, a hub name or a folder. Errors name the recipe key or option `key`."""
    if source == BYTES:
        return ByteTokenizer()
    others = ("config.json", "merges.txt", "added_tokens.json")
    folder = fetch(key, source, (*_KEPT, *_CONVERTIBLE, *others))
    if not any((folder / name).exists() for name in (_MODEL, *_CONVERTIBLE)):
        raise InputError(f"{key}: {source} has no {_MODEL}. Name a tokenizer with {key}.")
    try:
        tokenizer = read_tokenizer(folder) if (folder / _MODEL).exists() else _convert(folder)
        if _lacks_eos(tokenizer) and (folder / "config.json").exists():
            tokenizer = _convert(folder)  # older ones leave EOS to their class in transformers
    except InputError:
        raise
    except Exception as error:  # the tokenizers library raises nothing narrower
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"{key}: the tokenizer of {source} cannot be loaded: {reason}. "
            "Fetch it again, or name another."
        ) from None
    if _lacks_eos(tokenizer):
        raise InputError(
            f"{key}: {source} has no token to end a document with. Set eos_token in its {_CONFIG}."
        )
    return tokenizer


def read_tokenizer(folder: Path) -> Tokenizer:
    files = {name: (folder / name).read_bytes() for name in _KEPT if (folder / name).exists()}
    # An exported byte-level model goes on with bytes.
    if files[_MODEL] == json.dumps(_byte_model()).encode():
        return ByteTokenizer()
    return HubTokenizer(files)


def _lacks_eos(tokenizer: Tokenizer) -> bool:
    return isinstance(tokenizer, HubTokenizer) and tokenizer.eos_id is None


def _convert(folder: Path) -> Tokenizer:
    transformers = require("transformers", f"Converting the tokenizer in {folder}")
    with tempfile.TemporaryDirectory() as converted:
        loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        loaded.save_pretrained(converted)
        return read_tokenizer(Path(converted))


def _byte_model() -> dict[str, Any]:
    # The byte-level alphabet: a printable byte stands for itself, and the rest follow from 256 on.
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    vocab = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {**level, "use_regex": False},
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _write(folder: Path, files: dict[str, bytes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        replace_file(folder / name, content)
