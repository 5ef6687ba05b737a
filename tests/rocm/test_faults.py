"""The messages are synthetic, made from the format strings of ROCr, HIP, RCCL and torch."""

from types import SimpleNamespace

import pytest

from monarch_slurm.actor import MeshFailure
from monarch_slurm.actor.failure import as_actor_error
from monarch_slurm.controller.diagnosis import first_cause
from monarch_slurm.rocm.faults import recognise

ACCESS = "Memory access fault by GPU node-4 (Agent handle: 0x55d0) on address 0x7f00. Reason: "
RESET = "HW Exception by GPU node-2 (Agent handle: 0x55d0) reason :"
QUEUE = "Callback: Queue 0x7f00 aborting with error : HSA_STATUS_ERROR_"
TIMEOUT = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"
KINDS = {
    f"{ACCESS}Page not present or supervisor privilege.": "software",
    f"{ACCESS}Unknown.\n{RESET}GPU Hang": "software",
    f"{ACCESS}DRAM ECC failure.": "hardware",
    f"{ACCESS}SRAM ECC failure.": "hardware",
    f"{RESET}GPU Hang": "hardware",
    f"{RESET}ECC\n{QUEUE}EXCEPTION": "hardware",
    "Memory critical error by agent node-0 (Agent handle: 0x55d0)": "software",
    f"{QUEUE}MEMORY_APERTURE_VIOLATION": "software",
    f"{QUEUE}ILLEGAL_INSTRUCTION\n{TIMEOUT}": "software",
    "Aborting with error : HSA_STATUS_ERROR_OUT_OF_RESOURCES Available Free mem : 0 MB": (
        "out_of_memory"
    ),
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate": "out_of_memory",
    "RuntimeError: HIP error: no kernel image is available for execution": "gfx_target",
    "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device c1000": "mask",
    "RuntimeError: HIP_VISIBLE_DEVICES contains more devices than ROCR_VISIBLE_DEVICES": "mask",
    TIMEOUT: "victim",
    "ValueError: the GPU count must be even": None,
}


@pytest.mark.parametrize(("text", "kind"), KINDS.items())
def test_each_message_has_its_meaning(text, kind):
    assert getattr(recognise(text), "kind", None) == kind


@pytest.fixture
def generation(tmp_path):
    return SimpleNamespace(
        label="rank",
        step=7,
        refuses_bad_input=True,
        log_of=lambda rank: tmp_path / f"rank-{rank}.log",
        place_of=lambda rank: (rank, f"n{rank}"),
    )


def aborted(generation, rank, log):
    generation.log_of(rank).write_text(log + "\nframe #0: c10::Error" * 40)
    return MeshFailure("", (rank,), f"n{rank}", "process 5 was killed by SIGABRT", exit_status=-6)


def test_the_faulty_rank_is_named_though_its_victim_was_heard_first(generation):
    victim, faulty = aborted(generation, 0, TIMEOUT), aborted(generation, 1, f"{RESET}ECC")
    failed = first_cause([victim, faulty], generation)
    assert (failed.cause, failed.rank, failed.node) == ("gpu_fault", 1, 1)
    assert "hardware fault" in failed.detail and "--exclude" in failed.detail
    alone = first_cause([victim], generation)
    assert (alone.cause, alone.rank, alone.node) == ("worker_died", 0, None)
    assert "probably a victim" in alone.detail


def test_a_predecessors_fault_explains_nothing(generation):
    failed = first_cause([aborted(generation, 0, f"{RESET}ECC\n--- rank 0 of 2")], generation)
    assert failed.cause == "worker_died" and "hardware" not in failed.detail


def test_an_exception_is_explained(generation):
    error = as_actor_error(RuntimeError("HIP error: invalid device function"), "train", 0, "n0")
    failed = first_cause([MeshFailure("", (0,), "n0", "", error=error)], generation)
    assert "no code for the GPU's gfx target" in failed.detail
