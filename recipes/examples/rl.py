"""Learns to balance a pole by policy gradients, while a generator is killed.

Generators fetch the learner's weights through a handle, play episodes, and send them straight to
the learner. A coach owns the generators, and respawns any that die.
"""

import argparse
import os
import signal

import torch
from torch import nn

from monarch_slurm.actor import (
    Actor,
    HostMesh,
    MeshFailure,
    SupervisionError,
    all_hosts,
    endpoint,
    respawn,
    this_proc,
)
from monarch_slurm.rdma import RDMABuffer

EPISODES, HORIZON = 32, 200


def make_policy() -> tuple[nn.Module, torch.Tensor]:
    """The policy's parameters are views of the one flat tensor."""
    torch.set_num_threads(1)
    policy = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
    weights = nn.utils.parameters_to_vector(policy.parameters()).detach()
    nn.utils.vector_to_parameters(weights, policy.parameters())
    return policy, weights


def push(state: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
    """20 ms of a 1 m pole of 0.1 kg on a cart of 1 kg, which is pushed with 10 N."""
    _, speed, angle, spin = state.T
    drive = (20 * action - 10 + 0.05 * spin**2 * angle.sin()) / 1.1
    turn = (9.8 * angle.sin() - angle.cos() * drive) / (2 / 3 - 0.05 * angle.cos() ** 2 / 1.1)
    return state + 0.02 * torch.stack(
        [speed, drive - 0.05 * turn * angle.cos() / 1.1, spin, turn], 1
    )


class Learner(Actor):
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.policy, self.weights = make_policy()
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=0.02)
        self.games: list[tuple[torch.Tensor, ...]] = []

    @endpoint
    def handle(self) -> RDMABuffer:
        return RDMABuffer(self.weights)

    @endpoint
    def record(self, states: torch.Tensor, actions: torch.Tensor, alive: torch.Tensor) -> None:
        self.games.append((states, actions, alive))

    @endpoint
    def learn(self) -> float:
        """Returns the mean reward, which is the steps that the pole stayed up."""
        states, actions, alive = (torch.cat(parts, 1) for parts in zip(*self.games, strict=True))
        self.games.clear()
        to_go = alive.float().flip(0).cumsum(0).flip(0)
        advantage = (to_go - to_go.sum(1, True) / alive.sum(1, True).clamp(min=1))[alive]
        choice = torch.distributions.Categorical(logits=self.policy(states[alive]))
        loss = -(choice.log_prob(actions[alive]) * advantage / (advantage.std() + 1e-6)).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return float(to_go[0].mean())


class Generator(Actor):
    def __init__(self, learner: Learner, handle: RDMABuffer) -> None:
        self.learner, self.handle = learner, handle
        self.policy, self.weights = make_policy()
        torch.seed()

    @endpoint
    @torch.no_grad()
    def play(self) -> None:
        self.handle.read_into(self.weights).get()
        state = (torch.rand(EPISODES, 4) - 0.5) / 10
        alive, steps = torch.ones(EPISODES, dtype=torch.bool), []
        for _ in range(HORIZON):
            action = torch.multinomial(self.policy(state).softmax(1), 1).squeeze(1)
            steps.append((state, action, alive))
            state = torch.where(alive[:, None], push(state, action), state)
            alive = alive & (state[:, 0].abs() < 2.4) & (state[:, 2].abs() < 0.21)
        self.learner.record.call_one(*map(torch.stack, zip(*steps, strict=True))).get()

    @endpoint
    def die(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)


class Coach(Actor):
    def __init__(self, hosts: HostMesh) -> None:
        self.learner = hosts.slice(hosts=0).spawn_procs(name="learner").spawn("learner", Learner)
        handle = self.learner.handle.call_one().get()
        procs = hosts.spawn_procs({"players": 2}, name="generators")
        self.generators = procs.spawn("generators", Generator, self.learner, handle).flatten("all")

    async def __supervise__(self, failure: MeshFailure) -> bool:
        if failure.host_lost or not failure.mesh_name.startswith("generators"):
            return False  # the program ends, and the run starts it again
        print(f"lost generator {failure.ranks[0]}: {failure.reason}")
        await respawn(self.generators)
        print("respawned it")
        return True

    @endpoint
    async def train(self, rounds: int, kill_at: int) -> None:
        for number in range(1, rounds + 1):
            if number == kill_at:
                self.generators.slice(all=len(self.generators) - 1).die.broadcast()
            played = 0
            for game in self.generators.play.stream():
                try:
                    await game
                    played += 1
                except SupervisionError:
                    pass  # this round goes on without it
            reward = await self.learner.learn.call_one()
            print(f"round {number}: reward {reward:.1f} from {played} generators")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--kill-at", type=int, default=10, help="0 kills nobody")
    args = parser.parse_args()
    coach = this_proc().spawn("coach", Coach, all_hosts())
    coach.train.call_one(args.rounds, args.kill_at).get()
