"""Which nodes train when some ail, and in which order."""

from monarch_slurm.recovery.node_pool import NodePool
from monarch_slurm.recovery.policy import Drain, Limits, PolicyState, Requeue, Restart, decide
from monarch_slurm.rundir import events
from monarch_slurm.slurm.commands import paths_in

AILING = events.NodeAiling(node=1, host="h", reason="")


SAVED = events.CheckpointCommitted(step=5, path="", seconds=1)


DRAINED = events.Drained(step=5)


FAULT = events.Failed(cause="gpu_fault", step=0, detail="", node=1)


def play(*history, requeues=3, **limits):
    limits, taken = Limits(3, requeues, **limits), []
    started = events.JobStarted(host="h", pid=1, process_started=0, nodes=2 + limits.spare_nodes)
    run = PolicyState()
    for event in (started, *history):
        run, action = decide(run, event, limits)
        taken += [action] if action else []
    return taken, run.node_pool.members


def test_work_leaves_an_ailing_node_after_a_save_by_the_lowest_rung_there_is():
    story = (AILING, SAVED, DRAINED)
    assert play(*story, spare_nodes=1) == ([Drain(), Restart("spare")], (0, 2))
    assert play(*story, min_nodes=1) == ([Drain(), Restart("shrink")], (0,))
    assert play(*story)[0] == [Drain(), Requeue()]
    assert play(*story, requeues=0) == ([Drain(), Restart()], (0, 1))


def test_an_ailing_node_is_kept_if_leaving_would_lose_the_state():
    unsaved = events.Drained(step=5, problem="The disk is full.")
    assert play(AILING, unsaved) == ([Drain(), Restart()], (0, 1))


def test_an_ailing_spare_disturbs_nobody_and_is_not_used():
    spare, lost = (
        events.NodeAiling(node=2, host="h", reason=""),
        events.NodeLost(node=1, host="h", reason=""),
    )
    failed = events.Failed(cause="node_lost", step=1, detail="")
    assert play(spare, lost, failed, spare_nodes=2) == ([Restart("spare")], (0, 3))


def test_a_gpu_that_fails_twice_is_left_only_if_the_run_can_do_without():
    assert play(FAULT, FAULT, spare_nodes=1) == ([Restart(), Restart("spare")], (0, 2))
    assert play(FAULT, FAULT) == ([Restart(), Restart()], (0, 1))


def test_nodes_are_ordered_by_switch_and_a_spare_is_taken_from_nearby():
    topology = """SwitchName=a Level=0 LinkSpeed=1 Nodes=n[1,3,6]
SwitchName=b Level=0 LinkSpeed=1 Nodes=n[2,4-5,9]
SwitchName=top Level=1 LinkSpeed=1 Nodes=n[1-9] Switches=a,b"""
    paths = paths_in(topology, [f"n{number}" for number in range(1, 7)])
    assert paths[:2] == [["top", "a"], ["top", "b"]]
    assert NodePool(6, 4).ordered_by(paths).members == (0, 2, 5, 1)
    node_pool = NodePool(6, 2).ordered_by(paths)
    assert NodePool(**vars(node_pool) | {"lost": frozenset({2})}).with_replacements().members == (
        0,
        5,
    )
