from monarch_slurm.controller.written import has_written_since
from monarch_slurm.rundir import RunDir


def test_checkpoints_show_progress_and_logs_do_not(tmp_path):
    rundir, elsewhere = RunDir(tmp_path / "run"), tmp_path / "out/checkpoint-5"
    rundir.create()
    elsewhere.mkdir(parents=True)
    for path in (rundir.reserve, rundir.path / "train.log", elsewhere / "events.out.tfevents.1"):
        path.touch()
    args = [f"--output={elsewhere.parent}", "--lr", "0.1"]
    assert not has_written_since(1, rundir, args)
    (elsewhere / "model.safetensors").touch()
    assert has_written_since(1, rundir, args)
    assert not has_written_since(1, rundir, [])
    assert not has_written_since(1e12, rundir, args)
