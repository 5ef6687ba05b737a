"""An agent's process: `python -m monarch_slurm.agent DIR JOB_EPOCH [NODE LAUNCHER_PID]`.

Under srun the node's number is the task's. Node 0 also starts the first controller.
"""

import os
import sys
import threading
import time

from monarch_slurm.rundir import RunDir
from monarch_slurm.rundir.crashes import CrashReporter
from monarch_slurm.rundir.logs import ignore_output_errors
from monarch_slurm.slurm.command_proxy import PROXY_VARIABLE
from monarch_slurm.slurm.container_main import LACKS_PACKAGES, missing_packages
from monarch_slurm.slurm.signals import SLURM_SIGNALS, SignalRecorder


def serve(
    rundir: RunDir, job_epoch: int, node: int, signals: SignalRecorder, reporter: CrashReporter
) -> None:
    from monarch_slurm.actor.host import gc_frozen
    from monarch_slurm.agent.takeover import start_controller
    from monarch_slurm.node.versions import require_supported_torch

    if PROXY_VARIABLE in os.environ and (missing := missing_packages()):
        print(
            f"{sys.executable} in the image lacks {', '.join(missing)}. Install monarch-slurm's "
            "dependencies there, or name a virtual environment that has them in slurm.python."
        )
        os._exit(LACKS_PACKAGES)
    require_supported_torch()
    controller = start_controller(rundir, job_epoch) if node == 0 else None
    threading.Thread(target=_pass_on, args=(signals, rundir, job_epoch), daemon=True).start()
    inherited = dict(os.environ)
    # torch would print a native stack trace whenever the controller closes its store.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # Imported here, because torch takes seconds that the controller can use for the same.
    with gc_frozen():
        from monarch_slurm.agent.agent import Agent
        from monarch_slurm.agent.worker_env import cache_variables
        from monarch_slurm.run.stored_recipe import StoredRecipe

    inherited |= cache_variables(StoredRecipe.read(rundir).recipe, inherited)
    Agent(rundir, job_epoch, node, controller, inherited, reporter).serve()


def _pass_on(signals: SignalRecorder, rundir: RunDir, job_epoch: int) -> None:
    """A signal may have come to this node alone, or before the controller existed."""
    while not signals.take():
        time.sleep(0.2)
    rundir.request("vacate", job_epoch)


def main(directory: str, job_epoch: str, *local: str) -> None:
    signals, rundir, parent = SignalRecorder(SLURM_SIGNALS), RunDir(directory), os.getppid()
    node = int(local[0] if local else os.environ["SLURM_PROCID"])
    (reporter := CrashReporter(rundir, int(job_epoch), "agent", node)).install()
    # Imported only now, like those in `serve`, so that a failure to import is reported too.
    from monarch_slurm.actor.host import die_with_parent

    die_with_parent(int(local[1]) if local else parent)
    serve(rundir, int(job_epoch), node, signals, reporter)


if __name__ == "__main__":
    ignore_output_errors()
    main(*sys.argv[1:])
    os._exit(0)  # threads that wait inside the store would abort a normal exit
