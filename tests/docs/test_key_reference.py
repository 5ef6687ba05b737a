"""Keeps the key reference true. `python -m tests.docs.test_key_reference` rewrites it."""

import ast
import dataclasses
import inspect
import itertools

from monarch_slurm.recipe import schema
from monarch_slurm.recipe.keys import KEYS, SECTIONS
from tests.support.runs import REPOSITORY

PAGE = REPOSITORY / "docs/configuration.md"
MARK = "<!-- Made from recipe/schema.py by `python -m tests.docs.test_key_reference`. -->\n"


def meaning(name):
    section, _, leaf = name.rpartition(".")
    body = ast.parse(inspect.getsource(SECTIONS.get(section, schema.Recipe))).body[0].body
    return next(
        " ".join(following.value.value.split())
        for statement, following in itertools.pairwise(body)
        if isinstance(statement, ast.AnnAssign) and statement.target.id == leaf
    )


def row(key):
    default = key.field.default
    if default is dataclasses.MISSING:
        default = key.field.default_factory()
    shown = ("auto" if key.auto else "null") if default is None else str(default).lower()
    choices = (
        f" One of {', '.join(f'`{choice}`' for choice in key.choices)}."
        if len(key.choices) > 1
        else ""
    )
    most = f" At most {key.limits['at most']:,}." if key.limits.get("at most", 0) > 3 else ""
    return f"| `{key.name}` | `{shown}` | {meaning(key.name)}{choices}{most} |\n"


def page():
    table = "| key | default | meaning |\n|---|---|---|\n" + "".join(map(row, KEYS.values()))
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n" + table


def test_the_key_reference_is_current():
    assert PAGE.read_text() == page()


if __name__ == "__main__":
    PAGE.write_text(page())
