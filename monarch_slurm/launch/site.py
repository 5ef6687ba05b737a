"""Checks the keys that describe a site, before a job waits in the queue."""

import os
import sys

from monarch_slurm.errors import InputError
from monarch_slurm.recipe.schema import Recipe, SlurmSection
from monarch_slurm.slurm import container
from monarch_slurm.slurm.script import setup_lines

# Agents and workers find each other, and the go-between, on the node's own network.
_ISOLATING = {"--net", "-n"}


def check_site(recipe: Recipe) -> None:
    """Raises InputError. A local run ignores the `slurm` keys."""
    slurm = recipe.slurm
    setup_lines(slurm.node_setup, "slurm.node_setup")
    if not slurm.container:
        return
    if isolating := _ISOLATING & {*slurm.container_args}:
        raise InputError(
            f"slurm.container_args: {isolating.pop()} would cut the nodes off from each other. "
            "Remove it."
        )
    image = container.image_file(slurm)
    may_be_staged = slurm.node_setup or (image and image.name in "\n".join(slurm.setup))
    if image and not may_be_staged and not os.access(image, os.R_OK):
        raise InputError(
            f"slurm.container: {image} does not exist, or cannot be read. Check the path, or "
            "write an image in a registry as docker://NAME."
        )
    container.needed_paths(recipe)


def launcher_python(slurm: SlurmSection) -> str:
    """`slurm.python` may exist only in the image, or only once a node is set up."""
    return sys.executable if slurm.container or slurm.node_setup else slurm.python or sys.executable
