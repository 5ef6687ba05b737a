"""The commands for many runs."""

from monarch_slurm.cli.parsing import Commands


def register(commands: Commands) -> None:
    pass
