import os
import signal

import numpy
import pytest
import torch
import torch.distributed as dist

from monarch_slurm.actor import current_rank, respawn, this_host
from monarch_slurm.actor.transport.serialization import pack, unpack
from monarch_slurm.rdma import RDMAAction, RDMABuffer
from monarch_slurm.spmd import SPMDActor, init_process_group, setup_torch_elastic_env
from tests.actor.cast import Notebook
from tests.support.runs import wait_until


@pytest.mark.parametrize("rows", [0, 3, 100, 2000])
@pytest.mark.parametrize(
    "make",
    [
        lambda t: t,
        lambda t: t.bfloat16(),
        lambda t: t > 0,
        lambda t: t.T[::2],
        lambda t: torch.complex(t, t).conj(),
        lambda t: t.sum(),
        lambda t: t.to_sparse(),
        lambda t: torch.nn.Parameter(t),
        lambda t: t.requires_grad_(),
    ],
)
def test_tensors_arrive_as_they_were(make, rows):
    sent = make(torch.randn(rows, 300))
    first, second = unpack(pack([sent, sent]))
    torch.testing.assert_close(first, sent, rtol=0, atol=0)
    assert (type(first), first.requires_grad, first is second) == (
        type(sent),
        sent.requires_grad,
        True,
    )


def test_a_value_is_a_copy_that_no_later_message_or_other_receiver_disturbs(procs):
    actors = procs.spawn("notebook", Notebook)
    array = numpy.zeros(1 << 19)
    for number in range(40):
        array[:] = number
        actors.note.broadcast(array)
    actors.run.call(lambda self: self.notes[1].fill(current_rank().rank)).get(30)
    for point, notes in actors.notes_taken.call().get(60):
        assert [set(note[::1000]) for note in notes[1:]] == [
            {n} for n in (point.rank, *range(1, 40))
        ]


@pytest.mark.slow
def test_shared_memory_is_given_back(procs):
    actors = procs.spawn("notebook", Notebook)
    pids = [os.getpid(), *actors.run.call(lambda _: os.getpid()).get(30).values()]
    for _ in range(20):
        actors.run.call(lambda _, big=numpy.ones(1 << 18): big).get(30)  # noqa: B008

    def holds_some(pid):
        with open(f"/proc/{pid}/maps") as maps:
            folder = f"/proc/{pid}/fd"
            links = [os.path.realpath(f"{folder}/{name}") for name in os.listdir(folder)]
            return "memfd:payload" in maps.read() + str(links)

    wait_until(lambda: not any(map(holds_some, pids[1:])), 30)


@pytest.mark.slow
def test_a_handle_reads_and_writes_live_memory_while_its_owner_is_busy():
    procs = this_host().spawn_procs()
    owner = procs.spawn("owner", Notebook, torch.arange(1_000_000.0))
    handle, gate = owner.run.call_one(lambda s: (RDMABuffer(s.notes[0]), s.open_gate())).get(120)
    owner.run.broadcast(lambda self: self.gate.recv().get())
    seen = torch.zeros(1_000_001)
    RDMAAction().write_remote(handle, -torch.ones(2)).read_remote(seen, handle).submit().get(30)
    assert (handle.size(), seen[:3].tolist(), seen[-2:].tolist()) == (
        4_000_000,
        [-1, -1, 2],
        [999_999, 0],
    )
    gate.send(None)
    assert owner.run.call_one(lambda self: self.notes[0][0].item()).get(30) == -1
    for misuse in (
        lambda: handle.read_into(torch.zeros(5)),
        lambda: handle.write_from(seen),
        lambda: RDMABuffer(torch.zeros(2, 2)),
        lambda: RDMABuffer(memoryview(b"")),
    ):
        with pytest.raises(ValueError):
            misuse()
    handle.drop().get(30)
    with pytest.raises(RuntimeError, match="dropped"):
        handle.read_into(seen).get(30)
    procs.stop().get(30)
    with pytest.raises(ConnectionError, match="gone"):
        handle.read_into(seen).get(30)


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
