"""A relay's open calls. It sends on a host's answers together, and answers for the dead."""

from collections.abc import Callable
from dataclasses import dataclass, field

from monarch_slurm.actor.failure import SupervisionError
from monarch_slurm.actor.messages import ERROR, LOST, VALUE, Address, Answer, Deliver, Target
from monarch_slurm.actor.payload import Payload, pack, unpack


@dataclass(slots=True)
class _Gather:
    actor: str
    waiting: dict[int, str]
    """The proc of each rank that has yet to answer."""
    together: bool
    fold: Payload | None
    answers: list[Answer] = field(default_factory=list)


class Gathers:
    def __init__(self, route: Callable[[Deliver], None]) -> None:
        self._route = route
        self._open: dict[Address, _Gather] = {}

    def open(
        self,
        reply: Address,
        actor: str,
        targets: list[Target],
        together: bool,
        fold: Payload | None = None,
    ) -> None:
        self._open[reply] = _Gather(actor, {rank: proc for proc, rank in targets}, together, fold)

    def add(self, reply: Address, answer: Answer) -> None:
        gather = self._open.get(reply)
        if gather is None or gather.waiting.pop(answer[0], None) is None:
            return
        gather.answers.append(answer)
        if not gather.waiting:
            del self._open[reply]
        if not gather.waiting or not gather.together or answer[1] == LOST:
            answers, gather.answers = gather.answers, []
            if gather.fold:
                answers = [_folded(gather.fold, sorted(answers))]
            self._route(Deliver(*reply, answers))

    def refuse(self, reply: Address, rank: int, why: str) -> None:
        self.add(reply, (rank, LOST, pack(SupervisionError(why))))

    def refuse_all(self, proc: str, actor: str | None, why: str) -> None:
        """The calls that wait for a proc, or for one actor in it."""
        for reply, gather in list(self._open.items()):
            if actor in (None, gather.actor):
                for rank in [rank for rank, name in gather.waiting.items() if name == proc]:
                    self.refuse(reply, rank, why)


def _folded(fold: Payload, answers: list[Answer]) -> Answer:
    """A loss or an error stands for them all."""
    if (worst := max(answers, key=lambda answer: answer[1]))[1] != VALUE:
        return worst
    try:
        values = {rank: unpack(value) for rank, _, value in answers}
        return worst[0], VALUE, pack(unpack(fold)(values))
    except Exception as error:
        return worst[0], ERROR, pack(error)
