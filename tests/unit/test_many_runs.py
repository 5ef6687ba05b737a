"""`list`, `run.hook` and `run.after`, on journals that the tests write."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from monarch_slurm import InputError, MonarchSlurmError, Recipe, Run
from monarch_slurm.cli import main
from monarch_slurm.launch import run_after
from monarch_slurm.launch.record import LaunchRecord, launch_folder
from monarch_slurm.launch.submit import launcher_command
from monarch_slurm.recipe import RunSection, SlurmSection
from monarch_slurm.recovery.journal_owner import JournalOwner
from monarch_slurm.recovery.policy import Requeue
from monarch_slurm.run import finish, hook, liveness, waiting
from monarch_slurm.run.reconcile import reconcile
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import Progress, RunDir, events, journal, registry, write_json
from monarch_slurm.rundir.journal import Journal
from tests.support.runs import wait_until


def launched(path, *later, command=None):
    rundir = RunDir(path)
    rundir.create()
    write_json(rundir.recipe, {"recipe": {"run": {"hook": command}}})
    launch = events.Launched(name=path.name, steps=100, **liveness.this_process())
    Journal.claim(rundir, journal.read(rundir), launch, *later)
    return rundir


def end(rundir, state, error=None):
    Journal.claim(rundir, journal.read(rundir), ending := events.Finished(state=state, error=error))
    finish.announce(rundir, ending)
    return ending


def hook_log(rundir):
    hook.wait_for_hooks()
    return (rundir.logs / "hook.log").read_text()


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


def test_the_hook_fires_once_for_each_requeue_and_ending(tmp_path):
    command = 'echo "heard $MONARCH_SLURM_EVENT $MONARCH_SLURM_ERROR"; exit 3'
    rundir = launched(tmp_path / "run", command=command)
    for _ in range(2):
        JournalOwner(rundir, RunState.read(rundir), Recipe(), None).finish_or_requeue(Requeue())
        hook.wait_for_hooks()
    finish.announce(rundir, events.Finished(state="completed"))  # not in the journal
    finish.announce(rundir, end(rundir, "failed", "'$(touch owned)'\0"))
    heard = [line for line in hook_log(rundir).splitlines() if line.startswith("heard")]
    assert heard == ["heard requeued ", "heard requeued ", "heard failed '$(touch owned)'"]
    assert "status 3" in hook_log(rundir)
    assert Run(rundir.path).status().state == "failed"


def test_the_hook_outlives_sigterm_but_not_its_time_limit(tmp_path, monkeypatch):
    command = "echo $$ $PPID > pids.tmp; mv pids.tmp pids; until [ -e go ]; do sleep 0.02; done"
    rundir = launched(tmp_path / "run", command=command)
    end(rundir, "completed")
    wait_until((rundir.path / "pids").exists)
    for pid in (rundir.path / "pids").read_text().split():
        os.killpg(int(pid), signal.SIGTERM)
    (rundir.path / "go").touch()
    assert "ended with status 0" in hook_log(rundir)

    monkeypatch.setattr(hook, "LIMIT_SECONDS", 0.1)
    end(endless := launched(tmp_path / "endless", command="sleep 600"), "completed")
    assert "killed after 0.1 s" in hook_log(endless)


def test_only_the_owner_runs_the_hook(tmp_path, monkeypatch):
    rundir = launched(tmp_path / "run", events.JobQueued(job_id="1", cluster=None), command="true")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert reconcile(rundir, ask_slurm=lambda _: None).state == "failed"
    assert not (rundir.logs / "hook.log").exists()


def waiter(path, *others):
    return Recipe(run=RunSection(dir=str(path), after=[*map(str, others)], start_from=str(path)))


def test_waits_that_could_never_end_are_refused(tmp_path):
    first = launched(tmp_path / "first", events.Finished(state="stopped"))
    second, third = launched(tmp_path / "second"), launched(tmp_path / "third")
    waiting.register_waiter(second, 1, [first])
    waiting.register_waiter(third, 1, [second])
    (tmp_path / "alias").symlink_to(first.path)
    failed = launched(tmp_path / "failed", events.Finished(state="failed"))
    for other, complaint in (
        (third, "first waits for .*third waits for .*second waits for .*first"),
        (tmp_path / "alias", "cannot wait for itself"),
        (tmp_path / "typo", "not a run directory"),
        (failed, "has failed"),
    ):
        with pytest.raises(InputError, match=complaint):
            run_after.unfinished_others(waiter(first, other))


def test_a_run_that_has_started_does_not_wait_again_until_it_has_completed(tmp_path):
    extended, new = launched(tmp_path / "extended"), launched(tmp_path / "new")
    rundir = launched(tmp_path / "run")
    (folder := launch_folder(rundir, 1)).mkdir(parents=True)
    LaunchRecord(recipe=waiter(rundir, extended), directory="/").write(folder)

    def awaited():
        return [other.path for other in run_after.unfinished_others(waiter(rundir, extended, new))]

    assert awaited() == [extended.path, new.path]
    started = events.JobStarted(
        nodes=1, job_id=None, cluster=None, restart_count=0, batch=False, **liveness.this_process()
    )
    Journal.claim(rundir, journal.read(rundir), started)
    assert awaited() == [new.path]
    end(rundir, "completed")
    assert awaited() == [extended.path, new.path]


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


@pytest.mark.parametrize("state", ["completed", "cancelled"])
def test_a_local_run_waits_in_the_foreground(tmp_path, monkeypatch, capsys, state):
    other = launched(tmp_path / "other")
    monkeypatch.setattr(run_after.time, "sleep", lambda pause: pause and end(other, state))
    if state == "completed":
        run_after.wait_for_others(waiter(tmp_path / "run", other))
    else:
        with pytest.raises(MonarchSlurmError, match="was cancelled"):
            run_after.wait_for_others(waiter(tmp_path / "run", other))
    assert capsys.readouterr().out == f"Waiting for {other}, which is pending.\n"


def test_the_launcher_runs_outside_the_container():
    assert launcher_command(Recipe(slurm=SlurmSection(python="/own")))[0] == "/own"
    assert launcher_command(Recipe(slurm=SlurmSection(python="/own", container="a")))[0] != "/own"
