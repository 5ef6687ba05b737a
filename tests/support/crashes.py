"""Plants an exception in an agent, a controller or a template of an experiment."""

import json

from monarch_slurm import agent, controller
from monarch_slurm.actor.host import template_main
from tests.support.runs import REPOSITORY

PROGRAMS = {"agent": agent, "controller": controller, "template": template_main}


def plant_crash(experiment, process, target=None, *, at_import=False, **plan):
    """The `process` raises when it calls the function `target`, or imports that one's module.

    The target is an object and not a name, so that a test fails at once if it has been renamed.
    tests/support/crashing/sitecustomize.py explains the keys of `plan`.
    """
    plan["process"] = PROGRAMS[process].__name__
    if target:
        plan["module"] = target.__module__
    if target and not at_import:
        plan["function"] = target.__qualname__
    (experiment.folder / "crash.json").write_text(json.dumps(plan))
    path = [str(REPOSITORY / "tests/support/crashing"), experiment.env.get("PYTHONPATH")]
    experiment.env |= {
        "PYTHONPATH": ":".join(filter(None, path)),
        "CRASHES": str(experiment.folder),
    }
