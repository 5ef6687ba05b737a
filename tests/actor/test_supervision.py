import asyncio
import os
import signal
import sys
import threading

import psutil
import pytest

from monarch_slurm.actor import (
    Actor,
    Channel,
    SupervisionError,
    context,
    endpoint,
    respawn,
    this_host,
    this_proc,
)
from tests.actor.actors import AsyncNotebook, Notebook, run_program, start_program
from tests.support.runs import wait_until


def pid_of(actor):
    return actor.run.call_one(lambda _: os.getpid()).get(30)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def child_of(owner, cls=Notebook, *args):
    return owner.run.call_one(lambda _: this_host().spawn_procs().spawn("child", cls, *args)).get(
        30
    )


class Listener(Notebook):
    def __supervise__(self, failure):
        self.notes[0].send(failure)
        return True


def test_a_failure_climbs_to_the_first_owner_that_handles_it(faults):
    port, heard = Channel.open()
    top = this_proc().spawn("top", Listener, port)
    middle = child_of(top)
    victim, sibling = pid_of(child_of(middle)), pid_of(child_of(middle))
    os.kill(victim, signal.SIGKILL)
    report = heard.recv().get(30).report()
    assert "did not handle" in report
    assert f"process {victim} was killed by SIGKILL" in report
    wait_until(lambda: is_gone(sibling), 30)
    assert isinstance(middle.note.call_one(1).exception(30), SupervisionError)
    assert pid_of(top) == os.getpid()
    top.stop().get(30)
    assert faults.empty()


def test_an_async_owner_hears_while_its_endpoint_awaits(faults):
    class Owner(AsyncNotebook):
        async def __supervise__(self, failure):
            self.heard.set_result(failure.ranks)
            return True

    async def wait_for_failure(self):
        self.heard = asyncio.Future()
        this_proc().spawn("child", Notebook).run.broadcast(lambda _: 1 / 0)
        return await self.heard

    assert this_proc().spawn("owner", Owner).run.call_one(wait_for_failure).get(30) == (0,)
    assert faults.empty()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda _: context().actor_instance.abort("enough"), "enough"),
        (lambda _: sys.exit(3), "SystemExit: 3"),
        (lambda _: os._exit(3), "exited with status 3"),
    ],
)
@pytest.mark.parametrize("cls", [Notebook, AsyncNotebook])
@pytest.mark.slow
def test_the_lost_part_of_a_mesh_is_respawned(procs, faults, cls, fault, words):
    actors = procs.spawn("notebook", cls)
    actors.run.call(lambda self: self.notes.append("old")).get(30)
    reference = actors.slice(replicas=1, gpus=0)
    for _ in range(2):
        with pytest.raises(SupervisionError, match=words):
            reference.run.call_one(fault).get(30)
        respawn(actors).get(30)
        assert faults.get(timeout=30).ranks == (2,)
    remembered = actors.run.call(lambda self: "old" in self.notes).get(30)
    assert remembered.values() == [True, True, False, True]
    assert faults.empty()


def test_a_failing_constructor_is_reported_and_has_no_cleanup(faults):
    port, cleaned = Channel.open()

    class Fragile(Actor):
        def __init__(self, divisor):
            self.value = 1 / divisor

        @endpoint
        def explode(self):
            raise KeyError("late")

        def __cleanup__(self, exc):
            port.send(exc)

    this_proc().spawn("fragile", Fragile, 0)
    assert "ZeroDivisionError" in faults.get(timeout=30).report()
    this_proc().spawn("fragile", Fragile, 1).explode.broadcast()
    assert isinstance(cleaned.recv().get(30), KeyError)
    assert "KeyError" in faults.get(timeout=30).report()


def test_what_a_killed_owner_spawned_ends_too(procs, faults):
    port, cleaned = Channel.open()

    class Lodger(Notebook):
        def __cleanup__(self, exc):
            port.send("lodger")

    owner = procs.spawn("owner", Notebook).slice(replicas=0, gpus=0)
    elsewhere = procs.slice(replicas=1, gpus=1)
    owner.run.call_one(lambda _: elsewhere.spawn("lodger", Lodger).initialized.get()).get(30)
    orphan = pid_of(child_of(owner))
    os.kill(pid_of(owner), signal.SIGKILL)
    assert cleaned.recv().get(30) == "lodger"
    wait_until(lambda: is_gone(orphan), 30)
    assert faults.get(timeout=30).mesh_name.startswith("owner")


def test_killing_a_stuck_mesh_is_immediate_and_no_failure(faults):
    procs = this_host().spawn_procs()
    actor = procs.spawn("stuck", Notebook)
    pid = pid_of(actor)
    stuck = actor.run.call_one(lambda _: threading.Event().wait())
    procs.kill().get(5)
    assert is_gone(pid)
    assert isinstance(stuck.exception(5), SupervisionError)
    assert faults.empty()


@pytest.mark.parametrize("rest", ["time.sleep(200)", "pass"])
def test_an_unhandled_failure_ends_the_program_even_if_the_call_was_caught(tmp_path, rest):
    result = run_program(
        tmp_path,
        f"""
        import atexit
        atexit.register(print, "exit hook")
        actor = this_host().spawn_procs().spawn("doomed", Notebook)
        actor.run.call_one(lambda _: os._exit(9)).exception()
        {rest}
        """,
    )
    assert (result.returncode, result.stdout) == (1, "exit hook\n")
    assert "exited with status 9" in result.stderr


def test_a_clean_exit_lets_queued_messages_finish(tmp_path):
    result = run_program(
        tmp_path,
        """
        class Local(Actor):
            @endpoint
            def speak(self, word):
                print(word)
            def __cleanup__(self, exc):
                print("tidy")
        this_host().spawn_procs().spawn("local", Local).speak.broadcast("heard")
        """,
    )
    assert (result.returncode, result.stdout, result.stderr) == (
        0,
        "[rank 0] heard\n[rank 0] tidy\n",
        "",
    )


def test_nothing_outlives_a_killed_program(tmp_path):
    code = """
        import subprocess
        actor = this_host().spawn_procs().spawn("parent", Notebook)
        pids = actor.run.call_one(lambda _: (os.getpid(), subprocess.Popen(["sleep", "200"]).pid))
        print(*pids.get())
        time.sleep(200)
        """
    with start_program(tmp_path, code) as program:
        pids = [int(word) for word in program.stdout.readline().split()]
        os.kill(pids[0], signal.SIGSTOP)
        program.kill()
    wait_until(lambda: all(map(is_gone, pids)), 30)


@pytest.mark.slow
def test_one_respawn_mends_ranks_that_die_together(procs, faults):
    actors = procs.spawn("notebook", Notebook)
    for _ in range(3):
        actors.run.broadcast(lambda _: os._exit(1))
        assert actors.note.call(1).exception(30)
        respawn(actors).get(60)
        assert len(actors.note.call(1).get(30)) == 4
