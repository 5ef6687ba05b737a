"""Plays the cluster and the controller to the real policy, on a simulated clock."""

import math
import random
from collections import Counter, deque
from dataclasses import dataclass

from monarch_slurm.controller.snapshots import interval
from monarch_slurm.recovery import policy
from monarch_slurm.rundir import events

DAY = 86400
# Table 5 of "The Llama 3 Herd of Models": 54 days on 2,048 nodes, by how each would show here.
STOPS = {
    "gpu_fault": 148 + 72 + 19 + 17 + 6,  # GPU, HBM, SRAM, system processor, thermal
    "worker_died": 54 + 2,  # software, dependency
    "node_lost": 32 + 7 + 3 + 3 + 2 + 2 + 2 + 2,  # maintenance, NIC, and the host's other parts
    "hang": 35 + 7,  # switch or cable, NCCL watchdog
    "corruption": 6,
}
STOPS_A_NODE_SECOND = sum(STOPS.values()) / (54 * DAY * 2048)


@dataclass(frozen=True)
class Assumed:
    """Times are in seconds."""

    days: float = 30
    nodes: int = 2048
    replicas: int = 16
    min_live_replicas: int = 14
    spares: int = 8
    lasting_share: float = 0.5
    """Of GPU faults: the node then fails at every start, for the rest of the job."""
    controller_share: float = 0.05
    """Of software faults: they strike the controller."""
    step: float = 6
    notice_crash: float = 2
    notice_silence: float = 10
    notice_hang: float = 60
    restart: float = 120
    regroup: float = 15
    load: float = 300
    queue: float = 1800
    job_start: float = 300
    time_limit: float = 2 * DAY
    copy: float = 1
    save: float = 120
    save_every: float = 1800
    resume: float = 3600
    """Until a person resumes a run that has given up."""


@dataclass(frozen=True)
class Ladder:
    snapshots: bool = True
    restarts: bool = True
    spares: bool = True
    shrink: bool = True
    takeover: bool = True
    replicas: bool = True


@dataclass(frozen=True)
class Fault:
    time: float
    cause: str
    seat: int
    is_lasting: bool = False


def draw_faults(assumed, seed):
    chance, time, faults = random.Random(seed), 0, []
    while (time := time + chance.expovariate(STOPS_A_NODE_SECOND * assumed.nodes)) < (
        assumed.days * DAY
    ):
        [cause], luck = chance.choices([*STOPS], [*STOPS.values()]), chance.random()
        if cause == "worker_died" and luck < assumed.controller_share:
            cause = "controller_lost"
        is_lasting = cause == "gpu_fault" and luck < assumed.lasting_share
        faults.append(Fault(time, cause, chance.randrange(assumed.nodes), is_lasting))
    return faults


class Replay:
    """Every second of the month goes to one entry of `seconds`. Work is time at full speed."""

    def __init__(self, assumed, ladder):
        self.assumed, self.ladder = assumed, ladder
        self.seconds, self.actions = Counter(), Counter()
        self.now, self.end = 0.0, assumed.days * DAY
        self.per_replica = assumed.nodes // assumed.replicas
        self.limits = policy.Limits(
            max_restarts=3 if ladder.restarts else 0,
            max_requeues=3,
            spare_nodes=assumed.spares if ladder.spares else 0,
            min_nodes=assumed.min_live_replicas * self.per_replica
            if ladder.shrink
            else assumed.nodes,
            has_snapshots=ladder.snapshots,
            min_replicas=assumed.min_live_replicas if ladder.replicas else None,
        )
        self.standing = policy.PolicyState()
        self.saved = 0.0
        self.writing = (math.inf, 0.0)
        """When the save that is under way will be committed, and its work."""
        self.save_at = self.job_ends = math.inf
        self.broken = set()
        self.returning = {}
        """By replica, when its new workers will be ready."""
        between_faults = 1 / (STOPS_A_NODE_SECOND * assumed.nodes)
        self.snapshot_every = interval(assumed.copy, between_faults)

    @property
    def goodput(self):
        """Spares are paid for, and train nothing."""
        nodes = self.assumed.nodes
        return self.work / self.end * nodes / (nodes + self.limits.spare_nodes)

    @property
    def work(self):
        return self.seconds["kept"]

    @property
    def step(self):
        return int(self.work / self.assumed.step)

    def run(self, faults):
        self.faults = deque(faults)
        self.start_job(wait=0)
        while self.now < self.end:
            due = [
                (self.end, lambda: None),
                (self.faults[0].time if self.faults else math.inf, self.meet_fault),
                (self.job_ends - 3 * self.assumed.save, self.meet_time_limit),
                (self.writing[0], self.commit),
                (self.save_at, self.begin_save),
                (min(self.returning.values(), default=math.inf), self.meet_recruit),
            ]
            time, happen = min(due, key=lambda pair: pair[0])
            self.train(max(time - self.now, 0))
            if self.now < self.end:
                happen()
        return self

    def spend(self, purpose, seconds):
        seconds = min(seconds, self.end - self.now)
        self.seconds[purpose] += seconds
        self.now = min(self.now + seconds, self.end)

    def train(self, seconds):
        assumed = self.assumed
        missing = seconds * (1 - len(self.working()) / assumed.replicas)
        every = self.snapshot_every if self.ladder.snapshots else assumed.save_every
        copying = (seconds - missing) * assumed.copy / every
        self.seconds.update({"missing replicas": missing, "copying": copying})
        self.seconds["kept"] += seconds - missing - copying
        self.now += seconds

    def seated(self):
        """Only whole replicas train."""
        members = self.standing.node_pool.members
        return members[: len(members) // self.per_replica * self.per_replica]

    def working(self):
        whole = len(self.standing.node_pool.members) // self.per_replica
        return {*range(whole)} - self.returning.keys()

    def decide(self, event):
        self.standing, action = policy.decide(self.standing, event, self.limits)
        return action

    def begin_save(self):
        self.writing = (self.now + self.assumed.save, self.work)
        self.save_at = self.now + self.assumed.save_every

    def commit(self):
        self.saved, self.writing = self.writing[1], (math.inf, 0.0)
        step = int(self.saved / self.assumed.step)
        self.decide(events.CheckpointCommitted(step=step, path="", seconds=self.assumed.save))

    def go_back_to(self, work):
        self.seconds["redone"] += self.work - work
        self.seconds["kept"] = work

    def start_job(self, wait):
        """On sound nodes: the site repairs the others meanwhile."""
        self.spend("queued", wait)
        while self.faults and self.faults[0].time < self.now:
            self.faults.popleft()
        self.broken, self.job_ends = set(), self.now + self.assumed.time_limit
        self.save_at = self.now + self.assumed.save_every
        nodes = self.assumed.nodes + self.limits.spare_nodes
        self.decide(events.JobStarted(nodes=nodes, host="", pid=0, process_started=0))
        self.spend("starting", self.assumed.job_start)
        self.restart(from_memory=False)

    def restart(self, from_memory):
        self.writing, self.returning = (math.inf, 0.0), {}
        snapshot = self.work - self.work % self.snapshot_every
        self.go_back_to(max(self.saved, snapshot if from_memory else 0))
        is_loading = self.work and not from_memory
        self.spend("starting", self.assumed.restart + (self.assumed.load if is_loading else 0))
        if self.now < self.end and (broken := self.broken.intersection(self.seated())):
            self.fail("gpu_fault", min(broken), healthy_replicas=0)

    def meet_time_limit(self):
        self.act(self.decide(events.Interrupted(cause="time_limit")))

    def meet_fault(self):
        """One that came during a recovery takes effect after it."""
        fault, assumed, seated = self.faults.popleft(), self.assumed, self.seated()
        seat = fault.seat % len(seated)
        node, cause, replica = seated[seat], fault.cause, seat // self.per_replica
        if fault.is_lasting:
            self.broken.add(node)
        if cause == "node_lost":
            self.decide(events.NodeLost(node=node, host="", reason=""))
        if cause == "controller_lost" or (cause == "node_lost" and seat == 0):
            self.spend("unnoticed", assumed.notice_silence)
            self.fail("controller_lost", None, needs_new_job=not self.ladder.takeover)
            return
        waits = {"node_lost": assumed.notice_silence, "hang": assumed.notice_hang}
        self.spend("unnoticed", waits.get(cause, assumed.notice_crash))
        healthy = len(self.working() - {replica}) if self.ladder.replicas else 0
        self.returning[replica] = self.now + assumed.restart
        self.fail(cause, node, healthy_replicas=healthy)

    def fail(self, cause, node, **more):
        failure = events.Failed(cause=cause, step=self.step, detail="", node=node, **more)
        self.act(self.decide(failure))

    def meet_recruit(self):
        replica = min(self.returning, key=self.returning.get)
        del self.returning[replica]
        nodes = self.seated()[replica * self.per_replica : (replica + 1) * self.per_replica]
        if broken := self.broken.intersection(nodes):
            self.decide(events.ReplicaNotStarted(replica=replica, reason="", node=min(broken)))
            node_pool = self.standing.node_pool
            sound = node_pool.nodes - len(node_pool.lost | self.broken)
            # With no sound node to move to, more tries would only slow the replay.
            is_hopeless = sound <= len(node_pool.members) - len(self.broken & {*node_pool.members})
            is_hopeless &= bool(broken & {*node_pool.members})
            self.returning[replica] = math.inf if is_hopeless else self.now + self.assumed.restart
        elif nodes:
            self.act(self.decide(events.Paused(step=self.step, joining=[replica])))

    def act(self, action):
        match action:
            case policy.Restart(rung, keeps_replicas=True):
                self.actions[rung] += 1
                self.writing = (math.inf, 0.0)
                self.spend("regrouping", self.assumed.regroup)
                self.recruit_for_broken_nodes()
            case policy.Restart(rung):
                self.actions[rung] += 1
                self.restart(from_memory=self.ladder.snapshots)
            case policy.Drain():
                self.begin_save()
                self.spend("last saves", self.assumed.save)
                self.commit()
                self.act(self.decide(events.Drained(step=self.step)))
            case policy.Requeue():
                self.actions["requeue"] += 1
                self.start_job(wait=self.assumed.queue)
            case policy.Finish():
                self.actions["give up"] += 1
                self.spend("given up", self.assumed.resume)
                self.decide(events.Launched(name="", steps=0, host="", pid=0, process_started=0))
                self.start_job(wait=self.assumed.queue)

    def recruit_for_broken_nodes(self):
        """A spare may be a node that was swapped out before."""
        seated, ready = self.seated(), self.now + self.assumed.restart
        failing = {seated.index(node) // self.per_replica for node in self.broken & {*seated}}
        for replica in failing:
            self.returning.setdefault(replica, ready)
        for replica in self.returning.keys() - failing:  # as the policy may have moved it
            self.returning[replica] = min(self.returning[replica], ready)
