"""The keys of a plan that concern restores.

The ranks are those of the built-in trainer, or of a script if the plan has `pause_loop_at`.

    die_in_restore: R    rank R is killed after reading its share, as the others broadcast, once
    note_restores: true  each rank appends to `restores` what each restore read, fetched and took
    beside_restores: B   after a restore from memory, time a plain copy and broadcast of B bytes
"""

import json
import os
import signal
import time

import psutil
import torch
import torch.distributed as dist

from monarch_slurm.checkpoint.snapshot_store import Snapshot
from monarch_slurm.fault_points import FaultPoint, plant
from monarch_slurm.rdma import RDMABuffer


def plain_copy_and_broadcast(size, *, into_new_memory):
    """Each rank copies its share from a host buffer, and all broadcast theirs as one tensor each.

    Returns the seconds on the clock and on the CPU.
    """
    share = size // dist.get_world_size()
    kept, live = torch.ones(share, dtype=torch.uint8), torch.ones(share, dtype=torch.uint8)
    dist.barrier()
    began, used = time.perf_counter(), time.process_time()
    own = (torch.empty_like(live) if into_new_memory else live).copy_(kept)
    for root in range(dist.get_world_size()):
        is_new = into_new_memory and root != dist.get_rank()
        dist.broadcast(torch.empty_like(live) if is_new else own, root)
    return time.perf_counter() - began, time.process_time() - used


def plant_restore_faults(folder, plan):
    noted, read_into = {}, RDMABuffer.read_into

    def counting_read_into(buffer, memory, **options):
        noted["fetched"] = noted.get("fetched", 0) + len(memory)
        return read_into(buffer, memory, **options)

    def totals():
        return psutil.Process().io_counters().read_chars, time.perf_counter(), time.process_time()

    def begin(source):
        noted.update(source="memory" if isinstance(source, Snapshot) else "disk", fetched=0)
        if "beside_restores" in plan:
            dist.barrier()
        noted["read"], noted["seconds"], noted["cpu"] = totals()

    def end():
        read, now, used = totals()
        noted.update(
            read=read - noted["read"], seconds=now - noted["seconds"], cpu=used - noted["cpu"]
        )
        if "beside_restores" in plan and noted["source"] == "memory":
            for name, is_new in (("plain", True), ("reused", False)):
                taken = plain_copy_and_broadcast(plan["beside_restores"], into_new_memory=is_new)
                noted[f"{name}_seconds"], noted[f"{name}_cpu"] = taken
        with (folder / "restores").open("a") as log:
            log.write(json.dumps(noted) + "\n")

    def die():
        from monarch_slurm.actor import current_rank

        rank = int(os.environ["RANK"]) if "pause_loop_at" in plan else current_rank().rank
        if rank == plan["die_in_restore"] and not (folder / "died").exists():
            (folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    if "note_restores" in plan:
        RDMABuffer.read_into = counting_read_into
        plant(FaultPoint.RESTORE_READ, begin)
        plant(FaultPoint.RESTORE_END, end)
    if "die_in_restore" in plan:
        plant(FaultPoint.RESTORE_BROADCAST, die)
