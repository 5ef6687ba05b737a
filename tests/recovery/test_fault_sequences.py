"""The policy in a simulated world, which checks each of its answers."""

import random

import pytest

from monarch_slurm.recovery.policy import (
    Drain,
    Finish,
    Limits,
    PolicyState,
    Requeue,
    Restart,
    decide,
)
from monarch_slurm.rundir import events

CAUSES = ["worker_died", "hang", "exception", "out_of_memory", "gpu_fault", "controller_lost"]


class World:
    """Plays the controller and the cluster around the policy, and checks each of its answers."""

    def __init__(self, limits, nodes):
        self.limits, self.nodes, self.run = limits, nodes, PolicyState()
        self.step = self.saved = self.live = self.recoveries = 0
        self.ending = None
        self.start_job()

    def start_job(self):
        self.down = set()
        self.tell(events.JobStarted(host="h", pid=1, process_started=0, nodes=self.nodes))
        self.start_generation()

    def start_generation(self):
        assert self.live == 0
        assert self.ending is None
        members, wanted = self.run.node_pool.members, self.nodes - self.limits.spare_nodes
        assert len(set(members)) == len(members) and not self.down & set(members)
        assert min(self.limits.min_nodes or wanted, wanted) <= len(members)
        assert len(members) == min(
            wanted, self.nodes - len(self.down | self.run.node_pool.degraded)
        )
        self.live, self.draining, self.step = 1, self.run.phase == "vacating", self.saved

    def tell(self, event):
        before = self.run.highest_saved
        self.run, action = decide(self.run, event, self.limits)
        assert self.run.highest_saved >= before
        assert action is None or self.ending is None
        if isinstance(action, Drain):
            self.draining = True
        elif action:
            self.live -= 1
            self.recoveries += 1
        if isinstance(action, Restart):
            self.start_generation()
        elif isinstance(action, Requeue):
            self.start_job()
        elif isinstance(action, Finish):
            self.ending = action.state
            self.tell(events.Finished(state=action.state))

    def fail(self, cause, node=None, **more):
        self.tell(events.Failed(cause=cause, step=self.step, detail="", node=node, **more))

    def lose(self, node):
        self.down.add(node)
        self.tell(events.NodeLost(node=node, host="h", reason=""))

    def suffer(self, chance):
        match chance.choice(["fail", "fail", "lose", "return", "preempt", "drained", "ail"]):
            case "fail":
                self.fail(chance.choice(CAUSES), chance.choice(self.run.node_pool.members))
            case "lose":
                for node in chance.sample(range(self.nodes), chance.choice([1, 1, 2])):
                    self.lose(node)
                if self.down & set(self.run.node_pool.members):
                    self.fail("node_lost")
            case "return" if self.down:
                self.tell(events.NodeReturned(node=self.down.pop(), host="h"))
            case "ail":
                self.tell(events.NodeAiling(node=chance.randrange(self.nodes), host="h", reason=""))
            case "preempt":
                self.tell(events.Interrupted(cause="preemption"))
            case "drained" if self.draining:
                self.tell(events.Drained(step=self.step))


@pytest.mark.parametrize("batch", range(4))
@pytest.mark.slow
def test_thousands_of_fault_sequences(batch):
    for seed in range(1000 * batch, 1000 * batch + 1000):
        chance = random.Random(seed)
        spares, wanted = chance.randint(0, 2), chance.randint(2, 4)
        least = chance.choice([None, chance.randint(1, wanted)])
        world = World(
            Limits(chance.randint(0, 4), chance.randint(0, 3), spares, least, has_snapshots=True),
            wanted + spares,
        )
        cancel_at = chance.choice([None, chance.randrange(30)])
        for turn in range(30):
            if turn == cancel_at:
                world.tell(events.CancelRequested())
                assert world.ending in ("cancelled", "failed")
            world.step += chance.choice([0, 3])
            if world.step > world.saved and chance.random() < 0.4:
                world.saved = world.step
                world.tell(events.CheckpointCommitted(step=world.step, path="", seconds=1))
            world.suffer(chance)
        assert world.ending or world.run.highest_saved == world.saved
        for _ in range(400):  # with no more progress, faults must end it
            if world.ending is None:
                world.suffer(chance)
        assert world.ending, seed


def test_a_spare_takes_the_seat_of_a_node_that_keeps_dying_and_then_restarts_go_on():
    world = World(Limits(1, 0, spare_nodes=1), 3)
    seats = []
    for step in range(1, 6):
        world.step = step
        world.fail("worker_died", node=world.run.node_pool.members[0])
        seats.append(world.run.node_pool.members)
    assert seats == [(0, 1), (0, 1), (2, 1), (2, 1), (2, 1)]


def test_a_shrunk_run_that_does_not_fit_is_requeued():
    world = World(Limits(9, 1, min_nodes=1), 2)
    world.lose(1)
    world.fail("node_lost")
    assert world.run.node_pool.members == (0,)
    world.fail("out_of_memory", signature="OutOfMemoryError")
    assert (world.run.requeues, world.run.node_pool.members) == (1, (0, 1))


def test_skipping_ends_when_every_batch_is_bad():
    world = World(Limits(1, 0, skip_non_finite=True), 1)
    for step in range(5, 50):
        for _ in range(2):
            world.step = step
            world.fail("non_finite_loss", signature="nan")
    assert (world.ending, world.run.last_skips) == ("failed", (6, 7, 8, 9, 10))
