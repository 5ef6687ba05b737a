"""Synthetic run directories: the journal, progress and curves of runs too long to train here."""

import json
import os
import random
import struct
import time
from dataclasses import asdict

from monarch_slurm.run.liveness import this_process
from monarch_slurm.rundir import Progress, RunDir, events, journal, write_json


class Campaign:
    """Tells a run's story event by event, on a clock of its own. Each step takes a second."""

    def __init__(self, path, *, steps=1000, nodes=2, spares=0, gpus=8, name="demo", ago=10**7):
        self.rundir = RunDir(path)
        self.rundir.create()
        self.now, self.step, self.saved, self.generation = time.time() - ago, 0, 0, 0
        self.members, self.spares, self.gpus = [*range(nodes)], spares, gpus
        self.epoch = 0
        self.take_over()
        self.tell(events.Launched, name=name, steps=steps, **this_process())

    def take_over(self):
        length = self.file.stat().st_size if self.epoch else 0
        self.epoch += 1
        self.file = self.rundir.journal / f"{self.epoch:06d}.jsonl"
        header = {"format": journal.FORMAT, "previous_length": length}
        self.file.write_text(json.dumps(header) + "\n")

    def tell(self, kind, after=0, **fields):
        self.now += after
        with self.file.open("a") as file:
            values = asdict(kind(time=self.now, **fields))
            file.write(json.dumps({"event": kind.__name__, **values}) + "\n")

    def start_job(self, after=60, job_id="7"):
        self.take_over()
        self.members = [*range(len(self.members))]
        self.standing_by = [len(self.members) + number for number in range(self.spares)]
        where = {"job_id": job_id, "batch": bool(job_id), **this_process()}
        self.tell(events.JobStarted, after, nodes=len(self.members) + self.spares, **where)
        self.take_over()
        self.tell(events.ControllerStarted, host="n0", pid=1)
        self.start_workers("disk", after=30)

    def start_workers(self, source, after=10, **fields):
        self.generation += 1
        self.step = self.saved if source == "disk" else self.step
        self.tell(
            events.GenerationStarted,
            after,
            generation=self.generation,
            step=self.step,
            checkpoint=None,
            device="cuda",
            replicate=len(self.members),
            shard=self.gpus,
            hosts=[f"n{node}" for node in self.members],
            nodes=self.members,
            pids=[[*range(100000, 100000 + self.gpus)]] * len(self.members),
            source=source,
            training_seconds=self.step,
            **fields,
        )
        self.tell(events.TrainingResumed)

    def train(self, steps, save_every=None, stall=1):
        end = self.step + steps
        while save_every and (due := (self.step // save_every + 1) * save_every) <= end:
            after, self.step, self.saved = due - self.step + stall, due, due
            self.tell(events.CheckpointCommitted, after, step=due, path=f"step-{due}", seconds=20)
        self.now, self.step = self.now + end - self.step, end
        progress = Progress(time=self.now, step=end, loss=2.5, training_seconds=end)
        self.rundir.write_progress(progress)

    def fail(
        self, cause="worker_died", seat=0, detail="It died.", answer="restart", source="memory"
    ):
        node = self.members[seat]
        where = {"host": f"n{node}", "node": node}
        if cause == "node_lost":
            self.tell(events.NodeLost, reason="it sent no heartbeat", **where)
        reached = {"step": self.step, "training_seconds": self.step}
        self.tell(
            events.Failed, cause=cause, detail=detail, rank=seat * self.gpus, **reached, **where
        )
        if answer == "requeue":
            self.tell(events.Requeued)
            self.start_job(after=3600)
        elif answer:
            if answer == "spare":
                self.members[seat] = self.standing_by.pop(0)
            self.tell(events.Restarted, rung=answer)
            self.start_workers(source)

    def finish(self, state="completed", error=None):
        self.tell(events.Finished, state=state, error=error)
        return self.rundir

    def write_health(self, **unusual):
        usual = {"utilization": 95, "memory_used_bytes": 3, "memory_total_bytes": 4}
        usual |= {"temperature_celsius": 60, "power_watts": 5000, "xgmi_errors": None}
        nodes = {f"n{node}": usual | unusual.get(f"n{node}", {}) for node in self.members}
        write_json(self.rundir.health, {"time": time.time(), "nodes": nodes}, durable=False)

    def write_curves(self, spike_at=None):
        """With no checksums, which would take most of the time."""
        from tensorboard.compat.proto.event_pb2 import Event

        noise, event = random.Random(0), Event()
        tags = ("train/loss", "performance/tokens_per_second", "performance/step_time")
        loss, rate, _ = (event.summary.value.add(tag=tag, simple_value=1) for tag in tags)
        with (self.rundir.tensorboard / "events.out.tfevents.1").open("wb") as file:
            for event.step in range(1, self.step + 1):
                usual = 2 + 8 / (1 + event.step / 500) ** 0.5 + noise.gauss(0, 0.03)
                loss.simple_value = 20 if event.step == spike_at else usual
                rate.simple_value = noise.gauss(4e6, 5e4)
                record = event.SerializeToString()
                file.write(struct.pack("<QI", len(record), 0) + record + bytes(4))


def long_campaign(path, steps, nodes, **options):
    """It saves every 250 steps and fails every 2,500; one failure in four ends in a requeue."""
    campaign = Campaign(path, steps=steps, nodes=nodes, spares=1, **options)
    campaign.start_job()
    chance = random.Random(0)
    while steps - campaign.step > 2500:
        campaign.train(2500, save_every=250)
        seat = chance.randrange(nodes)
        if chance.random() < 0.5:
            campaign.fail(seat=seat, detail="It died.\n" + "  a line of its log\n" * 12)
        else:
            campaign.fail("node_lost", seat, answer="spare" if campaign.standing_by else "requeue")
    campaign.train(steps - campaign.step, save_every=250)
    for step in range(steps - 500, steps + 1, 250):
        os.mkdir(campaign.rundir.checkpoints / f"step-{step:08d}-gen-1")
    campaign.write_health()
    return campaign
