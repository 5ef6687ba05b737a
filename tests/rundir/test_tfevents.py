import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from monarch_slurm.rundir.tfevents import EventWriter, read_series


@pytest.mark.parametrize("damage", [b"", bytes(40), b"\xff" * 40], ids=["cut", "zeros", "garbage"])
def test_a_file_that_is_torn_anywhere_is_read_as_tensorboard_reads_it(tmp_path, damage):
    writer = EventWriter(tmp_path, 1, 0)
    [path] = tmp_path.iterdir()
    ends = []
    for step in (1, 2, 3):
        writer.add(step, {"loss": 1 / step}, wall_time=100 + step)
        ends.append(path.stat().st_size)
    writer.close()
    whole = path.read_bytes()
    for length in ends if damage else range(len(whole) + 1):
        path.write_bytes(whole[:length] + damage)
        theirs = [
            (event.step, event.wall_time, value.simple_value)
            for event in LegacyEventFileLoader(str(path)).Load()
            for value in event.summary.value
        ]
        ours = read_series(tmp_path, ["loss"])["loss"]
        assert [*zip(ours.steps, ours.times, ours.values, strict=True)] == theirs
    assert len(theirs) == 3
