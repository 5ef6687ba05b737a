"""The `doctor` command."""

import json
import os
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from monarch_slurm.cli.parsing import Commands, add_json_flag, add_overrides
from monarch_slurm.errors import InputError, MonarchSlurmError

if TYPE_CHECKING:
    from monarch_slurm.recipe.schema import Recipe


def register(commands: Commands) -> None:
    """Add this module's commands to the parser."""
    parser = commands.add("doctor", doctor)
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="a YAML file")
    add_overrides(parser)
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--submit", action="store_true", help="check the nodes, in a short job")
    forms.add_argument("--topology", action="store_true", help="only show this machine's GPUs")
    parser.add_argument(
        "--sysfs", metavar="PATH", help="with --topology: a KFD directory, which holds nodes/"
    )
    add_json_flag(parser)


def doctor(arguments: Namespace) -> int:
    """Check a cluster, an allocation or this machine. Exits 1 if something is broken."""
    import shutil

    if arguments.topology:
        return _show_topology(arguments)
    if arguments.sysfs is not None:
        raise InputError("--sysfs is for --topology. Add that, or set cluster.sysfs.")

    from monarch_slurm.doctor import findings
    from monarch_slurm.doctor.login_checks import examine

    recipe = _recipe(arguments)
    found = examine(recipe, _with_known_model(recipe), submits=arguments.submit)
    if arguments.json:
        print(json.dumps(findings.as_json(found)))
    else:
        print(findings.as_text(found, max(min(shutil.get_terminal_size((100, 0))[0], 120), 60)))
    return 0 if findings.is_healthy(found) else 1


def _show_topology(arguments: Namespace) -> int:

    from monarch_slurm.rocm import describe
    from monarch_slurm.rocm.topology import read_kfd, read_machine
    from monarch_slurm.rocm.visibility import worker_variables

    environment, sysfs = dict(os.environ), "/sys"
    if arguments.recipe:
        recipe = _recipe(arguments)
        environment, sysfs = worker_variables(environment, recipe.env), recipe.cluster.sysfs
    if arguments.sysfs is None:
        if not os.path.isdir(sysfs):
            raise InputError(f"cluster.sysfs: {sysfs} is not a folder. Give /sys, or a copy of it.")
        machine = read_machine(Path(sysfs))
    else:
        machine = read_kfd(Path(arguments.sysfs).expanduser())
    if arguments.json:
        print(json.dumps(describe.as_json(machine, environment)))
    else:
        print(describe.as_text(machine, environment))
    return 0


def _recipe(arguments: Namespace) -> "Recipe":
    """Load the recipe. Without a file it is the defaults, the site file and the overrides."""
    import tempfile

    from monarch_slurm.recipe.load import load_recipe

    path, overrides = arguments.recipe, arguments.overrides
    if path is not None and ("=" not in path or os.path.exists(path)):
        return load_recipe(path, overrides)
    with tempfile.TemporaryDirectory(prefix="monarch-slurm-") as folder:
        blank = Path(folder, "blank.yaml")
        blank.write_text("run: {name: run}\n")
        return load_recipe(blank, [path, *overrides] if path else overrides)


def _with_known_model(recipe: "Recipe") -> "Recipe | None":
    """Fill in the model's sizes. Returns None for the user's own code, or if they are unknown."""
    from monarch_slurm.planning.planner import with_model_sizes

    try:
        return None if recipe.run.own_code else with_model_sizes(recipe)
    except MonarchSlurmError:
        return None
