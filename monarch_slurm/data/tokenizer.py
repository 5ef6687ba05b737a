"""Finds, loads, fingerprints and saves the two kinds of tokenizer: `bytes` and Hugging Face's."""

import hashlib
import json
import re
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from monarch_slurm.data.corpus import Corpus
from monarch_slurm.data.formats import encoding_of
from monarch_slurm.data.hub import fetch, import_optional
from monarch_slurm.data.token_files import TOKENIZER_DIR
from monarch_slurm.errors import InputError
from monarch_slurm.rundir import replace_file

BYTES = "bytes"

_MODEL = "tokenizer.json"
_CONFIG = "tokenizer_config.json"
_SPECIAL = "special_tokens_map.json"
_TEMPLATES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
_KEPT = (_MODEL, _CONFIG, _SPECIAL, *_TEMPLATES.values())
_CONVERTIBLE = ("tokenizer.model", "vocab.json", "vocab.txt")
_JINJA = re.compile(r"\{[{%]")


class ByteTokenizer:
    """Treats each byte of UTF-8 as a token. It has no special tokens, and needs no library."""

    size = 256
    eos_id: int | None = None
    bos_id: int | None = None

    def encode(self, text: str) -> list[int]:
        return list(text.encode(errors="replace"))

    def decode(self, ids: Sequence[int]) -> str:
        # 0xFF is never valid in UTF-8, so an unknown id shows as a replacement character.
        return bytes(id if 0 <= id < 256 else 0xFF for id in ids).decode(errors="replace")

    def fingerprint(self, kind: str) -> str:
        return BYTES

    def save(self, folder: Path) -> None:
        """Writes the files of a Hugging Face tokenizer that gives the same ids."""
        config = b'{"tokenizer_class": "PreTrainedTokenizerFast"}'
        _write(folder, {_MODEL: _byte_model(), _CONFIG: config})


class HubTokenizer:
    """A Hugging Face tokenizer. Its files are kept unchanged, so copies share a fingerprint."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self._files = files
        library = import_optional("tokenizers", "A Hugging Face tokenizer")
        self.engine = library.Tokenizer.from_str(files[_MODEL].decode())
        self.engine.no_truncation()
        self.engine.no_padding()
        self.size: int = max(self.engine.get_vocab().values()) + 1
        self._config = config = json.loads(files.get(_CONFIG, b"{}"))
        named = {**json.loads(files.get(_SPECIAL, b"{}")), **{k: v for k, v in config.items() if v}}
        self.special_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in named.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.eos_id, self.bos_id = self._id_of("eos_token"), self._id_of("bos_token")
        probe = self.engine.encode("a")
        self.opening: list[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
        """The ids that the tokenizer puts before a text: BOS, or nothing."""
        self.chat_templates = _chat_templates(files)
        """The templates by name: `tool_use` for conversations with tools, and else `default`."""

    def encode(self, text: str) -> list[int]:
        return [*self.opening, *self.engine.encode(text, add_special_tokens=False).ids]

    def decode(self, ids: Sequence[int]) -> str:
        known = [int(id) for id in ids if 0 <= id < self.size]
        return str(self.engine.decode(known, skip_special_tokens=False))

    def special_ids(self) -> list[int]:
        """Returns the ids of the special tokens, such as those that begin and end a turn."""
        added = self.engine.get_added_tokens_decoder()
        return [number for number, token in added.items() if token.special]

    def fingerprint(self, kind: str) -> str:
        """Hashes the vocabulary, rules, BOS and EOS, and for `chat` the default chat template."""
        chat = [self.chat_templates.get("default"), self.bos_id] if kind == "chat" else []
        return _digest([self._rules, self.opening, self.eos_id, *chat])

    def save(self, folder: Path) -> None:
        _write(folder, self._files)

    def with_chat_templates(self, templates: dict[str, str]) -> "HubTokenizer":
        """Returns a copy whose files have these chat templates in place of its own."""
        config = {key: value for key, value in self._config.items() if key != "chat_template"}
        files = {name: data for name, data in self._files.items() if name != _TEMPLATES["tool_use"]}
        files[_CONFIG] = json.dumps(config, indent=1).encode()
        files |= {file: templates[n].encode() for n, file in _TEMPLATES.items() if n in templates}
        return HubTokenizer(files)

    def for_transformers(self) -> Any:
        """Returns this tokenizer as an object of transformers, whose import takes a second."""
        transformers = import_optional("transformers", "The chat format")
        is_llama = self._config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
        if is_llama and getattr(self.engine.model, "byte_fallback", False):
            # This class, which Llama 2 and Mistral use, overrules tokenizer.json on whether a space
            # follows a special token. A conversation is full of those, so it needs the class.
            with tempfile.TemporaryDirectory() as folder:
                self.save(Path(folder))
                loaded = transformers.LlamaTokenizer.from_pretrained(folder)
            loaded.backend_tokenizer.no_truncation()
            loaded.backend_tokenizer.no_padding()
            return loaded
        # transformers would give a new id to a special token that the vocabulary lacks.
        known = {k: v for k, v in self.special_tokens.items() if self._id_of(k) is not None}
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=self.engine, chat_template=self.chat_templates, **known
        )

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


def find_tokenizer(key: str, source: str, chat_template: str | None = None) -> Tokenizer:
    """Loads `bytes`, a hub name or a folder. Errors name the recipe key or option `key`.

    `chat_template` is the value of `data.chat_template`, which replaces the tokenizer's own.
    """
    tokenizer = _find(key, source)
    if not chat_template:
        return tokenizer
    key = "--chat-template" if key.startswith("--") else "data.chat_template"
    if isinstance(tokenizer, ByteTokenizer):
        raise InputError(f"{key} needs a Hugging Face tokenizer, and this one is bytes. Name one.")
    return tokenizer.with_chat_templates(_find_chat_templates(key, chat_template))


def _find_chat_templates(key: str, source: str) -> dict[str, str]:
    """Returns the templates of `source`, which is Jinja text, a file, or another tokenizer."""
    if _JINJA.search(source):
        return {"default": source}
    path = Path(source).expanduser()
    try:
        if path.suffix.lower() == ".json":
            templates = _chat_templates({_CONFIG: path.read_bytes()})
        elif path.is_file() or path.suffix.lower() in (".jinja", ".jinja2", ".j2", ".txt"):
            content = path.read_bytes()
            templates = {"default": content.decode(encoding_of(content)).replace("\r\n", "\n")}
        else:
            names = (_CONFIG, *_TEMPLATES.values())
            templates = _chat_templates(_read(fetch(key, source, names), names))
    except (OSError, ValueError) as error:
        raise InputError(f"{key}: cannot read {source}: {error}. Name a Jinja file.") from None
    if not _JINJA.search(str(templates.get("default"))):
        raise InputError(
            f"{key}: {source} holds no chat template. Name a Jinja file, or the tokenizer of an "
            "instruction-tuned model."
        )
    return templates


def _chat_templates(files: dict[str, bytes]) -> dict[str, str]:
    """Returns a tokenizer's templates by name. As in transformers, files win over the config."""
    entry = json.loads(files.get(_CONFIG, b"{}")).get("chat_template")
    if files.get(_TEMPLATES["default"]):
        return {name: files[file].decode() for name, file in _TEMPLATES.items() if file in files}
    if isinstance(entry, list):
        return {each["name"]: each["template"] for each in entry}
    return entry if isinstance(entry, dict) else {"default": entry} if entry else {}


def _find(key: str, source: str) -> Tokenizer:
    if source == BYTES:
        return ByteTokenizer()
    others = ("config.json", "merges.txt", "added_tokens.json")
    folder = fetch(key, source, (*_KEPT, *_CONVERTIBLE, *others))
    if not any((folder / name).exists() for name in (_MODEL, *_CONVERTIBLE)):
        raise InputError(f"{key}: {source} has no {_MODEL}. Name a tokenizer with {key}.")
    try:
        tokenizer = _load(folder) if (folder / _MODEL).exists() else _convert(folder)
        lacks_eos = isinstance(tokenizer, HubTokenizer) and tokenizer.eos_id is None
        if lacks_eos and (folder / "config.json").exists():
            tokenizer = _convert(folder)  # Older tokenizers define EOS in a transformers class.
    except InputError:
        raise
    except Exception as error:  # The tokenizers library raises nothing narrower.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"{key}: the tokenizer of {source} cannot be loaded: {reason}. "
            "Fetch it again, or name another."
        ) from None
    if isinstance(tokenizer, HubTokenizer) and tokenizer.eos_id is None:
        raise InputError(
            f"{key}: {source} has no token to end a document with. Set eos_token in its {_CONFIG}."
        )
    return tokenizer


def _load(folder: Path) -> Tokenizer:
    """Loads the tokenizer in a folder that has a `tokenizer.json`."""
    files = _read(folder, _KEPT)
    # The files that `ByteTokenizer.save` exported load as a ByteTokenizer again.
    return ByteTokenizer() if files[_MODEL] == _byte_model() else HubTokenizer(files)


def _convert(folder: Path) -> Tokenizer:
    """Has transformers convert a tokenizer in an older format, such as SentencePiece's."""
    transformers = import_optional("transformers", f"Converting the tokenizer in {folder}")
    with tempfile.TemporaryDirectory() as converted:
        loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        loaded.save_pretrained(converted)
        return _load(Path(converted))


def _byte_model() -> bytes:
    # The byte-level alphabet: a printable byte stands for itself, and the rest follow from 256 on.
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    vocab = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    content = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {**level, "use_regex": False},
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    return json.dumps(content).encode()


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _read(folder: Path, names: Sequence[str]) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in names if (folder / name).exists()}


def _write(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        replace_file(folder / name, content)


def has_other_tool_template(tokenizer: Tokenizer, copy: Path) -> bool:
    """True if the tokenizer saved in `copy` renders conversations with tools by another template.

    The fingerprint, which runs and prepared folders store, covers only the default template. So
    this completes a comparison of fingerprints, and takes the default templates to be equal.
    """
    if not isinstance(tokenizer, HubTokenizer):
        return False
    try:
        saved = _chat_templates(_read(copy, (_CONFIG, *_TEMPLATES.values())))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"the tokenizer in {copy} is damaged: {error}. Copy it again.") from None
    default = tokenizer.chat_templates.get("default")
    return saved.get("tool_use", default) != tokenizer.chat_templates.get("tool_use", default)


def load_tokenizer(corpus: Corpus, home: Path) -> Tokenizer:
    """Loads the run's own copy of its tokenizer from `home`, for prompts, samples and exports."""
    if not corpus.has_tokenizer:
        raise InputError(f"The run in {home} has no tokenizer, as its recipe names none.")
    if corpus.tokenizer == BYTES:
        return ByteTokenizer()
    return find_tokenizer("data.tokenizer", str(home.absolute() / TOKENIZER_DIR))
