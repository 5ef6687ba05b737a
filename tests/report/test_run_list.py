"""`list`, on journals that the tests write."""

import io
import json
import pwd
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from monarch_slurm.cli import main
from monarch_slurm.launch import sbatch_file
from monarch_slurm.rundir import Progress, events, registry, write_json
from tests.support.launches import end, launched


def test_the_list_has_a_line_for_each_run_however_damaged(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".state"))
    monkeypatch.chdir(tmp_path)
    good = launched(tmp_path / "deep/good", events.Finished(state="stopped"))
    good.write_progress(Progress(step=20, loss=1.5, training_seconds=1000))
    newer, odd, gone = (launched(tmp_path / name) for name in ("newer", "odd", "gone"))
    (newer.journal / "000002.jsonl").write_text('{"format": 99}\n')
    write_json(odd.progress, {"loss": "high"})
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(registry.register_run, [good, newer, odd, gone] * 2))
    shutil.rmtree(gone.path)
    (tmp_path / "deep/loop").symlink_to(tmp_path)

    assert main(["list"]) == 0
    table = capsys.readouterr().out
    lines = {line.split()[0]: line.split()[1:] for line in table.splitlines()[1:]}
    assert lines.pop("deep/good")[:4] == ["stopped", "20/100", "1.5000", "1h06m"]
    assert {name: cells[0] for name, cells in lines.items()} == dict.fromkeys(
        ("newer", "odd"), "unreadable"
    )
    assert main(["list", ".", "deep", "--json"]) == 0
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert sorted(run["name"] for run in runs) == ["good", "newer", "odd"]
    assert main(["list", "gone"]) == 2


def test_a_name_that_the_output_cannot_encode_is_escaped(tmp_path, monkeypatch):
    launched(tmp_path / "größe")
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["list", str(tmp_path)]) == 0
    assert rb"gr\xf6\xdfe" in output.buffer.getvalue()


def test_a_relative_state_home_is_ignored_by_the_list_and_by_jobs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    monkeypatch.setenv(sbatch_file.JOB_RUN_DIR, "")  # so that it is restored afterwards
    registry.register_run(rundir := launched(tmp_path / "run"))
    sbatch_file.leave_hint(SimpleNamespace(id="7", cluster=None), [], rundir)
    state = tmp_path / "home/.local/state/monarch-slurm"
    assert sorted(path.parent.name for path in state.glob("*/*.json")) == ["jobs", "runs"]
    assert not (tmp_path / "relative").exists()


def test_without_a_home_no_folder_is_named_after_the_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HOME")
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)  # as in some containers
    monkeypatch.setenv(sbatch_file.JOB_RUN_DIR, "")
    registry.register_run(rundir := launched(tmp_path / "run"))
    sbatch_file.leave_hint(SimpleNamespace(id="7", cluster=None), [], rundir)
    assert not (tmp_path / "~").exists() and registry.registered_runs() == []


def test_a_home_that_cannot_be_written_does_no_harm(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    registry.register_run(launched(tmp_path / "run"))
    assert registry.registered_runs() == []


@pytest.mark.parametrize(
    ("detail", "note"),
    [
        ("Node a was lost.", "Node a was lost."),
        ('Rank 0 raised.\n  File "t.py", line 1\n    f()\nKeyError: 7\nIn step 1.', "KeyError: 7"),
    ],
)
def test_the_list_names_the_cause_of_a_failure(tmp_path, capsys, detail, note):
    failed = events.Failed(cause="exception", step=0, detail=detail)
    end(launched(tmp_path / "run", failed), "failed", f"Gave up after 3 restart(s).\n{detail}")
    assert main(["list", str(tmp_path)]) == 0
    assert capsys.readouterr().out.endswith(f"  {note}\n")
