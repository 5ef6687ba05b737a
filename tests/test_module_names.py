"""Some modules are named in strings, because they run in another process. Each must exist."""

import ast
import re

from tests.support.runs import REPOSITORY


def is_defined(name):
    """True for a package, a module, or a function of a module."""
    path = REPOSITORY / name.replace(".", "/")
    if path.is_dir() or path.with_suffix(".py").exists():
        return True
    module = path.parent.with_suffix(".py")
    return module.exists() and f"def {path.name}(" in module.read_text()


def test_every_dotted_name_of_ours_in_a_string_exists():
    strings = {
        node.value
        for path in (REPOSITORY / "monarch_slurm").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    names = {text for text in strings if re.fullmatch(r"monarch_slurm(\.\w+)+", text)}
    names.discard("monarch_slurm.actors")  # the name of a logger
    assert "monarch_slurm.controller" in names
    assert [name for name in names if not is_defined(name)] == []
