"""An agent's process: `python -m monarch_slurm.agent DIR JOB_EPOCH [INDEX LAUNCHER_PID]`.

Under srun the index is the task's. Agent 0 also starts the controller.
"""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
import traceback

from monarch_slurm.actor.lifeline import die_with_parent
from monarch_slurm.controller.rescue import rescue
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.recipe.stored import StoredRecipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm.job import Job
from monarch_slurm.slurm.signals import SLURM_SIGNALS, NotedSignals, slurm_signals_blocked

_RENDEZVOUS_SECONDS = 600


def serve(rundir: RunDir, job_epoch: int, index: int, signals: NotedSignals) -> None:
    controller = _start_controller(rundir, job_epoch) if index == 0 else None
    threading.Thread(target=_pass_on, args=(signals, rundir, job_epoch), daemon=True).start()
    recipe = StoredRecipe.read(rundir).recipe
    dismissed = _relay(rundir, job_epoch, index, recipe, controller)
    if controller:
        with contextlib.suppress(subprocess.TimeoutExpired):
            controller.wait(5 if dismissed else 0)
        controller.kill()
    if not dismissed:
        rescue(rundir, job_epoch, recipe.recovery, Job.surrounding())


def _start_controller(rundir: RunDir, job_epoch: int) -> subprocess.Popen[bytes]:
    arguments = [
        "-u",
        "-m",
        "monarch_slurm.controller",
        str(rundir),
        str(job_epoch),
        str(os.getpid()),
    ]
    with slurm_signals_blocked(), rundir.controller_log.open("ab") as log:
        return subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=log)


def _pass_on(signals: NotedSignals, rundir: RunDir, job_epoch: int) -> None:
    """A signal may have come to this node alone, or before the controller existed."""
    while not signals.take():
        time.sleep(0.2)
    rundir.request("vacate", job_epoch)


def _relay(
    rundir: RunDir,
    job_epoch: int,
    index: int,
    recipe: Recipe,
    controller: subprocess.Popen[bytes] | None,
) -> bool:
    """Serve the controller. False if it was lost, or never came."""
    inherited = dict(os.environ)
    # torch would print a native stack trace whenever the controller closes its store.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # Imported here, because torch takes seconds that the controller can use for the same.
    import torch

    from monarch_slurm.actor.child import ProcSettings
    from monarch_slurm.actor.network import Spoke
    from monarch_slurm.agent.environment import worker_environment
    from monarch_slurm.controller import rendezvous

    deadline = time.monotonic() + _RENDEZVOUS_SECONDS
    while not (invitation := rendezvous.look_up(rundir, job_epoch)):
        if time.monotonic() > deadline or (controller and controller.poll() is not None):
            return False
        time.sleep(0.1)
    interface = rendezvous.interface_towards(invitation.address)
    environment = worker_environment(inherited, recipe, interface, rocm=bool(torch.version.hip))
    host_name = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    settings = ProcSettings(environment, rundir.rank_log, SLURM_SIGNALS)
    address = rendezvous.address_towards(invitation.address)
    spoke = Spoke(invitation, index, host_name, address, settings)
    return spoke.serve(recipe.recovery.heartbeat_timeout)


if __name__ == "__main__":
    noted = NotedSignals(SLURM_SIGNALS)
    directory, epoch, *local = sys.argv[1:]
    die_with_parent(int(local[1]) if local else os.getppid())
    status = 1
    try:
        serve(
            RunDir(directory),
            int(epoch),
            int(local[0] if local else os.environ["SLURM_PROCID"]),
            noted,
        )
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)  # threads that wait inside the store would abort a normal exit
