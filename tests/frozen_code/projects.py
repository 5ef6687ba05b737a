"""Writes, launches and runs a small project of a user's."""

import os
import subprocess
import sys
from textwrap import dedent

from monarch_slurm import load_recipe
from monarch_slurm.frozen_code import FrozenCode
from monarch_slurm.launch.preflight import check_launch
from monarch_slurm.launch.record import LaunchOrigin
from monarch_slurm.rundir import events

RECIPE = "# as written\nrun: {script: bin/main.py, dir: out}\n"
RUNNER = """
import sys
from monarch_slurm.worker.script import run_entry
from monarch_slurm.recipe.entry_point import EntryPoint
run_entry(EntryPoint.parse(sys.argv[1]), [])
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(text))


def git(*arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def launch(*overrides, keeps_code=False):
    origin = LaunchOrigin(recipe_file="recipe.yaml", overrides=overrides, keeps_code=keeps_code)
    checked = check_launch(load_recipe("recipe.yaml", overrides), 1, origin=origin)
    checked.claim().append(events.Finished(state="stopped"))
    return checked.rundir


def copied(rundir, project):
    home = FrozenCode.of(rundir).place_of(project)
    return {str(path.relative_to(home)) for path in home.rglob("*") if path.is_file()}


def output_of(entry, rundir):
    env = os.environ | {"MONARCH_SLURM_RUN_DIR": str(rundir)}
    command = [sys.executable, "-P", "-c", RUNNER, entry]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    return done.stdout + done.stderr
