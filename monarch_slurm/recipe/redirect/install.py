"""Installs the hooks that put a frozen copy in force in this process."""

import sys

from monarch_slurm.recipe.redirect.children import redirect_children
from monarch_slurm.recipe.redirect.commands import watch_commands
from monarch_slurm.recipe.redirect.frozen_files import FrozenFiles
from monarch_slurm.recipe.redirect.imports import redirect_imports
from monarch_slurm.recipe.redirect.reads import redirect_reads
from monarch_slurm.recipe.redirect.writes import watch_writes


def adopt(code: FrozenFiles) -> None:
    """The copy takes the place of any other that was in force."""
    if FrozenFiles.adopted is None:
        redirect_imports()
        redirect_reads()
        watch_writes()
        watch_commands()
        redirect_children()
    if FrozenFiles.adopted is None or FrozenFiles.adopted.folder != code.folder:
        code.put_in_force()
        sys.path_importer_cache.clear()
