"""Every name of transformers that is private, or that differs among its supported releases.

This is to transformers what `compat.py` is to torch. transformers is imported inside the
functions, so that importing this module costs nothing.
"""

from __future__ import annotations

from typing import Any

# The structure of a model.


def block_class_names(hf_model: Any) -> set[str]:
    """The names of the module classes that transformers never splits between devices."""
    return {name for m in hf_model.modules() for name in getattr(m, "_no_split_modules", 0) or ()}
