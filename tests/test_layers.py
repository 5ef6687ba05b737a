import ast

from tests.support.runs import REPOSITORY

# Each may import only what stands after it.
LAYERS = [
    "cli",
    "doctor",
    "launch",
    "agent",
    "controller",
    "guest",
    "train",
    "node",
    "policy",
    "roster",
]
LAYERS += ["report", "slurm", "checkpoint", "spmd", "rdma", "planning", "stored", "data", "hub"]
LAYERS += [
    "rocm",
    "recipe",
    "actor",
    "journal",
    "redaction",
    "event_lines",
    "outage",
    "rundir",
    "events",
    "clock",
    "errors",
    "compat",
]


def imports():
    package = REPOSITORY / "monarch_slurm"
    for path in package.rglob("*.py"):
        layer = path.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and not layer.startswith("__"):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (prefix + alias.name for alias in node.names):
                    if name.startswith("monarch_slurm."):
                        yield layer, name.split(".")[1]


def test_imports_point_down():
    assert {pair for pair in imports() if LAYERS.index(pair[0]) > LAYERS.index(pair[1])} == set()


def test_the_actor_layer_stands_alone():
    assert {imported for layer, imported in imports() if layer == "actor"} == {"actor"}
