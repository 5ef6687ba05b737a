"""A first actor program. Run it with `python`, or on an allocation through hello.yaml."""

import torch
import torch.distributed as dist

from monarch_slurm.actor import Actor, all_hosts, current_rank, endpoint
from monarch_slurm.spmd import init_process_group


class Counter(Actor):
    def __init__(self, start: int) -> None:
        self.value = start + current_rank().rank
        print("ready")

    @endpoint
    def add(self, amount: int) -> int:
        self.value += amount
        return self.value

    @endpoint
    def total(self) -> int:
        value = torch.tensor(self.value, device="cuda" if torch.cuda.is_available() else "cpu")
        dist.all_reduce(value)
        return int(value)


procs = all_hosts().spawn_procs({"gpus": torch.cuda.device_count() or 2})
counters = procs.spawn("counters", Counter, 100)

counters.add.broadcast(10)  # to all, with no reply
print("the first has", counters.slice(hosts=0, gpus=0).add.call_one(1).get())
for point, value in counters.add.call(0).get():
    print(point, "has", value)

init_process_group(procs).get()  # tensors now move between the workers by RCCL, or gloo
print("together they have", counters.total.call().get().get(0))
