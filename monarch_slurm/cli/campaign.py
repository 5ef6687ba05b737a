"""The commands for many runs."""

from argparse import Namespace

from monarch_slurm.cli.parsing import Commands, add_json_flag


def register(commands: Commands) -> None:
    sweeping = commands.on_recipe("sweep", sweep)
    sweeping.add_argument("--max-running", type=int, metavar="N", help="members at a time")
    sweeping.add_argument("--dry-run", action="store_true", help="check, and print the script")
    listing = commands.add("list", list_runs)
    listing.add_argument("dirs", nargs="*", metavar="DIR", help="a folder in which to find runs")
    add_json_flag(listing)


def sweep(arguments: Namespace) -> None:
    """Queue a run for each combination of values, given as key=a,b,c, in one job array."""
    import shlex
    import sys

    from monarch_slurm.launch.array import plan_sweep
    from monarch_slurm.launch.grid import split_words
    from monarch_slurm.launch.handle import Run

    planned = plan_sweep(arguments.recipe, *split_words(arguments.overrides), arguments.max_running)
    for directory, state in planned.left_alone.items():
        told = sys.stderr if arguments.dry_run else sys.stdout
        print(f"Left alone with its earlier settings, as it is {state}: {directory}", file=told)
    if arguments.dry_run:
        if planned.due:
            print(f"{planned.script}# For: sbatch {' '.join(planned.flags)}")
        return
    planned.queue()
    for _, launch in planned.due:
        print(f"Submitted job {Run(launch.rundir.path).job_id}. Run directory: {launch.rundir}")
    print(f"Check on them with: monarch-slurm list {shlex.quote(str(planned.recipe.run.dir))}")


def list_runs(arguments: Namespace) -> None:
    """Show your runs, or those found in the given folders."""
    import json
    from dataclasses import asdict

    from monarch_slurm.report import listing, registry

    found = listing.find_runs(arguments.dirs) if arguments.dirs else registry.remembered()
    entries = listing.read_entries(found)
    if arguments.json:
        print(json.dumps({"runs": [*map(asdict, entries)]}, indent=2))
    elif entries:
        print(listing.table(entries))
    elif arguments.dirs:
        print(f"No runs there, down to {listing.MAX_DEPTH} folders deep.")
    else:
        print("No runs are on record. `monarch-slurm list DIR` finds those in a folder.")
