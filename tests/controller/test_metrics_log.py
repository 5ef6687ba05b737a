"""TensorBoard gets every point, even after its disk was full."""

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.controller.metrics_log import MetricsLog
from monarch_slurm.worker.protocol import StepMetrics, StepsDone
from tests.controller.fakes import FakeRun
from tests.support.disks import fill, mounted_tmpfs
from tests.support.runs import wait_until


@pytest.fixture
def disk(tmp_path):
    with mounted_tmpfs(tmp_path / "disk", "size=2m,nr_inodes=200") as folder:
        yield folder


@pytest.mark.parametrize("steps_before_it_fills", [0, 7])
def test_points_that_a_full_disk_refused_are_written_later(disk, tmp_path, steps_before_it_fills):
    run, told = FakeRun(tmp_path / "run"), []
    rundir = run.rundir
    rundir.tensorboard.rmdir()
    rundir.tensorboard.symlink_to(disk)
    metrics = MetricsLog(run.generation_context(1, told.append))

    def log(steps):
        for step in steps:
            done = StepMetrics(step, 0.1, {"train/loss": float(step)})
            metrics.add_report(StepsDone(Position(step=step), [done]))
        metrics.writer.submit(lambda: None).result()

    if not steps_before_it_fills:
        fill(disk)
    metrics.begin(0, 500, [])
    log(range(1, steps_before_it_fills + 1))
    filler = fill(disk)
    log(range(steps_before_it_fills + 1, 401))
    [failing] = wait_until(lambda: told, timeout=10)
    assert "No space left on device" in failing.reason
    filler.unlink()
    log(range(401, 501))
    metrics.close()
    [path] = disk.iterdir()
    summaries = [e for e in LegacyEventFileLoader(str(path)).Load() if e.HasField("summary")]
    points = [(event.step, event.summary.value[0].simple_value) for event in summaries]
    assert points == [(step, step) for step in range(1, 501)]
    assert len(told) == 1
