import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import TCPStore

from monarch_slurm import InputError, load_recipe
from monarch_slurm.actor import ActorError, HostMesh
from monarch_slurm.agent.worker_env import worker_environment
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.saver import Saver, SaveRequest
from monarch_slurm.checkpoint.staging import Stager, checksum
from monarch_slurm.controller.monitors.stragglers import (
    LOOKS_IN_A_ROW,
    StragglerMonitor,
    slowness_of,
)
from monarch_slurm.controller.replica_pool import ReplicaPool
from monarch_slurm.recipe.parallel_dims import ParallelDims, plan_layout
from monarch_slurm.recovery.policy import Drain, Finish, Limits, PolicyState, Restart, decide
from monarch_slurm.rundir import events
from monarch_slurm.worker.agent_side import summarize_times
from monarch_slurm.worker.protocol import Assignment, RankTimes
from tests.support.runs import TINY

GO_ON = Restart("replica", keeps_replicas=True)


def play(*history, spares=0, min_replicas=2):
    run, taken = PolicyState(), []
    limits = Limits(3, 0, spare_nodes=spares, min_replicas=min_replicas, has_snapshots=True)
    for event in (
        events.JobStarted(host="h", pid=1, process_started=0, nodes=3 + spares),
        *history,
    ):
        run, action = decide(run, event, limits)
        taken += [action] if action else []
    return taken, run.node_pool.members


def failed(healthy, cause="worker_died"):
    return events.Failed(cause=cause, step=5, detail="", healthy_replicas=healthy)


def slow(node):
    return events.StragglerFound(rank=0, host="h", node=node, step=5, part="data", ratio=2)


def test_replicas_go_on_only_if_enough_are_healthy_and_the_state_is_sound():
    assert play(failed(2), failed(1), failed(2, "corruption"))[0] == [GO_ON, Restart(), Restart()]
    assert play(failed(2), min_replicas=None)[0] == [Restart()]
    assert play(*map(failed, range(9, 0, -1)))[0] == [*[GO_ON] * 8, Restart()]


def test_a_lost_node_is_done_without_or_replaced_and_its_return_stops_nobody():
    lost = (events.NodeLost(node=1, host="h", reason=""), failed(2, "node_lost"))
    assert play(*lost) == ([GO_ON], (0, 2))
    assert play(*lost, events.NodeReturned(node=1, host="h")) == ([GO_ON], (0, 2, 1))
    assert play(*lost, spares=1) == ([GO_ON], (0, 3, 2))


def test_a_replica_that_never_starts_on_its_node_gets_a_spare():
    false_start = events.ReplicaNotStarted(replica=1, reason="", node=1)
    assert play(*[false_start] * 2, spares=1) == ([], (0, 1, 2))
    assert play(*[false_start] * 3, spares=1) == ([], (0, 3, 2))


def test_a_stop_that_meets_a_pause_or_a_failure_still_saves():
    history = (events.StopRequested(), events.Paused(step=5), failed(2), events.Drained(step=5))
    regroup = Restart("regroup", keeps_replicas=True)
    assert play(*history)[0] == [Drain(), regroup, GO_ON, Finish("stopped")]


def test_a_straggler_is_replaced_only_by_a_spare_and_not_back_and_forth():
    assert play(slow(1)) == ([], (0, 1, 2))
    swapped = play(slow(1), events.Drained(step=5), slow(3), spares=1, min_replicas=None)
    assert swapped == ([Drain(), Restart("spare")], (0, 3, 2))


def named(looks):
    watch = StragglerMonitor(None, 1.5)
    times = [
        [RankTimes({"data": 0, "forward": seconds, "backward": 0}, n) for seconds, n in look]
        for look in looks
    ]
    hosts = [
        [
            summarize_times(1.5, dict([*enumerate(look)][at : at + 2]))
            for at in range(0, len(look), 2)
        ]
        for look in times
    ]
    return [found.rank for look in hosts if (found := watch.judge(slowness_of(look)))]


def test_only_a_rank_that_stays_slow_is_named_and_only_once():
    usual, late = [(1, 4)] * 3, [(1, 4), (1.6, 4), (1, 4)]
    assert named([late] * 3 * LOOKS_IN_A_ROW) == [1]
    assert named(([late] * (LOOKS_IN_A_ROW - 1) + [usual]) * 9) == []
    whole_node = [[(1, 4), (1, 4), (2, 4), (2.1, 4)], [(1, 4), (1, 4), (2.1, 4), (2, 4)]]
    assert len(named(whole_node * LOOKS_IN_A_ROW)) == 1
    assert named([[(1, 1), (2, 2)]] * 9) == named([[(1, 1), (1, 2)]] * 9) == []  # uneven shares
    assert named([[(0.001, 4), (0.01, 4)]] * 9) == []
    jitter = random.Random(0)
    assert (
        named([[(jitter.lognormvariate(0, 0.2), 4) for _ in range(64)] for _ in range(300)]) == []
    )


@given(st.sampled_from([torch.float32, torch.bfloat16, torch.int64]), st.integers(0, 2**20))
def test_any_flipped_bit_changes_a_checksum(dtype, place):
    tensor = (torch.arange(15.0) * 1000).to(dtype).view(3, 5)
    before = checksum(tensor)
    tensor.view(-1).view(torch.uint8)[place // 8 % tensor.nbytes] ^= 1 << place % 8
    assert checksum(tensor) != before


def test_a_flip_after_the_comparison_is_not_written(tmp_path):
    state = {("model", "w"): (weights := torch.ones(9))}
    agreed = SaveRequest(Position(), checksums={("model", "w"): int(checksum(weights))})
    weights.view(torch.int32)[4] ^= 1
    writing = Saver(Stager(state), 0, torch.device("cpu")).save(tmp_path, agreed)
    assert "model.w was corrupted" in str(writing.exception())
    assert not list(tmp_path.iterdir())


def test_replicas_are_nodes_or_else_workers():
    diloco = load_recipe(TINY, ["parallel.strategy=diloco"])
    assert (plan_layout(diloco, 3, 4), plan_layout(diloco, 1, 4)) == (
        ParallelDims(3, 4),
        ParallelDims(4, 1),
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("parallel.strategy=fsdp", "needs two replicas"),
        ("recovery.min_replicas=4", "more than the 3 replicas"),
        ("parallel.shard=3", "whole nodes or an even part"),
        ("recovery.max_restarts=0", "max_restarts above 0"),
    ],
)
def test_layouts_whose_replicas_could_not_go_on_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        plan_layout(load_recipe(TINY, ["recovery.scope=replica", settings]), 3, 2)


@pytest.mark.parametrize("mode", ["recovery.scope=replica", "parallel.strategy=diloco"])
def test_torch_may_not_end_a_worker_that_has_outlived_a_peer(mode):
    names = ["ASYNC_ERROR_HANDLING", "DUMP_ON_TIMEOUT", "ENABLE_MONITORING"]

    def values(*overrides, **inherited):
        given = worker_environment(inherited, load_recipe(TINY, overrides), "lo", rocm=True)
        return [given.get(f"TORCH_NCCL_{name}") for name in names]

    assert values(mode) == ["0", "0", "0"]
    assert values(mode, TORCH_NCCL_DUMP_ON_TIMEOUT="1") == ["0", "1", "0"]
    assert values() == [None, None, None]


@pytest.fixture
def crew(monkeypatch):
    """Of two replicas of one worker each, whose processes are never started."""
    monkeypatch.setattr(HostMesh, "__init__", lambda *_: None)
    monkeypatch.setattr(HostMesh, "spawn_procs", lambda *_, name: SimpleNamespace(kill=list))
    hub = SimpleNamespace(connection_info=SimpleNamespace(address="127.0.0.1"), hosts={0: 1, 1: 2})
    assignment = Assignment(
        layout=ParallelDims(2, 1),
        shares=2,
        device_type="cpu",
        workers_per_machine=1,
        store=("", 0),
        free_gpu_bytes=None,
    )
    return ReplicaPool(hub, ParallelDims(2, 1), 1, assignment)


def test_torchs_dump_signal_reaches_neither_another_replica_nor_a_later_one(crew):
    """torch writes the signal to the TCP store itself, below every prefix."""
    first, other = crew.fill_vacancies([0, 1], set())
    crew.members = {1: other}
    [later] = crew.fill_vacancies([0, 1], set())
    stores = [TCPStore(*replica.assignment.store) for replica in (first, other, later)]
    stores[0].set("exception_dump", "0")
    assert [store.check(["exception_dump"]) for store in stores] == [True, False, False]


@pytest.mark.parametrize(
    ("text", "node"),
    [("CUDA error: out of memory", None), ("ncclRemoteError", None), ("no GPU", 1)],
)
def test_a_replica_that_lacks_memory_or_a_peer_as_it_starts_blames_no_node(crew, text, node):
    _, replica = crew.fill_vacancies([0, 1], set())
    error = ActorError(RuntimeError(text))
    replica.started = SimpleNamespace(_is_ready=lambda: True, exception=lambda: error)
    crew.recruits = {1: replica}
    assert [event.node for event in crew.dismiss_failed_recruits()] == [node]
