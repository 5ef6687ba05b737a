"""Process groups and torchrun's variables on a mesh."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

from monarch_slurm.actor import respawn
from monarch_slurm.spmd import SPMDActor, init_process_group, setup_torch_elastic_env
from tests.actor.actors import Notebook


def sum_of_pids(_):
    total = torch.tensor(os.getpid())
    dist.all_reduce(total)
    return int(total)


@pytest.mark.slow
def test_slices_get_process_groups_and_new_ones_after_a_death(procs, faults):
    actors = procs.spawn("notebook", Notebook)
    pids = actors.run.call(lambda _: os.getpid()).get(120)
    for joined in [
        init_process_group(procs.slice(gpus=0)),
        init_process_group(actors.slice(gpus=1)),
    ]:
        joined.get(120)
    columns = [sum(pids.slice(gpus=index).values()) for index in (0, 1)]
    assert actors.run.call(sum_of_pids).get(120).values() == columns * 2
    os.kill(pids.get(3), signal.SIGKILL)
    faults.get(timeout=30)
    respawn(actors).get(120)
    init_process_group(actors).get(120)
    total = sum(actors.run.call(lambda _: os.getpid()).get(30).values())
    assert actors.run.call(sum_of_pids).get(120).values() == [total] * 4


def test_procs_get_torchruns_variables_and_run_a_script(procs, tmp_path):
    setup_torch_elastic_env(procs)
    names = ["RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"]
    seen = procs.spawn("n", Notebook).run.call(lambda _: [int(os.environ[n]) for n in names])
    assert seen.get(30).get(2) == [2, 0, 1, 4, 2]
    script = tmp_path / "script.py"
    script.write_text("import os, sys\nopen(sys.argv[1] + os.environ['RANK'], 'w').close()")
    runners = procs.spawn("spmd", SPMDActor)
    place = runners.slice(replicas=0, gpus=0).get_host_port.call_one(None).get(30)
    assert all(runners.main.call(*place, [str(script), f"{tmp_path}/ran"]).get(30).values())
    assert len(list(tmp_path.glob("ran?"))) == 4
