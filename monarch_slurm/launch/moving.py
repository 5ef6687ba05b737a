"""Makes a recipe's paths into one run directory, as from `${run.dir}`, lead into another."""

import re
from typing import Any


def replace_path_prefix(values: Any, old: str, new: str) -> Any:
    """`values` is text, or lists and dicts that hold some."""
    if isinstance(values, dict):
        return {
            replace_path_prefix(k, old, new): replace_path_prefix(item, old, new)
            for k, item in values.items()
        }
    if isinstance(values, list):
        return [replace_path_prefix(item, old, new) for item in values]
    if isinstance(values, str):
        return re.sub(rf"(?<![\w./-]){re.escape(old)}(?=[/\"',]|$)", lambda _: new, values)
    return values
