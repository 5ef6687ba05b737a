"""A full disk or an unwritable TensorBoard folder gets advice that loses no run."""

import errno
import subprocess
import sys

import pytest

import monarch_slurm
from monarch_slurm.checkpoint.catalog import Checkpoint, Rewind, list_checkpoints
from monarch_slurm.doctor.login_checks import check_storage, judge_room
from monarch_slurm.errors import InputError
from monarch_slurm.launch.checkpoints import finish_rewinds
from monarch_slurm.launch.preflight import check_launch, check_slurm_can_log
from monarch_slurm.run import rendezvous
from monarch_slurm.run.state import RunState
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir, events, journal
from tests.support.disks import fill, mounted_tmpfs, remount, use_up_inodes
from tests.support.runs import SMALL


@pytest.fixture
def disk(tmp_path):
    with mounted_tmpfs(tmp_path / "disk", "size=2m,nr_inodes=200") as folder:
        yield folder


def launch(path):
    """All that a start does before it starts a process."""
    (text := path.parent.parent / "text.txt").write_text("to be or not to be " * 1000)
    recipe = monarch_slurm.load_recipe(SMALL, [f"run.dir={path}", f"data.files={text}"])
    check_launch(recipe, 1).claim().append(events.Finished(state="stopped"))
    return RunDir(path)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_launch_that_meets_a_full_disk_at_any_point_asks_for_room(disk, is_resumed):
    rundir, refusals = RunDir(disk / "run"), 0
    if is_resumed:
        launch(rundir.path)
        rundir.reserve.unlink()
    for pages in range(100):
        filler = fill(disk, leave=4096 * pages)
        try:
            launch(rundir.path)
            break
        except InputError as error:
            refusals += 1
            for text in filter(None, [str(error), RunState.read(rundir).error]):
                assert "No space left on device. Free some space" in text
                assert "another" not in text
        finally:
            filler.unlink()
    assert 2 < refusals < 100
    assert StoredRecipe.read(rundir).recipe.run.dir == str(rundir)


def test_a_launch_without_free_inodes_asks_for_room(disk):
    use_up_inodes(disk)
    with pytest.raises(InputError, match="Free some space"):
        launch(disk / "run")


def test_another_directory_is_advised_only_where_there_is_no_run(disk):
    launch(disk / "run")
    remount(disk, "ro")
    with pytest.raises(InputError, match=r"Read-only file system\. Mend its permissions"):
        launch(disk / "run")
    with pytest.raises(InputError, match=r"Read-only file system\. Choose another run\.dir"):
        launch(disk / "new")
    assert "quota" in RunDir(disk / "new").advice_on(OSError(errno.EDQUOT, "Disk quota exceeded"))


def test_a_full_checkpoint_disk_is_named_before_the_run_trains(disk, tmp_path):
    (path := tmp_path / "runs/run").mkdir(parents=True)
    (path / "checkpoints").symlink_to(disk)
    fill(disk)
    with pytest.raises(InputError, match=r"run/checkpoints: No space left on device\. Free"):
        launch(path)


def test_doctor_asks_for_room(disk):
    fill(disk)
    recipe = monarch_slurm.load_recipe(SMALL, ["model.vocab_size=256"])
    for finding in (check_storage(RunDir(disk / "run"), None), judge_room(recipe, 0, 0)):
        assert finding.fix.startswith("Free some space")
        assert "run.dir" not in finding.fix


def test_a_run_on_a_full_disk_can_be_stopped_and_taken_over(disk):
    from monarch_slurm.actor.transport import ConnectionInfo

    rundir = launch(disk / "run")
    fill(disk)
    rendezvous.publish(rundir, 2, place := ConnectionInfo("127.0.0.1", 1, "00"), place)
    assert rendezvous.look_up(rundir, 2) == place
    journal.reserve_space(rundir)
    use_up_inodes(disk)
    rundir.request("stop", 1)
    assert rundir.requested("stop", 1)


def test_a_launch_and_a_rewind_need_no_tensorboard_folder_and_only_slurm_needs_logs(tmp_path):
    (path := tmp_path / "runs/run").mkdir(parents=True)
    for name in ("tensorboard", "logs"):
        (path / name).symlink_to(tmp_path / "unmounted" / name)
    rundir = launch(path)
    for step in (10, 20):
        Checkpoint.at(rundir, step, 1).path.mkdir()
    Rewind(rundir, 10, 1).begin()
    finish_rewinds(rundir)
    assert [checkpoint.step for checkpoint in list_checkpoints(rundir)] == [10]
    assert not Rewind.unfinished(rundir)
    with pytest.raises(InputError, match=r"run/logs: No such file or directory\. Mend"):
        check_slurm_can_log(rundir)


WAITS_OUT_AN_OUTAGE = """
from monarch_slurm.rundir.outage import wait_for_filesystem
from monarch_slurm.rundir.logs import ignore_output_errors
ignore_output_errors()
troubles = iter(["Read-only file system", None])
print("waiting")
raise SystemExit(wait_for_filesystem("run", lambda rundir: next(troubles)))
"""


def test_a_process_outlives_its_unwritable_log(disk):
    fill(disk)
    with (disk / "log").open("ab") as log:
        done = subprocess.run([sys.executable, "-c", WAITS_OUT_AN_OUTAGE], stdout=log, stderr=log)
    assert done.returncode == 0
