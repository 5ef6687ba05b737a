"""The keys of a plan that concern replicas. Generations are counted from 1.

    slow: {G: [R, PART]}    in generation G, rank R takes 0.1 s longer in `data` or `backward`
    flip_at: [R, N]         a bit of rank R's weights flips before step N, once
    all_raise_at: N         every replica raises before step N, once
    die_in_sum: [R, N]      rank R is killed as the replicas add up step N's gradients, once
    die_in_vote: [R, G]     rank R is killed on hearing a vote that rank 0 does not hear
    die_donating: G         a rank that sends its state is killed part of the way through
    stuck_leaving: G        no rank ever leaves a collective that is abandoned

Where replicas live apart, each rank also notes its samples and weights in `steps`.
"""

import hashlib
import json
import os
import signal
import time

import torch

from monarch_slurm import compat
from monarch_slurm.actor import current_actor_name
from monarch_slurm.train import quorum
from monarch_slurm.train.ballots import BALLOTS
from monarch_slurm.train.learner import Learner


def generation():
    return int(current_actor_name().partition("-")[0].removeprefix("generation"))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def plant(folder, plan):
    real_step, real_donate, real_give_up = (
        Learner.step,
        quorum.Quorum.donate,
        quorum.Quorum._give_up,
    )

    def once(name):
        is_first = not (folder / name).exists()
        (folder / name).touch()
        return is_first

    def note(*entry):
        with (folder / "steps").open("a") as log:
            log.write(json.dumps([generation(), *entry]) + "\n")

    def step(self, number, *args):
        team = self.team
        if [team.rank, number] == plan.get("flip_at") and once("flipped"):
            compat.local_tensor(self.model.norm.weight).detach().view(torch.int32)[0] ^= 1 << 20
        if number == plan.get("all_raise_at") and once(f"raised-{team.rank}"):
            raise OSError("a passing error")
        rank, part = plan.get("slow", {}).get(str(generation()), (None, None))
        if rank == team.rank and once(f"slowed-{part}"):
            slow_down(self, part)
        if [team.rank, number] == plan.get("die_in_sum") and once("died-in-sum"):
            team.add_up = lambda flat: die_in_sum(team, flat)
        rank, due = plan.get("die_in_vote", (None, None))
        if due == generation() and len(team.working) == team.layout.replicate:
            cut_vote_short(team, rank)
        if team.is_apart and not self.state.outer:
            weights = b"".join(
                compat.local_tensor(p).detach().cpu().numpy().tobytes()
                for p in self.model.parameters()
            )
            note(number, "weights", [team.place, hashlib.sha256(weights).hexdigest()])
            self.note_read = lambda numbers, _: note(number, "samples", list(numbers))
        return real_step(self, number, *args)

    def donate(self, tensors, replica):
        if generation() != plan.get("die_donating") or self.place:
            return real_donate(self, tensors, replica)

        def first_bucket_only(tensors):
            yield next(real_buckets(tensors))
            die()

        quorum.buckets = first_bucket_only
        real_donate(self, tensors, replica)

    def give_up(self):
        if generation() == plan.get("stuck_leaving"):
            BALLOTS.changed.wait_for(lambda: False)
        real_give_up(self)

    def real_buckets(tensors):
        tensors = list(tensors)
        yield from (tensors[:5], tensors[5:])

    if "die_donating" in plan:
        quorum.buckets = real_buckets
    Learner.step, quorum.Quorum.donate, quorum.Quorum._give_up = step, donate, give_up


def slow_down(learner, part):
    if part == "data":
        read = learner.feed.training
        learner.feed.training = lambda numbers: time.sleep(0.1) or read(numbers)
    else:
        learner.model.layers[0].mlp.register_full_backward_hook(lambda *_: time.sleep(0.1))


def die_in_sum(team, flat):
    """Its peers are in the sum by then, and have had a moment of its data."""
    time.sleep(0.5)
    team._courier.groups[team._peers].allreduce([flat])
    die()


def cut_vote_short(team, victim):
    submit = team._courier.submit

    def unheard(flat):
        team._courier.submit = lambda work: submit(lambda: (work(), time.sleep(1000)))
        return quorum.Quorum.vote(team, flat)

    def last_words(flat):
        quorum.Quorum.vote(team, flat)
        time.sleep(1)  # for the others to get ahead of rank 0
        die()

    if team.rank in (0, victim):
        team.vote = last_words if team.rank else unheard
