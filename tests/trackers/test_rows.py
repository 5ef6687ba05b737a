from hypothesis import given, settings
from hypothesis import strategies as st

from monarch_slurm.rundir.tfevents import EventWriter
from monarch_slurm.trackers.rows import RowReader, Sent


def test_a_row_has_all_records_of_its_step_and_waits_for_a_later_step(tmp_path):
    file, reader = EventWriter(tmp_path, 1, 0), RowReader(tmp_path, 0, Sent())
    file.add(1, {"train/loss": 3}, wall_time=100)
    assert [*reader.read()] == []
    file.add(1, {"validation/loss": 2}, {"samples/0": "text of the user's data"})
    file.add(2, {"train/loss": 1})
    (row,) = reader.read()
    assert (row.step, row.time, row.scalars) == (1, 100, {"train/loss": 3, "validation/loss": 2})
    assert reader.held_back.step == 2


def test_a_recovery_at_a_step_that_was_sent_joins_the_next_row_once(tmp_path):
    file, recovery = EventWriter(tmp_path, 2, 0), {"recovery/count": 1, "recovery/seconds": 4}
    file.add(3, recovery)
    reader = RowReader(tmp_path, 0, Sent(step=4))
    for step in range(3, 8):
        file.add(step, {"x": step})
        if step == 5:
            assert [*reader.read()] == []
    assert [row.scalars for row in reader.read()] == [{"x": 5} | recovery, {"x": 6}]
    later = RowReader(tmp_path, 0, Sent(step=5, recoveries=1))
    assert [row.scalars for row in later.read()] == [{"x": 6}]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(["step", "step", "step", "read", "new sender", 0, 1, 3, 30])))
def test_each_step_is_given_once_and_whole_whenever_the_run_or_the_sender_restarts(
    tmp_path_factory, actions
):
    folder = tmp_path_factory.mktemp("curves")
    file, reader = EventWriter(folder, 1, 0), RowReader(folder, 0, Sent())
    rows, step = [], 0
    for generation, action in enumerate(actions, 2):
        if action == "step":
            file.add(step := step + 1, {"train": step})
            rows += reader.read() if step % 2 else []
            file.add(step, {"validation": step})
        elif action == "read":
            rows += reader.read()
        elif action == "new sender":
            reader = RowReader(folder, 0, Sent(rows[-1].step if rows else -1))
        else:
            file.close()
            file = EventWriter(folder, generation, step := max(step - action, 0))
    for later in range(step + 1, len(actions) + 2):
        file.add(later, {"train": later, "validation": later})
    file.close()
    rows += reader.read()
    expected = [(n, {"train": n, "validation": n}) for n in range(1, len(actions) + 1)]
    assert [(row.step, row.scalars) for row in rows] == expected
