"""Keeps the text of `env`, `run.args` and the shell keys out of files that others can read.

Those keys often hold access tokens. A file that must hold them is private to the run's owner. The
journal is for colleagues to read, so an error that quotes such text gets the key's name instead.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from monarch_slurm.errors import InputError
from monarch_slurm.rundir import RunDir, read_json
from monarch_slurm.rundir.events import Event

_MESSAGE_FIELDS = ("detail", "error", "problem", "reason", "traceback")
_SEPARATORS = re.compile(r"""[\s"'`=,:;@&|<>(){}\[\]]+""")
# The names of variables and options are no secrets, and errors are hard to read without them.
_NAMES = re.compile(r"(?<!\S)-*[A-Za-z_][\w.-]*=(?=[^=\s])|\$\{?\w+|(?<!\S)--[a-z_-]+(?!\S)")
_NUMBERS = re.compile(r"-?\d*(\.\d+|(\.\d+)?e-?\d{1,2})|\d{1,3}(,\d{1,3})+")
"""A fraction, such as a learning rate, or a list of small numbers, such as GPUs."""


def private_texts(recipe: Mapping[str, Any]) -> dict[str, str]:
    """The texts that may hold a secret, by names such as `env.HF_TOKEN` and `run.args[2]`.

    `recipe` is a recipe as a dictionary.
    """
    texts = {f"env.{name}": value for name, value in recipe.get("env", {}).items()}
    texts["run.hook"] = recipe.get("run", {}).get("hook")
    for section, key in (("run", "args"), ("slurm", "setup"), ("slurm", "node_setup")):
        for index, item in enumerate(recipe.get(section, {}).get(key, [])):
            texts[f"{section}.{key}[{index}]"] = item
    return {name: str(text) for name, text in texts.items() if text}


def possible_secrets(text: str) -> Iterator[str]:
    """The text, its lines and its words, without those that are too short to be a secret."""
    words = _SEPARATORS.split(_NAMES.sub(" ", text))
    for part in map(str.strip, (text, *text.splitlines(), *words)):
        is_long = len(part) >= (8 if part.isalpha() else 6)
        if is_long and not _NUMBERS.fullmatch(part) and not _NAMES.fullmatch(part):
            yield part


class Redactor:
    """Replaces the private texts of one recipe by their names, as in `<env.HF_TOKEN>`."""

    def __init__(self, texts: Mapping[str, str], public: str = "") -> None:
        """Anything that occurs in `public` is left as it is."""
        self._names = {
            secret: name
            for name, text in texts.items()
            for secret in possible_secrets(text)
            if secret not in public
        }

    @classmethod
    def of_run(cls, rundir: RunDir) -> "Redactor":
        """Build the run's redactor. A process that cannot read the recipe knows no secrets."""
        try:
            return cls(private_texts(read_json(rundir.recipe)["recipe"]), public=str(rundir))
        except (OSError, ValueError, KeyError, TypeError, AttributeError, InputError):
            return cls({})

    def redact(self, message: str) -> str:
        found = sorted((each for each in self._names if each in message), key=len, reverse=True)
        if not found:
            return message
        # A short word or number may be a part of a longer one by chance.
        patterns = [
            rf"\b{each}\b" if each.isalnum() and len(each) < 12 else re.escape(each)
            for each in found
        ]
        return re.sub("|".join(patterns), lambda match: f"<{self._names[match[0]]}>", message)

    def redact_event(self, event: Event) -> Event:
        messages: dict[str, Any] = {
            name: self.redact(value)
            for name, value in vars(event).items()
            if name in _MESSAGE_FIELDS and isinstance(value, str)
        }
        return replace(event, **messages) if messages else event
