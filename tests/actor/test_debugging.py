import os
import pty
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch_slurm.actor.host.output import LineFolder
from tests.actor.cast import run_program, start_program
from tests.support.runs import cli, wait_until

PAUSING = """
    class Pausing(Actor):
        @endpoint
        def work(self):
            answer = 40 + current_rank().rank
            breakpoint()
            return answer // answer * answer

    actors = this_host().spawn_procs({"gpus": %d}).spawn("pausing", Pausing)
    print("result", actors.work.call().get().values())
"""


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from("abc"))))
def test_folding_keeps_every_ranks_lines_in_their_order(printed):
    folded = []
    folder = LineFolder(folded.extend)
    folder.window = 100
    for rank, text in printed:
        folder.add(("rank", 1, text, [rank]))
    folder.flush()
    for rank in range(4):
        shown = [text for _, _, text, ranks in folded if rank in ranks]
        assert shown == [text for writer, text in printed if writer == rank]


def test_output_is_tagged_and_folded(tmp_path):
    result = run_program(
        tmp_path,
        """
        import asyncio
        procs = this_host().spawn_procs({"gpus": 3})
        asyncio.run(procs.logging_option(True, aggregate_window_sec=100))
        actors = procs.spawn("talkers", Notebook)
        actors.run.call(lambda _: print("same")).get()
        actors.slice(gpus=2).run.call(lambda _: os.write(1, b"10%\\r100%\\n\\xff no newline")).get()
        actors.slice(gpus=1).run.call(lambda self: self.logger.info("logged")).get()
        """,
    )
    assert result.stdout == "[ranks 0-2] same\n[rank 2] 100%\n[rank 2] \ufffd no newline\n"
    assert result.stderr.startswith("[rank 1] [actor=talkers")


@pytest.mark.slow
def test_stacks_are_grouped_and_show_even_a_rank_that_holds_the_gil(tmp_path):
    code = """
        import ctypes, signal
        def wander(_):
            print("in place")
            if current_rank().rank == 1:
                while True: ctypes.PyDLL(None).sleep(200)
            if current_rank().rank == 4:
                os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(200)
        actors = this_host().spawn_procs({"gpus": 5}).spawn("stuck", Notebook)
        actors.initialized.get()
        print("ready")
        actors.run.call(wander).get()
        """
    with start_program(tmp_path, code) as program:
        try:
            program.stdout.readline()
            wanted = ["ranks 0,2-3 on", "time.sleep(200)", "rank 1 on", "PyDLL", "as stopped"]
            wait_until(lambda: all(map(cli("stacks", program.pid).stdout.__contains__, wanted)), 60)
        finally:
            program.kill()
    assert cli("stacks", program.pid).returncode == 2


def test_a_breakpoint_is_attached_to_from_another_terminal(tmp_path):
    with start_program(tmp_path, PAUSING % 3) as program:
        try:
            for _ in range(3):
                assert f"monarch-slurm debug {program.pid}" in program.stderr.readline()
            typed = (
                "attach pausing 1\nanswer = 7\ndetach\ncast pausing ranks(0,2:) p answer\nquit\n"
            )
            shown = cli("debug", program.pid, input=typed).stdout
            # Python 3.13 stops at the call of breakpoint(), and earlier ones on the next line.
            is_at_call = sys.version_info >= (3, 13)
            line, steps_out = ("breakpoint()", 3) if is_at_call else ("return answer", 2)
            assert f"-> {line}" in shown
            assert "[pausing 0] 40\n[pausing 2] 42\n" in shown
            cli("debug", program.pid, input="attach pausing 0\n" + "n\n" * steps_out + "continue\n")
            assert program.communicate(timeout=60)[0] == "result [40, 7, 42]\n"
        finally:
            program.kill()


def test_a_breakpoint_prompts_on_the_programs_own_terminal_and_again_after_an_exception(tmp_path):
    ours, theirs = pty.openpty()
    os.write(ours, b"answer = 0\nc\np 'post', answer\nc\n")
    own_terminal = "import fcntl, termios; os.setsid(); fcntl.ioctl(0, termios.TIOCSCTTY, 0)"
    with start_program(tmp_path, f"    {own_terminal}{PAUSING % 1}", stdin=theirs) as program:
        try:
            output, errors = program.communicate(timeout=60)
        finally:
            program.kill()
    assert "Post-mortem of ZeroDivisionError" in output
    assert "('post', 0)" in output
    assert 'program.py", line' in errors


def test_a_repl_defines_actors_and_survives_their_failure():
    typed = """
from monarch_slurm.actor import *
class Typed(Actor):
    @endpoint
    def divide(self, by): return 6 // by

actor = this_host().spawn_procs().spawn("typed", Typed)
actor.divide.broadcast(0)
type(actor.divide.call_one(1).exception())
respawn(actor).get()
actor.divide.call_one(2).get()
"""
    result = subprocess.run(
        [sys.executable, "-i"], input=typed, capture_output=True, text=True, timeout=60
    )
    assert result.stdout.endswith("SupervisionError'>\n3\n")
    assert "ZeroDivisionError" in result.stderr
