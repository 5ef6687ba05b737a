"""A file system that fails in each of its ways, and a worker that is a bad neighbour."""

import contextlib
import os
import signal
import socket
import subprocess
import time

import pytest

from monarch_slurm.actor.host.output import MAX_BYTES
from tests.support.reference import train_plainly
from tests.support.runs import wait_until

pytestmark = pytest.mark.slow


def system(*command):
    subprocess.run([*map(str, command)], check=True, capture_output=True)


@pytest.fixture
def disk(experiment):
    """A file system of its own for the run, which can be frozen."""
    image, mounted = experiment.folder / "image", experiment.folder / "disk"
    mounted.mkdir()
    try:
        system("mkfs.ext4", "-q", image, "64M")
        system("mount", "-o", "loop,noatime", image, mounted)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("mounting a disk image needs root and a loop device")
    experiment.dir = mounted / "run"
    experiment.overrides.append(f"run.dir={experiment.dir}")
    yield mounted
    subprocess.run(["fsfreeze", "--unfreeze", mounted], capture_output=True)
    system("umount", "--lazy", "--recursive", mounted)


def test_a_frozen_an_absent_and_a_read_only_file_system_are_sat_out(experiment, disk):
    def waits(directory):
        return (directory / "logs/controller.log").read_text().count("Waiting up to")

    experiment.plant(pause_at=[8, 15, 25, 55])
    process = experiment.start("cluster.procs_per_node=1", "recovery.heartbeat_timeout=8")

    experiment.paused_at(8)
    system("fsfreeze", "--freeze", disk)
    experiment.go_on(8)
    wait_until((experiment.folder / "paused-15").exists)  # training does not wait for the save
    time.sleep(10)  # the fault itself: longer than a heartbeat's patience
    system("fsfreeze", "--unfreeze", disk)
    experiment.go_on(15)

    worker = experiment.paused_at(25)["workers"][0]
    experiment.wait_for("CheckpointCommitted", step=20)
    experiment.dir.rename(away := disk / "away")
    os.kill(worker["pid"], signal.SIGKILL)
    wait_until(lambda: waits(away))
    time.sleep(6)  # longer than `run` lets agents outstay their job
    away.rename(experiment.dir)
    experiment.go_on(25)

    experiment.paused_at(55)
    experiment.wait_for("CheckpointCommitted", step=50)
    before = waits(experiment.dir)
    system("mount", "--bind", "-o", "ro", experiment.dir, experiment.dir)
    experiment.go_on(55)
    wait_until(lambda: waits(experiment.dir) > before)
    system("umount", "--lazy", experiment.dir)

    assert process.wait(200) == 0, experiment.output.read_text()
    status = experiment.status()
    assert [item["cause"] for item in status["recoveries"]] == ["worker_died"]
    assert [(e["step"], e["is_passing"]) for e in experiment.events("CheckpointFailed")] == [
        (60, True)
    ]
    assert [saved["step"] for saved in status["checkpoints"]][-2:] == [50, 60]
    assert experiment.cli("checkpoint", "verify", experiment.dir).returncode == 0
    assert experiment.losses() == pytest.approx(train_plainly(experiment.dir)[1], abs=1e-3)


FLOOD = """
import os, sys, torch.distributed
torch.distributed.init_process_group("gloo")
for number in range({lines}):
    os.write(1, b"%d " % number + b"x" * 15000 + b"\\n")
print("the last line", file=sys.stderr)
"""


def test_a_flood_of_output_and_a_port_in_use_under_an_awkward_path(experiment):
    experiment.dir = experiment.folder / "läufe 実験" / "a run"
    script = experiment.folder / "lauter wörter.py"
    script.write_text(FLOOD.format(lines=5 * MAX_BYTES // 2 // 15000))
    with socket.socket() as taken:
        with contextlib.suppress(OSError):
            taken.bind(("127.0.0.1", 29500))  # torch's usual port
        taken.listen()
        experiment.env["MASTER_PORT"] = str(taken.getsockname()[1])
        result = experiment.run(
            f"run.dir={experiment.dir}", f"run.script={script}", "cluster.procs_per_node=1"
        )
    assert result.returncode == 0, result.stderr
    assert experiment.status()["recoveries"] == []
    logs = {path.name: path for path in experiment.dir.glob("logs/*")}
    assert max(path.stat().st_size for path in logs.values()) < MAX_BYTES + 2**20
    assert sorted(name for name in logs if name.startswith("rank")) == [
        "rank-0.log",
        "rank-0.log.1",
    ]
    assert b"the last line" in logs["rank-0.log"].read_bytes()[-(2**20) :]
    assert "more lines are only in the rank logs" in result.stdout
