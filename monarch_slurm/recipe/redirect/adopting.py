"""Puts a frozen copy in force in this process."""

import sys

from monarch_slurm.recipe.redirect.children import watch_children
from monarch_slurm.recipe.redirect.copies import Copies
from monarch_slurm.recipe.redirect.imports import redirect_imports
from monarch_slurm.recipe.redirect.reads import redirect_reads
from monarch_slurm.recipe.redirect.writes import watch_writes


def adopt(code: Copies) -> None:
    """The copy takes the place of any other that was in force."""
    if Copies.adopted is None:
        redirect_imports()
        redirect_reads()
        watch_writes()
        watch_children()
    if Copies.adopted is None or Copies.adopted.folder != code.folder:
        code.put_in_force()
        sys.path_importer_cache.clear()
