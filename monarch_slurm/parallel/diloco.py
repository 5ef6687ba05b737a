"""DiLoCo's outer optimizer: Nesterov momentum on how far the replicas have moved, on average."""

import torch
from torch import Tensor, nn

from monarch_slurm import compat
from monarch_slurm.checkpoint.staging import StatePath
from monarch_slurm.parallel.buffers import SyncedBuffers
from monarch_slurm.parallel.grad_sync import Communicator, sum_with
from monarch_slurm.recipe.schema import Recipe


class OuterOptimizer:
    def __init__(self, recipe: Recipe, model: nn.Module, buffers: SyncedBuffers) -> None:
        self.sync_pending = False
        """Whether the last step's synchronisation is still to be done."""
        self._recipe, self._buffers = recipe, buffers
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        starts = {id(p): torch.zeros_like(p) for p in trained.values()}
        momenta = {name: torch.zeros_like(p) for name, p in trained.items()}
        self._agreed = {p: t.clone() for p, t in buffers.agreed.items() if p[0] == "model"}
        everything = model.named_parameters(remove_duplicate=False)
        self.state: dict[StatePath, Tensor] = {
            **{("model", name): starts.get(id(p), p) for name, p in everything},
            **self._agreed,
            **{("outer", "momentum", name): momentum for name, momentum in momenta.items()},
        }
        """The same in all replicas. Its `model` is the one that they last agreed on."""
        self._own, self._starts, self._momenta = (
            [compat.local_tensor(tensor) for tensor in tensors.values()]
            for tensors in (trained, starts, momenta)
        )

    @torch.no_grad()
    def initialize(self) -> None:
        compat.foreach_copy_(self._starts, self._own)
        self._keep_buffers()

    def note_step(self, step: int) -> None:
        is_last = step == self._recipe.train.steps
        self.sync_pending = is_last or step % self._recipe.parallel.sync_every == 0

    @torch.no_grad()
    def synchronize(self, team: Communicator) -> None:
        """If it is owed. Nothing changes before the vote."""
        if not self.sync_pending:
            return
        config, moves = self._recipe.optimizer, compat.foreach_sub(self._starts, self._own)
        compat.foreach_mul_(moves, (team.replica in team.working) / len(team.working))
        sum_with(team.add_up, moves)
        self._buffers.take_first_replicas(team)
        team.vote(torch.zeros(1, device=self._own[0].device))
        compat.foreach_mul_(self._momenta, config.outer_momentum)
        compat.foreach_add_(self._momenta, moves)
        compat.foreach_add_(moves, self._momenta, alpha=config.outer_momentum)
        compat.foreach_add_(self._starts, moves, alpha=-config.outer_lr)
        compat.foreach_copy_(self._own, self._starts)
        self._buffers.agree()
        self._keep_buffers()
        self.sync_pending = False

    def _keep_buffers(self) -> None:
        for path, kept in self._agreed.items():
            kept.copy_(self._buffers.agreed[path])
