"""`list`, on journals that the tests write."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from monarch_slurm.cli import main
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
