"""Plants faults in workers, at a rank and a step. Tests put this folder on the workers' PYTHONPATH.

FAULTS names a folder with a `plan.json`. Each key of the plan is optional:

    hold_at: N          before step N, create `holding`, and wait until `released` exists
    hold_in_save: N     the same, part of the way through writing the checkpoint of step N
    hold_optimizer_at: N   the same, in the Nth step of a script's own optimizer
    pause_at: [N, ...]  before each, create `paused-N`, and wait until `go-N` exists
    pause_start: G      the workers of generation G create `starting-HOST-PID`, and wait for ever
    stuck_at: [R, N]    rank R waits for ever before step N, once
    raise_at: [R, N]    rank R raises before step N, every time
    nan_at: N           step N has a NaN loss, every time
    slow: [R, PART]     rank R takes 0.1 s longer in `data` or `backward`, in the first generation
    flip_at: [R, N]     a bit of rank R's weights flips before step N, once
    die_in_sum: [R, N]  rank R is killed as the replicas add up the gradients of step N, once
    die_in_vote: [R, N]    rank R is killed when it has voted on step N, which rank 0 has not heard
    die_donating: N     the Nth worker to send its state is killed part of the way through
    stuck_leaving: G    the workers of generation G never leave an abandoned collective
    step_seconds: S     each step takes S seconds longer, in the job's first two runs
"""

import contextlib
import itertools
import json
import os
import signal
import socket
import threading
import time
from pathlib import Path


def plant(folder):
    import torch

    plan = json.loads((folder / "plan.json").read_text())
    tensors_saved = 0

    def hold():
        (folder / "holding").touch()
        while not (folder / "released").exists():
            time.sleep(0.02)

    if "hold_optimizer_at" in plan:
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        steps = itertools.count(1)
        register_optimizer_step_pre_hook(
            lambda *_: hold() if next(steps) == plan["hold_optimizer_at"] else None
        )
        torch.set_num_threads(1)
        return

    from monarch_slurm.actor import current_actor_name
    from monarch_slurm.train.ballots import BALLOTS
    from monarch_slurm.train.gradients import local_part
    from monarch_slurm.train.learner import Learner
    from monarch_slurm.train.quorum import Quorum

    real_step, real_save = Learner.step, torch.save

    def once(name):
        with contextlib.suppress(FileExistsError):
            (folder / name).touch(exist_ok=False)
            return True

    def step(self, number, *args):
        here = [self.team.rank, number]
        if here == plan.get("flip_at") and once("flipped"):
            local_part(self.model.norm.weight).detach().view(torch.int32)[0] ^= 1 << 12
        is_first = current_actor_name().startswith("generation1-")
        if is_first and plan.get("slow") == [self.team.rank, "data"] and once("slowed"):
            read = self.feed.training
            self.feed.training = lambda numbers: time.sleep(0.1) or read(numbers)
        if is_first and plan.get("slow") == [self.team.rank, "backward"] and once("slowed"):
            self.model.layers[0].mlp.register_full_backward_hook(lambda *_: time.sleep(0.1))
        if here == plan.get("die_in_sum") and once("died-in-sum"):
            # Its peers have entered the sum, and it goes in with them.
            self.team.add_up = lambda flat: die(lambda: Quorum.add_up(self.team, flat), 0.001)
        if number == plan.get("die_in_vote", [0, 0])[1] and once(f"voted-{self.team.rank}"):
            cut_vote_short(self.team, plan["die_in_vote"][0])
        if number == plan.get("hold_at"):
            hold()
        if number in plan.get("pause_at", ()):
            (folder / f"paused-{number}").touch()
            while not (folder / f"go-{number}").exists():
                time.sleep(0.02)
        if [self.team.rank, number] == plan.get("stuck_at") and not (folder / "stuck").exists():
            (folder / "stuck").touch()
            time.sleep(1000)
        if [self.team.rank, number] == plan.get("raise_at"):
            raise ValueError("a planted bug")
        if number == plan.get("nan_at") and self.team.rank == 0:
            self.model.norm.register_forward_hook(lambda _, __, output: output * float("nan"))
        if int(os.environ.get("SLURM_RESTART_COUNT", 0)) < 2:
            time.sleep(plan.get("step_seconds", 0))
        numbers = []
        if self.team.is_apart and not self.note_read:
            self.note_read = lambda read, _: numbers.extend(read)
            try:
                figures = real_step(self, number, *args)
            finally:
                self.note_read = None
            with (folder / "samples").open("a") as log:
                print(json.dumps([number, numbers]), file=log)
            return figures
        return real_step(self, number, *args)

    def die(during, after):
        time.sleep(0.5)
        threading.Timer(after, os.kill, (os.getpid(), signal.SIGKILL)).start()
        during()
        time.sleep(1000)

    def cut_vote_short(team, victim):
        submit, vote = team._courier.submit, team.vote

        def unheard(flat):
            team._courier.submit = lambda work: submit(lambda: (work(), time.sleep(1000)))
            return vote(flat)

        if team.rank == 0:
            team.vote = unheard
        if team.rank == victim:
            team.vote = lambda flat: (vote(flat), die(lambda: None, 0))

    def donate(self, tensors, replica):
        turn = next(n for n in itertools.count(1) if self.place or once(f"donated-{n}"))
        if self.place == 0 and turn == plan.get("die_donating"):
            die(lambda: real_donate(self, tensors, replica), 0)
        real_donate(self, tensors, replica)

    def give_up(self):
        if self._muster.generation == plan.get("stuck_leaving"):
            BALLOTS.changed.wait_for(lambda: False)
        real_give_up(self)

    def save(tensor, writer):
        nonlocal tensors_saved
        if "hold_in_save" in plan and f"step-{plan['hold_in_save']:08d}" in writer._file.name:
            tensors_saved += 1
            if tensors_saved == 10:
                hold()
        real_save(tensor, writer)

    def join(*args, **kwargs):
        if args[0] != "fake" and current_actor_name().startswith(
            f"generation{plan.get('pause_start')}-"
        ):
            (folder / f"starting-{socket.gethostname()}-{os.getpid()}").touch()
            time.sleep(1000)
        return real_join(*args, **kwargs)

    real_donate, real_give_up = Quorum.donate, Quorum._give_up
    Quorum.donate, Quorum._give_up = donate, give_up
    real_join = torch.distributed.init_process_group
    Learner.step, torch.save, torch.distributed.init_process_group = step, save, join


if "FAULTS" in os.environ:
    plant(Path(os.environ["FAULTS"]))
