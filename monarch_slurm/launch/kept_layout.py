"""Decides whether a run that resumes keeps the layout that was planned for it.

Another layout changes the rounding, and another release of the planner may prefer another.
"""

from monarch_slurm import events
from monarch_slurm.launch.origin import LaunchRecord
from monarch_slurm.recipe.layout import requested_gpus
from monarch_slurm.recipe.schema import ParallelSection, Recipe
from monarch_slurm.report.history import RunState
from monarch_slurm.rundir import RunDir


def kept_layout(
    recipe: Recipe, nodes: int, earlier: Recipe, rundir: RunDir, history: RunState
) -> ParallelSection | None:
    """The stored `parallel` section, unless the user has changed it or the number of workers.

    `nodes` are those that train, and `earlier` is the stored recipe of the last launch.
    """
    record = LaunchRecord.latest(rundir)
    if record is None or record.recipe.parallel != recipe.parallel:
        return None
    before = (_nodes_of(earlier, history) - earlier.cluster.spare_nodes, _workers_per_node(earlier))
    return earlier.parallel if before == (nodes, _workers_per_node(recipe)) else None


def _nodes_of(last_launch: Recipe, history: RunState) -> int:
    """Those of its job, or those that it asked for if it ended in the queue."""
    for _, event in reversed(history.record.entries):
        if isinstance(event, events.JobStarted):
            return event.nodes
        if isinstance(event, events.Launched):
            break
    return last_launch.cluster.all_nodes


def _workers_per_node(recipe: Recipe) -> int:
    return recipe.cluster.procs_per_node or requested_gpus(recipe)
