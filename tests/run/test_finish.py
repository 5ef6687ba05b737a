"""How a run is finished, and the hook that hears of it."""

import ast
import os
import signal

from monarch_slurm import Recipe, Run
from monarch_slurm.recovery.journal_owner import JournalOwner
from monarch_slurm.recovery.policy import Requeue
from monarch_slurm.run import finish, hook
from monarch_slurm.run.reconcile import reconcile
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import events, journal
from tests.support.launches import end, hook_log, launched
from tests.support.runs import REPOSITORY, wait_until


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


def test_the_hook_hears_the_end_of_a_long_error(tmp_path):
    rundir = launched(tmp_path / "run", command='echo "$MONARCH_SLURM_ERROR"')
    end(rundir, "failed", "Rank 0 raised.\n" + "  frame\n" * 1000 + "KeyError: 7")
    assert "Rank 0 raised." in (heard := hook_log(rundir))
    assert "KeyError: 7" in heard
    assert len(heard) < 4500


def test_the_hook_fires_for_an_error_that_quotes_a_secret(tmp_path):
    rundir = launched(tmp_path / "run", command='echo "heard $MONARCH_SLURM_ERROR" hush4711')
    finish.finish_run(rundir, journal.read(rundir), "failed", "No such token: hush4711")
    assert "heard No such token: <run.hook>" in hook_log(rundir)


def test_only_finish_run_makes_an_ending():
    makers = []
    for path in (REPOSITORY / "monarch_slurm").rglob("*.py"):
        source = path.read_text()
        for definition in ast.parse(source).body if "Finished" in source else ():
            calls = [node for node in ast.walk(definition) if isinstance(node, ast.Call)]
            if any(ast.unparse(call.func).rpartition(".")[2] == "Finished" for call in calls):
                makers.append((path.name, definition.name))
    assert makers == [("finish.py", "finish_run")]
