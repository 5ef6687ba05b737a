"""Debugging actors that wait at a breakpoint."""

import os
import pty
import sys

from tests.actor.actors import start_program
from tests.support.runs import cli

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
