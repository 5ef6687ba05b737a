"""The controller's process: `python -m monarch_slurm.controller DIR JOB_EPOCH AGENT_PID`."""

import os
import socket
import sys
import traceback

from monarch_slurm import events
from monarch_slurm.actor.lifeline import die_with_parent
from monarch_slurm.controller.authority import Authority
from monarch_slurm.errors import MonarchSlurmError
from monarch_slurm.journal import DeposedError
from monarch_slurm.recipe.stored import StoredRecipe
from monarch_slurm.report.history import History
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm.job import Job
from monarch_slurm.slurm.signals import SLURM_SIGNALS, NotedSignals


def control(rundir: RunDir, job_epoch: int, signals: NotedSignals) -> None:
    # These import torch, which takes seconds. By now a signal can do no harm.
    from monarch_slurm.actor.console import open_console
    from monarch_slurm.actor.network import Hub
    from monarch_slurm.controller import rendezvous
    from monarch_slurm.controller.generation import Setting
    from monarch_slurm.controller.output import keep_output
    from monarch_slurm.controller.supervisor import Supervisor

    history = History.read(rundir)
    if history.job_epoch != job_epoch:
        return
    assert isinstance(history.owner, events.JobStarted)
    nodes = history.owner.nodes
    stored, job = StoredRecipe.read(rundir), Job.surrounding()
    recipe = stored.recipe
    authority = Authority(rundir, history, recipe.recovery, job)
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    authority.record(events.ControllerStarted(host=host, pid=os.getpid()))
    try:
        address = rendezvous.head_address(recipe.cluster.interface, nodes if job else 0)
    except MonarchSlurmError as error:
        authority.conclude(authority.record(events.Aborted(error=str(error))))
        return
    hub = Hub(address, host, nodes, recipe.recovery.heartbeat_timeout)
    keep_output(hub, rundir)
    console = open_console(rendezvous.console_address(address) if job else address)
    rendezvous.publish(rundir, job_epoch, hub.invitation, console)
    setting = Setting(rundir, stored, hub, authority.journal, on_slurm=job is not None)
    Supervisor(setting, authority, history, job, signals).run()
    rundir.rendezvous(job_epoch).unlink(missing_ok=True)
    hub.close()


if __name__ == "__main__":
    noted = NotedSignals(SLURM_SIGNALS)
    die_with_parent(int(sys.argv[3]))
    status = 1
    try:
        control(RunDir(sys.argv[1]), int(sys.argv[2]), noted)
        status = 0
    except DeposedError as deposed:
        print(deposed)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)  # threads that wait inside the store would abort a normal exit
