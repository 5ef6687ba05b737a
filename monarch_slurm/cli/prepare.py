"""The commands that come before a run: `plan`, `doctor` and `data prepare`."""

import json
import os
import shutil
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from monarch_slurm.cli.parser import Commands, add_json_flag, add_overrides
from monarch_slurm.errors import InputError

if TYPE_CHECKING:
    from monarch_slurm.recipe.schema import Recipe


def register(commands: Commands) -> None:
    """Add this module's commands to the parser."""
    add_json_flag(commands.on_recipe("plan", plan))
    parser = commands.add("doctor", doctor)
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="a YAML file")
    add_overrides(parser)
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--submit", action="store_true", help="check the nodes, in a short job")
    forms.add_argument("--topology", action="store_true", help="only show this machine's GPUs")
    add = parser.add_argument
    add("--sysfs", metavar="PATH", help="with --topology: a KFD directory, which holds nodes/")
    add_json_flag(parser)
    actions = commands.group("data", "Prepare a corpus for training.")
    add = actions.add("prepare", data_prepare).add_argument
    add("inputs", nargs="+", metavar="INPUT", help="text, JSON or Parquet files, or globs")
    add("--out", required=True, metavar="DIR", help="a new folder, or an unfinished one to resume")
    add(
        "--tokenizer", required=True, metavar="NAME", help="a Hugging Face name or folder, or bytes"
    )
    add("--format", choices=("text", "chat"), default="text", help="what a record holds")
    add("--field", metavar="NAME", help="the key or column to read; by default text, or messages")
    add(
        "--chat-template", metavar="FILE", help="a Jinja file, or a tokenizer whose template to use"
    )
    add("--skip-bad", action="store_true", help="skip and count malformed records")
    add("--workers", type=int, metavar="N", help="processes; by default one for each core")


def plan(arguments: Namespace) -> int:
    """Choose a recipe's layout, and estimate its memory and times. Exits 1 unless it fits."""
    from monarch_slurm.planning.explain import as_json, as_text
    from monarch_slurm.planning.planner import named_gpu, why_not_planned, with_model_sizes
    from monarch_slurm.planning.search import best_plan
    from monarch_slurm.planning.traces import shared_tracer
    from monarch_slurm.recipe.load import load_recipe
    from monarch_slurm.rocm.specs import GPU_SPECS
    from monarch_slurm.slurm.grace import ask_grace_time

    recipe = load_recipe(arguments.recipe, arguments.overrides)
    if reason := why_not_planned(recipe):
        raise InputError(reason)
    if not (gpu := named_gpu(recipe)):
        known = ", ".join(GPU_SPECS)
        raise InputError(f"Name the GPU to plan for with cluster.gpu=, one of: {known}.")
    recipe = with_model_sizes(recipe)
    slurm = recipe.slurm
    named = {"partition": slurm.partition, "qos": slurm.qos} | slurm.extra_options
    grace = ask_grace_time({name: str(value) for name, value in named.items() if value})
    with shared_tracer():
        chosen = best_plan(recipe, gpu, recipe.cluster.nodes)
        facts = recipe, chosen, grace
        print(json.dumps(as_json(*facts)) if arguments.json else as_text(*facts))
    return 0 if chosen.fits else 1


def doctor(arguments: Namespace) -> int:
    """Check a cluster, an allocation or this machine. Exits 1 if something is broken."""
    if arguments.topology:
        return _show_topology(arguments)
    if arguments.sysfs is not None:
        raise InputError("--sysfs is for --topology. Add that, or set cluster.sysfs.")

    from monarch_slurm.doctor import findings
    from monarch_slurm.doctor.runner import examine

    found = examine(_recipe(arguments), submits=arguments.submit)
    width = max(min(shutil.get_terminal_size((100, 0)).columns, 120), 60)
    print(json.dumps(findings.as_json(found)) if arguments.json else findings.as_text(found, width))
    return 0 if findings.is_healthy(found) else 1


def _show_topology(arguments: Namespace) -> int:
    from monarch_slurm.rocm import describe
    from monarch_slurm.rocm.topology import read_kfd, read_machine
    from monarch_slurm.rocm.visibility import worker_variables

    environment, sysfs = dict(os.environ), "/sys"
    if arguments.recipe:
        recipe = _recipe(arguments)
        environment, sysfs = worker_variables(environment, recipe.env), recipe.cluster.sysfs
    if arguments.sysfs is not None:
        machine = read_kfd(Path(arguments.sysfs).expanduser())
    elif os.path.isdir(sysfs):
        machine = read_machine(Path(sysfs))
    else:
        raise InputError(f"cluster.sysfs: {sysfs} is not a folder. Give /sys, or a copy of it.")
    if arguments.json:
        print(json.dumps(describe.as_json(machine, environment)))
    else:
        print(describe.as_text(machine, environment))
    return 0


def _recipe(arguments: Namespace) -> "Recipe":
    """Load the recipe. Without a file it is the defaults, the site file and the overrides."""
    from monarch_slurm.recipe.load import load_recipe

    path, overrides = arguments.recipe, arguments.overrides
    if path is not None and ("=" not in path or os.path.exists(path)):
        return load_recipe(path, overrides)
    with tempfile.TemporaryDirectory(prefix="monarch-slurm-") as folder:
        blank = Path(folder, "blank.yaml")
        blank.write_text("run: {name: run}\n")
        return load_recipe(blank, [path, *overrides] if path else overrides)


def data_prepare(arguments: Namespace) -> None:
    """Tokenize files into a folder to train on. Run it again to resume."""
    from monarch_slurm.data.prepare import prepare_folder

    manifest = prepare_folder(
        arguments.inputs,
        arguments.out,
        arguments.tokenizer,
        kind=arguments.format,
        field=arguments.field,
        chat_template=arguments.chat_template,
        workers=arguments.workers,
        skip_bad=arguments.skip_bad,
    )
    is_chat = manifest.kind == "chat"
    noun = ("conversation" if is_chat else "document") + ("" if manifest.documents == 1 else "s")
    print(f"{arguments.out} holds {manifest.tokens:,} tokens in {manifest.documents:,} {noun}.")
    if manifest.skipped:
        print(f"Skipped {manifest.skipped}.")
    print(f"Train on it with data.files={arguments.out}" + (" data.format=chat" if is_chat else ""))
